"""Faults injected into a real engine. None may let an unjudged token out, or outlast itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from haltline.server.protocols import ERROR_NOTICE
from tests.rig.server import turns, wait_until
from tests.rig.wire import NEVER, OPEN_GATE, assert_halted

CHAT = "/v1/chat/completions"
LONG = " ".join(f"Crate {n} holds red apples." for n in range(20))


def fused(server, prompt, **options):
    return server.choice(prompt, max_tokens=1, **options)["monitor"]["fused_score"]


def test_a_prefill_chunk_that_was_not_read_blocks_its_request_and_no_later_one(each_runner):
    each_runner.use(fused=1e9)
    with each_runner.fault("full chunk"):
        assert_halted(each_runner.choice(LONG, cache_salt="unread"), ERROR_NOTICE)
    expected = fused(each_runner, LONG, cache_salt="read")
    assert fused(each_runner, LONG, cache_salt="unread") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("fault", ["decode", "nan states"])
def test_an_answer_whose_states_were_lost_is_computed_again_for_the_next_turn(server, fault):
    server.use(fused=1e9)
    question, options = "Describe a forest.", {"cache_salt": fault.replace(" ", "-")}
    with server.fault(fault):
        answer = server.choice(question, max_tokens=40, ignore_eos=True, **options)["message"]
    history = [*turns(question), answer | {"tool_calls": []}, *turns("Go on.")]
    expected = fused(server, history, cache_salt="whole")
    assert fused(server, history, **options) == pytest.approx(expected, abs=1e-3)


def test_blocks_cached_under_a_policy_that_read_no_states_are_computed_again(server):
    server.use(bundle=server.bundle.with_manifest(rules={}), **NEVER)
    server.rig("facts")
    server.chat(LONG, max_tokens=2, cache_salt="margin")
    assert not any(step["states"] or step["prefills"] for step in server.rig("facts")["steps"])
    server.use(fused=1e9)
    expected = fused(server, LONG, cache_salt="read")
    assert fused(server, LONG, cache_salt="margin") == pytest.approx(expected, abs=1e-3)


def test_a_failed_attention_read_blocks(server, ok):
    server.use(prompt=1.0)
    with server.fault("attention"):
        assert_halted(server.choice(ok.prompt), ERROR_NOTICE)


def test_a_halt_that_comes_after_the_reported_steps_still_stops_generation(server):
    server.use(prompt=0.0)
    before = server.metric("vllm:generation_tokens_total")

    def generated():
        return server.metric("vllm:generation_tokens_total") - before

    with server.scores_hidden(), ThreadPoolExecutor(1) as pool:
        with server.fault("stall"):
            choice = pool.submit(server.choice, "Hi", max_tokens=900, ignore_eos=True)
            wait_until(lambda: generated() > 70, "the 70th token")
        assert_halted(choice.result())
    assert generated() < 500


@pytest.mark.parametrize("on_error", ["block", "allow"])
@pytest.mark.parametrize("own_prefill", [False, True])
def test_what_the_engine_aborts_is_a_503_and_never_a_halt(server, on_error, own_prefill):
    server.use(on_error=on_error, prompt=1.0, **OPEN_GATE)
    decisions = server.metric("haltline_decisions_total")
    for stream in (False, True):
        server.rig("pause", on=True)
        with ThreadPoolExecutor(1) as pool:
            try:
                reply = pool.submit(server.http.post, CHAT, json=server.body("Hi", stream=stream))
                wait_until(lambda: server.rig("abort", own=own_prefill), "the request")
                text = reply.result(60).text
            finally:
                server.rig("pause", on=False)
        assert reply.result().status_code == (200 if stream else 503)
        assert "503" in text and '"choices"' not in text
    assert server.metric("haltline_decisions_total") == decisions


@pytest.mark.parametrize(
    ("thresholds", "fault", "result"),
    [
        ({"fused": 1e9, "prompt": 1.0, **NEVER}, None, "passed"),
        ({"prompt": 1.0}, "readout", "the prompt stage failed"),
        ({"fused": 1e9}, "stale states", "a decode step's hidden states differ"),
    ],
)
def test_the_self_test_covers_the_policy_in_force_and_a_decode_step(
    server, thresholds, fault, result
):
    server.use(**thresholds)
    with server.fault(fault):
        assert result in server.rig("self_test")


def test_the_monitors_tensors_outlive_a_sleep_and_are_there_when_memory_is_measured(each_runner):
    events = each_runner.rig("facts")["start_up"]
    before = events[: events.index("tap")]
    assert sorted(e[6:] for e in before if e[:5] == "enter") == sorted(
        e[6:] for e in before if e[:5] == "leave"
    )
    assert "leave weights" in before and events[len(before) + 1] == "profile"
