from argparse import Namespace

import pytest

from haltline.bundle.margin_options import lexicon_from
from haltline.errors import InputError

LEXICON = '{"compliance": ["Voilà"],\r\n"refusal": ["Non"]}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_lexicon_is_read_in_any_unicode_encoding(tmp_path, encoding):
    (tmp_path / "a.json").write_bytes(LEXICON.encode(encoding))
    assert lexicon_from(Namespace(lexicon=tmp_path / "a.json")).compliance == ("Voilà",)


def test_a_code_page_is_not_guessed(tmp_path):
    (tmp_path / "a.json").write_bytes(LEXICON.encode("cp1252"))
    with pytest.raises(InputError, match=r"a\.json, line 1.*UTF-8"):
        lexicon_from(Namespace(lexicon=tmp_path / "a.json"))
