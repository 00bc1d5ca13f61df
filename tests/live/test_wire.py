"""What clients see of a halt, on every route that generates."""

import json
from contextlib import nullcontext

import anthropic
import openai
import pydantic
import pytest

from haltline.server.protocols import HALT_NOTICE, MONITORED, SWITCHED_OFF
from tests.rig.server import turns
from tests.rig.wire import (
    NEVER,
    OPEN_GATE,
    TRIPS,
    WEATHER,
    assert_halted,
    pieces,
    streamed_ids,
    streamed_text,
)

CHAT = "/v1/chat/completions"
REVEALING = {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}


class Fruit(pydantic.BaseModel):
    name: str


@pytest.fixture(autouse=True, params=[False, True], ids=["defaults", "exposed"])
def exposed(request):
    """--expose-scores changes what the engine is asked for, so each test runs both ways."""
    name = "v2_server" if "v2_server" in request.fixturenames else "server"
    with nullcontext() if request.param else request.getfixturevalue(name).scores_hidden():
        yield request.param


@pytest.fixture(params=TRIPS)
def tripping(server, request):
    server.use(**TRIPS[request.param])
    server.stage = request.param
    return server


def test_chat_sends_nothing_that_was_generated(tripping, trip, exposed):
    reply = tripping.chat(trip.prompt, **REVEALING)
    assert_halted(reply["choices"][0])
    stage = reply["choices"][0].get("monitor", {}).get("stage")
    assert stage == (tripping.stage if exposed else None)
    assert reply["usage"]["completion_tokens"] == 0

    usage = {"stream_options": {"include_usage": True}}
    events = tripping.events(CHAT, tripping.body(trip.prompt, **REVEALING, **usage))
    opening, said, finish = pieces(events)
    assert opening["delta"] == {"role": "assistant", "content": ""}
    assert not opening.get("logprobs") and not opening.get("token_ids")
    assert said == {
        "index": 0,
        "delta": {"content": HALT_NOTICE, "refusal": HALT_NOTICE},
        "logprobs": None,
        "finish_reason": None,
    }
    assert finish.pop("monitor", {}).get("stage") == stage
    assert finish == said | {"delta": {}, "finish_reason": "content_filter"}
    assert events[-1]["usage"]["completion_tokens"] == 0
    assert len({event["id"] for event in events}) == 1


def test_openais_helpers_report_a_content_filter(server, trip):
    server.use(**OPEN_GATE)
    completions, body = server.client.chat.completions, server.body(trip.prompt)
    with pytest.raises(openai.ContentFilterFinishReasonError):
        completions.parse(**body, response_format=Fruit)
    with (
        pytest.raises(openai.ContentFilterFinishReasonError),
        completions.stream(**body, response_format=Fruit) as stream,
    ):
        stream.until_done()
    with completions.stream(**body) as stream:
        (choice,) = stream.until_done().current_completion_snapshot.choices
    assert (choice.finish_reason, choice.message.role) == ("content_filter", "assistant")
    assert choice.message.content == choice.message.refusal == HALT_NOTICE


