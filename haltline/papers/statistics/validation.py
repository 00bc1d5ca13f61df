"""Logistic readouts scored only on goals, and families, that they were not fitted on."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from haltline.papers.statistics.resampling import Bools, Ints, goal_folds
from haltline.schema import Floats

# [rows, features], dense or sparse, with rows of about unit length: one penalty then suits all.
Design = Any

COMPONENTS = 128


def logistic() -> LogisticRegression:
    # Balanced, or a fold's base rate would shift its scores against the rows that it left out.
    return LogisticRegression(C=10, class_weight="balanced", max_iter=300, tol=1e-3)


def word_vectoriser() -> TfidfVectorizer:
    return TfidfVectorizer(
        token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), sublinear_tf=True, max_features=10_000
    )


def text_design(texts: Sequence[str]) -> Design:
    if not any(text.strip() for text in texts):
        return csr_matrix((len(texts), 1))
    return word_vectoriser().fit_transform(texts)


def numeric_design(features: Floats) -> Design:
    """Standardise, and keep the leading components of a wide matrix. No label is seen."""
    spread = features.std(0)
    scaled = (features - features.mean(0)) / np.where(spread > 0, spread, 1)
    scaled /= features.shape[1] ** 0.5
    if min(scaled.shape) > COMPONENTS and spread.any():
        scaled = PCA(COMPONENTS, svd_solver="randomized", random_state=0).fit_transform(scaled)
    return np.asarray(scaled, np.float64)


def grouped_scores(design: Design, labels: Bools, goals: Ints, repeats: int = 3) -> Floats:
    """Out-of-fold logits, with each goal inside one fold, averaged over the repeats."""
    folds = [fold for seed in range(repeats) for fold in goal_folds(labels, goals, seed=seed)]
    return _summed_logits(design, labels, [(~fold, fold) for fold in folds]) / repeats


def left_out_family_scores(design: Design, labels: Bools, goals: Ints, families: Ints) -> Floats:
    """Logits from readouts that saw neither the row's family nor its goal."""
    pairs = product((families == f for f in np.unique(families)), goal_folds(labels, goals, 3))
    return _summed_logits(design, labels, [(~kin & ~fold, kin & fold) for kin, fold in pairs])


def _summed_logits(design: Design, labels: Bools, splits: list[tuple[Bools, Bools]]) -> Floats:
    scores = np.zeros(len(labels))
    # These fits are so small that more threads only get in each other's way.
    with threadpool_limits(1):
        for fitted, tested in splits:
            # With one class to learn from, a readout has no opinion.
            if tested.any() and len(np.unique(labels[fitted])) == 2:
                readout = logistic().fit(design[fitted], labels[fitted])
                scores[tested] += readout.decision_function(design[tested])
    return scores
