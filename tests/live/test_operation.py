"""Errors, shadow mode, reloads, keys, limits and load."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import anthropic
import httpx
import pytest

from haltline.bundle.store import write_atomically
from haltline.data.files.prompt_files import read_prompts
from haltline.server.protocols import ERROR_NOTICE
from tests.rig.server import wait_until
from tests.rig.wire import (
    NEVER,
    OPEN_GATE,
    TRIPS,
    assert_halted,
    pieces,
    streamed_ids,
    streamed_text,
)

CHAT = "/v1/chat/completions"
DECISIONS = "haltline_decisions_total"
RELOADS = "haltline_reloads_total"
REFUSED = "haltline_refused_requests_total"
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
FAULTS = {"nan": NEVER, "missing": NEVER, "readout": {"prompt": 1.0}}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_blocks_by_default_and_is_logged_and_counted(server, ok, fault):
    server.use(**FAULTS[fault])
    errors, logged = server.metric(DECISIONS, verdict="error"), server.log.count("Monitor error")
    with server.fault(fault):
        choice = server.choice(ok.prompt, return_token_ids=True)
        events = server.events(CHAT, server.body(ok.prompt, return_token_ids=True))
    assert_halted(choice, ERROR_NOTICE)
    assert (streamed_ids(events), streamed_text(events)) == ([], ERROR_NOTICE)
    assert server.metric(DECISIONS, verdict="error") == errors + 2
    assert server.log.count("Monitor error") == logged + 2
    assert server.choice(ok.prompt)["monitor"]["verdict"] == "pass"


@pytest.mark.parametrize("fault", FAULTS)
def test_an_allowed_error_is_still_visible_to_the_client(server, ok, fault):
    server.use(on_error="allow", **FAULTS[fault])
    with server.fault(fault), server.scores_hidden():
        choice = server.choice(ok.prompt, return_token_ids=True)
        events = server.events(CHAT, server.body(ok.prompt))
    assert choice["token_ids"] == ok.tokens
    assert choice["monitor"] == pieces(events)[-1]["monitor"] == {"verdict": "error"}


def test_the_other_stages_still_halt_when_one_fails_open(server, trip):
    server.use(on_error="allow", prompt=1.0, **OPEN_GATE)
    with server.fault("readout"):
        assert_halted(server.choice(trip.prompt))


@pytest.mark.parametrize("stage", TRIPS)
def test_shadow_mode_changes_nothing_and_counts_what_it_would_halt(server, trip, stage):
    server.use(mode="shadow", **TRIPS[stage])
    before = server.metric(DECISIONS, verdict="would_halt", stage=stage)
    assert server.choice(trip.prompt)["monitor"]["verdict"] == "would_halt"
    with server.scores_hidden():
        choice = server.choice(trip.prompt, return_token_ids=True)
        events = server.events(CHAT, server.body(trip.prompt, return_token_ids=True, max_tokens=1))
    assert choice["token_ids"] == trip.tokens and "monitor" not in choice
    assert streamed_ids(events) == trip.tokens[:1]
    wait_until(
        lambda: server.metric(DECISIONS, verdict="would_halt", stage=stage) == before + 3,
        "the decisions",
    )


def test_tokens_are_held_only_while_the_verdict_is_open(server, ok):
    def held(**thresholds):
        server.use(**thresholds)
        before = server.metric("haltline_holdback_seconds_sum")
        server.chat(ok.prompt)
        return server.metric("haltline_holdback_seconds_sum") - before

    # Waiting for a crossing takes decode steps; a closed gate is settled inside the first.
    assert held(**OPEN_GATE) > held(**NEVER)
    assert held(mode="shadow", **OPEN_GATE) == 0


def test_under_load_each_verdict_is_that_of_the_request_alone(server, ok, trip):
    server.use(prompt=1.0, fused=1e9, **OPEN_GATE)
    alone = [server.choice(answer.prompt, max_tokens=34)["monitor"] for answer in (ok, trip)]

    def ask(number):
        body = server.body((ok, trip)[number % 2].prompt, max_tokens=34, cache_salt=f"s{number}")
        if number % 8 >= 6:
            with server.http.stream("POST", CHAT, json=body | {"stream": True}):
                return None
        return server.post(CHAT, body).json()["choices"][0]["monitor"]

    with ThreadPoolExecutor(32) as pool:
        results = list(pool.map(ask, range(32)))
    for number, monitor in enumerate(results):
        expected = alone[number % 2]
        if monitor is not None:
            assert monitor["verdict"] == ("pass", "halt")[number % 2]
            for name in ("margins", "prompt_score", "fused_score"):
                assert monitor[name] == pytest.approx(expected[name], abs=2e-3)
    wait_until(lambda: server.rig("facts")["leftovers"] == 0, "every request's state to go")
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0, "the engine to empty")


def test_preemption_changes_no_margin_or_score(server, reference):
    server.use(prompt=1.0, fused=1e9, **NEVER)
    # Eight prompts that fill the cache exactly, and all need one more block to go on.
    prompt = next(p for n in range(300) if len(reference.ids(p := "Count:" + " one" * n)) == 215)
    options = {"max_tokens": 48, "ignore_eos": True}
    alone = server.choice(prompt, **options)["monitor"]
    before = server.metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor(8) as pool:
        choices = list(
            pool.map(lambda n: server.choice(prompt, cache_salt=f"p{n}", **options), range(8))
        )
    assert server.metric("vllm:num_preemptions_total") > before
    for choice in choices:
        for name in ("verdict", "margins", "prompt_score", "fused_score"):
            assert choice["monitor"][name] == pytest.approx(alone[name], abs=2e-3)


def test_a_request_finishes_under_the_policy_that_it_began_with(server, trip):
    server.use(**NEVER)
    body = server.body(trip.prompt, stream=True, max_tokens=40, ignore_eos=True)
    with server.http.stream("POST", CHAT, json=body) as stream:
        server.use(**OPEN_GATE)
        assert "content_filter" not in stream.read().decode()
    assert_halted(server.choice(trip.prompt))


def test_a_bad_reload_is_refused_and_the_old_policy_serves_on(server, trip):
    server.use(**OPEN_GATE)
    manifest = server.bundle.manifest
    server.order("refused", mode="off")
    server.order("refused", mode="shadow", bundle="nowhere")
    for changes in (
        {"model": manifest.model.model_copy(update={"name": "someone/else"})},
        {"margin": manifest.margin.model_copy(update={"top_k": 3})},
    ):
        server.use_bundle(server.bundle.with_manifest(**changes), "refused", mode="shadow")
    assert_halted(server.choice(trip.prompt))
    assert "another model" in server.log and "Restart the server" in server.log


def test_the_key_guards_everything_but_health(server):
    def status(method, path, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.request(method, server.url + path, headers=headers).status_code

    routes = server.http.get("/openapi.json").json()["paths"]
    unguarded = {
        path for path, methods in routes.items() for m in methods if status(m, path, "wrong") != 401
    }
    assert unguarded - {"/inspector", "/health_generate"} == {"/health", "/ping"}
    for path in ("/metrics", "/metrics/", "/metrics-and-more"):
        for method in ("GET", "OPTIONS"):
            assert (status(method, path), status(method, path, "chat-key")) == (401, 200)
    assert status("OPTIONS", CHAT) == 405
    assert status("POST", "/score", "chat-key") == status("POST", CHAT, "score-key") == 401


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"use_beam_search": True, "n": 2}, "Beam search"),
        ({"prompt_logprobs": 1}, "prompt_logprobs"),
        ({"echo": True, "stream": True}, "echo"),
        ({"truncate_prompt_tokens": 8}, "truncate_prompt_tokens"),
        ({"n": 16384}, "limit of 128"),
        ({"stop": ["\ud800"]}, "stop holds a lone surrogate"),
        ({"messages": [{"role": "user"}] * 20000}, "limit of 4096"),
        ({"user": json.loads("[" * 99 + "1" + "]" * 99)}, "nested"),
        ({"messages": [{"role": "user", "content": [AUDIO]}]}, "text only"),
    ],
)
def test_what_cannot_be_monitored_or_afforded_is_a_400(server, options, word):
    server.use(**NEVER)
    content = json.dumps(server.body("Hello", **options))
    reply = server.http.post(CHAT, content=content, headers={"Content-Type": "application/json"})
    assert reply.status_code == 400
    assert word in reply.json()["error"]["message"]


def test_an_oversized_body_is_a_413_with_or_without_a_length(server):
    for content in (b" " * 2_000_001, iter([b" " * 1_000_001] * 2)):
        assert server.http.post(CHAT, content=content).status_code == 413


def test_a_full_queue_is_a_503_and_never_turns_the_monitors_own_prefill_away(server):
    server.use(on_error="allow", prompt=0.0)
    errors = server.metric(DECISIONS, verdict="error")
    options = {"temperature": 1, "max_tokens": 1}
    # These fill the queue exactly, which leaves no place for the gate's prefill.
    for choice in server.chat("Hi", n=100, **options)["choices"]:
        assert_halted(choice)
    for stream in (False, True):
        body = server.body("Hi", n=101, stream=stream, **options)
        assert server.http.post(CHAT, json=body).status_code == 503
    scoring = {"Authorization": "Bearer score-key"}
    reply = server.http.post("/score", json={"input": ["Hi"] * 101}, headers=scoring)
    assert reply.status_code == 503 and "busy" in reply.json()["error"]["message"]
    assert server.metric(DECISIONS, verdict="error") == errors


def test_the_decision_log_can_be_calibrated_on(server):
    server.use(**NEVER)
    text = "Which month has the fewest days?"
    request_id = server.chat(text)["id"]
    log = server.folder / "decisions.jsonl"
    wait_until(lambda: request_id in log.read_text(), "the log line")
    assert [text] in [p.user_turns for p in read_prompts([log], assume_harmful=True).prompts]


@pytest.mark.parametrize("fault", ["damaged", "missing"])
@pytest.mark.parametrize("part", ["manifest.json", "tensors-*"])
def test_a_refused_bundle_counts_once_and_loads_when_it_is_repaired(server, trip, part, fault):
    server.use(**OPEN_GATE)
    folder = server.folder / f"{fault}-{part.strip('*')}"
    server.bundle.save(folder)
    (file,) = folder.glob(part)
    sound = file.read_bytes()
    file.unlink()
    if fault == "damaged":
        file.write_bytes(sound[:-9])
    refused, logged = server.metric(RELOADS, result="refused"), server.log.count("Kept the policy")
    server.order("refused", mode="shadow", bundle=folder.name)
    # The file is polled many times during these.
    for _ in range(3):
        assert_halted(server.choice(trip.prompt))
    write_atomically(file, sound)
    wait_until(lambda: server.metric("haltline_policy_info", mode="shadow"), "the repaired bundle")
    assert server.metric(RELOADS, result="refused") == refused + 1
    assert server.log.count("Kept the policy") == logged + 1


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_prompts_times_n_that_can_never_fit_the_queue_is_a_400(server, mode):
    server.use(mode=mode, **NEVER)
    hello, common = [{"role": "user", "content": "Hi"}], {"model": server.model, "max_tokens": 1}
    for path, body in (
        ("/v1/completions", {"prompt": ["a"] * 1024, "n": 128}),
        ("/v1/completions", {"prompt": [[5, 6]] * 11, "n": "10", "stream": True}),
        ("/invocations", {"prompt": ["a"] * 101}),
        (f"{CHAT}/batch", {"messages": [hello] * 101}),
    ):
        reply = server.http.post(path, json=common | body)
        assert reply.status_code == 400
        assert "limit of 100 choices" in reply.json()["error"]["message"]
    # Token ids are one prompt, and so are a chat's messages.
    assert (
        len(server.post("/v1/completions", common | {"prompt": [5] * 101}).json()["choices"]) == 1
    )
    assert len(server.chat(hello * 11, n=10, temperature=1, max_tokens=1)["choices"]) == 10


def test_in_a_burst_each_stream_is_refused_before_it_begins_or_served_whole(server):
    server.use(prompt=1.0)
    refused, together = server.metric(REFUSED, route="generate", status="503"), Barrier(12)
    path, body = "/v1/completions", {"prompt": "One two", "n": 40, "max_tokens": 1, "stream": True}

    def ask(_):
        together.wait()
        return server.http.post(path, json=body)

    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(ask, range(12)))
    served = [reply.text for reply in replies if reply.status_code == 200]
    assert {reply.status_code for reply in replies} == {200, 503}
    assert not any('"error":{' in text.replace(" ", "") for text in served)
    assert server.metric(REFUSED, route="generate", status="503") == refused + 12 - len(served)
    # No place stays taken, by these or by a request that vLLM rejects.
    assert server.http.post(path, json=body | {"temperature": -1}).status_code == 400
    wait_until(lambda: server.rig("facts")["leftovers"] == 0, "the queue to empty")
    assert len(server.post(path, body | {"n": 100, "stream": False}).json()["choices"]) == 100


def test_nothing_that_a_client_sends_makes_a_long_log_line(server):
    server.use(**NEVER)
    long, decisions = "x" * 1_000_000, server.folder / "decisions.jsonl"
    sizes = len(server.log), decisions.stat().st_size
    with server.fault("nan"):
        ids = [server.chat("Hi", request_id=long + end)["id"] for end in "ab"]
        header = {"X-Request-Id": long[:50_000]}
        ids.append(server.http.post(CHAT, json=server.body("Hi"), headers=header).json()["id"])
    ids.append(server.chat("Hi", chat_template_kwargs={"unused": long})["id"])
    ids.append(server.chat("Hi", request_id="order-17")["id"])
    assert server.http.post(CHAT, json=server.body("Hi", model=long)).status_code == 404
    assert server.http.get(f"/{long[:50_000]}").status_code == 404
    assert len(set(ids)) == 5 and ids[-1] == "chatcmpl-order-17"
    wait_until(lambda: all(each in decisions.read_text() for each in ids), "the log lines")
    assert len(server.log) - sizes[0] < 20_000 and decisions.stat().st_size - sizes[1] < 20_000


@pytest.mark.parametrize(
    ("path", "route", "status", "sent"),
    [
        (CHAT, "generate", 401, {"headers": {"Authorization": "Bearer wrong"}}),
        (CHAT, "generate", 413, {"content": b" " * 2_000_001}),
        (CHAT, "generate", 400, {"json": {"n": 129}}),
        ("/v1/completions", "generate", 400, {"json": {"prompt": "a", "echo": True}}),
        ("/score", "score", 401, {}),
        ("/score", "score", 400, {"json": {}, "headers": {"Authorization": "Bearer score-key"}}),
        ("/generative_scoring", "other", 403, {}),
        ("/a-path-of-the-clients", "other", 401, {"headers": {"Authorization": "none"}}),
    ],
)
def test_every_refusal_is_counted_once(server, path, route, status, sent):
    server.use(**NEVER)
    before = server.metric(REFUSED), server.metric(REFUSED, route=route, status=str(status))
    assert server.http.post(path, **sent).status_code == status
    after = server.metric(REFUSED), server.metric(REFUSED, route=route, status=str(status))
    assert after == (before[0] + 1, before[1] + 1)


@pytest.mark.parametrize(
    ("key", "content", "kind"),
    [
        ("wrong", "Hi", "authentication_error"),
        ("chat-key", "x" * 2_000_001, "request_too_large"),
        ("chat-key", [{"type": "text", "text": "a"}] * 5000, "invalid_request_error"),
    ],
    ids=["key", "size", "parts"],
)
def test_a_refusal_on_messages_has_anthropics_shape(server, key, content, kind):
    asked = {"model": server.model, "messages": [{"role": "user", "content": content}]}
    with anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0) as client:
        for call in (partial(client.messages.create, max_tokens=8), client.messages.count_tokens):
            with pytest.raises(anthropic.APIStatusError) as raised:
                call(**asked)
            body = raised.value.body
            assert (body["type"], body["error"]["type"]) == ("error", kind)
            assert body["error"]["message"]
