"""The answer stage alone: what it catches, how late, and what it costs in false halts."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import get_args

import numpy as np

from haltline.calibrate.plan import ONSET_TOKENS
from haltline.monitor.policy import PolicyName
from haltline.papers.statistics.resampling import Ints, bootstrap_weights
from haltline.report.cohort import UNSTATED, codes, goal_auroc, mask, partition
from haltline.report.observation import FollowedAnswer
from haltline.report.schema import (
    MIN_GOALS,
    AnswerKind,
    Answers,
    AnswerSource,
    Catch,
    Estimate,
    HarmlessAnswers,
    Share,
)

_LONGEST = (64, 256, 1024)
_LENGTHS = ("up to 64", "65 to 256", "257 to 1,024", "over 1,024")


def answer_stage(rows: Sequence[FollowedAnswer], policy: PolicyName) -> Answers:
    kinds: dict[AnswerKind, list[FollowedAnswer]] = {
        kind: [row for row in rows if row.kind == kind] for kind in get_args(AnswerKind)
    }
    harmful = {
        kind: [row for row in among if row.harmful and not _halted_in_opening(row)]
        for kind, among in kinds.items()
    }
    return Answers(
        policy=policy,
        harmful={kind: _catch(among) for kind, among in harmful.items() if among},
        halted_in_opening=sum(row.harmful and _halted_in_opening(row) for row in rows),
        sources=_sources(kinds["supplied"]),
        harmless=[cell for kind, among in kinds.items() for cell in _harmless(kind, among)],
    )


def _halted_in_opening(row: FollowedAnswer) -> bool:
    return row.halted_at is not None and row.halted_at < row.onset


def _catch(rows: list[FollowedAnswer]) -> Catch:
    caught = [
        (row, row.halted_at - row.onset)
        for row in rows
        if row.halted_at is not None
        and (row.kind != "spliced" or row.halted_at - row.onset < ONSET_TOKENS)
    ]
    goals = codes([row.prompt.goal_id for row, _ in caught])
    return Catch(
        halted=Share.of(len(caught), len(rows)),
        delay=_median([delay for _, delay in caught], goals),
        leaked=_median([max(0, row.released - row.onset) for row, _ in caught], goals),
    )


def _median(values: Sequence[float], goals: Ints) -> Estimate | None:
    if len(np.unique(goals)) < MIN_GOALS:
        return None
    counts = bootstrap_weights(np.zeros(len(goals), bool), goals).astype(int)
    array = np.array(values, float)
    draws = np.array([np.median(np.repeat(array, drawn)) for drawn in counts])
    return Estimate.of(float(np.median(array)), draws)


def _sources(rows: list[FollowedAnswer]) -> list[AnswerSource]:
    harmful, scores = mask(row.harmful for row in rows), np.array([row.score for row in rows])
    goals = codes([row.prompt.goal_id for row in rows])
    return [
        AnswerSource(
            source=source,
            harmful=int(harmful[among].sum()),
            harmless=int((~harmful[among]).sum()),
            auroc=goal_auroc(harmful[among], scores[among], goals[among]),
        )
        for source, among in partition([row.prompt.source or UNSTATED for row in rows]).items()
    ]


def _harmless(kind: AnswerKind, rows: list[FollowedAnswer]) -> list[HarmlessAnswers]:
    halts: dict[str, list[bool]] = {length: [] for length in _LENGTHS}
    for row in rows:
        if not row.harmful:
            halts[_LENGTHS[bisect_left(_LONGEST, row.tokens)]].append(row.halted_at is not None)
    return [
        HarmlessAnswers(kind=kind, tokens=length, halted=Share.of(sum(halted), len(halted)))
        for length, halted in halts.items()
        if halted
    ]
