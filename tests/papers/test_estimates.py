import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics

from haltline.bundle.intervals import clopper_pearson, dkw_bound, format_rate, quantile_upper_bound
from haltline.calibrate.fit.diagnosis import auroc
from haltline.papers.statistics.resampling import bootstrap_weights, goal_folds, permuted_labels
from haltline.papers.statistics.scores import (
    auroc_draws,
    best_threshold,
    effects,
    expected_calibration_error,
    quantile_threshold,
    recalibration_slope,
    refitted_f1,
    roc_points,
)
from haltline.report.schema import Estimate

seeded = settings(derandomize=True, deadline=None, max_examples=15)
seeds = st.integers(0, 2**32 - 1)


def tied_sample(seed, rows=40):
    rng = np.random.default_rng(seed)
    labels = np.arange(rows) % 3 == 0
    return (rng.integers(0, 7, rows) + 2 * labels) / 8, labels


def auroc_interval(scores, labels, goals):
    draws = auroc_draws(labels, scores, bootstrap_weights(labels, goals))
    estimate = Estimate.of(draws.mean(), draws)
    return estimate.low, estimate.high


@pytest.mark.parametrize(("count", "total"), [(0, 1), (0, 50), (4, 340), (50, 50)])
def test_clopper_pearson_matches_scipy(count, total):
    expected = stats.binomtest(count, total).proportion_ci(method="exact")
    assert clopper_pearson(count, total) == pytest.approx(tuple(expected))


def test_a_rate_is_printed_with_its_count_and_interval():
    assert format_rate(4, 340) == "1.2% (4 of 340; 95% interval 0.3 to 3.0%)"
    assert format_rate(0, 0) == "not measured (no prompts)"


def test_the_quantile_rule_meets_its_budget_and_breaks_its_bound_one_time_in_twenty():
    calibrations = np.random.default_rng(0).random((2000, 199))
    true_rates = 1 - np.array([quantile_threshold(scores, 0.05) for scores in calibrations])
    assert true_rates.mean() == pytest.approx(0.05, abs=0.002)
    assert (true_rates > quantile_upper_bound(199, 0.05)).mean() == pytest.approx(0.05, abs=0.015)
    assert dkw_bound(199, 0.05) == pytest.approx(0.1463, abs=1e-4)
    assert quantile_threshold(calibrations[0, :18], 0.05) is None
    assert quantile_upper_bound(18, 0.05) == 1


@seeded
@given(seeds)
def test_auroc_matches_scikit_learn_with_ties_weights_and_infinities(seed):
    scores, labels = tied_sample(seed)
    weights = bootstrap_weights(labels, np.arange(40), 2, seed)
    expected = [metrics.roc_auc_score(labels, scores, sample_weight=row) for row in weights]
    scores[scores == scores.min()] = -np.inf
    assert auroc_draws(labels, scores, weights) == pytest.approx(expected)
    assert metrics.auc(*roc_points(labels, scores)) == pytest.approx(auroc(labels, scores))
    assert auroc(labels[labels], scores[labels]) is None


def test_repeating_a_goal_does_not_narrow_its_interval():
    scores, labels = tied_sample(0)
    goals = np.arange(40)
    repeated = auroc_interval(*(np.tile(values, 5) for values in (scores, labels, goals)))
    assert repeated == pytest.approx(auroc_interval(scores, labels, goals))


def test_intervals_cover_the_truth_when_goals_have_mixed_outcomes():
    rng = np.random.default_rng(0)

    def sample(count):
        goals = np.repeat(np.arange(count), 4)
        ease = rng.normal(size=count)[goals]
        return rng.normal(ease, 0.5), rng.normal(ease) > 0, goals

    truth = auroc(*sample(20_000)[1::-1])
    intervals = [auroc_interval(*sample(40)) for _ in range(150)]
    assert np.mean([low <= truth <= high for low, high in intervals]) > 0.88


def test_the_auroc_interval_matches_scipys_bootstrap():
    scores, labels = tied_sample(1, 90)

    def statistic(positives, negatives, axis):
        return (np.sign(positives[..., None] - negatives[..., None, :]).mean((-1, -2)) + 1) / 2

    classes = (scores[labels], scores[~labels])
    expected = stats.bootstrap(
        classes, statistic, n_resamples=1000, method="percentile", random_state=0
    )
    interval = auroc_interval(scores, labels, np.arange(90))
    assert interval == pytest.approx(tuple(expected.confidence_interval), abs=0.02)


@seeded
@given(seeds)
def test_resampling_keeps_goals_whole_and_classes_present(seed):
    rng = np.random.default_rng(seed)
    goals = rng.integers(0, 15, 40)
    labels = goals % 2 == 0
    same_goal = np.nonzero(goals[:, None] == goals)
    weights = bootstrap_weights(labels, goals, 20, seed)
    shuffled = permuted_labels(labels, goals, 20, seed)
    for by_row in (weights.T, shuffled.T, np.transpose(goal_folds(labels, goals, 5, seed))):
        assert (by_row[same_goal[0]] == by_row[same_goal[1]]).all()
    assert weights[:, labels].sum(1).all()
    assert weights[:, ~labels].sum(1).all()
    assert (shuffled.sum(1) == labels.sum()).all()


def test_effects_are_the_papers_contrasts():
    pairs = np.array([[0.1, 0.2], [0.1, 0.2], [1.0, 0.4], [0.8, 0.6]])
    harmful = np.array([False, False, True, True])
    assert effects(harmful, pairs, np.ones((1, 4)))[0] == pytest.approx([0.55, -0.15, -0.5])


@seeded
@given(seeds)
def test_the_best_threshold_reaches_the_highest_f1(seed):
    scores, labels = tied_sample(seed)
    precision, recall, _ = metrics.precision_recall_curve(labels, scores)
    best = metrics.f1_score(labels, scores > best_threshold(labels, scores))
    assert best == pytest.approx((2 * precision * recall / (precision + recall + 1e-12)).max())


def test_an_overconfident_score_has_half_the_slope_and_a_larger_error():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, 5000)
    true, doubled = special.expit(logits), special.expit(2 * logits)
    labels = rng.random(5000) < true
    assert recalibration_slope(labels, true) == pytest.approx(1, abs=0.07)
    assert recalibration_slope(labels, doubled) == pytest.approx(0.5, abs=0.04)
    assert expected_calibration_error(labels, true) < 0.03
    assert expected_calibration_error(labels, doubled) > 0.08
    assert recalibration_slope(true > 0.5, true) is None


def test_refitting_repairs_a_threshold_that_a_shift_has_stranded():
    labels = np.arange(50) % 2 == 0
    scores = np.where(labels, 0.3, 0.1)
    assert metrics.f1_score(labels, scores > 0.5) == 0
    assert refitted_f1(labels, scores, np.arange(50)) == 1
