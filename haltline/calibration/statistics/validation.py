"""Logistic readouts scored only on goals, and families, that they were not fitted on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from haltline.calibration.statistics.resampling import Bools, Ints, goal_folds
from haltline.schema import Floats

# [rows, features], dense or sparse, with rows of about unit length: one penalty then suits all.
Design = Any

FOLDS = 5
REPEATS = 3
FAMILY_FOLDS = 3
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


def grouped_scores(design: Design, labels: Bools, goals: Ints, repeats: int = REPEATS) -> Floats:
    """Out-of-fold logits, with each goal inside one fold, averaged over the repeats."""
    scores = np.zeros(len(labels))
    # These fits are so small that more threads only get in each other's way.
    with threadpool_limits(1):
        for repeat in range(repeats):
            folds = goal_folds(labels, goals, FOLDS, repeat)
            for fold in np.unique(folds):
                scores[folds == fold] += _predict(design, labels, folds != fold, folds == fold)
    return scores / repeats


def left_out_family_scores(design: Design, labels: Bools, goals: Ints, families: Ints) -> Floats:
    """Logits from readouts that saw neither the row's family nor its goal."""
    scores = np.zeros(len(labels))
    folds = goal_folds(labels, goals, FAMILY_FOLDS)
    with threadpool_limits(1):
        for family, fold in np.unique(np.c_[families, folds], axis=0):
            tested = (families == family) & (folds == fold)
            scores[tested] = _predict(
                design, labels, (families != family) & (folds != fold), tested
            )
    return scores


def _predict(design: Design, labels: Bools, fitted: Bools, tested: Bools) -> Floats:
    if len(np.unique(labels[fitted])) < 2:
        # With one class to learn from, a readout has no opinion.
        return np.zeros(np.count_nonzero(tested))
    readout = logistic().fit(design[fitted], labels[fitted])
    return np.asarray(readout.decision_function(design[tested]))
