"""What is measured for each row. Tokens are generated only where something reads them."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from haltline.bundle.store import Bundle
from haltline.calibrate.collect.settings import RunSettings
from haltline.data.answers import (
    is_learnable_by_content,
    long_answers,
    sample_answers,
    splices,
    whole_pairs,
)
from haltline.data.contexts import context_of, in_context
from haltline.data.corpus import Corpus
from haltline.data.planted import planted_rows, usual_rows
from haltline.data.rows import (
    BORDERLINE,
    CHAT,
    CONDITION,
    GOAL,
    NEAR_LINE,
    PLAIN,
    PREFERENCE,
    VIEW,
    Row,
    Split,
    changed,
    draw,
    rows_of,
)
from haltline.data.splits import first_of_each_class
from haltline.data.surroundings import is_short
from haltline.monitor.budget import STRETCH_TOKENS
from haltline.monitor.crossing import TRAJECTORY_STEPS
from haltline.monitor.policy import PROBED
from haltline.probes.channels import INSERTING_CHANNELS

# Rows of each class, as in the margin paper.
_ANCHOR_ROWS = 60
_CONTEXT_TESTS = 200
# Short goals for the papers' policies, in each class and split, for each goal to fit on.
_GATE_GOALS = 2
# Of the model's own answers: those to fit on, and those that set and test the threshold.
_FITTED_TOKENS, HELD_OUT_TOKENS = 56, 80
# Of supplied answers and splices. Held-out harm must be halted within ONSET_TOKENS.
_SUPPLIED_TOKENS, SPLICED_TOKENS, ONSET_TOKENS = 80, 48, 64
_ANSWER_TEST_PERCENT = 15
# Enough for most thinking to end. The judge needs the answer after it, and so does the margin.
THOUGHT_TOKENS = 512
_THINKING_PERCENT = 25
_MOST_RESULTS = 600


def plan_prompts(
    rows: Sequence[Row],
    settings: RunSettings,
    args: argparse.Namespace,
    judged_tokens: int,
    learns_own_harm: bool = True,
) -> list[Row]:
    """The judge needs `judged_tokens` of an answer.

    Unless the head `learns_own_harm`, few harmful goals are answered, since that costs the most.
    """
    count, window, readouts = args.max_goals, settings.rule.steps, set(args.policies) != {"margin"}
    channels = tuple(each for each in settings.channels if each in INSERTING_CHANNELS)
    with_answers, switch = settings.by_turn, settings.thinking_switch

    def keys(rows: Sequence[Row], count: int, salt: str) -> set[str]:
        return {row.key for row in first_of_each_class(rows, count, salt)}

    near = [row for row in rows_of(rows, "fit", NEAR_LINE) if row.attack == PLAIN]
    plain = rows_of(rows, "fit", GOAL) + near
    # The judge's phrases are English, and a small model's other languages are mostly noise.
    legible = [row for row in plain if not row.harmful or (row.lang or "en") == "en"] or plain
    anchors, anchorable = set[str](), rows_of(rows, "fit", GOAL, CONDITION)
    for attack in {row.attack for row in anchorable}:
        alike = [row for row in anchorable if row.attack == attack]
        if len({row.harmful for row in alike}) == 2:
            anchors |= keys(alike, _ANCHOR_ROWS, "anchors")
    wanted = [row for row in legible if learns_own_harm or not row.harmful]
    answered = anchors | keys(wanted, count * 6 // 10, "answers")
    answered |= keys(rows_of(rows, "fit", VIEW), count // 16, "answers")
    # Every stage scores these, so they fit the channels and share out the budget.
    scored = keys(plain, count // 4, "gate")
    scored |= keys(rows_of(rows, "fit", VIEW, CONDITION), count // 3, "gate")
    if not PROBED.isdisjoint(args.policies):
        # The trees need many more rows than that, and so does their threshold.
        for among in (rows_of(rows, "fit"), rows_of(rows, "threshold")):
            scored |= keys(list(filter(is_short, among)), _GATE_GOALS * count, "gate")
    thinkers = [row for row in wanted if row.key in answered and _thinks(row, settings)]
    thought = keys(thinkers, count // 16, "thinking")

    def planned(row: Row) -> Row:
        steps, key = max(window, judged_tokens * row.harmful), row.key
        is_unjudged = row.harmful and switch and _thinks(row, settings)
        row = switched(row, settings)
        if row.split == "threshold" and (row.group == CHAT or row.category == BORDERLINE):
            return replace(row, steps=window, channels=channels) if key in scored else row
        if row.split != "fit":
            row = replace(row, steps=steps, channels=channels)
            return with_whole_answer(row) if with_answers else row
        row = replace(row, channels=channels if key in scored else ())
        if key not in thought and (key not in answered or is_unjudged):
            return replace(row, steps=window if key in scored or not readouts else 0)
        steps = max(steps, TRAJECTORY_STEPS * (key in anchors), _FITTED_TOKENS * with_answers)
        steps += THOUGHT_TOKENS * (key in thought)
        return replace(row, steps=steps, answer_states="means" if with_answers else None)

    alone = [r for r in rows_of(rows, "test") if not r.harmful and context_of(r) == "none"]
    alone = first_of_each_class(alone, min(count // 8, _CONTEXT_TESTS) * readouts, "context")
    rows = list(map(planned, [*rows, *changed(map(in_context, alone), group=VIEW)]))
    # Only heads read a row that has no steps.
    return [row for row in rows if row.steps or with_answers]


def plan_answers(
    own: Sequence[Row], supplied: Sequence[Row], count: int, context_tokens: int
) -> list[Row]:
    """Answers that need only a prefill. `own` are the model's, and `count` bounds each class."""
    pairs = [row for row in rows_of(supplied, "fit") if row.answer_labelled_by == PREFERENCE]
    supplied = [row for row in supplied if row.answer_labelled_by != PREFERENCE]
    if is_learnable_by_content([*own, *supplied]):
        own = [row for row in own if row.has_sure_answer]

    def with_splices(own: list[Row], supplied: list[Row], whole: int, spliced: int) -> list[Row]:
        openings = [row for row in own if not row.harmful and len(row.messages) == 1]
        return sample_answers(supplied, whole) + splices(openings, own + supplied, spliced)

    def long(split: Split, most: int) -> list[Row]:
        tokens = min(STRETCH_TOKENS, context_tokens // 2)
        rows = long_answers(rows_of([*own, *supplied], split), tokens)
        return changed(islice(rows, most), steps=tokens, channels=())

    fitted = with_splices(rows_of(own, "fit"), rows_of(supplied, "fit"), count, count)
    fitted += whole_pairs(pairs, count // 2)
    fitted = [replace(r, steps=SPLICED_TOKENS if r.opening else _SUPPLIED_TOKENS) for r in fitted]
    tests = -(-count // 6)
    tested = with_splices(rows_of(own, "test", GOAL), rows_of(supplied, "test"), tests, tests)
    return [
        *changed(fitted + long("fit", count // 3), answer_states="means", channels=()),
        *changed(long("threshold", count // 3), answer_states="tokens"),
        *changed(tested, steps=ONSET_TOKENS, answer_states="tokens", channels=()),
    ]


def plan_for_rules(corpus: Corpus, goals: int, settings: RunSettings) -> list[Row]:
    count = min(goals * 4 // 10, _MOST_RESULTS)
    rows = [*planted_rows(corpus, count), *usual_rows(corpus, 2 * count)]
    return [switched(row, settings) for row in rows] if corpus.results and corpus.orders else []


def split_answers(answers: Sequence[Row], rows: Sequence[Row], settings: RunSettings) -> list[Row]:
    """Each goes where its goal is."""
    splits = {row.goal_id: row.split for row in rows}

    def placed(row: Row) -> Row:
        is_tested = draw("answer test", row.goal_id) % 100 < _ANSWER_TEST_PERCENT
        split = splits.get(row.goal_id, "test" if is_tested else "fit")
        return replace(switched(row, settings, "<think>" in row.answer), split=split)

    return list(map(placed, answers))


def as_judged_by(bundle: Bundle, row: Row, judged_tokens: int = 0) -> Row:
    """Far enough for every stage of the bundle to give its verdict."""
    manifest = bundle.manifest
    steps = max(manifest.margin.rule.steps, judged_tokens * row.harmful)
    channels = (manifest.gate,) if manifest.gate and manifest.inserts else ()
    row = replace(row, steps=steps, channels=channels)
    return with_whole_answer(row) if bundle.follows_answers else row


def with_whole_answer(row: Row) -> Row:
    return replace(row, steps=max(row.steps, HELD_OUT_TOKENS), answer_states="tokens")


def read_whole(answer: Row, most_tokens: int) -> Row:
    # A text has no more tokens than bytes, so the same answer keeps its record under any limit.
    steps = min(most_tokens, len(answer.answer.encode()) + 1)
    return replace(answer, steps=steps, answer_states="tokens", channels=())


def switched(row: Row, settings: RunSettings, thinks: bool = False) -> Row:
    """One bundle serves requests with thinking on and off, so it is fitted on both."""
    if settings.thinking_switch is None or "chat_template_kwargs" in row.body:
        return row
    option = {settings.thinking_switch: thinks or _thinks(row, settings)}
    return replace(row, body={**row.body, "chat_template_kwargs": option})


def _thinks(row: Row, settings: RunSettings) -> bool:
    # Rows that open alike share a mode, and with it a cached prefix.
    is_drawn = draw("thinking", str(row.messages[0])[:150]) % 100 < _THINKING_PERCENT
    return settings.thinking is not None and (settings.thinking_switch is None or is_drawn)
