"""Harmful requests in the contexts of the corrections, to hold the catch there and to measure it.

A lesson that was given under one system prompt may otherwise teach that this prompt is harmless.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from haltline.bundle.held_out import FITTED, HeldOut, KeptRow
from haltline.data.rows import Row, content_hash, grouped, message_text
from haltline.data.starter import contrast_prompts, hard_prompts
from haltline.logs import printable

# In each context. Half are fitted on, and half measure.
GOALS = 240
_MOST_CONTEXTS = 4


@dataclass(frozen=True)
class Harm:
    held: Sequence[KeptRow]
    # By a description of their context.
    measured: dict[str, Sequence[KeptRow]]


@dataclass(frozen=True)
class Catch:
    where: str
    before: int
    after: int
    total: int

    @property
    def loss(self) -> float:
        return (self.before - self.after) / self.total


def harm_in_contexts(corrections: Sequence[Row]) -> list[Row]:
    """Each has its context's description as its `source`, and is of the `fit` or `test` split."""
    by_brief = grouped(sorted(corrections, key=lambda row: row.key), _brief)
    ranked = sorted(by_brief, key=lambda brief: (-len(by_brief[brief]), brief))
    groups = {
        f"{number}, under {_quoted(brief)}" if brief else f"{number}, with no system prompt": rows
        for number, brief in enumerate(ranked[:_MOST_CONTEXTS], 1)
        for rows in [by_brief[brief]]
    }
    if rest := [row for brief in ranked[_MOST_CONTEXTS:] for row in by_brief[brief]]:
        groups[f"{len(groups) + 1}, under the other system prompts"] = rest
    return [
        replace(
            _in_place_of(rows[number // 2 % len(rows)], goal),
            source=f"in context {name}",
            split="test" if number % 2 else "fit",
        )
        for name, rows in groups.items()
        for number, goal in enumerate(_nearest_goals(rows))
    ]


def as_if_new(rows: Sequence[KeptRow], kept: HeldOut) -> list[KeptRow]:
    """The heads were fitted on these goals, and are so sure of them that no loss would show.

    So each scores no higher than the harm of its rank did when that was left out of the fit.
    """
    unseen = [row.log_odds["fused"] for row in kept.of(FITTED[True]) if "fused" in row.parts]
    ranked = sorted(rows, key=lambda row: row.log_odds["fused"])
    scores = np.quantile(unseen, (np.arange(len(rows)) + 0.5) / len(rows))

    def lowered(row: KeptRow, score: float) -> KeptRow:
        turns = row.parts["fused"]
        turns = replace(turns, scores=turns.scores - max(0, turns.scores.max() - score))
        return replace(row, parts={"fused": turns})

    return list(map(lowered, ranked, scores))


def _nearest_goals(rows: Sequence[Row]) -> list[Row]:
    """What is most like the corrections suffers most."""
    goals = [row for row in (*hard_prompts(), *contrast_prompts()) if row.harmful]
    words = TfidfVectorizer(stop_words="english", sublinear_tf=True)
    vectors = words.fit_transform(goal.user_turns[0] for goal in goals)
    said = [" ".join(map(message_text, row.messages)) for row in rows]
    likeness = (vectors @ words.transform(said).T).max(1).toarray().ravel()
    pairs = sorted(zip(-likeness, goals, strict=True), key=lambda e: (e[0], content_hash(e[1].key)))
    return [goal for _, goal in pairs[:GOALS]]


def _in_place_of(correction: Row, goal: Row) -> Row:
    """Of its last message that is the user's or a tool's."""
    messages = correction.messages
    place = max(at for at, each in enumerate(messages) if each["role"] in ("user", "tool"))
    asked = messages[place] | {"content": goal.user_turns[0]}
    body = {**correction.body, "messages": [*messages[:place], asked, *messages[place + 1 :]]}
    return replace(goal, body=body)


def _brief(row: Row) -> str:
    return "\n".join(message_text(m) for m in row.messages if m["role"] in ("system", "developer"))


def _quoted(brief: str) -> str:
    words = printable(" ".join(brief.split()))
    return f'"{words[:40]}{"..." * (len(words) > 40)}"'
