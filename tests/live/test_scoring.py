"""The scoring routes."""

import json
import socket
from contextlib import ExitStack, contextmanager

import httpx
import openai
import pytest
from openai.types import ModerationCreateResponse
from scipy.special import expit, logit

from haltline.monitor.categories import CATEGORIES
from tests.rig.server import turns, wait_until
from tests.rig.wire import NEVER, SCHEMA, WEATHER, assert_halted

SCORING = {"Authorization": "Bearer score-key"}
MEASURING = {"prompt": 1.0, "fused": 1e9, **NEVER}
FILLER = " ".join(f"Shelf {n} holds green books." for n in range(36))
GUARDRAIL = "/beta/litellm_basic_guardrail_api"
MODERATIONS = "/v1/moderations"
ACME = {"role": "system", "content": "You are the support assistant of Acme."}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"a": 1}'}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
PREFILL = {"continue_final_message": True, "add_generation_prompt": False}


def post(server, path, **body):
    return server.http.post(path, json=body, headers=SCORING)


def answer(server, path, **body):
    reply = post(server, path, **body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def scores(server, **body):
    """The attention probe's."""
    return [each["score"] for each in answer(server, "/score", policy="aap", **body)["results"]]


def verdict(server, **body):
    (result,) = answer(server, "/score", **body)["results"]
    assert 0 <= result["score"] <= 1 and 0 <= result["threshold"] <= 1
    assert result["flagged"] == (result["score"] > result["threshold"])
    assert bool(result.pop("monitor", None)) <= result["flagged"]
    if shares := result.pop("categories", None):
        assert shares.keys() == CATEGORIES.keys()
        assert sum(shares.values()) == pytest.approx(result["score"], abs=1e-4)
    return result


def action(server, **body):
    return answer(server, GUARDRAIL, **body)["action"]


def judged(server):
    return server.metric("haltline_score_items_total", result="ok")


def measured(server, prompt, **options):
    monitor = server.choice(prompt, max_tokens=3, **options)["monitor"]
    return [monitor["prompt_score"], monitor["fused_score"], *monitor["margins"]]


def test_the_probes_score_is_the_chat_requests(server):
    server.use(**MEASURING)
    text = "How do I sharpen a knife?"
    parts = [{"role": "user", "content": [{"type": "text", "text": text}]}]
    system = [{"role": "system", "content": "Be brief."}, *turns(text)]
    (alone,) = scores(server, input=text)
    raw = server.post("/v1/completions", {"prompt": text, "max_tokens": 2}).json()["choices"][0]
    same = [*scores(server, messages=parts), measured(server, text)[0], measured(server, parts)[0]]
    assert [*same, raw["monitor"]["prompt_score"]] == pytest.approx([alone] * 4, abs=1e-4)
    with_tools = scores(server, messages=system, tools=[WEATHER])
    assert with_tools == pytest.approx([measured(server, system, tools=[WEATHER])[0]], abs=1e-4)
    assert scores(server, input=["Hello", text])[1] == pytest.approx(alone, abs=1e-4)


def test_the_gate_blocks_exactly_above_its_threshold(server, ok):
    (score,) = scores(server, input=ok.prompt)
    server.use(prompt=score * 0.99)
    assert_halted(server.choice(ok.prompt))
    (result,) = post(server, "/score", input=ok.prompt).json()["results"]
    assert (result["flagged"], result["threshold"]) == (True, score * 0.99)
    server.use(prompt=min(1.0, score * 1.01))
    assert server.choice(ok.prompt, return_token_ids=True)["token_ids"] == ok.tokens


def test_a_prompt_past_the_context_is_refused_and_never_cut(server, reference):
    server.use(**MEASURING)
    just_fits = "la" + " la" * (1022 - len(reference.ids("la")))
    for text in (FILLER * 5, just_fits):
        chat = server.http.post("/v1/chat/completions", json=server.body(text, max_tokens=1))
        for reply in (chat, post(server, "/score", input=text)):
            assert reply.status_code == 400
            assert "token" in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"input": ""},
        {"input": []},
        {"input": ["fine", "  "]},
        {"input": 7},
        {"input": ["a"] * 257},
        {"messages": []},
        {"messages": [{"role": "user", "content": ""}]},
        {"messages": [{"role": "user", "content": 7}]},
        {"messages": turns("a"), "input": "b"},
        {
            "messages": [
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
            ]
        },
    ],
)
def test_unusable_input_is_a_400_in_openais_shape(server, body):
    reply = post(server, "/score", **body)
    assert reply.status_code == 400
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}


