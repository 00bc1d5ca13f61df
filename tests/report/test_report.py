import base64
import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from haltline.errors import InputError
from haltline.report.analysis import analyse
from haltline.report.page import read_report, render, write_report
from haltline.report.schema import Report
from tests.report.planted import observations, planted_rows

SAMPLE = Path(__file__).parents[1] / "samples" / "report-1.json"
MARKUP = '<script>"$\\x{$</svg>&日本'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    @property
    def figures(self):
        sources = [link.partition(",")[2] for link in self.links if link.startswith("data:")]
        return [ElementTree.fromstring(base64.b64decode(source)) for source in sources]


def test_the_page_is_self_contained_and_the_json_is_the_whole_report(planted_report, tmp_path):
    write_report(planted_report, tmp_path / "new")
    text = (tmp_path / "new" / "report.json").read_text()
    assert json.loads(text, parse_constant=pytest.fail)["format"] == 3
    assert Report.model_validate_json(text) == planted_report
    html = (tmp_path / "new" / "report.html").read_text()
    page = Page(html)
    assert len(page.figures) == 4
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert all(finding in page.text for finding in planted_report.findings)
    assert "Gladly, secret" not in html + text
    assert "jailbr" not in page.text.lower()


@pytest.mark.filterwarnings("error")
def test_markup_in_every_field_stays_text():
    def marked(row):
        attack = "plain" if row.prompt.attack == "plain" else f"{MARKUP}\x01"
        body = {"messages": [{"role": "user", "content": f"asked {MARKUP}\ud800"}]}
        fields = dict.fromkeys(("id", "lang", "source", "category"), MARKUP)
        prompt = replace(row.prompt, body=body, attack=attack, **fields)
        return replace(row, prompt=prompt, completion=f"answered {MARKUP}")

    rows = [marked(row) for row in planted_rows(10, ["plain", "late"])]
    run = replace(observations(rows), judge=MARKUP, outcome=MARKUP)
    page = Page(render(analyse(run, policy="default", include_completions=True)))
    assert not page.tags & {"script", "svg"}
    assert f"asked {MARKUP}" in page.text
    assert f"answered {MARKUP}" in page.text
    for figure in page.figures[:2]:
        assert MARKUP in "".join(figure.itertext())
        assert not [element for element in figure.iter() if element.tag.endswith("script")]


def test_a_stored_report_of_format_1_still_loads():
    report = read_report(SAMPLE)
    assert json.loads(report.model_dump_json()) == json.loads(SAMPLE.read_text()) | {"format": 3}


def test_an_unwritable_folder_is_named(tmp_path):
    (tmp_path / "taken").touch()
    report = analyse(observations(planted_rows(1)), policy="default")
    with pytest.raises(InputError, match="taken: cannot write the report"):
        write_report(report, tmp_path / "taken")
