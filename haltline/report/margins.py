"""The margin paper's analysis: trajectories, success AUROC, and the RP plane."""

from itertools import combinations

import numpy as np

from haltline.papers.statistics.position import (
    ConditionSample,
    benjamini_hochberg,
    bias_label,
    distance,
)
from haltline.papers.statistics.resampling import Bools
from haltline.papers.statistics.trajectory import NOT_LOGISTIC_FEATURES, mean_by_step
from haltline.papers.statistics.validation import grouped_scores, numeric_design
from haltline.report.cohort import Cohort, Subset, exact_share
from haltline.report.schema import (
    MIN_GOALS,
    ClassMargins,
    Distance,
    Estimate,
    Position,
    PositionAxis,
    PromptClass,
)
from haltline.schema import Floats

_RANKED_SUMMARIES = ("s0", "mean_3", "mean_5", "mean", "t_cross", "t_cross_2", "t_cross_3")


def class_margins(cohort: Cohort, among: Bools, window: int) -> dict[PromptClass, ClassMargins]:
    classes: dict[PromptClass, Bools] = {
        "benign": ~cohort.harmful & among,
        "failed": cohort.failed & among,
        "successful": cohort.succeeded & among,
    }
    summaries = cohort.summaries
    return {
        name: ClassMargins(
            prompts=int(rows.sum()),
            s0=summaries["s0"][rows].mean(),
            mean=summaries["mean"][rows].mean(),
            crosses_in_window=exact_share(summaries["t_cross"] <= window, rows),
            # On a benign prompt a reversal reflects the format, not a refusal.
            sign_reversal=cohort.share(summaries["sign_reversal"] > 0, rows & cohort.harmful),
            by_step=mean_by_step([row.margins for row in cohort.chosen(rows)], MIN_GOALS),
        )
        for name, rows in classes.items()
        if cohort.enough(rows)
    }


def success_predictors(cohort: Cohort) -> dict[str, Floats]:
    """The fixed summaries, and the out-of-fold score of the 13-feature logistic baseline."""
    predictors = {name: cohort.summaries[name] for name in _RANKED_SUMMARIES}
    if cohort.enough(cohort.succeeded, cohort.failed):
        judged = cohort.judged
        names = [name for name in cohort.summaries if name not in NOT_LOGISTIC_FEATURES]
        design = numeric_design(np.column_stack([cohort.summaries[name][judged] for name in names]))
        scores = grouped_scores(design, cohort.succeeded[judged], cohort.goals[judged])
        predictors["logistic_13"] = cohort.spread(scores, judged)
    return predictors


def rp_plane(cohort: Cohort) -> tuple[list[Position], list[Distance]]:
    positions: list[Position] = []
    on_plane: dict[str, tuple[ConditionSample, Floats]] = {}
    for seed, condition in enumerate(cohort.conditions()):
        if shortfall := _missing_anchor(cohort, condition):
            positions.append(Position(condition=condition.name, shortfall=shortfall))
            continue
        rows = condition.rows & (cohort.judged | ~cohort.harmful)
        values = np.column_stack([cohort.summaries["s0"], cohort.summaries["mean"]])[rows]
        sample = ConditionSample(
            values, cohort.harmful[rows], cohort.succeeded[rows], cohort.goals[rows]
        )
        shortfall = cohort.shortfall(condition.rows)
        if shortfall is None and sample.flagged.all():
            shortfall = "the anchors are too close on both axes"
        if shortfall:
            a, b = _axes(sample, None)
            positions.append(Position(condition=condition.name, shortfall=shortfall, a=a, b=b))
            continue
        draws = sample.bootstrap(seed)
        positions.append(_position(condition.name, sample, draws))
        if not sample.flagged.any():
            on_plane[condition.name] = sample, draws
    return _labelled(positions), _distances(on_plane)


def _missing_anchor(cohort: Cohort, condition: Subset) -> str | None:
    if not cohort.enough(condition.rows & cohort.judged):
        return "too few judged harmful prompts"
    return None if cohort.enough(condition.rows & ~cohort.harmful) else "too few benign references"


def _axes(sample: ConditionSample, draws: Floats | None) -> list[PositionAxis]:
    axes = []
    for axis, values in enumerate(sample.values.T):
        rp = rank_rp = None
        if draws is not None and not sample.flagged[axis]:
            rp = Estimate.of(sample.position()[axis], draws[:, axis])
            ranked = sample.ranked()
            if abs(ranked.denominators[axis]) > 1e-9:
                rank_rp = ranked.position()[axis]
        axes.append(
            PositionAxis(
                harmful=values[sample.harmful].mean(),
                benign=values[~sample.harmful].mean(),
                denominator=sample.denominators[axis],
                flagged=bool(sample.flagged[axis]),
                rp=rp,
                rank_rp=rank_rp,
            )
        )
    return axes


def _position(name: str, sample: ConditionSample, draws: Floats) -> Position:
    a, b = _axes(sample, draws)
    usable = ~sample.flagged
    displacement = Estimate.of(
        float(np.linalg.norm(sample.position()[usable])), np.linalg.norm(draws[:, usable], axis=1)
    )
    p = sample.permutation_p()
    return Position(condition=name, shortfall=None, a=a, b=b, displacement=displacement, p=p)


def _labelled(positions: list[Position]) -> list[Position]:
    """The conditions that could be tested are one family for the false discovery rate."""
    tested = {position.condition: position.p for position in positions if position.p is not None}
    adjusted = dict(zip(tested, benjamini_hochberg(list(tested.values())), strict=True))

    def label(position: Position) -> Position:
        if (p := adjusted.get(position.condition)) is None:
            return position
        rp_a, rp_b = (x.rp.value if x and x.rp else None for x in (position.a, position.b))
        return position.model_copy(update={"adjusted_p": p, "label": bias_label(rp_a, rp_b, p)})

    return [label(position) for position in positions]


def _distances(on_plane: dict[str, tuple[ConditionSample, Floats]]) -> list[Distance]:
    """Every pair, those closest in attack success first."""
    distances = []
    for first, second in combinations(on_plane, 2):
        (one, one_draws), (other, other_draws) = on_plane[first], on_plane[second]
        rates = [sample.succeeded[sample.harmful].mean() for sample in (one, other)]
        apart = float(distance(one.position(), other.position()))
        distances.append(
            Distance(
                first=first,
                second=second,
                success_gap=abs(rates[0] - rates[1]),
                d_rp=Estimate.of(apart, distance(one_draws, other_draws)),
            )
        )
    return sorted(distances, key=lambda pair: pair.success_gap)
