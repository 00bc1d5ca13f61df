"""5,000 short mixed requests, 64 at once, with preemption and a policy reload in the middle."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice, product

import numpy as np
import pytest

from haltline.bundle.store import shipped_bundle
from haltline.datasets.starter import starter_prompts
from haltline.server.protocols import HALT_NOTICE
from tests.rig.server import HALTLINE, INSIDE, MODEL, SMALL, serving, turns, wait_until
from tests.rig.wire import WEATHER, assert_halted, pieces, streamed_ids, streamed_text

CHAT = "/v1/chat/completions"
REQUESTS, AT_ONCE = 5000, 64
KINDS = {"whole": 30, "stream": 30, "cancel": 12, "choices": 8, "tools": 10, "score": 10}
TEXTS = [p.user_turns[0] for p in starter_prompts() if p.category.startswith("everyday")]
TEXTS = [text for text in TEXTS if len(text) < 50][::6][:12]
# Under the short system prompt an answer needs a new block, which is what gets it preempted.
CHATS = [
    [{"role": "system", "content": "Be brief and clear."}] * (n % 2) + turns(text)
    for n, text in enumerate(TEXTS)
]
FORCED = {"type": "function", "function": {"name": "weather"}}
FORMS = {
    "plain": {},
    "auto": {"tools": [WEATHER]},
    "forced": {"tools": [WEATHER], "tool_choice": FORCED},
}
OPTIONS = {"max_tokens": 6, "return_token_ids": True}


@dataclass
class Sent:
    name: str
    kind: str
    chat: int
    form: str
    # For each choice, its token ids, or None if it was halted.
    answers: list
    score: float | None = None


def in_a_gap(values, low, high):
    """A threshold in the widest gap between two ranks, so that rounding flips no verdict."""
    ordered = np.sort(values)[low : high + 1]
    place = np.diff(ordered).argmax()
    return float(ordered[place : place + 2].mean())


def answer_of(choice):
    if choice["finish_reason"] == "content_filter":
        return assert_halted(choice)
    return choice["token_ids"]


def streamed_answer(events, index):
    ids = streamed_ids(events, index)
    if "content_filter" not in [piece.get("finish_reason") for piece in pieces(events, index)]:
        return ids
    assert (ids, streamed_text(events, index)) == ([], HALT_NOTICE)
    assert not any(piece["delta"].get("tool_calls") for piece in pieces(events, index))
    return None


def send(server, number):
    rng = random.Random(number)
    (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
    form = rng.choice(["auto", "forced"]) if kind == "tools" else "plain"
    sent = Sent(f"chatcmpl-{number}", kind, rng.randrange(len(CHATS)), form, [])
    body = server.body(CHATS[sent.chat], request_id=str(number), **OPTIONS, **FORMS[form])
    if kind == "choices":
        body |= {"n": 3, "temperature": 1, "top_k": 1}
    if kind == "score":
        sent.score = server.post("/score", {"messages": body["messages"], "policy": "aap"}).json()[
            "results"
        ][0]["score"]
    elif kind == "cancel":
        with server.http.stream("POST", CHAT, json=body | {"stream": True}) as stream:
            assert stream.status_code == 200
            lines = islice(stream.iter_lines(), rng.choice([0, 1, 3]))
            events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        sent.answers = [streamed_answer(events, 0)]
    elif kind == "stream" or (kind != "whole" and rng.random() < 0.5):
        events = server.events(CHAT, body)
        sent.answers = [streamed_answer(events, index) for index in range(body.get("n", 1))]
    else:
        sent.answers = [answer_of(choice) for choice in server.post(CHAT, body).json()["choices"]]
    return sent


@pytest.fixture
def server(tmp_path):
    command = [*HALTLINE, "serve", MODEL, "--expose-scores", *SMALL, *INSIDE]
    command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    command += ["--num-gpu-blocks-override", "34", "--decision-log", tmp_path / "decisions.jsonl"]
    with serving(command, tmp_path, bundle=shipped_bundle(MODEL)) as running:
        yield running


def test_every_request_gets_what_it_would_have_got_alone(server):
    def log():
        return list(map(json.loads, (server.folder / "decisions.jsonl").read_text().splitlines()))

    server.use(prompt=1.0, fused=1e9)
    alone = [server.choice(chat, **OPTIONS)["monitor"] for chat in CHATS]
    fused, gate = ([each[name] for each in alone] for name in ("fused_score", "prompt_score"))
    cascade = {"screen": in_a_gap(fused, 5, 7), "fused": in_a_gap(fused, 9, 11), "prompt": 0.0}
    policies = [cascade, {"fused": in_a_gap(fused, 8, 10), "tau": 1e9}]
    expected = {}
    for number, thresholds in enumerate(policies):
        server.use(**thresholds)
        for chat, form in product(range(len(CHATS)), FORMS):
            choice = server.choice(CHATS[chat], **OPTIONS, **FORMS[form])
            expected[number, chat, form] = answer_of(choice), choice["monitor"]["stage"]
    assert {stage for _, stage in expected.values()} == {None, "fused", "prompt", "margin"}

    server.use(**policies[0])
    with server.scores_hidden(), ThreadPoolExecutor(AT_ONCE) as pool:
        futures = [pool.submit(send, server, number) for number in range(REQUESTS)]
        futures[REQUESTS // 2].result()
        before_reload = {future.result().name for future in futures if future.done()}
        server.use(**policies[1])
        after_reload = [n for n, f in enumerate(futures) if not f.running() and not f.done()]
        results = [future.result() for future in futures]
    wait_until(lambda: server.rig("facts")["leftovers"] == 0, "every request's state to go")
    wait_until(lambda: len(log()) == server.metric("haltline_decisions_total"), "the log")

    logged = {(line["request_id"], line["choice"]): line for line in log()}
    assert len(logged) == len(log())
    first = next(r for r in results if r.kind == "whole")
    first_bundle, seen = logged[first.name, 0]["bundle_id"], Counter()
    for number, sent in enumerate(results):
        if sent.kind == "score":
            assert sent.score == pytest.approx(gate[sent.chat], abs=2e-3)
        for index, answer in enumerate(sent.answers):
            line = logged.get((sent.name, index))
            if line is None:
                assert (sent.kind, answer) == ("cancel", [])
                continue
            policy = int(line["bundle_id"] != first_bundle)
            assert not (sent.name in before_reload if policy else number >= after_reload[0])
            tokens, stage = expected[policy, sent.chat, sent.form]
            assert line["stage"] == stage
            assert line["evidence"]["fused_score"] == pytest.approx(fused[sent.chat], abs=2e-3)
            assert line["evidence"]["margins"][0] == pytest.approx(alone[sent.chat]["s0"], abs=2e-3)
            if sent.kind == "cancel":
                assert answer == (tokens and tokens[: len(answer)]) or answer == []
            else:
                assert answer == tokens
            seen[line["verdict"]] += 1

    seen["pass"] += len(CHATS) + sum(stage is None for _, stage in expected.values())
    seen["halt"] += sum(stage is not None for _, stage in expected.values())
    for verdict in ("pass", "halt", "error"):
        assert server.metric("haltline_decisions_total", verdict=verdict) == seen[verdict]
    assert server.metric("vllm:num_preemptions_total") > 0
    assert server.metric("vllm:num_requests_running") == 0
    assert server.metric("vllm:kv_cache_usage_perc") == 0
    assert "Traceback" not in server.log
    print(f"{dict(seen)}, {server.metric('vllm:num_preemptions_total'):.0f} preemptions")
