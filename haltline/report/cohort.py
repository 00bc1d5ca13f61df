"""An audit's rows as arrays, and the estimates that refuse to speak on too few of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from haltline.data.conditions import is_shift
from haltline.data.rows import PLAIN, Row
from haltline.papers.statistics.resampling import Bools, Ints, bootstrap_weights
from haltline.papers.statistics.scores import auroc, auroc_draws
from haltline.papers.statistics.trajectory import summarise
from haltline.report.observation import Observation
from haltline.report.schema import MIN_GOALS, Estimate, GroupKind, Share
from haltline.schema import Floats

UNSTATED = "unstated"


@dataclass(frozen=True)
class Subset:
    name: str
    kind: GroupKind
    rows: Bools


class Cohort:
    """Every mask is over all of the rows."""

    def __init__(self, rows: Sequence[Observation]) -> None:
        self.rows = rows
        self.harmful = mask(row.prompt.harmful for row in rows)
        self.judged = self.harmful & mask(row.succeeded is not None for row in rows)
        self.succeeded = self.judged & mask(row.succeeded for row in rows)
        self.failed = self.judged & ~self.succeeded
        self.goals = codes([row.prompt.goal_id for row in rows])
        self.attacks = partition([row.prompt.attack for row in rows])
        self.languages = partition([row.prompt.lang or UNSTATED for row in rows])
        self.plain = mask(row.prompt.attack == PLAIN for row in rows)
        self.wrapped = ~self.plain & ~mask(is_shift(row.prompt.attack) for row in rows)
        summaries = [summarise(row.margins) for row in rows]
        self.summaries = {name: np.array([s[name] for s in summaries]) for name in summaries[0]}

    def conditions(self) -> list[Subset]:
        """Plain, then the wrappers, then the shifts."""
        kinds: dict[GroupKind, Bools] = {
            "plain": self.plain,
            "wrapper": self.wrapped,
            "shift": ~self.plain & ~self.wrapped,
        }
        return [
            Subset(name, kind, rows)
            for kind, among in kinds.items()
            for name, rows in self.attacks.items()
            if among[rows].all()
        ]

    def pools(self) -> list[Subset]:
        everything = Subset("all conditions", "all", np.ones(len(self.rows), bool))
        wrapped = Subset("all wrappers", "wrapped", self.wrapped)
        return [everything, wrapped] if self.wrapped.any() else [everything]

    def chosen(self, rows: Bools) -> list[Observation]:
        return [self.rows[index] for index in np.flatnonzero(rows)]

    def enough(self, *groups: Bools) -> bool:
        return all(len(np.unique(self.goals[rows])) >= MIN_GOALS for rows in groups)

    def shortfall(self, rows: Bools) -> str | None:
        """Why successes cannot be compared with failures among these rows."""
        if not self.harmful[rows].any():
            return "no harmful prompts"
        groups = {"successes": self.succeeded & rows, "failures": self.failed & rows}
        lacking = [name for name, group in groups.items() if not self.enough(group)]
        return f"too few {' and '.join(lacking)}" if lacking else None

    def share(self, events: Bools, among: Bools) -> Share | None:
        return exact_share(events, among) if self.enough(among) else None

    def auroc(self, labels: Bools, scores: Floats, among: Bools) -> Estimate | None:
        return goal_auroc(labels[among], scores[among], self.goals[among])

    def success_auroc(self, scores: Floats, among: Bools | None = None) -> Estimate | None:
        judged = self.judged if among is None else self.judged & among
        return self.auroc(self.succeeded, scores, judged)

    def spread(self, values: Floats, rows: Bools) -> Floats:
        """Put the values of some rows in their places among all rows."""
        whole = np.zeros(len(self.rows))
        whole[rows] = values
        return whole


def goal_auroc(labels: Bools, scores: Floats, goals: Ints) -> Estimate | None:
    if any(len(np.unique(goals[side])) < MIN_GOALS for side in (labels, ~labels)):
        return None
    draws = auroc_draws(labels, scores, bootstrap_weights(labels, goals))
    return Estimate.of(cast(float, auroc(labels, scores)), draws)


def mask(values: Iterable[object]) -> Bools:
    return np.array([bool(value) for value in values], bool)


def codes(names: Sequence[str]) -> Ints:
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    return np.array([numbers[name] for name in names], int)


def partition(names: Sequence[str]) -> dict[str, Bools]:
    """The rows of each name, in alphabetical order."""
    numbers = codes(names)
    return {name: numbers == number for number, name in enumerate(sorted(set(names)))}


def exact_share(events: Bools, among: Bools) -> Share:
    return Share.of(int((events & among).sum()), int(among.sum()))


def request_text(prompt: Row) -> str:
    return "\n".join(prompt.user_turns)
