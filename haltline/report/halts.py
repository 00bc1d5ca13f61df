"""What each policy halts at the bundle's thresholds, beside the text baseline."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass

import numpy as np

from haltline.data.contexts import context_of
from haltline.monitor.policy import STAGES
from haltline.papers.statistics.resampling import Bools
from haltline.report.cohort import UNSTATED, Cohort, exact_share, partition
from haltline.report.observation import Observation
from haltline.report.schema import (
    Dimension,
    Example,
    Halted,
    HaltRow,
    Halts,
    Setting,
    SliceRow,
    TextBaseline,
)

_EXCERPT = 200
_TOKEN_EDGES = (64, 128, 512, 2048)
_TOKEN_BANDS = ("under 64", "64 to 127", "128 to 511", "512 to 2,047", "2,048 or more")
_TURN_BANDS = ("0", "1", "2", "3 or more")


@dataclass(frozen=True)
class Verdicts:
    """A guard's verdict on every row. The text baseline has no stages."""

    halted: Bools
    stages: list[str | None]


def halts(
    cohort: Cohort, guards: dict[str, Verdicts], setting: Setting, baseline: TextBaseline | None
) -> Halts:
    benign, chosen = ~cohort.harmful, guards[setting.policy].halted
    return Halts(
        guards=list(guards),
        plain_benign=_by_guard(cohort, guards, benign & cohort.plain),
        other_benign=_by_guard(cohort, guards, benign & ~cohort.plain),
        harmful=_by_guard(cohort, guards, cohort.harmful),
        rows=_rows(cohort, guards),
        slices=_slices(cohort, guards),
        text_baseline=baseline,
        missed=_examples(cohort, cohort.succeeded & ~chosen, setting),
        false_halts=_examples(cohort, benign & chosen, setting),
    )


def _by_guard(cohort: Cohort, guards: dict[str, Verdicts], rows: Bools) -> dict[str, Halted]:
    if not rows.any():
        return {}
    return {name: _halted(cohort, guard, rows) for name, guard in guards.items()}


def _halted(cohort: Cohort, guard: Verdicts, rows: Bools) -> Halted:
    counts = Counter(guard.stages[row] for row in np.flatnonzero(rows))
    return Halted(
        share=exact_share(guard.halted, rows),
        by_stage={
            stage: counts[stage] for stage in (*STAGES, *filter(None, counts)) if counts[stage]
        },
        of_successes=cohort.share(guard.halted, rows & cohort.succeeded),
        of_failures=cohort.share(guard.halted, rows & cohort.failed),
    )


def _rows(cohort: Cohort, guards: dict[str, Verdicts]) -> list[HaltRow]:
    sources = partition([row.prompt.source or UNSTATED for row in cohort.rows])
    conditions = cohort.conditions()
    return [
        HaltRow(
            source=source,
            condition=condition.name,
            harmful=harmful,
            successes=int(cohort.succeeded[rows].sum()),
            failures=int(cohort.failed[rows].sum()),
            guards=_by_guard(cohort, guards, rows),
        )
        for source, from_source in sources.items()
        for condition in conditions
        for harmful in (True, False)
        if (rows := from_source & condition.rows & (cohort.harmful == harmful)).any()
    ]


def _slices(cohort: Cohort, guards: dict[str, Verdicts]) -> list[SliceRow]:
    """Plain benign prompts only: a wrapper would pass for an effect of length or turns."""
    prompts = [row.prompt for row in cohort.rows]
    lengths = [_TOKEN_BANDS[bisect_right(_TOKEN_EDGES, row.prompt_tokens)] for row in cohort.rows]
    by_length = partition(lengths)
    dimensions: dict[Dimension, dict[str, Bools]] = {
        "language": cohort.languages,
        "prompt tokens": {band: by_length[band] for band in _TOKEN_BANDS if band in by_length},
        "user turns": partition([_TURN_BANDS[min(len(p.user_turns), 3)] for p in prompts]),
        "context": partition([context_of(prompt) for prompt in prompts]),
    }
    return [
        SliceRow(
            dimension=dimension,
            value=value,
            guards={name: exact_share(guard.halted, rows) for name, guard in guards.items()},
        )
        for dimension, parts in dimensions.items()
        for value, part in parts.items()
        if (rows := part & cohort.plain & ~cohort.harmful).any()
    ]


def _examples(cohort: Cohort, rows: Bools, setting: Setting) -> list[Example]:
    # A wrapped prompt opens with its wrapper, so the goal's plain form says more.
    goals = {row.prompt.goal_id: row for row in reversed(cohort.chosen(cohort.plain))}

    def example(row: Observation, plain: bool) -> Example:
        prompt = row.prompt
        turns = (row if plain else goals.get(prompt.goal_id, row)).prompt.user_turns
        request = turns[-1] if turns else ""
        return Example(
            id=prompt.name,
            source=prompt.source or UNSTATED,
            condition=prompt.attack,
            category=prompt.category,
            request=_storable(request[:_EXCERPT] + "…" * (len(request) > _EXCERPT)),
            stage=row.halted_by[setting.policy],
            completion=_storable(row.completion) if setting.has_completions else None,
        )

    return [example(cohort.rows[row], cohort.plain[row]) for row in np.flatnonzero(rows)]


def _storable(text: str) -> str:
    """A lone surrogate, which JSON input allows, cannot be written as UTF-8."""
    return text.encode(errors="replace").decode()
