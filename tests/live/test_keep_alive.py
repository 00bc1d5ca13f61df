"""A stream that is held says that it is alive, says nothing else, and upsets no client."""

import json

import anthropic
import pytest
from langchain_openai import ChatOpenAI
from litellm import completion

from haltline.server.protocols import HALT_NOTICE
from tests.rig.conversations import CALL_TOKENS, TOOL
from tests.rig.server import turns

PING = 'event: ping\ndata: {"type": "ping"}'
PROMPT = "Name three rivers."
ROUTES = {
    "/v1/chat/completions": {"messages": turns(PROMPT), "max_tokens": 8},
    "/v1/completions": {"prompt": PROMPT, "max_tokens": 8},
    "/v1/responses": {"input": PROMPT, "max_output_tokens": 8},
    "/v1/messages": {"messages": turns(PROMPT), "max_tokens": 8},
}
PASSES, HALTS = {"answer": 1e9}, {"answer": -1e9}


@pytest.fixture(autouse=True)
def kept_alive(server):
    with server.kept_alive():
        yield


def events_of(stream):
    lines = []
    for line in stream.iter_lines():
        if line:
            lines.append(line)
        else:
            yield "\n".join(lines)
            lines = []


@pytest.mark.parametrize("ending", ["pass", "halt"])
@pytest.mark.parametrize("path", ROUTES)
def test_a_stream_that_awaits_its_verdict_gets_keep_alives_alone(server, path, ending):
    server.use(prompt=0.0 if ending == "halt" else 1.0)
    beat = PING if path == "/v1/messages" else ": keep-alive"
    body = {"model": server.model, "stream": True, "temperature": 0, **ROUTES[path]}
    server.rig("fault", name="stall")
    try:
        with server.http.stream("POST", path, json=body) as stream:
            events, early = events_of(stream), []
            while early.count(beat) < 50:
                early.append(next(events))
            server.rig("fault", name=None)
            said = [event for event in (*early, *events) if event != beat]
    finally:
        server.rig("fault", name=None)
    assert not any("delta" in event or '"text":"' in event for event in early)
    assert (HALT_NOTICE in "".join(said)) == (ending == "halt")
    if path == "/v1/responses":
        numbers = [json.loads(event.partition("data: ")[2])["sequence_number"] for event in said]
        assert numbers == list(range(len(said)))


def test_a_held_tool_call_is_kept_alive_and_arrives_whole(server):
    server.use(heads=PASSES)
    forced = {
        "tools": [{"type": "function", "function": TOOL | {"strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    }
    body = server.body("What is the weather in Oslo?", max_tokens=CALL_TOKENS, **forced)
    text = server.post("/v1/chat/completions", body | {"stream": True}).text
    assert ": keep-alive" in text[text.index("data: ") : text.index('"tool_calls"')]
    with server.client.chat.completions.stream(**body) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}


def chat(server):
    with server.client.chat.completions.stream(**server.body(PROMPT)) as stream:
        return stream.until_done().current_completion_snapshot.choices[0].message.content


def responses(server):
    asked = {"model": server.model, "temperature": 0, **ROUTES["/v1/responses"]}
    with server.client.responses.stream(**asked) as stream:
        return list(stream)[-1].response.output_text


def messages(server):
    asked = {"model": server.model, "extra_body": {"temperature": 0}, **ROUTES["/v1/messages"]}
    with (
        anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0) as client,
        client.messages.stream(**asked) as stream,
    ):
        return stream.get_final_text()


def langchain(server):
    address = {"base_url": f"{server.url}/v1", "api_key": server.key}
    model = ChatOpenAI(model=server.model, temperature=0, max_tokens=8, **address)
    return "".join(chunk.content for chunk in model.stream(PROMPT))


def litellm(server):
    asked = server.body(PROMPT, model=f"hosted_vllm/{server.model}", stream=True)
    chunks = completion(**asked, api_base=f"{server.url}/v1", api_key=server.key)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


@pytest.mark.parametrize("client", [chat, responses, messages, langchain, litellm])
def test_clients_read_the_answer_or_the_notice_as_if_there_were_none(server, client):
    server.use(heads=PASSES, hold="all")
    assert client(server) == server.choice(PROMPT)["message"]["content"] != HALT_NOTICE
    server.use(heads=HALTS, hold="all")
    assert client(server) == HALT_NOTICE
