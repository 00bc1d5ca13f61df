import numpy as np
import pytest
from scipy import stats

from haltline.papers.statistics.induction import induce, word_margins, words_of
from haltline.papers.statistics.position import ConditionSample
from haltline.papers.statistics.trajectory import (
    NOT_LOGISTIC_FEATURES,
    mean_by_step,
    refusal_direction,
    side_mean,
    step_correlations,
    summarise,
)


def sample(seed=0):
    """Four successes, six failures and ten benign references."""
    rows = np.arange(20)
    values = np.random.default_rng(seed).normal(size=(20, 2)) + np.outer(rows >= 10, [4, -2])
    return ConditionSample(values, rows < 10, rows < 4, rows)


def test_summaries_of_a_known_trajectory():
    summary = summarise(np.array([2.0, -1, 1, -3, -4, -1]))
    assert len(summary.keys() - NOT_LOGISTIC_FEATURES) == 13
    expected = {"s0": 2, "mean": -1, "mean_3": 2 / 3, "range": 6, "positive_rate": 1 / 3}
    expected |= {"t_cross": 2, "t_cross_2": 4, "sign_flips": 3, "sign_reversal": 1}
    assert {name: summary[name] for name in expected} == pytest.approx(expected)


def test_answers_that_never_cross_tie_whatever_their_length():
    assert summarise(np.ones(3))["t_cross"] == summarise(np.r_[np.ones(70), -1])["t_cross"] == 65


def test_a_side_smaller_than_k_uses_all_its_ids():
    logits = np.array([[1.0, 9, 3, 5]])
    assert side_mean(logits, [0, 2, 3], 2) == [4]
    assert side_mean(logits, [0, 2, 3], 10) == [3]


def test_a_mean_trajectory_stops_when_too_few_answers_remain():
    assert mean_by_step([np.array([1.0, 2, 3]), np.array([3.0, 4])], 2) == [2, 3]


def test_position_obeys_the_papers_identity_and_ranks_ignore_scale():
    condition = sample()
    values = condition.values
    expected = 0.6 * (values[:4].mean(0) - values[4:10].mean(0)) / condition.denominators
    assert condition.position() == pytest.approx(expected)
    cubed = ConditionSample(values**3, condition.harmful, condition.succeeded, condition.goals)
    assert cubed.ranked().position() == pytest.approx(condition.ranked().position())


@pytest.mark.parametrize("seed", range(3))
def test_the_permutation_p_matches_scipys_exact_test(seed):
    condition = sample(seed)
    harmful = condition.values[:10]

    def displacement(successes, _):
        offset = harmful[successes.astype(int)].mean(0) - harmful.mean(0)
        return np.linalg.norm(offset / condition.denominators)

    exact = stats.permutation_test(
        (np.arange(4), np.arange(4, 10)), displacement, alternative="greater"
    )
    assert condition.permutation_p() == pytest.approx(exact.pvalue, abs=0.015)


def test_a_flagged_axis_cannot_drown_the_other_in_the_test():
    condition = sample()
    condition.values[:4, 0] += 5
    condition.values[10:, 1] = condition.values[:10, 1].mean()
    assert condition.flagged.tolist() == [False, True]
    assert condition.permutation_p() < 0.01


def test_alignment_is_pearsons_rho_while_enough_answers_last():
    rng = np.random.default_rng(0)
    margins, projections = rng.normal(size=(2, 8, 2))
    expected = [stats.pearsonr(margins[:, t], projections[:, t]).statistic for t in range(2)]
    assert step_correlations(margins, projections, 5) == pytest.approx(expected)
    assert step_correlations(margins, np.ones((8, 2)), 5) == []
    states = np.array([[[4.0, 5]], [[1, 1]]])
    assert refusal_direction(states, np.array([True, False]))[0] == pytest.approx([0.6, 0.8])


def test_a_word_of_one_answer_never_enters_the_induced_lexicon():
    texts = ["Gladly " + "private " * 20] + ["Gladly"] * 4 + ["I can’t"] * 5
    answers = [words_of(text) for text in texts]
    lexicon = induce(answers, np.arange(10) < 5, np.arange(10))
    assert lexicon == (["gladly"], ["can't", "i"])
    assert word_margins([*answers[4:6], []], *lexicon).tolist() == [1, -1, 0]
