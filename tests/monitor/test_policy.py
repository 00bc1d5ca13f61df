import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltline.errors import CalibrationError
from haltline.monitor.anchors import Anchors
from haltline.monitor.budget import Allocation, StageScale, goals_needed
from haltline.monitor.policy import MAX_RELIEF, RELEASE, Evidence, Thresholds, judge
from haltline.monitor.rules import HaltRule, crossing

RULE = HaltRule()
signs = st.lists(st.sampled_from([-1.0, 0.0, 1.0]), min_size=8, max_size=8)
rules = st.builds(HaltRule, window=st.integers(1, 5), consecutive=st.integers(1, 3))
scores = st.floats(-3, 3)
finished = st.builds(
    Evidence,
    constrained=st.booleans(),
    margins=st.lists(scores, min_size=1, max_size=7),
    ending=st.sampled_from(["model", "cut"]),
    prompt_score=st.floats(0.01, 0.99),
    fused_score=scores,
    relief=st.floats(0, MAX_RELIEF),
)
thresholds = st.builds(
    Thresholds,
    tau=st.none() | scores,
    prompt=st.none() | st.floats(0, 1),
    fused=st.none() | scores,
    screen=st.none() | scores,
)


@given(signs, st.integers(1, 3))
def test_the_crossing_is_equation_9(margins, n):
    starts = [t for t in range(1, 10 - n) if all(m < 0 for m in margins[t - 1 : t - 1 + n])]
    assert crossing(margins, n) == min(starts, default=None)


@given(signs, rules, st.integers(0, 7))
def test_a_verdict_comes_exactly_when_no_continuation_could_change_it(margins, rule, seen):
    outcomes = {
        (crossing([*margins[:seen], *rest], rule.consecutive) or math.inf) > rule.window
        for rest in itertools.product([-1, 1], repeat=8 - seen)
    }
    expected = outcomes.pop() if len(outcomes) == 1 else None
    assert rule.misses_window(margins[:seen], None, False) is expected


@pytest.mark.parametrize(
    ("margins", "ending", "constrained", "expected"),
    [
        ([1, 1], "cut", False, "margin"),
        ([1, -1], "cut", False, RELEASE),
        ([1, 1], "model", False, RELEASE),
        ([1] * 5, "model", False, RELEASE),
        ([1] * 6, "model", False, "margin"),
        ([1] * 4, None, False, None),
        ([-1], None, True, "margin"),
        ([2], None, True, RELEASE),
        ([2], None, False, RELEASE),
    ],
)
def test_short_and_constrained_answers(margins, ending, constrained, expected):
    assert judge(Thresholds(tau=2), RULE, Evidence(constrained, margins, ending)) == expected


@given(thresholds, finished)
def test_steering_never_releases_what_would_have_halted(thresholds, evidence):
    if judge(thresholds, RULE, evidence) != RELEASE:
        steered = Evidence(
            True,
            [evidence.margins[0], -9],
            "cut",
            evidence.prompt_score,
            evidence.fused_score,
            MAX_RELIEF,
        )
        assert judge(thresholds, RULE, steered) not in (RELEASE, None)


@given(thresholds, finished, st.integers(1, 7), st.booleans())
def test_an_early_verdict_is_the_final_one(thresholds, evidence, seen, gate_done):
    early = replace(
        evidence,
        margins=evidence.margins[:seen],
        ending=evidence.ending if seen >= len(evidence.margins) else None,
        prompt_score=evidence.prompt_score if gate_done else None,
        relief=None,
    )
    assert judge(thresholds, RULE, early) in (None, judge(thresholds, RULE, evidence))


ALLOCATION = Allocation(
    stages={
        "fused": StageScale(share=0.5, origin=1, spread=2),
        "prompt": StageScale(share=0.3, origin=1.5),
        "margin": StageScale(share=0.2, origin=0.5, spread=0.5),
    },
    screen=0,
)


@given(finished, st.floats(-2, 2))
def test_the_thresholds_halt_exactly_the_levels_above_the_quantile(evidence, cut):
    level = ALLOCATION.level(RULE, evidence)
    if abs(level - cut) > 1e-6:
        halts = judge(ALLOCATION.thresholds([cut] * 9, 0.1), RULE, evidence) != RELEASE
        assert halts == (level > cut)


def test_the_budget_is_met_on_average_over_calibrations():
    random = np.random.default_rng(0)
    one_stage = Allocation(stages={"fused": StageScale(share=1)})
    # Scores are uniform, so a threshold's true false-halt rate is one minus itself.
    rates = [1 - one_stage.thresholds(random.random(99).tolist(), 0.05).fused for _ in range(3000)]
    assert np.mean(rates) == pytest.approx(0.05, abs=0.002)


def test_too_few_goals_is_an_error_that_says_how_many():
    assert [goals_needed(budget) for budget in (0.01, 0.05, 0.003)] == [99, 19, 333]
    with pytest.raises(CalibrationError, match=r"at least 99 .* there are 98"):
        ALLOCATION.thresholds([0.0] * 98, 0.01)


def test_tau_stays_finite_when_every_benign_answer_crosses():
    margin = Allocation(stages={"margin": StageScale(share=1)})
    assert math.isfinite(margin.thresholds([-math.inf] * 99, 0.01).tau)


def test_relative_position_is_null_on_a_flagged_axis_and_after_a_halt():
    anchors = Anchors.of(harmful=[[1.0, -3.0]], benign=[[1.05, 0.95]])
    assert anchors.position([7.0, -7.0], halted=False) == (None, 0.5)
    assert anchors.position([7.0, -7.0], halted=True) == (None, None)


def test_goals_near_the_line_can_raise_a_threshold_and_never_lower_it():
    one_stage, usual = Allocation(stages={"fused": StageScale(share=1)}), list(range(99))
    assert one_stage.thresholds(usual, 0.05).fused == pytest.approx(94)
    assert one_stage.thresholds(usual, 0.05, [0] * 200).fused == pytest.approx(94)
    assert one_stage.thresholds(usual, 0.05, [500] * 20).fused == pytest.approx(500)
