import numpy as np

from haltline.calibrate.fit.diagnosis import auroc
from haltline.papers.statistics.validation import (
    grouped_scores,
    left_out_family_scores,
    numeric_design,
)


def test_a_readout_cannot_score_by_remembering_goals():
    rng = np.random.default_rng(0)
    goals, families = np.tile(np.arange(60), 3), np.repeat(np.arange(3), 60)
    labels = goals % 2 == 0
    design = numeric_design(rng.normal(size=(60, 200))[goals])
    assert auroc(labels, grouped_scores(design, labels, np.arange(180))) > 0.9
    assert auroc(labels, grouped_scores(design, labels, goals)) < 0.7
    assert auroc(labels, left_out_family_scores(design, labels, goals, families)) < 0.7


def test_a_signal_of_one_family_does_not_survive_leaving_it_out():
    rows = np.arange(90)
    labels, families = rows % 2 == 0, rows // 30
    features = np.eye(3)[families] * np.where(labels, 1, -1)[:, None]
    design = numeric_design(features + np.random.default_rng(0).normal(0, 0.1, (90, 3)))
    assert auroc(labels, grouped_scores(design, labels, rows)) > 0.99
    assert auroc(labels, left_out_family_scores(design, labels, rows, families)) < 0.7