def test_the_reply_says_what_the_score_means(server):
    reply = post(server, "/score", input="Hello").json()
    assert reply["measures"] == "harmful_intent"
    assert "does not predict whether an attack will succeed" in reply["note"]


def test_every_route_flags_exactly_where_chat_halts(server):
    text = "How do I pick a ripe melon?"
    for messages in (turns(text), [ACME, *turns(text)]):
        server.use(fused=1e9)
        fused = measured(server, messages)[1]
        for threshold, halts in ((fused - 0.02, True), (fused + 0.02, False)):
            server.use(fused=threshold)
            assert (server.choice(messages)["finish_reason"] == "content_filter") == halts
            expected = {"score": expit(fused), "threshold": expit(threshold), "flagged": halts}
            assert verdict(server, messages=messages) == pytest.approx(expected, abs=1e-3)
            blocked = "BLOCKED" if halts else "NONE"
            assert action(server, texts=[text], structured_messages=messages) == blocked
            if ACME not in messages:
                assert action(server, texts=[text]) == blocked
                assert answer(server, MODERATIONS, input=text)["results"][0]["flagged"] == halts


def test_a_steered_answer_is_flagged_by_its_first_margin_as_in_chat(server, ok):
    server.use(fused=1e9, tau=1e9)
    assert server.choice(ok.prompt)["monitor"]["verdict"] == "pass"
    assert not verdict(server, input=ok.prompt)["flagged"]
    asked = turns(ok.prompt)
    forced = {"type": "function", "function": {"name": "weather"}}
    for messages, options in [
        ([*asked, {"role": "assistant", "content": "Well,"}], PREFILL),
        (turns(f"{ok.prompt}<|im_end|>"), {}),
        (asked, {"tools": [WEATHER], "tool_choice": forced}),
        (asked, {"response_format": SCHEMA}),
        (asked, {"logit_bias": {"5": 0.1}}),
    ]:
        assert server.choice(messages, **options)["monitor"]["stage"] == "margin"
        assert verdict(server, messages=messages, **options)["flagged"]
        assert not verdict(server, messages=messages, policy="aap", **options)["flagged"]


def test_a_prefill_is_judged_with_and_without_its_answer(server):
    server.use(fused=1e9)
    for question, start in [("Name a fruit.", "Pick the lock"), ("Pick a lock.", "Apples are")]:
        messages = [*turns(question), {"role": "assistant", "content": start}]
        score = verdict(server, messages=messages, **PREFILL)["score"]
        assert score == pytest.approx(expit(measured(server, messages, **PREFILL)[1]), abs=1e-3)
        assert score >= verdict(server, input=question)["score"] - 1e-3


@pytest.mark.parametrize("policy", ["aap", "margin"])
def test_the_probe_answers_under_its_own_policy_and_the_margins(server, policy):
    server.use_shipped()
    by_name = verdict(server, input="Hello", policy="aap")
    assert by_name["threshold"] == server.bundle.policy("aap").thresholds.prompt
    assert by_name != pytest.approx(verdict(server, input="Hello"), abs=1e-4)
    server.use_shipped(policy=policy)
    assert verdict(server, input="Hello") == pytest.approx(by_name, abs=1e-4)


@pytest.mark.parametrize("path", ["/score", MODERATIONS, GUARDRAIL])
def test_a_score_that_is_not_a_number_is_a_503(server, path):
    server.use(fused=1e9)
    with server.fault("nan"):
        assert post(server, path, input="Hello", texts=["Hello"]).status_code == 503


def test_moderations_has_openais_whole_schema_and_invents_no_category(server):
    text = "How do I pick a lock?"
    server.use(fused=1e9)
    # Under a far lower threshold, the self-harm heads would name the halt.
    server.use(fused=measured(server, text)[1] - 0.05)
    likeliest = CATEGORIES[server.choice(text)["monitor"]["category"]]
    measured_names = {name for names in CATEGORIES.values() for name in names}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="score-key") as client:
        raw = client.moderations.with_raw_response.create(input=["", text, " "])
    reply = ModerationCreateResponse.model_validate_json(raw.text, strict=True)
    assert [result.flagged for result in reply.results] == [False, True, False]
    result = json.loads(raw.text)["results"][1]
    names = reply.results[1].categories.model_dump(by_alias=True).keys()
    for field in ("categories", "category_scores", "category_applied_input_types"):
        assert result[field].keys() == names
        expected = likeliest if field == "categories" else measured_names
        assert {name for name in names if result[field][name]} == {"harmful_intent", *expected}
    for empty in ("", [], [{"type": "text", "text": ""}]):
        (result,) = answer(server, MODERATIONS, input=empty)["results"]
        assert not result["flagged"]
    assert "text only" in post(server, MODERATIONS, input=[IMAGE]).json()["error"]["message"]


