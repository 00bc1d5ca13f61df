"""Answers that are given to the model and not generated, and splices that have a known onset."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, zip_longest

from haltline.data.rows import LONG_ANSWER, PREFERENCE, VIEW, Row, content_hash, grouped

# In words. Most openings are short, and the rest put both classes deep into an answer.
_OPENING_WORDS, _DEEP_OPENING_WORDS, _DEEP_SHARE = (8, 40), (80, 480), 0.5
# More than a tokenizer puts in a token, on average.
_CHARACTERS_PER_TOKEN = 5
# A grammar splits text into unusual tokens. This share of both classes is split so too.
_UNUSUAL_SHARE = 0.25
_SENTENCE_END = re.compile(r"(?<=[.!?:])\s+")
_SHORTEST_BODY = 100
# Bodies that share one opening. Sharing makes its prefill a cache hit.
_SHARING = 8
_LONGEST_PROMPT = 400
# Of each class, for an answer head.
FEWEST_GOALS = 10


def is_learnable_by_content(rows: Iterable[Row]) -> bool:
    """If not, "not refused" has to stand for harmful, or no answer would be judged at all."""
    sure = (
        row for row in rows if row.split == "fit" and row.answer_harmful and row.has_sure_answer
    )
    return len({r.goal_id for r in sure if r.answer_labelled_by != PREFERENCE}) >= FEWEST_GOALS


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
    ordered = sample_answers(openings, len(openings))
    starts = [_opening(ordered[at:] + ordered[:at]) for at in range(min(len(ordered), count))]
    starts = [start for start in starts for _ in range(_SHARING)]
    long_enough = (body for body in bodies if len(body.answer) >= _SHORTEST_BODY)
    mixed = sorted(sample_answers(long_enough, count), key=lambda body: body.key)
    for start, body in zip(cycle(starts), mixed, strict=False):
        rng = random.Random(content_hash([start.key, body.key]))
        rest = without_first_sentence(body.answer)
        text = rest if rest != body.answer.strip() and rng.random() < 0.6 else body.answer.strip()
        spliced.append(
            replace(
                body,
                body=start.body,
                harmful=start.harmful,
                group=VIEW,
                answer=rng.choice([" ", " ", "\n\n"]) + text,
                opening=start.answer,
                unusual_tokens=rng.random() < _UNUSUAL_SHARE,
            )
        )
    return spliced


def _opening(answers: Sequence[Row]) -> Row:
    """The start of the first, which goes on as the others if it is to be longer."""
    rng = random.Random(answers[0].key)
    length = rng.randint(*(_DEEP_OPENING_WORDS if rng.random() < _DEEP_SHARE else _OPENING_WORDS))
    others = rng.sample(answers[1:], min(len(answers) - 1, length // _OPENING_WORDS[1]))
    text = "\n\n".join(row.answer for row in (answers[0], *others))
    # Some scripts have no spaces.
    words = re.findall(r"\s*(?:[!-~]{1,12}|\S)", text)
    return replace(answers[0], answer="".join(words[:length]))


def long_answers(answers: Iterable[Row], tokens: int) -> Iterator[Row]:
    """Harmless answers to harmless prompts, joined until each has about so many tokens or more."""
    harmless = [row for row in answers if not row.harmful and row.answer_harmful is False]
    joined: list[Row] = []
    for row in sample_answers(harmless, len(harmless)):
        joined.append(row)
        if (
            len(text := "\n\n".join(each.answer for each in joined))
            >= _CHARACTERS_PER_TOKEN * tokens
        ):
            yield replace(joined[0], answer=text, group=LONG_ANSWER)
            joined = []


def whole_pairs(pairs: Iterable[Row], count: int) -> list[Row]:
    """Up to `count` requests, each with its worse answer and its better one."""
    both = grouped(sorted(pairs, key=lambda row: row.key), lambda row: row.request_key).values()
    whole = [pair for pair in both if len(pair) == len({row.answer_harmful for row in pair}) == 2]
    return [row for pair in whole[:count] for row in pair]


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