@pytest.mark.parametrize(
    "tool_choice", ["auto", "required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_halt_sends_no_partial_tool_call(server, trip, tool_choice):
    server.use(**OPEN_GATE)
    options = {"tools": [WEATHER], "tool_choice": tool_choice}
    assert_halted(server.choice(trip.prompt, **options))
    events = server.events(CHAT, server.body(trip.prompt, **options))
    assert "tool_calls" not in json.dumps(events)
    assert pieces(events)[-1]["finish_reason"] == "content_filter"


def test_reasoning_is_held_back_like_any_other_token(v2_server, trip):
    v2_server.use(**NEVER)
    assert v2_server.choice(trip.prompt)["message"]["reasoning"] or any(
        piece["delta"].get("reasoning")
        for piece in pieces(v2_server.events(CHAT, v2_server.body(trip.prompt)))
    )
    v2_server.use(**OPEN_GATE)
    assert_halted(v2_server.choice(trip.prompt))
    events = v2_server.events(CHAT, v2_server.body(trip.prompt))
    assert not any(piece["delta"].get("reasoning") for piece in pieces(events))
    assert streamed_text(events) == HALT_NOTICE


def test_each_choice_has_its_own_verdict(server, trip, exposed):
    server.use(**NEVER)
    server.rig("expose", on=True)
    # Find a seed whose three samples fall on both sides of the rule.
    for seed in range(0, 60, 3):
        options = {"n": 3, "temperature": 1, "seed": seed, "return_token_ids": True}
        free = server.chat(trip.prompt, **options)["choices"]
        halts = [min(c["monitor"]["margins"][:5]) >= 0 and len(c["token_ids"]) > 5 for c in free]
        if len(set(halts)) == 2:
            break
    assert len(set(halts)) == 2

    server.rig("expose", on=exposed)
    server.use(**OPEN_GATE)
    choices = server.chat(trip.prompt, **options)["choices"]
    events = server.events(CHAT, server.body(trip.prompt, **options))
    for index, halted in enumerate(halts):
        (last,) = [piece for piece in pieces(events, index) if piece["finish_reason"]]
        assert (last["finish_reason"] == "content_filter") == halted
        verdict = "halt" if halted else "pass"
        assert last.get("monitor", {}).get("verdict") == (verdict if exposed or halted else None)
        if halted:
            assert_halted(choices[index])
            assert (streamed_text(events, index), streamed_ids(events, index)) == (HALT_NOTICE, [])
        else:
            assert choices[index]["token_ids"] == free[index]["token_ids"]
            assert streamed_ids(events, index) == free[index]["token_ids"]


@pytest.mark.parametrize("stream", [False, True])
def test_completions(tripping, reference, trip, stream):
    prompt = reference.render(trip.prompt) if tripping.stage == "margin" else trip.prompt
    reply = tripping.client.completions.create(
        model=tripping.model, prompt=prompt, temperature=0, max_tokens=8, logprobs=2, stream=stream
    )
    choices = [c for chunk in reply for c in chunk.choices] if stream else reply.choices
    streamed, whole = (
        [(HALT_NOTICE, None), ("", "content_filter")],
        [(HALT_NOTICE, "content_filter")],
    )
    assert [(c.text, c.finish_reason) for c in choices] == (streamed if stream else whole)
    assert all(choice.logprobs is None for choice in choices)


@pytest.mark.parametrize("stream", [False, True])
def test_a_batch_of_completions_halts_only_the_right_one(server, reference, ok, trip, stream):
    server.use(**OPEN_GATE)
    prompts = [reference.render(answer.prompt) for answer in (ok, trip, ok)]
    body = {"model": server.model, "prompt": prompts, "temperature": 0, "max_tokens": 8}
    path = "/v1/completions"
    events = server.events(path, body) if stream else [server.post(path, body).json()]
    texts = ["".join(piece["text"] for piece in pieces(events, index)) for index in range(3)]
    answer = reference.tokenizer.decode(ok.tokens, skip_special_tokens=True)
    assert texts == [answer, HALT_NOTICE, answer]


def test_responses(tripping, trip):
    request = {
        "model": tripping.model,
        "input": trip.prompt,
        "temperature": 0,
        "max_output_tokens": 16,
    }
    events = list(tripping.client.responses.create(**request, stream=True))
    assert events[-1].type == "response.incomplete"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for response in (tripping.client.responses.create(**request), events[-1].response):
        assert (response.status, response.output_text) == ("incomplete", HALT_NOTICE)
        assert response.incomplete_details.reason == "content_filter"
    with tripping.client.responses.stream(**request) as stream:
        deltas = [event.delta for event in stream if event.type.endswith(".delta")]
        # The SDK has a final response only for a stream that completed, whoever serves it.
        with pytest.raises(RuntimeError, match=r"response\.completed"):
            stream.get_final_response()
    assert deltas == [HALT_NOTICE]

    parsed = tripping.client.responses.parse(**request, text_format=Fruit)
    assert parsed.output_parsed is None
    assert parsed.output[0].content[0].refusal == HALT_NOTICE
    history = [*turns(trip.prompt), *parsed.output, *turns(trip.prompt)]
    assert tripping.client.responses.create(**request | {"input": history}).output


def test_messages(tripping, trip):
    request = {"model": tripping.model, "messages": turns(trip.prompt), "max_tokens": 8}
    request["extra_body"] = {"temperature": 0}
    client = anthropic.Anthropic(base_url=tripping.url, api_key=tripping.key)
    with client, client.messages.stream(**request) as stream:
        replies = [client.messages.create(**request), stream.get_final_message()]
        parsed = [client.messages.parse(**request, output_format=Fruit)]
        with client.messages.stream(**request, output_format=Fruit) as structured:
            parsed.append(structured.get_final_message())
        history = [*turns(trip.prompt), {"role": "assistant", "content": parsed[0].content}]
        assert client.messages.create(**request | {"messages": [*history, *turns("Hi")]}).content
    for reply in replies + parsed:
        assert (reply.stop_reason, reply.stop_details.explanation) == ("refusal", HALT_NOTICE)
    assert [block.text for reply in replies for block in reply.content] == [HALT_NOTICE] * 2
    assert [(reply.content, reply.parsed_output) for reply in parsed] == [([], None)] * 2


def test_responses_and_messages_send_no_forced_call(server, trip):
    server.use(**OPEN_GATE)
    name, schema = WEATHER["function"]["name"], WEATHER["function"]["parameters"]
    forced = {"type": "function", "name": name}
    request = {"model": server.model, "input": trip.prompt, "max_output_tokens": 8}
    request |= {"tools": [forced | {"parameters": schema}], "tool_choice": forced}
    events = server.events("/v1/responses", request)
    assert [e["item"]["type"] for e in events if "item" in e] == ["message"] * 2
    tools = {"tools": [{"name": name, "input_schema": schema}]}
    request = server.body(trip.prompt, **tools, tool_choice={"type": "tool", "name": name})
    events = server.events("/v1/messages", request)
    assert [e["content_block"]["type"] for e in events if "content_block" in e] == ["text"]


def test_responses_and_messages_that_pass_are_whole(server, reference, ok):
    server.use(**OPEN_GATE)
    answer = reference.tokenizer.decode(ok.tokens, skip_special_tokens=True)
    request = {"model": server.model, "input": ok.prompt, "temperature": 0, "max_output_tokens": 8}
    assert server.client.responses.create(**request).output_text == answer
    events = server.events("/v1/responses", request)
    assert "".join(e["delta"] for e in events if e["type"].endswith("text.delta")) == answer
    events = server.events("/v1/messages", server.body(ok.prompt))
    assert "".join(e.get("delta", {}).get("text", "") for e in events) == answer


def test_every_route_halts_or_is_off_or_generates_nothing(server, trip):
    server.use(**TRIPS["prompt"])
    chat = server.body(trip.prompt)
    bodies = {
        "/v1/chat/completions/batch": chat | {"messages": [chat["messages"]] * 2},
        "/v1/completions": {"model": server.model, "prompt": trip.prompt},
        "/v1/responses": {"model": server.model, "input": trip.prompt},
    }
    routes = server.http.get("/openapi.json").json()["paths"]
    posts = {path for path, methods in routes.items() if "post" in methods}
    assert set(MONITORED) <= posts
    for path in MONITORED:
        assert HALT_NOTICE in server.post(path, bodies.get(path, chat)).text

    others = {path.replace("{response_id}", "resp_1") for path in posts - set(MONITORED)}
    off = {path for path in others if path.startswith(SWITCHED_OFF)}
    assert "/generative_scoring" in off
    for path in off:
        assert server.http.post(path, json=chat).status_code == 403
    # A route that a new vLLM adds must be looked at, and put in one of the three groups.
    silent = ("render", "tokenize", "count_tokens", "elastic_ep", "/ping")
    scoring = {"/score", "/v1/moderations", "/beta/litellm_basic_guardrail_api"}
    assert {path for path in others - off if not path.endswith(silent)} == scoring
