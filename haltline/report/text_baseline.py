"""A guard that reads only the words of a request, held to the same budget as the policies."""

from collections.abc import Sequence

import numpy as np
from sklearn.pipeline import make_pipeline

from haltline.data.rows import PLAIN, Row, content_hash
from haltline.errors import CalibrationError
from haltline.monitor.budget import goals_needed
from haltline.papers.statistics.scores import quantile_threshold
from haltline.papers.statistics.validation import logistic, word_vectoriser
from haltline.report.cohort import request_text
from haltline.report.schema import MIN_GOALS, TextBaseline
from haltline.schema import Floats

_HELD_OUT_SHARE = 0.3


def score_with_text_baseline(
    baseline_prompts: Sequence[Row], audited: Sequence[Row], budget: float
) -> tuple[Floats, TextBaseline]:
    """Fit and threshold on goals outside the audit; give the audited prompts' probabilities."""
    usable = _outside(baseline_prompts, audited)
    plain_benign = {p.goal_id: p for p in usable if not p.harmful and p.attack == PLAIN}
    order = sorted(plain_benign, key=lambda goal: content_hash(["text baseline", goal]))
    needed = goals_needed(budget)
    held_out = set(order[: max(needed, round(_HELD_OUT_SHARE * len(order)))])
    fitted = [p for p in usable if p.goal_id not in held_out and request_text(p).strip()]
    harmful_goals = len({p.goal_id for p in fitted if p.harmful})
    fewest_goals = min(harmful_goals, len({p.goal_id for p in fitted if not p.harmful}))
    if fewest_goals < MIN_GOALS or len(held_out) < needed:
        raise CalibrationError(
            f"At a budget of {budget:g}, the text baseline needs {needed + MIN_GOALS} plain benign "
            f"goals and {MIN_GOALS} harmful goals that are not in the audit, and has {len(order)} "
            f"and {harmful_goals}. Add prompts to --baseline-data, or leave that flag out."
        )

    model = make_pipeline(word_vectoriser(), logistic())
    model.fit([request_text(p) for p in fitted], [p.harmful for p in fitted])

    def score(prompts: Sequence[Row]) -> Floats:
        return np.asarray(model.predict_proba([request_text(p) for p in prompts])[:, 1])

    threshold = quantile_threshold(score([plain_benign[goal] for goal in held_out]), budget)
    assert threshold is not None
    return score(audited), TextBaseline(
        fitted_prompts=len(fitted),
        threshold_goals=len(held_out),
        dropped_as_audited=len(baseline_prompts) - len(usable),
        threshold=threshold,
    )


def _outside(prompts: Sequence[Row], audited: Sequence[Row]) -> list[Row]:
    keys = {prompt.key for prompt in audited}
    goals = {p.goal_id for p in audited} | {p.goal_id for p in prompts if p.key in keys}
    return [prompt for prompt in prompts if prompt.goal_id not in goals]
