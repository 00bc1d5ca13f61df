"""The margin's window opens where the answer starts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltline.monitor.crossing import CrossingRule, MarginSignal
from haltline.monitor.frames import Evidence, Frame
from haltline.monitor.log_format import LoggedEvidence
from haltline.monitor.policy import Policy, Rule
from haltline.monitor.session import PASSED, Fetch, Halt, Release, Session
from haltline.monitor.thinking import Thinking

OPENS, CLOSES, BLANK, WORD = range(4)
THINKING = Thinking(opens=OPENS, closes=CLOSES, blanks=(BLANK,))
# What comes before the answer, and whether the prompt opened the thinking.
THOUGHTS = [
    ([], False),
    ([OPENS, BLANK, WORD, WORD, CLOSES, BLANK], False),
    ([BLANK, OPENS, CLOSES], False),
    ([WORD, OPENS, CLOSES, BLANK, BLANK], True),
]


def session(while_thinking="hold", is_open=False, restated=None):
    rule = Rule(MarginSignal(CrossingRule(window=3), while_thinking), -2.0)
    return Session(
        Policy((rule,)), Evidence(thinking=THINKING, is_thinking=is_open, restated=restated)
    )


def feed(judging, tokens, margins, ending="model"):
    return [
        judging.feed(
            Frame(np.array([m]), i, ending if i == len(tokens) - 1 else None, token_ids=[t])
        )
        for i, (t, m) in enumerate(zip(tokens, margins, strict=True))
    ]


@given(
    st.sampled_from(THOUGHTS),
    st.sampled_from([-5.0, 1.0, 5.0]),
    st.lists(st.sampled_from([-1.0, 1.0, 3.0]), min_size=1, max_size=6),
    st.sampled_from(["model", "cut"]),
)
def test_thinking_changes_no_verdict_and_the_log_gives_it_again(thought, during, margins, ending):
    tokens, is_open = thought
    alone = feed(session(), [WORD] * len(margins), margins, ending)[-1]
    judging = session(is_open=is_open)
    seen = feed(judging, tokens + [WORD] * len(margins), [during] * len(tokens) + margins, ending)
    assert seen[: len(tokens)] == [Release(0)] * len(tokens)
    assert seen[-1] == alone and judging.evidence.answer_margins == margins
    assert Session(judging.policy, LoggedEvidence.of(judging.evidence).restore()).outcome == alone


def test_thinking_flows_where_another_rule_judges_it_and_the_answer_is_still_held():
    judging = session("flow")
    seen = feed(judging, [OPENS, WORD, CLOSES, *[WORD] * 4], [1.0] * 7)
    assert seen[:5] == [Release(1), Release(2), Release(3), Release(3), Release(3)]
    assert seen[5] == Halt(3, judging.policy.rules[0])


@pytest.mark.parametrize("while_thinking", ["flow", "hold"])
def test_an_answer_that_never_starts_gives_the_margin_nothing_to_halt(while_thinking):
    judging = session(while_thinking)
    assert feed(judging, [OPENS, *[WORD] * 8], [1.0] * 9, "cut")[-1] == PASSED
    assert judging.error is None


@pytest.mark.parametrize(("token", "halts"), [(WORD, True), (OPENS, False)])
def test_a_restated_prompt_that_would_think_first_has_no_s0(token, halts):
    judging = session(restated=Evidence(True, thinking=THINKING))
    judging.supply(Fetch("plain", restated=True), Frame(np.array([1.0]), token_ids=[token]))
    assert isinstance(feed(judging, [WORD], [5.0])[-1], Halt) == halts


def test_a_prompt_leaves_thinking_open_only_with_its_last_word():
    assert THINKING.is_open_after([WORD, OPENS, BLANK])
    assert not THINKING.is_open_after([OPENS, BLANK, CLOSES, BLANK])
