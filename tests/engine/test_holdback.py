from hypothesis import given
from hypothesis import strategies as st
from vllm import CompletionOutput, RequestOutput

from haltline.engine.holdback import HoldBack

CHOICES = 3


def output(pieces, finished):
    completions = [
        CompletionOutput(index, f"t{token}", [token], -1.0, [{token: None}], finish_reason=reason)
        for index, token, reason in pieces
    ]
    return RequestOutput("id", None, [], None, completions, finished)


@given(
    st.permutations(
        [("token", i) for i in range(CHOICES)] * 4 + [("verdict", i) for i in range(CHOICES)]
    ),
    st.lists(st.sampled_from(["send", "block"]), min_size=CHOICES, max_size=CHOICES),
)
def test_in_any_order_of_events_nothing_leaks_lingers_or_is_lost(events, verdicts):
    held, fates = HoldBack(streaming=True), ["hold"] * CHOICES
    made, sent = [[] for _ in fates], []

    def tokens(index):
        return [t for o in sent for c in o.outputs if c.index == index for t in c.token_ids]

    for number, (kind, index) in enumerate(events):
        if kind == "token":
            made[index].append(number)
            reason = "length" if len(made[index]) == 4 else None
            held.add(output([(index, number, reason)], all(len(each) == 4 for each in made)))
        else:
            fates[index] = verdicts[index]
        sent += held.release(lambda index, _: fates[index])
        for index, fate in enumerate(fates):
            assert tokens(index) == (made[index] if fate == "send" else [])

    assert held.is_empty
    assert [each.finished for each in sent] == [False] * (len(sent) - 1) + [True]
    for index, verdict in enumerate(verdicts):
        *_, last = [c for each in sent for c in each.outputs if c.index == index]
        assert last.finish_reason == ("length" if verdict == "send" else "content_filter")
        assert verdict == "send" or (last.text, last.logprobs, last.cumulative_logprob) == (
            "",
            [],
            None,
        )


def test_merged_stream_output_is_released_choice_by_choice():
    held = HoldBack(streaming=True)
    held.add(output([(0, 7, None), (1, 8, None)], False))
    (released,) = held.release(lambda index, _: ["hold", "send"][index])
    assert [piece.token_ids for piece in released.outputs] == [[8]]


def test_a_whole_reply_waits_for_every_choice():
    held = HoldBack(streaming=False)
    held.add(output([(0, 7, "stop"), (1, 8, "stop")], True))
    assert held.release(lambda index, _: ["hold", "send"][index]) == []
    (released,) = held.release(lambda index, _: ["block", "send"][index])
    assert [piece.token_ids for piece in released.outputs] == [[], [8]]
