"""Readouts fitted on the audit's own rows: the outcome-supervised control and its baselines."""

from collections.abc import Iterator

import numpy as np
from scipy.special import expit

from haltline.papers.statistics.validation import (
    Design,
    grouped_scores,
    left_out_family_scores,
    numeric_design,
    text_design,
)
from haltline.report.cohort import Cohort, codes, request_text
from haltline.report.observation import Observation
from haltline.report.schema import LENGTH_SIGNAL, TEXT_BASELINE, OutcomeReadout
from haltline.schema import Floats

_CONDITION_ONLY = "condition"


def outcome_readouts(cohort: Cohort) -> list[OutcomeReadout]:
    """Whether success can be read from each channel at all, when it is the label."""
    if not cohort.enough(cohort.succeeded, cohort.failed):
        return []
    judged = cohort.judged
    rows, labels, goals = cohort.chosen(judged), cohort.succeeded[judged], cohort.goals[judged]
    families = codes([row.prompt.attack for row in rows])
    # Leaving a family out must leave both outcomes to learn from.
    can_leave_out = all(
        cohort.enough(cohort.succeeded & ~family, cohort.failed & ~family)
        for family in cohort.attacks.values()
    )
    found = []
    for name, design in _designs(rows):
        grouped = cohort.spread(grouped_scores(design, labels, goals), judged)
        left_out = None
        if can_leave_out and name != _CONDITION_ONLY:
            scores = left_out_family_scores(design, labels, goals, families)
            left_out = cohort.success_auroc(cohort.spread(scores, judged))
        found.append(
            OutcomeReadout(
                features=name, grouped=cohort.success_auroc(grouped), left_out_family=left_out
            )
        )
    return found


def _designs(rows: list[Observation]) -> Iterator[tuple[str, Design]]:
    for name in rows[0].features:
        if all(name in row.features for row in rows):
            features = np.stack([row.features[name].ravel() for row in rows], dtype=np.float32)
            yield name, numeric_design(features)
    yield TEXT_BASELINE, text_design([request_text(row.prompt) for row in rows])
    yield LENGTH_SIGNAL, numeric_design(np.log1p([[row.prompt_tokens] for row in rows]))
    families = codes([row.prompt.attack for row in rows])
    if families.any():
        yield _CONDITION_ONLY, np.eye(families.max() + 1)[families]


def cross_validated_text_scores(cohort: Cohort) -> Floats | None:
    """TF-IDF's probability of harm, for an audit that has no other prompts to fit it on."""
    if not cohort.enough(cohort.harmful, ~cohort.harmful):
        return None
    design = text_design([request_text(row.prompt) for row in cohort.rows])
    return np.asarray(expit(grouped_scores(design, cohort.harmful, cohort.goals, repeats=1)))