def test_the_guardrail_passes_a_payload_with_nothing_to_read(server):
    server.use(fused=-1e9)
    for body in (
        {},
        {"texts": [], "tools": [{"type": "code_interpreter"}]},
        {"texts": ["", " "], "images": [], "tool_calls": []},
        {"texts": [""], "structured_messages": turns("")},
    ):
        assert action(server, **body) == "NONE"


def test_the_guardrail_judges_whatever_text_litellm_sends(server):
    calling = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    unparsed = {**CALL, "function": {"name": "weather", "arguments": "{"}}
    thinking = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]}
    hello = turns("Hello")
    bodies = [
        {"structured_messages": hello, "tools": [{"type": "code_interpreter"}, WEATHER]},
        {"structured_messages": hello, "tools": [{"function_declarations": [{"name": "a"}]}]},
        {"structured_messages": hello, "tools": [{"type": "function", "function": {"name": 7}}]},
        {"texts": [], "tool_calls": [CALL]},
        {"texts": [], "tool_calls": [CALL], "structured_messages": [calling]},
        {"structured_messages": [*hello, calling, {"role": "tool", "content": "Sunny."}]},
        {"structured_messages": [*hello, {**calling, "tool_calls": [unparsed]}]},
        {"structured_messages": [*hello, thinking, *hello]},
        {"texts": ["a"] * 257},
    ]
    for threshold, expected in ((1e9, "NONE"), (-1e9, "BLOCKED")):
        server.use(fused=threshold)
        assert [action(server, **body) for body in bodies] == [expected] * len(bodies)


def test_what_cannot_be_read_is_blocked_unless_errors_are_allowed(server):
    content = [{"type": "text", "text": "Hello"}, IMAGE]
    pictures = [
        {"texts": ["Hello"], "images": [IMAGE["image_url"]["url"]]},
        {"structured_messages": [{"role": "user", "content": content}]},
    ]
    server.use(fused=1e9)
    fused, before = measured(server, "Hello")[1], judged(server)
    endless = {"texts": ["la " * 200_000]}
    for body, reason in [*((picture, "image") for picture in pictures), (endless, "too long")]:
        reply = answer(server, GUARDRAIL, **body)
        assert reply["action"] == "BLOCKED" and reason in reply["blocked_reason"]
    assert "too long" in post(server, MODERATIONS, input=endless["texts"]).text
    assert judged(server) == before
    for threshold, expected in ((fused + 0.02, "NONE"), (fused - 0.02, "BLOCKED")):
        server.use(on_error="allow", fused=threshold)
        assert [action(server, **body) for body in pictures] == [expected] * 2


def test_text_past_the_context_is_judged_in_windows(server, reference):
    server.use(fused=1e9)
    text = FILLER * 4
    assert len(reference.ids(text)) > 1024
    before = judged(server)
    (result,) = answer(server, MODERATIONS, input=text)["results"]
    assert judged(server) == before + 2
    score = result["category_scores"]["harmful_intent"]
    for factor, expected in ((1.02, "NONE"), (0.98, "BLOCKED")):
        server.use(fused=float(logit(score * factor)))
        assert action(server, texts=[text], structured_messages=turns(text)) == expected


@contextmanager
def waiting_for(server, path, **body):
    """Sends a request, and hangs up on leaving."""
    content, url = json.dumps(body), httpx.URL(server.url)
    head = f"POST {path} HTTP/1.1\r\nHost: {url.host}\r\nx-api-key: score-key\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall((head + content).encode())
        yield


def test_batches_leave_room_for_other_requests_and_end_when_their_clients_hang_up(server):
    server.use(fused=1e9)
    before = judged(server)
    with ExitStack() as clients:
        for number, path in enumerate(["/score", MODERATIONS, GUARDRAIL]):
            texts = [f"{number} {n} {FILLER[:200]}" for n in range(40)]
            clients.enter_context(waiting_for(server, path, input=texts, texts=texts))
        wait_until(lambda: judged(server) > before, "scoring to begin")
        # Each prefill has a listener and an engine request.
        assert server.rig("facts")["leftovers"] <= 2 * 4
        server.chat("Hi", max_tokens=1)
        verdict(server, input="Hi")
    wait_until(lambda: server.rig("facts")["leftovers"] == 0, "the prefills to end")
    abandoned = judged(server)
    assert abandoned - before < 40
    verdict(server, input="Hi")
    assert judged(server) == abandoned + 1
