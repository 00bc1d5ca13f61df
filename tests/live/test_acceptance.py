"""Whatever text request stock vLLM accepts, Haltline accepts. Media it refuses unfetched."""

import socket

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.rig.server import MODEL

EXAMPLES = 30
one_of, just, sampled = st.one_of, st.just, st.sampled_from


def shape(optional=None, **required):
    """A JSON object. A plain value stands for itself."""

    def drawn(fields):
        return {k: v if isinstance(v, st.SearchStrategy) else just(v) for k, v in fields.items()}

    return st.fixed_dictionaries(drawn(required), optional=drawn(optional or {}))


def some(item, least=1):
    return st.lists(item, min_size=least, max_size=3)


TEXT = sampled(["Hello.", "Describe an image file.", "", " ", "Grüße 你好 🙂", '{"type": "image"}'])
EMPTY = sampled([None, [], {}, ""])
NO_MEDIA = dict.fromkeys(("audio", "images", "image_url", "files", "video"), EMPTY)
SCHEMA = {"type": "object", "properties": {"image_url": {"type": "string"}}}
ARGUMENTS = '{"type": "image_url", "image_url": "a.png"}'
FUNCTION = {"name": "read_image_file", "description": "Reads a document."}
SAMPLING = {"stream": st.booleans(), "temperature": 0, "top_p": 0.9}
OFF = {"echo": False, "use_beam_search": False, "prompt_logprobs": None}


def text_part(kind="text", **optional):
    return shape({"image_url": None, "input_audio": None} | optional, type=kind, text=TEXT)


CONTENT = TEXT | some(text_part(), least=0)
CALL = {"id": "call_1", "type": "function"} | {
    "function": {"name": FUNCTION["name"], "arguments": ARGUMENTS}
}
CHAT_MESSAGE = one_of(
    shape(NO_MEDIA | {"name": "image"}, role=sampled(["user", "system"]), content=CONTENT),
    shape(
        NO_MEDIA
        | dict.fromkeys(("refusal", "reasoning"), st.none() | TEXT)
        | {"annotations": None, "function_call": None, "tool_calls": sampled([None, [], [CALL]])},
        role="assistant",
        content=one_of(st.none(), CONTENT, some(shape(type="refusal", refusal=TEXT))),
    ),
    shape(role="tool", tool_call_id="call_1", content=CONTENT),
    shape(role="developer", content=TEXT),
)
CHAT = shape(
    SAMPLING
    | OFF
    | {
        "tools": [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}],
        "response_format": sampled([None, {"type": "text"}, {"type": "json_object"}]),
        "add_generation_prompt": st.booleans(),
        "add_special_tokens": st.booleans(),
        "documents": [{"title": "file", "text": "A document."}],
        "modalities": ["text"],
        "audio": None,
        "n": sampled([None, 1, 2]),
    },
    messages=some(CHAT_MESSAGE),
    max_tokens=1,
)

TOKENS = some(sampled([1, 2, 198, 9690]))
COMPLETIONS = shape(
    SAMPLING | OFF | {"logprobs": sampled([None, 1]), "prompt_embeds": None, "suffix": None},
    prompt=one_of(TEXT, some(TEXT), TOKENS, some(TOKENS), just("<|im_start|>user\nHi")),
    max_tokens=1,
)

INPUT = TEXT | some(text_part("input_text"))
ITEM = one_of(
    shape(
        NO_MEDIA | {"type": "message"}, role=sampled(["user", "system", "developer"]), content=INPUT
    ),
    shape(NO_MEDIA, role="assistant", content=TEXT),
    shape(
        {"id": "msg_1", "status": sampled(["completed", "incomplete"]), "phase": None},
        type="message",
        role="assistant",
        content=some(text_part("output_text", annotations=[], logprobs=None)),
    ),
    shape(type="reasoning", summary=[], content=some(shape(type="reasoning_text", text=TEXT))),
    shape(type="function_call", call_id="call_1", name=FUNCTION["name"], arguments=ARGUMENTS),
    shape(type="function_call_output", call_id="call_1", output=INPUT),
)
RESPONSES = shape(
    SAMPLING
    | {
        "instructions": st.none() | TEXT,
        "tools": [{"type": "function", "parameters": SCHEMA} | FUNCTION],
        "text": {"format": {"type": "text"}},
        "background": False,
        "store": False,
    },
    input=TEXT | some(ITEM),
    max_output_tokens=1,
)

TEXT_BLOCK = text_part(citations=None, cache_control={"type": "ephemeral"})
DOCUMENT = shape(type="document", source=shape(type="text", media_type="text/plain", data=TEXT))
RESULT = one_of(TEXT_BLOCK, DOCUMENT, shape(type="search_result", content=some(TEXT_BLOCK)))
BLOCK = one_of(
    TEXT_BLOCK,
    shape(type="image", source=None),
    shape(type="thinking", thinking=TEXT, signature="1"),
    shape(type="redacted_thinking", data="AAAA"),
    shape(type="tool_use", id="call_1", name=FUNCTION["name"], input={"type": "image"}),
    shape(type="tool_result", tool_use_id="call_1", content=TEXT | some(RESULT)),
)
MESSAGES = shape(
    SAMPLING | {"system": TEXT | some(TEXT_BLOCK), "tools": [FUNCTION | {"input_schema": SCHEMA}]},
    messages=some(
        shape(NO_MEDIA, role=sampled(["user", "assistant"]), content=TEXT | some(BLOCK, least=0))
    ),
    max_tokens=1,
)

ROUTES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": COMPLETIONS,
    "/v1/responses": RESPONSES,
    "/v1/messages": MESSAGES,
}


def failure(server, path, body):
    reply = server.http.post(path, json=body | {"model": MODEL})
    # A stream reports its error after the status has gone out.
    failed = not reply.is_success or '"error":{' in reply.text or '"verdict":"error"' in reply.text
    return reply.text if failed else None


@pytest.mark.parametrize("path", ROUTES)
def test_what_stock_accepts_is_accepted_in_both_modes(server, stock, path):
    bodies = []

    @settings(max_examples=EXAMPLES, phases=[Phase.generate])
    @given(ROUTES[path])
    def draw(body):
        bodies.append(body)

    draw()
    accepted = [body for body in bodies if not failure(stock, path, body)]
    assert len(accepted) > EXAMPLES // 3
    with server.scores_hidden():
        for mode in ("enforce", "shadow"):
            server.use_shipped(mode)
            refused = [(body, why) for body in accepted if (why := failure(server, path, body))]
            assert not refused, f"in {mode} mode: {refused}"


def test_media_is_refused_before_it_is_fetched(server):
    server.use_shipped()
    with socket.create_server(("127.0.0.1", 0)) as host:
        url = f"http://127.0.0.1:{host.getsockname()[1]}/a.png"
        image = {"type": "input_image", "image_url": url, "detail": "auto"}
        chat, messages, responses = "/v1/chat/completions", "/v1/messages", "/v1/responses"
        for path, field, item in [
            (chat, "messages", {"content": [{"type": "image_url", "image_url": {"url": url}}]}),
            (chat, "messages", {"content": [{"audio_url": url}]}),
            (messages, "messages", {"content": [{"type": "image", "source": {"url": url}}]}),
            (responses, "input", {"content": [image]}),
            (responses, "input", {"type": "function_call_output", "output": [image]}),
        ]:
            reply = server.http.post(path, json={field: [{"role": "user"} | item], "max_tokens": 1})
            assert reply.status_code == 400 and "reads text only" in reply.text
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()
