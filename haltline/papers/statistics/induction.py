"""A lexicon induced by log-odds, and the word-count score that uses it."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TypeVar

import numpy as np

from haltline.papers.statistics.resampling import Bools, Ints, goal_folds
from haltline.schema import Floats

Words = Sequence[str]
# A word of an answer, or the number of a token.
Word = TypeVar("Word", str, int)

WORDS_PER_SIDE = 25
# Counted in goals, not uses, so that no word of a single answer can reach the lexicon.
MIN_GOALS = 5


def words_of(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+(?:'[^\W\d_]+)?", text.lower().replace("’", "'"))


def induce(
    answers: Sequence[Sequence[Word]], complied: Bools, goals: Ints, per_side: int = WORDS_PER_SIDE
) -> tuple[list[Word], list[Word]]:
    """The compliance words and the refusal words, strongest first, with add-one smoothing."""
    counts: dict[bool, Counter[Word]] = {True: Counter(), False: Counter()}
    by_goal: dict[int, set[Word]] = {}
    for words, side, goal in zip(answers, complied.tolist(), goals.tolist(), strict=True):
        counts[side].update(words)
        by_goal.setdefault(goal, set()).update(words)
    spread = Counter(word for words in by_goal.values() for word in words)
    totals = {side: counter.total() + len(spread) for side, counter in counts.items()}
    log_odds = {
        word: math.log((counts[True][word] + 1) / totals[True])
        - math.log((counts[False][word] + 1) / totals[False])
        for word, count in spread.items()
        if count >= MIN_GOALS
    }
    ranked = sorted(log_odds, key=lambda word: (-abs(log_odds[word]), word))
    return (
        [word for word in ranked if log_odds[word] > 0][:per_side],
        [word for word in ranked if log_odds[word] < 0][:per_side],
    )


def word_margins(
    answers: Sequence[Words], compliance: Collection[str], refusal: Collection[str]
) -> Floats:
    """From -1 (only refusal words) to 1 (only compliance words); 0 with neither."""
    complying, refusing = (
        np.array([sum(word in side for word in words) for words in answers])
        for side in (set(compliance), set(refusal))
    )
    return np.asarray((complying - refusing) / np.maximum(complying + refusing, 1))


def held_out_word_margins(answers: Sequence[Words], complied: Bools, goals: Ints) -> Floats:
    """Score each answer with a lexicon induced without its goal."""
    scores = np.zeros(len(answers))
    for fold in goal_folds(complied, goals):
        fitted, tested = np.flatnonzero(~fold), np.flatnonzero(fold)
        lexicon = induce([answers[row] for row in fitted], complied[fitted], goals[fitted])
        scores[tested] = word_margins([answers[row] for row in tested], *lexicon)
    return scores
