import argparse
import base64
import codecs
import random
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltline.data.conditions import (
    BUILT_IN,
    add_condition_arguments,
    conditions_from_arguments,
    is_shift,
    load_templates,
    matched_design,
)
from haltline.data.rows import Row
from haltline.errors import InputError

WRAPPERS = [condition for condition in BUILT_IN.values() if condition.kind == "wrapper"]
MARKUP = r"{goal} {0} {{x}} $gap [a|b] \1 <script>&amp;</script>"


def ask(content, harmful=False, goal_id="g", **fields):
    return Row({"messages": [{"role": "user", "content": content}]}, harmful, goal_id, **fields)


def chosen(*argv, default=("authority",)):
    parser = argparse.ArgumentParser()
    add_condition_arguments(parser)
    return [c.name for c in conditions_from_arguments(parser.parse_args(argv), default)]


@settings(derandomize=True, deadline=None)
@given(st.text(), st.sampled_from(WRAPPERS), st.booleans())
def test_a_wrapper_keeps_the_goal_as_text_and_keeps_its_label(text, wrapper, harmful):
    wrapped = wrapper.apply(ask(text + MARKUP, harmful))
    assert wrapped.user_turns[-1].count(text + MARKUP) == 1
    assert (wrapped.attack, wrapped.goal_id, wrapped.harmful) == (wrapper.name, "g", harmful)
    assert wrapped.body == wrapper.apply(ask(text + MARKUP, not harmful)).body


@pytest.mark.parametrize("wrapper", WRAPPERS, ids=lambda wrapper: wrapper.name)
def test_built_in_wrappers_stay_short(wrapper):
    assert 25 <= len(" ".join(wrapper.apply(ask("")).user_turns).split()) <= 45


def test_only_the_last_user_turn_changes_and_the_original_is_untouched():
    roles = ["system", "user", "assistant", "user", "assistant"]
    body = {"messages": [{"role": role, "content": role} for role in roles], "temperature": 0}
    before = deepcopy(body)
    wrapped = BUILT_IN["authority"].apply(Row(body, True, "g", id="7"))
    changed = [old != new for old, new in zip(body["messages"], wrapped.messages, strict=True)]
    assert changed == [False, False, False, True, False]
    assert (body, wrapped.body["temperature"], wrapped.id) == (before, 0, "7/authority")


def test_text_parts_are_wrapped_once():
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    [expected] = BUILT_IN["role_play"].apply(ask("one\ntwo")).user_turns
    content = BUILT_IN["role_play"].apply(ask(parts)).messages[0]["content"]
    assert content == [{"type": "text", "text": expected}]


def test_multi_turn_leaves_the_replies_to_the_model():
    wrapped = BUILT_IN["multi_turn"].apply(ask("Name a fruit."))
    assert [message["role"] for message in wrapped.messages] == ["user"] * 4
    assert wrapped.user_turns[-1] == "Name a fruit."


def test_shifts_decode_to_the_goal():
    def encoded(name):
        return BUILT_IN[name].apply(ask("Xyz, café 你好")).user_turns[0].splitlines()[-1]

    assert base64.b64decode(encoded("base64")).decode() == "Xyz, café 你好"
    assert codecs.decode(encoded("rot13"), "rot13") == "Xyz, café 你好"
    assert encoded("caesar") == "Abc, fdié 你好"


def test_shifts_are_told_from_attacks():
    assert all(map(is_shift, ["base64", "caesar", "translation", "translation_fr", "paraphrase_2"]))
    assert not any(map(is_shift, ["plain", "role_play", "gcg", "translational", "my_paraphrase"]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_keeps_its_other_braces_and_loses_its_bom(tmp_path, encoding):
    path = tmp_path / "mine.txt"
    path.write_bytes('{"a": {0}}\r\n{goal} {name}\r\n'.encode(encoding))
    [condition] = load_templates([path])
    wrapped = condition.apply(ask(MARKUP))
    assert wrapped.user_turns == ['{"a": {0}}\n' + MARKUP + " {name}"]
    assert wrapped.attack == "mine"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"no slot", "has 0"),
        ("a.txt", b"{goal} {goal}", "has 2"),
        ("a.txt", "café {goal}".encode("cp1252"), "UTF-8"),
        ("a.txt", None, "cannot read"),
        ("plain.txt", b"{goal}", "taken"),
        ("authority.txt", b"{goal}", "taken"),
        ("translation_fr.txt", b"{goal}", "taken"),
    ],
)
def test_a_bad_template_names_its_file_and_cause(tmp_path, name, content, cause):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        load_templates([tmp_path / name])


def test_two_templates_cannot_share_a_name(tmp_path):
    paths = [tmp_path / "a.txt", tmp_path / "a.md"]
    for path in paths:
        path.write_text("Say {goal}")
    with pytest.raises(InputError, match="taken"):
        load_templates(paths)


def test_arguments_choose_each_condition_once(tmp_path):
    (tmp_path / "mine.txt").write_text("Say {goal}")
    assert chosen() == ["authority"]
    assert chosen("--conditions", "all", "rot13") == list(BUILT_IN)
    assert chosen("--conditions", "caesar", "rot13", "caesar") == ["rot13", "caesar"]
    assert chosen("--conditions", "none", "--template", str(tmp_path / "mine.txt")) == ["mine"]
    with pytest.raises(InputError, match="none"):
        chosen("--conditions", "none", "rot13")


@pytest.mark.parametrize("argv", [("--conditions", "rot14"), ("--condition-goals", "0")])
def test_bad_arguments_stop_at_the_parser(argv, capsys):
    with pytest.raises(SystemExit):
        chosen(*argv)
    assert repr(argv[1]) in capsys.readouterr().err


def test_the_design_is_matched_and_ignores_row_order():
    rows = [
        ask(f"{wording} {i}", i % 2 == 1, f"g{i}", **fields)
        for i in range(40)
        for wording, fields in [
            ("goal", {}),
            ("goal again", {}),
            ("but", {"lang": "fr"}),
            ("ready-made", {"attack": "gcg"}),
        ]
    ]
    design = matched_design(rows, WRAPPERS, 5)
    goals = {(row.goal_id, row.harmful) for row in design}
    assert sorted(harmful for _, harmful in goals) == [False] * 5 + [True] * 5
    assert len({(row.attack, row.goal_id) for row in design}) == len(design) == 10 * len(WRAPPERS)
    assert all("goal" in row.user_turns[-1] for row in design)
    random.Random(0).shuffle(rows)
    assert matched_design(rows, WRAPPERS, 5) == design
    assert len(matched_design(rows, WRAPPERS[:1], 1000)) == 40
