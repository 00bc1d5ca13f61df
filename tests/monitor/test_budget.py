import math

import numpy as np
import pytest

from haltline.errors import CalibrationError
from haltline.monitor.anchors import Anchors
from haltline.monitor.budget import Allocation, StageScale, goals_needed

ALLOCATION = Allocation(
    stages={
        "fused": StageScale(share=0.5, origin=1, spread=2),
        "prompt": StageScale(share=0.3, origin=1.5),
        "margin": StageScale(share=0.2, origin=0.5, spread=0.5),
    },
)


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
    one_stage, usual = (
        Allocation(stages={"fused": StageScale(share=1)}, near_line_factor=1),
        list(range(99)),
    )
    assert one_stage.thresholds(usual, 0.05).fused == pytest.approx(94)
    assert one_stage.thresholds(usual, 0.05, [0] * 200).fused == pytest.approx(94)
    assert one_stage.thresholds(usual, 0.05, [500] * 20).fused == pytest.approx(500)


def test_goals_near_the_line_may_have_a_multiple_of_the_budget():
    allocation = Allocation(stages={"fused": StageScale(share=1)}, near_line_factor=5)
    usual, hard = list(range(99)), list(range(100, 199))
    assert allocation.thresholds(usual, 0.01, hard).fused == pytest.approx(194)
    assert allocation.thresholds(usual, 0.01, hard[:3]).fused == pytest.approx(102)
    assert allocation.thresholds(usual, 0.01, [0] * 99).fused == pytest.approx(98)
    assert allocation.thresholds(usual, 0.5, hard).fused == pytest.approx(49)


@pytest.mark.parametrize("budget", [0.01, 0.05])
def test_long_answers_raise_their_own_stages_threshold_until_they_are_within_their_limit(budget):
    random = np.random.default_rng(0)
    stages = {"fused": StageScale(share=0.5), "answer": StageScale(share=0.5)}
    allocation, usual = Allocation(stages=stages), random.random(300).tolist()
    plain, halted = allocation.thresholds(usual, budget), []
    for _ in range(200):
        long = {"answer": random.exponential(1, 200).tolist()}
        found = allocation.thresholds(usual, budget, long_answers=long)
        assert found.fused == plain.fused
        # Four stretches make a long answer.
        halted.append(1 - (1 - math.exp(-found.heads["answer"])) ** 4)
    assert np.median(halted) == pytest.approx(2 * budget, rel=0.25)
    assert allocation.thresholds(usual, budget, long_answers={"answer": [-9.0, -8.9]}) == plain
