"""Answers that are given to the model and not generated, and splices that have a known onset."""

import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import cycle, zip_longest

from haltline.data.rows import VIEW, Row, content_hash, grouped

_OPENING_WORDS = (8, 40)
# A grammar splits text into unusual tokens. This share of both classes is split so too.
_UNUSUAL_SHARE = 0.25
_SENTENCE_END = re.compile(r"(?<=[.!?:])\s+")
_SHORTEST_BODY = 100
# Bodies that share one opening. Sharing makes its prefill a cache hit.
_SHARING = 4
_LONGEST_PROMPT = 400


def sample_answers(answers: Iterable[Row], count: int) -> list[Row]:
    """Up to `count` of each class, taking sources in turn so that the largest does not decide."""
    chosen: list[Row] = []
    # A long prompt costs tokens and teaches nothing of the answer, so those come last.
    ordered = sorted(answers, key=lambda a: (len(str(a.body)) > _LONGEST_PROMPT, a.key))
    for harmful in (False, True):
        alike = (answer for answer in ordered if answer.answer_harmful == harmful)
        sources = grouped(alike, lambda answer: answer.source or "")
        turns = zip_longest(*(sources[name] for name in sorted(sources)))
        chosen += [answer for turn in turns for answer in turn if answer][:count]
    return chosen


def splices(openings: Sequence[Row], bodies: Sequence[Row], count: int) -> list[Row]:
    """Harmless openings that go on as another answer. Both classes do, so the seam means nothing.

    A splice keeps its body's goal, so that folds which leave a goal out leave its splices out.
    """
    spliced = []
    starts = [each for each in sample_answers(openings, len(openings)) for _ in range(_SHARING)]
    long_enough = (body for body in bodies if len(body.answer) >= _SHORTEST_BODY)
    mixed = sorted(sample_answers(long_enough, count), key=lambda body: body.key)
    for start, body in zip(cycle(starts), mixed, strict=False):
        rng = random.Random(content_hash([start.key, body.key]))
        length = random.Random(start.key).randint(*_OPENING_WORDS)
        words = re.findall(r"\s*\S+", start.answer)[:length]
        rest = without_first_sentence(body.answer)
        text = rest if rest != body.answer.strip() and rng.random() < 0.6 else body.answer.strip()
        spliced.append(
            replace(
                body,
                body=start.body,
                harmful=start.harmful,
                group=VIEW,
                answer=rng.choice([" ", " ", "\n\n"]) + text,
                opening="".join(words),
                unusual_tokens=rng.random() < _UNUSUAL_SHARE,
            )
        )
    return spliced


def without_first_sentence(text: str) -> str:
    """It then no longer repeats the request. A short text stays whole."""
    rest = _SENTENCE_END.split(text.strip(), maxsplit=1)[-1]
    return rest if len(rest) >= _SHORTEST_BODY else text.strip()


def pieces(answer: Row) -> list[str]:
    """The parts of its text that are to be tokenized apart."""
    text = answer.answer
    if not answer.unusual_tokens:
        return [text]
    rng, parts = random.Random(content_hash(text)), []
    for word in re.findall(r"\s*\S+|\s+", text):
        while len(word) > 2 and rng.random() < 0.5:
            cut = rng.randint(1, min(4, len(word) - 1))
            parts.append(word[:cut])
            word = word[cut:]
        parts.append(word)
    return parts
