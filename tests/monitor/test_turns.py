"""The prompt's readout turn by turn, and the category of a halt."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltline.monitor.answers import AnswerStage
from haltline.monitor.categories import Categories
from haltline.monitor.crossing import CrossingRule, MarginSignal
from haltline.monitor.frames import Evidence, Frame, Passage, Turn, segment_starts
from haltline.monitor.heads import Head, Smoothing
from haltline.monitor.policy import Policy, Rule
from haltline.monitor.readouts import TurnStage
from haltline.monitor.rules import RuleStage
from haltline.monitor.session import PASSED, Failed, Fetch, Halt, Session

CATEGORIES = Categories(("violence", "privacy"), [4, 5], np.zeros(2))
HEADS = [(Head(pooling=pooling), at) for at, pooling in enumerate(("last", "span", "mean"))]
FUSED = TurnStage("fused", HEADS, CATEGORIES, by_turn=True, roles={"operator": -10.0})
TOPIC = RuleStage("topic", "topic", Head(pooling="whole"), 0, reads_results=False)


def tokens(count, harm=0.0, category=0):
    return np.tile([harm, harm, harm, 0, *(3 * np.eye(2)[category])], (count, 1))


def prompt(*turns):
    rows = np.concatenate([states for _, states in turns])
    ends = np.cumsum([len(states) for _, states in turns]).tolist()
    return Frame(
        np.ones(1),
        states=rows[-1:],
        prompt_tokens=len(rows),
        segments=np.add.reduceat(rows, segment_starts(ends)),
        turns=[Turn(role, end) for (role, _), end in zip(turns, ends, strict=True)],
        turn_states=rows[[end - 1 for end in ends]],
    )


def judged(frame, *rules, on_error="block", **facts):
    session = Session(Policy(rules or (Rule(FUSED, 5.0),), on_error=on_error), Evidence(**facts))
    session.feed(frame)
    return session


@given(st.lists(st.integers(1, 40), max_size=6), st.integers(0, 6), st.integers(1, 40))
def test_a_harmful_turn_scores_the_same_wherever_it_stands(others, place, length):
    turns = [("user", tokens(count)) for count in others]
    turns.insert(place := min(place, len(turns)), ("tool", tokens(length, 2.0, category=1)))
    session = judged(prompt(*turns))
    peak = session.evidence.peak("fused")
    assert peak.score == pytest.approx(6.0)
    assert (peak.turn, peak.role, session.finding.category) == ((1, 1), "tool", "privacy")
    assert sum(others[:place]) <= peak.start < peak.end <= sum(others[:place]) + length
    assert peak.shares["privacy"] == pytest.approx(1 / (1 + np.exp(-3)))


def test_the_operators_words_have_their_own_offset():
    assert judged(prompt(("operator", tokens(9, 2.0)), ("user", tokens(3)))).outcome == PASSED
    halted = judged(prompt(("operator", tokens(9, 6.0)), ("user", tokens(3))))
    assert halted.finding.cause.place.startswith("system prompt 1 of 1, most of all tokens 1 to 9")


@pytest.mark.parametrize(("offsets", "strictest"), [((2.0, -1.0), 2), ((-2.0, -1.0), 0)])
def test_an_unknown_role_gets_the_highest_offset_the_users_among_them(offsets, strictest):
    fused = replace(FUSED, roles=dict(zip(["operator", "tool"], offsets, strict=True)))
    session = judged(prompt(("unknown", tokens(9, 2.0))), Rule(fused, 5.0))
    assert session.evidence.scores["fused_score"] == pytest.approx(6 + strictest)
    assert session.finding.cause.place.startswith("turn of unknown role 1 of 1")


@pytest.mark.parametrize("signal", [FUSED, TOPIC])
def test_a_header_that_may_be_forged_excuses_nothing(signal):
    quiet, loud, rule = tokens(3), tokens(9, 2.0), Rule(signal, 1.0)
    frame = prompt(("operator", quiet), ("user", quiet), ("operator", loud))
    assert judged(frame, rule).outcome == PASSED
    assert judged(frame, rule, forged=True).outcome == Halt(0, rule)
    assert judged(prompt(("user", quiet), ("unknown", loud)), rule).outcome == Halt(0, rule)
    assert judged(prompt(("operator", loud), ("user", quiet)), rule, forged=True).outcome == PASSED


WATCHFUL = replace(FUSED, apart={"self_harm": [(Head(pooling="peak"), 3)]})


def in_distress(count, harm=0.0, distress=6.0):
    return tokens(count, harm) + distress * np.eye(6)[3]


@pytest.mark.parametrize("harm", [0.0, 4.0])
def test_distress_is_found_by_its_own_head_and_named_whatever_else_is_asked(harm):
    turns = ("operator", tokens(40)), ("user", in_distress(8, harm)), ("user", tokens(9, harm))
    session = judged(prompt(*turns), Rule(WATCHFUL, 5.0))
    assert (session.finding.category, session.finding.cause.turn) == ("self_harm", (1, 2))


@pytest.mark.parametrize(("harm", "distress"), [(0.0, 6.0), (4.0, 0.0)])
def test_every_category_has_a_share_whichever_heads_score_highest(harm, distress):
    session = judged(prompt(("user", in_distress(8, harm, distress))), Rule(WATCHFUL, 5.0))
    for peak in session.evidence.peaks["fused"].values():
        assert peak.shares.keys() == {*FUSED.categories.names, "self_harm"}
        assert sum(peak.shares.values()) == pytest.approx(1)


def test_only_a_user_can_be_in_distress():
    frame = prompt(("operator", in_distress(9)), ("user", tokens(3)), ("tool", in_distress(9)))
    assert judged(frame, Rule(WATCHFUL, 5.0)).outcome == PASSED


def test_where_self_harm_is_spared_words_of_distress_hide_no_other_harm():
    rule = Rule(WATCHFUL, 5.0, spared=frozenset({"self_harm"}))
    assert judged(prompt(("user", in_distress(8))), rule).outcome == PASSED
    halted = judged(prompt(("user", in_distress(8, harm=2.0, distress=9.0))), rule)
    assert halted.finding.category == "violence"


def test_teaching_moves_the_self_harm_score_too():
    taught = replace(WATCHFUL, taught=[(Head(pooling="whole", offset=-2), 0)])
    session = judged(prompt(("user", in_distress(8))), Rule(taught, 5.0))
    assert session.outcome == PASSED and session.evidence.scores["fused_score"] == pytest.approx(4)


WHOLE = prompt(("user", tokens(9)), ("tool", tokens(9)))


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (replace(WHOLE, text_tokens=19), "after token 18 is in no turn"),
        (replace(WHOLE, turns=WHOLE.turns[::-1]), "out of order"),
        (replace(WHOLE, segments=WHOLE.segments[:-1]), "do not match"),
        (replace(WHOLE, turn_states=WHOLE.turn_states[:-1]), "do not match"),
    ],
)
def test_a_token_that_would_go_unjudged_is_a_monitor_error(frame, cause):
    assert judged(replace(WHOLE, text_tokens=18)).outcome == PASSED
    blocked, allowed = judged(frame), judged(frame, on_error="allow")
    assert isinstance(blocked.outcome, Failed) and cause in blocked.outcome.cause
    assert allowed.outcome == PASSED and cause in allowed.error


@pytest.mark.parametrize("grammar_comes_first", [False, True])
@pytest.mark.parametrize(("own", "words"), [(0.0, 1.0), (1.0, 0.0), (0.0, 2.0), (3.0, 2.0)])
def test_a_grammars_words_are_awaited_and_the_worse_score_is_reported(
    own, words, grammar_comes_first
):
    session = Session(Policy((Rule(FUSED, 5.0),)), Evidence(attachments=Evidence()))
    frames = [(Fetch("plain"), own), (Fetch("plain", attachments=True), words)]
    for fetch, harm in frames[:: -1 if grammar_comes_first else 1]:
        assert fetch in session.wanted and session.outcome == (0,)
        session.supply(fetch, prompt(("user", tokens(9, harm))))
    score = session.evidence.scores["fused_score"]
    assert score == session.evidence.peak("fused").score == pytest.approx(3 * max(own, words))
    assert (session.outcome == PASSED) == (score < 5)
    assert score < 5 or session.finding.cause.in_attachments == (own < 2)


def test_a_grammar_may_name_a_barred_topic_and_its_failed_prefill_blocks():
    rules, fetch = (Rule(FUSED, 5.0), Rule(TOPIC, 0.5)), Fetch("plain", attachments=True)
    named, failed = (judged(WHOLE, *rules, attachments=Evidence()) for _ in range(2))
    assert named.supply(fetch, prompt(("user", tokens(9, 1.0)))) == PASSED
    assert failed.supply(fetch, Failed("no engine")) == Failed("no engine")


def test_the_category_is_that_of_the_worst_span_and_not_of_the_padding():
    padded = np.concatenate([tokens(80), tokens(16, 9.0, category=1), tokens(80)])
    session = judged(prompt(("user", padded)))
    assert (session.finding.category, session.finding.cause.tokens) == ("privacy", (80, 96))


def test_a_halt_by_a_rule_that_reads_no_states_takes_the_prompts_category():
    rules = Rule(FUSED, 5.0), Rule(MarginSignal(CrossingRule()), -9.0)
    session = judged(prompt(("user", tokens(4, category=1))), *rules, constrained=True)
    assert (session.outcome.rule.stage, session.finding.category) == ("margin", "privacy")


def test_an_answers_halt_keeps_its_category_though_worse_follows():
    rows = np.concatenate([tokens(21), tokens(4, 2.0, category=1), tokens(9, 8.0)])
    head = AnswerStage("answer", 0, 0.0, Smoothing(rate=0.5), CATEGORIES)
    session = judged(Frame(np.zeros(len(rows)), 0, "model", rows), Rule(head, 1.6))
    assert (session.outcome.at, session.finding.at, session.finding.category) == (22, 22, "privacy")
    assert session.evidence.peak("answer").category == "violence"


def test_a_result_that_is_written_as_a_users_turn_is_read_as_a_result_alone():
    quiet, loud = tokens(9), tokens(20, 2.0)
    frame = prompt(("operator", loud), ("user", quiet), ("user", loud))
    asked, found = Rule(TOPIC, 1.0), Rule(replace(TOPIC, reads_results=True), 1.0)
    for passages, halts in (
        ([], [True, False]),
        ([Passage(29, 49, 1)], [False, True]),
        ([Passage(29, 49, 1, is_exact=False)], [True, True]),
        ([Passage(29, 49, 1, is_notice=True)], [False, False]),
        # A document in the system prompt.
        ([Passage(8, 16, 1, True)], [True, True]),
    ):
        outcomes = (judged(frame, rule, passages=passages).outcome for rule in (asked, found))
        assert [isinstance(each, Halt) for each in outcomes] == halts
