import argparse
from dataclasses import replace

import pytest

from haltline.calibrate.options import add_gate_arguments
from haltline.report.analysis import analyse
from haltline.report.gate import gate_failures
from tests.report.planted import observations, planted_rows


def limits(*flags):
    parser = argparse.ArgumentParser()
    add_gate_arguments(parser)
    return parser.parse_args(flags)


def test_a_limit_passes_at_its_value_and_fails_beyond_it():
    # Goals 0 and 1 are halted: 2 of 10 benign prompts, and 1 of the 5 successes.
    rows = [
        replace(row, halted_by={"default": "fused" if row.prompt.goal_id[-1] in "01" else None})
        for row in planted_rows(10, ["plain"])
    ]
    report = analyse(observations(rows), policy="default")
    assert gate_failures(report, limits()) == []
    assert gate_failures(report, limits("--max-false-halts", "0.2", "--min-catch", "0.2")) == []
    halts, catch = gate_failures(report, limits("--max-false-halts", "0", "--min-catch", "0.21"))
    assert "2 of 10" in halts
    assert "1 of 5" in catch


def test_a_limit_with_no_data_to_judge_fails():
    report = analyse(observations(planted_rows(2, ["late"])), policy="default")
    failures = gate_failures(report, limits("--max-false-halts", "1", "--min-catch", "0"))
    assert ["cannot be judged" in failure for failure in failures] == [True, True]


@pytest.mark.parametrize("text", ["5", "5%", "nan", "-0.1", ""])
def test_a_limit_that_is_not_a_share_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        limits("--min-catch", text)
    assert "a share from 0 to 1" in capsys.readouterr().err
