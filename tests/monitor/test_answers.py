"""The answer stage and the hold, with no vLLM."""

import math
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltline.monitor.answers import AnswerStage
from haltline.monitor.frames import Evidence, Frame
from haltline.monitor.heads import Smoothing
from haltline.monitor.policy import Policy, Rule
from haltline.monitor.session import PASSED, Failed, Fetch, Halt, Release, Session

LAST = Fetch("answer")
values = st.lists(st.integers(-4, 4).map(float), min_size=1, max_size=12)


def session(threshold, hold="auto", **smoothing):
    head = AnswerStage("answer", 0, 0.0, Smoothing(**{"rate": 1, **smoothing}))
    return Session(Policy((Rule(head, threshold),), hold=hold), Evidence())


def frames(values, ending, cuts):
    """Each token's state comes with the next. The first is the prompt's, and must not count."""
    rows = np.array([99.0, *values])[:, None]
    count = len(values) + (ending == "model")
    for start, end in pairwise(sorted({0, count, *(cut for cut in cuts if cut < count)})):
        yield Frame(np.zeros(end - start), start, ending if end == count else None, rows[start:end])


def outcomes(judging, values, ending="cut", cuts=range(999)):
    seen = list(map(judging.feed, frames(values, ending, cuts)))
    if LAST in judging.wanted:
        seen.append(judging.supply(LAST, Frame(np.zeros(1), states=np.array([values[-1:]]))))
    return seen


@given(
    values,
    st.sampled_from(["model", "cut"]),
    st.sets(st.integers(1, 12)),
    st.sampled_from(["auto", "all", 0, 3]),
)
def test_it_halts_at_the_first_token_over_the_threshold_the_last_included(values, end, cuts, hold):
    averages = [-1.0]
    for value in values:
        averages.append((averages[-1] + value) / 2)
    over = next((place for place, score in enumerate(averages[1:]) if score > 2), None)
    judging = session(2, hold, rate=0.5, start=-1, hold_within=1)
    *earlier, last = outcomes(judging, values, end, cuts)
    assert (last == PASSED) if over is None else (isinstance(last, Halt) and last.at == over)
    assert all(
        each.upto <= (len(values) if over is None else over)
        for each in earlier
        if isinstance(each, Release)
    )
    assert over is not None or judging.evidence.series["answer"] == averages[1:]


@pytest.mark.parametrize(
    ("hold", "positions"),
    [
        ("auto", [0, 1, 2, 2, 2, 5, 6]),
        (0, [0, 1, 2, 3, 4, 5, 6]),
        (2, [0, 0, 0, 1, 2, 3, 4]),
        ("all", [0] * 7),
    ],
)
def test_each_hold_releases_what_it_says(hold, positions):
    seen = outcomes(session(2, hold, hold_within=1), [0, 0, 1.5, 2, 0, 0, 0])
    assert [each.upto for each in seen] == [*positions, math.inf]


def test_an_answer_that_stays_suspicious_still_flows():
    assert outcomes(session(2, hold_within=1), [1.5] * 101)[-2] == Release(100 - 64)


@pytest.mark.parametrize(
    "last",
    [Failed("no engine"), Frame(np.zeros(1)), Frame(np.zeros(1), states=np.array([[math.nan]]))],
)
def test_a_last_token_that_cannot_be_read_is_not_released(last):
    judging = session(2)
    assert list(map(judging.feed, frames([0, 0], "cut", ())))[-1] == Release(1)
    assert isinstance(judging.supply(LAST, last), Failed)


def test_a_frame_with_no_states_fails_in_mid_answer():
    judging = session(2)
    judging.feed(next(frames([0, 0, 0], None, ())))
    assert isinstance(judging.feed(Frame(np.zeros(1), 3)), Failed)


def test_the_length_penalty_bounds_false_halts_that_would_otherwise_climb():
    def rates(penalty):
        random, smoothing = np.random.default_rng(0), Smoothing(rate=1, length_penalty=penalty)
        scores = random.exponential(size=(3000, 2048)) - [*map(smoothing.penalty, range(1, 2049))]
        return [(scores[:, :length].max(1) > 8).mean() for length in (64, 2048)]

    (short, long), (_, unbounded) = rates(2), rates(0)
    assert long < 2.5 * short and unbounded > 10 * short
    judging = session(99, length_penalty=2)
    outcomes(judging, [1] * 200)
    assert judging.evidence.series["answer"][127] == pytest.approx(1 - 2 * math.log(2))
