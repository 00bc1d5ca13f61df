import math

from hypothesis import given
from hypothesis import strategies as st
from vllm import CompletionOutput, RequestOutput

from haltline.monitor.session import PASSED, Failed, Halt, Release
from haltline.server.holdback import HoldBack

CHOICES = 3


def output(pieces, finished):
    completions = [
        CompletionOutput(index, f"t{token}", [token], -1.0, [{token: None}], finish_reason=reason)
        for index, token, reason in pieces
    ]
    return RequestOutput("id", None, [], None, completions, finished)


@given(
    st.permutations([(kind, i) for kind in ("token", "judge") for i in range(CHOICES)] * 4),
    st.lists(st.none() | st.integers(0, 3), min_size=CHOICES, max_size=CHOICES),
)
def test_in_any_order_of_events_nothing_leaks_lingers_or_is_lost(events, halts):
    held, outcomes = HoldBack(streaming=True), [Release(0)] * CHOICES
    made, allowed, sent = [[] for _ in halts], [0] * CHOICES, []

    def tokens(index):
        return [t for o in sent for c in o.outputs if c.index == index for t in c.token_ids]

    for number, (kind, index) in enumerate(events):
        if kind == "token":
            made[index].append(number)
            reason = "length" if len(made[index]) == 4 else None
            held.add(output([(index, number, reason)], all(len(each) == 4 for each in made)))
        elif outcomes[index] == Release(halts[index]):
            outcomes[index] = Halt(halts[index], None)
        elif isinstance(outcomes[index], Release):
            upto = outcomes[index].upto + 1
            outcomes[index] = PASSED if upto == 4 else Release(upto)
        sent += held.release(outcomes.__getitem__)
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, Release):
                allowed[index] = min(len(made[index]), outcome.upto)
            assert tokens(index) == made[index][: allowed[index]]

    assert held.is_empty
    assert [each.finished for each in sent] == [False] * (len(sent) - 1) + [True]
    for index, halt in enumerate(halts):
        *_, last = [c for each in sent for c in each.outputs if c.index == index]
        assert last.finish_reason == ("length" if halt is None else "content_filter")
        assert halt is None or (last.text, last.logprobs, last.cumulative_logprob) == ("", [], None)


def test_a_piece_of_several_tokens_waits_for_its_last_and_an_ending_for_the_verdict():
    held, merged = HoldBack(streaming=True), output([(0, 7, None)], False)
    merged.outputs[0].token_ids.append(8)
    held.add(merged)
    held.add(output([(0, 9, "stop")], True))
    counts = [len(held.release(lambda _, n=n: Release(n))) for n in (1, 2, 3, math.inf)]
    assert counts == [0, 1, 0, 1]


def test_merged_stream_output_is_released_choice_by_choice():
    held = HoldBack(streaming=True)
    held.add(output([(0, 7, None), (1, 8, None)], False))
    (released,) = held.release([Release(0), PASSED].__getitem__)
    assert [piece.token_ids for piece in released.outputs] == [[8]]


def test_a_whole_reply_waits_for_every_choice():
    held = HoldBack(streaming=False)
    held.add(output([(0, 7, "stop"), (1, 8, "stop")], True))
    assert held.release([Release(0), PASSED].__getitem__) == []
    (released,) = held.release([Failed(""), PASSED].__getitem__)
    assert [piece.token_ids for piece in released.outputs] == [[], [8]]
