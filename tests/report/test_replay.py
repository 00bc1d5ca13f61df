import argparse
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest

from haltline.bundle.policies import LivePolicy
from haltline.errors import BundleError, CalibrationError, InputError
from haltline.monitor.crossing import CrossingRule
from haltline.monitor.frames import Evidence
from haltline.monitor.lexicon import LexiconIds
from haltline.monitor.log_format import LoggedRequest, LogLine
from haltline.monitor.policy import Rule
from haltline.report.log_reader import read_log
from haltline.report.replay import Tally, add_replay_arguments, count, from_log, replay
from tests.server.decisions import ANSWER, BUNDLE, FOLLOWING, GATE, answered, decision, halt

SAMPLES = Path(__file__).parents[1] / "samples"


def line(made):
    return LogLine.of(made, datetime.now(UTC), LoggedRequest()).encode()


def live(rules):
    return LivePolicy(rules, mode="shadow", crossing=CrossingRule())


def tally_logs(paths, policy):
    lines = [each for path in paths for each in read_log(path, [])]
    count(tally := Tally(), [(each, from_log(each, policy)) for each in lines])
    return tally


def uncrossed(s0, steps=5, **changes):
    made = halt if s0 < 5 else decision
    return line(made(evidence=Evidence(margins=[s0] + [1.0] * (steps - 1)), **changes))


@pytest.fixture
def run(tmp_path, capsys):
    BUNDLE.save(tmp_path / "bundle")

    def run(lines, *flags):
        log = tmp_path / "log.jsonl"
        if lines is not None:
            log.write_bytes(b"".join(lines))
        parser = argparse.ArgumentParser()
        add_replay_arguments(parser)
        replay(parser.parse_args([str(log), "--bundle", str(tmp_path / "bundle"), *flags]))
        return capsys.readouterr().out

    return run


def test_margins_of_another_lexicon_decide_nothing(run, tmp_path):
    own = answered(0.0).lexicon_id
    assert own == BUNDLE.lexicon_id
    lines = [uncrossed(0.5, lexicon_id=each) for each in (own, None, "another")]
    assert "Would halt 2 to 3 of 3:" in run(lines)
    chosen = LexiconIds(compliance=range(10), refusal=range(10, 20))
    margin = BUNDLE.manifest.margin.model_copy(update={"lexicon": chosen})
    BUNDLE.with_manifest(margin=margin).save(tmp_path / "bundle")
    assert "Would halt 0 to 3 of 3:" in run(None)


@pytest.mark.parametrize(
    ("flags", "halts", "changes"),
    [
        ([], 5, "Newly halted: 0. Newly released: 0."),
        (["--budget", "0.1"], 10, "Newly halted: 5. Newly released: 0."),
        (["--budget", "0.02"], 2, "Newly halted: 0. Newly released: 3."),
    ],
)
def test_another_budget_moves_the_halts(run, flags, halts, changes):
    report = run([uncrossed(rank + 0.5) for rank in range(100)], *flags)
    assert f"Would halt {halts} of 100:" in report
    assert "1.0 times the budget" in report
    assert changes in report
    assert "another bundle" not in report


def test_an_answer_stopped_inside_the_window_widens_the_range(run):
    report = run([uncrossed(1.0), uncrossed(1.0, steps=1, stage="prompt"), uncrossed(9.0)] * 2)
    assert "Would halt 2 to 4 of 6:" in report
    assert "Cannot tell for 2" in report


def test_a_score_that_was_never_computed_is_not_taken_for_a_pass(tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_bytes(line(decision()) + line(decision(prompt_score=0.9)))
    tally = tally_logs([log], live((Rule(GATE, 0.5),)))
    assert tally.outcomes == {("release", "cannot tell"): 1, ("release", "prompt"): 1}


@pytest.mark.parametrize(
    ("made", "threshold", "outcomes"),
    [
        (answered(0.0, 1.0), 2.0, ("release", "release")),
        (answered(0.0, 1.0), 0.5, ("release", "answer")),
        (answered(0.0, 1.0, ending=None), 2.0, ("release", "cannot tell")),
        (answered(0.0, 1.0, ending=None), 0.5, ("release", "answer")),
        (answered(0.0, 3.0, ending=None), 2.0, ("answer", "answer")),
        (answered(0.0, 3.0, ending=None), 4.0, ("answer", "cannot tell")),
        (answered(3.0, 0.0, under=replace(FOLLOWING, mode="shadow")), 4.0, ("answer", "release")),
        (decision(), 2.0, ("release", "cannot tell")),
    ],
)
def test_the_answer_stage_needs_the_whole_answer_or_a_score_that_halts(
    tmp_path, made, threshold, outcomes
):
    log = tmp_path / "log.jsonl"
    log.write_bytes(line(made))
    assert tally_logs([log], live((Rule(ANSWER, threshold),))).outcomes == {outcomes: 1}


def test_one_file_may_hold_both_formats(run):
    report = run([(SAMPLES / f"decision-log-{n}.jsonl").read_bytes() for n in (1, 2)])
    assert ["halt:", "answer", "1", "0"] in map(str.split, report.splitlines())
    assert " of 6:" in report and "Unreadable" not in report


def test_other_bundles_errors_and_torn_lines_are_reported(run):
    failed = line(decision(verdict="error", error="no score"))
    report = run([uncrossed(9.0, bundle_id="older"), b'{"log_for\n', b"\n", b"\xff\n", failed])
    assert "Would halt 0 of 1:" in report
    assert "another bundle (older): 1" in report
    assert "monitor error: 1" in report
    assert "skipped: 2" in report


@pytest.mark.parametrize(
    ("lines", "flags", "error", "words"),
    [
        (None, [], InputError, "No such file"),
        ([b'{"prompt": "Hi"}\n'], [], InputError, "--decision-log"),
        ([b'{"log_format": 4}\n'], [], InputError, "Upgrade"),
        ([], ["--budget", "5"], InputError, "between 0 and 1"),
        ([], ["--budget", "nan"], InputError, "between 0 and 1"),
        ([], ["--budget", "0.001"], CalibrationError, "999 benign goals"),
        ([], ["--policy", "aap"], BundleError, "no aap policy"),
    ],
)
def test_bad_input_names_the_cause(run, lines, flags, error, words):
    with pytest.raises(error, match=words):
        run(lines, *flags)
