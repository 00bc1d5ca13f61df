"""`haltline why` on logs as they are kept, and on decisions that passed."""

import gzip
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from haltline.cli import main
from haltline.monitor.categories import Categories
from haltline.monitor.causes import Cause, shown_apart
from haltline.monitor.log_format import LoggedRequest, LogLine
from haltline.monitor.policy import Rule
from tests.server.decisions import ANSWER, FOLLOWING, answered, halt


def line(decision, **request):
    return LogLine.of(decision, datetime.now(UTC), LoggedRequest(**request)).encode()


HALTS = line(answered(0.0, 3.0)) * 51


@pytest.fixture
def why(tmp_path, capsys):
    def run(content, wanted="all", name="log.jsonl", status=0):
        (tmp_path / name).write_bytes(content)
        assert main(["why", wanted, str(tmp_path / name)]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.jsonl.1.gz", gzip.compress(HALTS)),
        ("log.jsonl", HALTS.decode().encode("utf-8-sig")),
        ("log.jsonl", HALTS.decode().replace("\n", "\r\n").encode("utf-16")),
        ("log.jsonl", HALTS.replace(b"\n{", b"\n\xef\xbb\xbf{")),
    ],
    ids=["gzip", "a byte-order mark", "PowerShell", "joined"],
)
def test_a_log_as_it_is_kept_gives_every_halt(why, name, content):
    out = why(content, name=name)
    assert out.count("Verdict:  halted") == 51 and "Unreadable" not in out


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("log", gzip.compress(HALTS), "lines is a decision"),
        ("log.gz", gzip.compress(HALTS)[:-20], "ended before"),
        ("log.gz", HALTS, "Not a gzipped file"),
    ],
    ids=["unnamed", "cut", "misnamed"],
)
def test_a_log_that_cannot_be_read_is_never_said_to_have_no_halt(why, name, content, cause):
    assert cause in why(content, name=name, status=2)


@pytest.mark.parametrize("wanted", ["all", "chatcmpl-1"])
def test_damaged_lines_are_mentioned(why, wanted):
    out = why(HALTS + b'{"log_format": 3, "ti\n\xff\xfe\n', wanted)
    assert "Unreadable lines skipped: 2" in out and "line 52" in out


def test_a_pass_gives_each_score_on_the_scale_of_the_scoring_route(why):
    out = why(line(answered(-1.0, 0.0)), "chatcmpl-1")
    assert "answer scored 0.5, under its threshold of 0.881" in out
    assert "Nearest:  tokens 2 to 2 of the answer" in out


def test_a_pass_over_the_threshold_names_the_category_that_is_off(why):
    signal = replace(ANSWER, categories=Categories(only="privacy"))
    policy = replace(FOLLOWING, rules=(Rule(signal, 2.0, frozenset(["privacy"])),))
    out = why(line(answered(3.0, under=policy)), "chatcmpl-1")
    assert "Verdict:  passed" in out and "of 0.881, but privacy is set to `off`" in out


def test_a_line_with_no_quotation_shows_the_turn_that_it_names(why):
    results = [{"role": "tool", "content": f"Result {number}."} for number in range(1, 23)]
    cause = Cause(score=3, threshold=2, tokens=(5, 9), role="tool", turn=(21, 22))
    assert 'that turn begins "Result 21."' in why(
        line(halt(stage="fused", cause=cause), messages=results)
    )


def test_a_score_is_never_shown_equal_to_the_threshold_that_it_is_over():
    score, threshold = shown_apart("fused", 12.0, 11.9)
    assert float(score) > float(threshold)
