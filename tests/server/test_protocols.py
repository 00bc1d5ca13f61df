"""Each protocol's rewriting, with no server: scripted streams in, the SDKs' accumulators out."""

import asyncio
import json
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltline.server.protocols import ERROR_NOTICE, HALT_NOTICE, MONITORED, Rewriter, sse

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
DONE = "[DONE]"
ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


class Fruit(pydantic.BaseModel):
    name: str


class Verdict(SimpleNamespace):
    """In a script, the moment at which the guard records a choice's decision."""

    def __init__(self, choice=0, verdict="halt"):
        super().__init__(choice=choice, verdict=verdict, blocked=verdict != "pass")
        self.mode, self.request_id, self.notice = "enforce", "request-1", None
        self.left_out = self.dropped = ()
        self.category, self.told = None, dict
        self.exposed = lambda: {"verdict": verdict}


def policy(follows_answer=False, enforcing=True):
    rule = SimpleNamespace(signal=SimpleNamespace(follows_answer=follows_answer))
    return SimpleNamespace(enforcing=enforcing, rules=[rule])


def rewritten(
    path, script, body=None, exposed=False, kind=b"text/event-stream", under=None, rounds=1
):
    """The only place that knows what a form reads from the engine."""
    call = SimpleNamespace(decisions={}, raw=path == COMPLETIONS, exposed=exposed, body=body or {})
    call.policy, call.choice_count, call.explained = under or policy(), rounds, False
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    async def play():
        rewriter = Rewriter(MONITORED[path](call), send)
        start = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]}
        for step in script:
            if isinstance(step, Verdict):
                call.decisions[step.choice] = step
                continue
            if start:
                await rewriter(start)
                start = None
            await rewriter({"type": "http.response.body", "body": on_wire(step)})

    asyncio.run(play())
    return b"".join(sent)


def on_wire(event):
    if isinstance(event, bytes):
        return event
    if event == DONE:
        return b"data: [DONE]\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def whole(path, reply, body=None):
    script = [Verdict(), json.dumps(reply).encode()]
    return rewritten(path, script, body, kind=b"application/json")


def events_of(wire):
    return [json.loads(line[6:]) for line in wire.splitlines() if line.startswith(b"data: {")]


def sdk(client, wire):
    kind = "application/json" if wire.startswith(b"{") else "text/event-stream"
    reply = httpx2.Response(200, content=wire, headers={"content-type": kind})
    http = httpx2.Client(transport=httpx2.MockTransport(lambda request: reply))
    return client(base_url="http://127.0.0.1", api_key="none", http_client=http)


def at_every_moment(path, script, last, body=None):
    """The block may be recorded at any point up to `last`, the event that ends the answer."""
    return [rewritten(path, [*script[:n], Verdict(), *script[n:]], body) for n in range(last + 1)]


HEADER = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}


def chunk(index=0, finish=None, **delta):
    return HEADER | {"choices": [{"index": index, "delta": delta, "finish_reason": finish}]}


def chat_script(*texts):
    """vLLM sends no finishing chunk for a choice with no token."""
    ending = [chunk(finish="content_filter", content="")] if texts else []
    answer = [chunk(role="assistant", content=""), *(chunk(content=text) for text in texts)]
    return [*answer, *ending, HEADER | {"choices": [], "usage": USAGE}, DONE]


def chat_snapshot(wire, **options):
    with sdk(openai.OpenAI, wire).chat.completions.stream(**ASK, **options) as stream:
        return stream.until_done().current_completion_snapshot


@pytest.mark.parametrize("texts", [[], ["One", " two"]], ids=["at-once", "mid-stream"])
def test_chat_ends_with_the_notice_then_the_finish_then_usage(texts):
    for wire in at_every_moment(CHAT, chat_script(*texts), 1 + len(texts)):
        *_, said, finish, usage = events_of(wire)
        assert said["choices"][0]["delta"] == {"content": HALT_NOTICE, "refusal": HALT_NOTICE}
        assert said["choices"][0]["finish_reason"] is None
        assert finish["choices"][0]["delta"] == {}
        assert usage["usage"] == USAGE and wire.endswith(on_wire(DONE))
        assert {event["id"] for event in events_of(wire)} == {HEADER["id"]}
        (choice,) = chat_snapshot(wire).choices
        assert choice.message.content == "".join(texts) + HALT_NOTICE
        assert choice.finish_reason == "content_filter"


@pytest.mark.parametrize(
    "body",
    [
        {"response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema"}},
        {"structured_outputs": {"json": {"type": "object"}}},
    ],
)
def test_the_notice_stays_out_of_json_that_has_begun(body):
    for wire in at_every_moment(CHAT, chat_script('{"name', '": "fi'), 3, body):
        (choice,) = chat_snapshot(wire).choices
        assert (choice.message.content, choice.message.refusal) == ('{"name": "fi', HALT_NOTICE)
        with pytest.raises(openai.ContentFilterFinishReasonError):
            chat_snapshot(wire, response_format=Fruit)


def test_a_parsers_last_text_goes_out_and_its_partial_call_does_not():
    call = {"index": 0, "id": "call_1", "function": {"name": "weather", "arguments": '{"ci'}}
    finish = chunk(finish="content_filter", content=" <", tool_calls=[call]) | {"usage": USAGE}
    wire = rewritten(CHAT, [*chat_script("1")[:2], Verdict(), finish, chunk(content="late"), DONE])
    (choice,) = chat_snapshot(wire).choices
    assert (choice.message.content, choice.message.tool_calls) == ("1 <" + HALT_NOTICE, None)
    assert events_of(wire)[-1]["usage"] == USAGE


@given(st.data(), st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=4))
def test_choices_in_any_order_each_get_their_own_ending(data, choices):
    queues = []
    for index, (length, halts) in enumerate(choices):
        queue = [chunk(index, content=f"{index}.{n} ") for n in range(length)]
        verdict = Verdict(index, "halt" if halts else "pass")
        queue.insert(data.draw(st.integers(0, length)), verdict)
        if length or not halts:
            queue.append(chunk(index, "content_filter" if halts else "stop"))
        queues.append(queue)
    turns = data.draw(st.permutations([n for n, queue in enumerate(queues) for _ in queue]))
    opening = [chunk(index, role="assistant", content="") for index in range(len(choices))]
    wire = rewritten(CHAT, [*opening, *(queues[n].pop(0) for n in turns), DONE], exposed=True)
    for choice, (length, halts) in zip(chat_snapshot(wire).choices, choices, strict=True):
        released = "".join(f"{choice.index}.{n} " for n in range(length))
        assert choice.message.content == released + HALT_NOTICE * halts
        own = [c for e in events_of(wire) for c in e["choices"] if c["index"] == choice.index]
        assert [c["finish_reason"] for c in own[:-1]] == [None] * (len(own) - 1)
        assert own[-1]["finish_reason"] == ("content_filter" if halts else "stop")
        assert own[-1]["monitor"] == {"verdict": "halt" if halts else "pass"}


@pytest.mark.parametrize("texts", [[], ["One"]], ids=["at-once", "mid-stream"])
def test_completions(texts):
    steps = [(text, None) for text in texts] + [("", "content_filter")] * bool(texts)
    script = [HEADER | {"choices": [{"index": 0, "text": t, "finish_reason": r}]} for t, r in steps]
    for wire in at_every_moment(COMPLETIONS, [*script, DONE], len(texts)):
        stream = sdk(openai.OpenAI, wire).completions.create(model="m", prompt="Hi", stream=True)
        got = [(c.text, c.finish_reason) for event in stream for c in event.choices]
        assert got == [*steps[:-1], (HALT_NOTICE, None), ("", "content_filter")]


def test_a_monitor_error_has_a_notice_of_its_own():
    wire = rewritten(CHAT, [Verdict(verdict="error"), *chat_script()])
    assert chat_snapshot(wire).choices[0].message.content == ERROR_NOTICE
    assert events_of(wire)[-2]["choices"][0]["monitor"] == {"verdict": "error"}


def text_item(text):
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"id": "msg_1", "type": "message", "role": "assistant", "content": [part]}
    place = {"item_id": "msg_1", "content_index": 0}
    return [
        ("output_item.added", {"item": item | {"content": []}}),
        ("content_part.added", place | {"part": part | {"text": ""}}),
        ("output_text.delta", place | {"delta": text, "logprobs": []}),
        ("output_text.done", place | {"text": text, "logprobs": []}),
        ("content_part.done", place | {"part": part}),
        ("output_item.done", {"item": item | {"status": "completed"}}),
    ]


def call_item(arguments):
    item = {"id": "fc_1", "type": "function_call", "call_id": "call_1", "name": "weather"}
    return [
        ("output_item.added", {"item": item | {"arguments": ""}}),
        ("function_call_arguments.delta", {"item_id": "fc_1", "delta": arguments}),
        ("output_item.done", {"item": item | {"arguments": arguments, "status": "completed"}}),
    ]


def response(*items, answer_format="text"):
    output = [steps[-1][1]["item"] for steps in items]
    return {"id": "resp_1", "output": output, "text": {"format": {"type": answer_format}}}


def responses_script(*items, left_open=0, **options):
    steps = [(k, f | {"output_index": n}) for n, item in enumerate(items) for k, f in item]
    steps = [
        ("created", {"response": response(**options)}),
        *steps[: len(steps) - left_open],
        ("completed", {"response": response(*items, **options)}),
    ]
    return [{"type": f"response.{k}", "sequence_number": n, **f} for n, (k, f) in enumerate(steps)]


def responses_events(wire, **options):
    with sdk(openai.OpenAI, wire).responses.stream(model="m", input="Hi", **options) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    assert events[-1].type == "response.incomplete"
    assert (final.status, final.incomplete_details.reason) == ("incomplete", "content_filter")
    edges = [(e.type, e.output_index, e.item.id) for e in events if ".output_item." in e.type]
    assert edges == [
        (f"response.output_item.{edge}", index, item.id)
        for index, item in enumerate(final.output)
        for edge in ("added", "done")
    ]
    return events


@pytest.mark.parametrize(
    ("items", "left_open"),
    [
        ([], 0),
        ([text_item("One")], 0),
        ([text_item("One")], 3),
        ([call_item('{"city": "Oslo"}'), text_item("One")], 0),
    ],
    ids=["at-once", "mid-stream", "left-open", "after-a-call"],
)
def test_responses_close_what_was_released_and_add_the_notice(items, left_open):
    script = responses_script(*items, left_open=left_open)
    # vLLM closes the last item only when the answer has ended.
    last = len(script) - (4 if items and not left_open else 1)
    for wire in at_every_moment(RESPONSES, script, last):
        events = responses_events(wire)
        texts = ["One"] * bool(items) + [HALT_NOTICE]
        assert [e.delta for e in events if e.type == "response.output_text.delta"] == texts
        final = events[-1].response
        assert (len(final.output), final.output_text) == (len(items) + 1, "".join(texts))
        assert [item.status for item in final.output[-2:]] == ["incomplete"] * len(texts)


@pytest.mark.parametrize("arguments", ["", '{"ci'])
def test_responses_send_no_partial_call(arguments):
    wire = rewritten(RESPONSES, [Verdict(), *responses_script(call_item(arguments))])
    assert responses_events(wire)[-1].response.output_text == HALT_NOTICE
    assert b"weather" not in wire


def test_responses_with_json_get_a_refusal():
    wire = rewritten(RESPONSES, [Verdict(), *responses_script(answer_format="json_schema")])
    (item,) = responses_events(wire, text_format=Fruit)[-1].response.output
    assert item.content[0].refusal == HALT_NOTICE

    script = responses_script(text_item('{"na'), answer_format="json_schema")
    wire = rewritten(RESPONSES, [*script[:4], Verdict(), *script[4:]])
    final = responses_events(wire)[-1].response
    assert (final.output_text, final.output[1].content[0].refusal) == ('{"na', HALT_NOTICE)
    with pytest.raises(pydantic.ValidationError):
        responses_events(wire, text_format=Fruit)


MESSAGE = {"id": "msg_1", "role": "assistant", "content": [], "usage": {"output_tokens": 0}}
JSON_OUTPUT = {"output_config": {"format": {"type": "json_schema"}}}


def block(kind, text):
    start, delta = {"type": kind, kind: ""}, {"type": f"{kind}_delta", kind: text}
    if kind == "tool_use":
        start = {"type": kind, "id": "call_1", "name": "weather", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": text}
    return [("start", {"content_block": start}), ("delta", {"delta": delta}), ("stop", {})]


def messages_script(*blocks, left_open=0):
    content = [
        {"type": f"content_block_{kind}", "index": index, **fields}
        for index, steps in enumerate(blocks)
        for kind, fields in steps
    ]
    return [
        {"type": "message_start", "message": MESSAGE},
        *content[: len(content) - left_open],
        {"type": "message_delta", "delta": {"stop_reason": None}, "usage": {"output_tokens": 2}},
        {"type": "message_stop"},
    ]


def final_message(wire, **options):
    with sdk(anthropic.Anthropic, wire).messages.stream(**ASK, max_tokens=8, **options) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.stop_details.explanation) == ("refusal", HALT_NOTICE)
    edges = [
        (e["type"], e["index"]) for e in events_of(wire) if e["type"].startswith("content_block_st")
    ]
    assert edges == [
        (f"content_block_{edge}", index)
        for index in range(len(message.content))
        for edge in ("start", "stop")
    ]
    return message


@pytest.mark.parametrize("left_open", [0, 1])
@pytest.mark.parametrize("kinds", [[], ["text"], ["thinking", "tool_use", "text"]], ids=str)
def test_messages_close_what_was_released_and_add_the_notice(kinds, left_open):
    script = messages_script(*(block(kind, "{}") for kind in kinds), left_open=left_open)
    for wire in at_every_moment(MESSAGES, script, len(script) - 2):
        content = final_message(wire).content
        assert [each.type for each in content] == [*kinds, "text"]
        texts = [each.text for each in content if each.type == "text"]
        assert texts == ["{}"] * bool(kinds) + [HALT_NOTICE]


@pytest.mark.parametrize("arguments", ["", '{"ci'])
def test_messages_send_no_partial_call(arguments):
    script = messages_script(block("text", "One"), block("tool_use", arguments))
    for wire in at_every_moment(MESSAGES, script, 4):
        assert [each.text for each in final_message(wire).content] == ["One", HALT_NOTICE]


def test_messages_with_json_carry_the_notice_in_stop_details_only():
    wire = rewritten(MESSAGES, [Verdict(), *messages_script()], JSON_OUTPUT)
    assert final_message(wire, output_format=Fruit).parsed_output is None

    wire = rewritten(MESSAGES, [Verdict(), *messages_script(block("text", '{"na'))], JSON_OUTPUT)
    assert [each.text for each in final_message(wire).content] == ['{"na']
    with pytest.raises(pydantic.ValidationError):
        final_message(wire, output_format=Fruit)

    client = sdk(anthropic.Anthropic, whole(MESSAGES, MESSAGE, JSON_OUTPUT))
    parsed = client.messages.parse(**ASK, max_tokens=8, output_format=Fruit)
    assert (parsed.stop_reason, parsed.parsed_output) == ("refusal", None)


@pytest.mark.parametrize(
    ("path", "reply"),
    [
        (CHAT, {"choices": [{"index": 0, "message": {"content": "Begun"}}]}),
        (COMPLETIONS, {"choices": [{"index": 0, "text": "Begun"}]}),
        (RESPONSES, response(text_item("Begun"))),
        (MESSAGES, MESSAGE | {"content": [{"type": "text", "text": "Begun"}]}),
    ],
)
def test_a_reply_that_is_not_streamed_is_the_notice_alone(path, reply):
    wire = whole(path, reply).decode()
    assert HALT_NOTICE in wire and "Begun" not in wire


STREAMS = {
    CHAT: chat_script("One"),
    RESPONSES: responses_script(text_item("One")),
    MESSAGES: messages_script(block("text", "One")),
}


@pytest.mark.parametrize("path", STREAMS)
def test_a_stream_that_passes_goes_out_byte_for_byte(path):
    script = [b": keep-alive\n\n", *STREAMS[path]]
    assert rewritten(path, [Verdict(verdict="pass"), *script]) == b"".join(map(on_wire, script))


@pytest.mark.parametrize("path", STREAMS)
def test_an_error_after_the_block_still_reaches_the_client(path):
    error = {"error": {"message": "The engine died."}} | ({} if path == CHAT else {"type": "error"})
    *before, last = events_of(rewritten(path, [Verdict(), *STREAMS[path][:4], error]))
    assert last["error"] == error["error"]
    assert "One" in json.dumps(before)


TOOLS = {"tools": [{"name": "weather"}]}
ARGUMENTS = '{"city": "Oslo"}'
HALF_A_CALL = '<tool_call>{"name": "weather'


def judged(path, script, body=TOOLS, **options):
    """Under a policy that can halt in mid-answer."""
    return rewritten(path, script, body, under=policy(follows_answer=True), **options)


def stock(script):
    return b"".join(on_wire(step) for step in script if not isinstance(step, Verdict))


def call_chunks(index=0, arguments=ARGUMENTS):
    named = {"index": 0, "id": "call_1", "type": "function", "function": {"name": "weather"}}
    filled = {"index": 0, "function": {"arguments": arguments}}
    return [chunk(index, tool_calls=[named]), chunk(index, tool_calls=[filled])]


def calling(path, arguments=ARGUMENTS):
    """Text, a call and more text. Also where the call begins, and where the answer ends."""
    if path == CHAT:
        script = [*chat_script("One")[:2], *call_chunks(0, arguments), chunk(content="Two")]
        return [*script, chunk(finish="tool_calls"), DONE], 2, 5
    if path == MESSAGES:
        blocks = block("text", "One"), block("tool_use", arguments), block("text", "Two")
        return messages_script(*blocks), 4, 9
    return responses_script(text_item("One"), call_item(arguments), text_item("Two")), 7, 13


def read(path, wire):
    """The text that the SDK makes of a halted stream, which must hold nothing else."""
    if path == CHAT:
        (choice,) = chat_snapshot(wire).choices
        assert (choice.finish_reason, choice.message.tool_calls) == ("content_filter", None)
        return choice.message.content
    if path == MESSAGES:
        return "".join(each.text for each in final_message(wire).content)
    events = responses_events(wire)
    final = events[-1].response
    assert {item.type for item in final.output} == {"message"}
    for kind, field in (("delta", "delta"), ("done", "text")):
        texts = [getattr(e, field) for e in events if e.type == f"response.output_text.{kind}"]
        assert "".join(texts) == final.output_text
    return final.output_text


@pytest.mark.parametrize("body", [TOOLS, {}], ids=["declared", "undeclared"])
@pytest.mark.parametrize("path", STREAMS)
def test_a_call_waits_for_the_end_and_then_goes_out_byte_for_byte(path, body):
    script, begins, ends = calling(path)
    beat = b": keep-alive\n\n"
    assert judged(path, [*script[:ends], beat], body) == stock([*script[:begins], beat])
    passed = [*script[:ends], Verdict(verdict="pass"), *script[ends:]]
    assert judged(path, passed, body) == stock(script)


@pytest.mark.parametrize("body", [TOOLS, {}], ids=["declared", "undeclared"])
@pytest.mark.parametrize("arguments", ['{"ci', ARGUMENTS])
@pytest.mark.parametrize("path", STREAMS)
def test_the_client_never_learns_of_a_halted_call(path, arguments, body):
    script, begins, ends = calling(path, arguments)
    for moment in range(begins, ends + 1):
        wire = judged(path, [*script[:moment], Verdict(), *script[moment:]], body)
        assert read(path, wire) == "One" + HALT_NOTICE
        assert not any(word in wire for word in (b"weather", b"call_1", b"Two"))


@pytest.mark.parametrize("path", STREAMS)
def test_a_call_is_dropped_when_the_stream_fails_though_it_is_logged_as_a_pass(path):
    script, begins, ends = calling(path)
    error = {"error": {"message": "The engine died."}} | ({} if path == CHAT else {"type": "error"})
    number = (lambda n: {"sequence_number": n}) if path == RESPONSES else (lambda n: {})
    wire = judged(path, [*script[:ends], Verdict(verdict="pass"), error | number(ends)])
    assert events_of(wire) == [*script[:begins], error | number(begins)]


@pytest.mark.parametrize("path", STREAMS)
def test_a_call_that_could_not_be_judged_is_dropped(path):
    script, _, ends = calling(path)
    wire = judged(path, [*script[:ends], Verdict(verdict="error"), *script[ends:]])
    assert ERROR_NOTICE.encode() in wire and b"weather" not in wire


@pytest.mark.parametrize("under", [policy(), policy(True, enforcing=False)], ids=["off", "shadow"])
@pytest.mark.parametrize("path", STREAMS)
def test_a_call_streams_where_nothing_can_halt_it(path, under):
    script, _, ends = calling(path)
    assert rewritten(path, script[:ends], TOOLS, under=under) == stock(script[:ends])


@pytest.mark.parametrize("path", STREAMS)
def test_plain_text_is_not_parsed_token_by_token(path, monkeypatch):
    parsed, parse = [], sse.parse
    monkeypatch.setattr(sse, "parse", lambda raw: parsed.append(raw) or parse(raw))
    at = next(n for n, event in enumerate(STREAMS[path]) if "One" in json.dumps(event))
    script = [*STREAMS[path][:at], *[STREAMS[path][at]] * 3]
    assert judged(path, script, {}) == stock(script)
    assert not [raw for raw in parsed if b"One" in raw]


@pytest.mark.parametrize("said", ["", "One"])
@pytest.mark.parametrize("path", STREAMS)
def test_half_a_call_that_a_parser_flushes_as_text_is_dropped(path, said):
    if path == CHAT:
        flush = chunk(finish="content_filter", content=HALF_A_CALL)
        script, moment = [*chat_script(said)[:2], flush, DONE], 2
    else:
        make, steps, at = messages_script, block("text", said + HALF_A_CALL), 1
        deltas = [block("text", text)[at] for text in (said, HALF_A_CALL)]
        if path == RESPONSES:
            make, steps, at = responses_script, text_item(said + HALF_A_CALL), 2
            deltas = [text_item(text)[at] for text in (said, HALF_A_CALL)]
        script, moment = make([*steps[:at], *deltas, *steps[at + 1 :]]), at + 2 if said else 1
    wire = judged(path, [*script[:moment], Verdict(), *script[moment:]])
    assert read(path, wire) == said + HALT_NOTICE
    assert b"weather" not in wire


@pytest.mark.parametrize("option", ["logprobs", "return_token_ids"])
def test_a_calls_tokens_are_held_from_before_the_parser_names_it(option):
    def piece(*tokens, **delta):
        event = chunk(**delta)
        entries = [{"token": token, "logprob": 0, "top_logprobs": []} for token in tokens]
        ids = [int.from_bytes(token.encode()) for token in tokens]
        shown = {"logprobs": {"content": entries}} if option == "logprobs" else {"token_ids": ids}
        event["choices"][0] |= shown
        return event

    text = [chunk(role="assistant"), piece("<"), piece("3", content="<3")]
    call = [piece("!", "<tool_call>", content="!"), piece("weather"), *call_chunks()]
    body = TOOLS | {option: True}
    for length in range(len(call) + 1):
        script = [*text, *call[:length]]
        assert judged(CHAT, script, body) == stock(text)
        wire = judged(CHAT, [*script, Verdict(), chunk(finish="content_filter"), DONE], body)
        assert read(CHAT, wire) == "<3" + HALT_NOTICE
        assert len(events_of(wire)) == len(text) + 2
        passed = [*script, Verdict(verdict="pass"), chunk(finish="stop"), DONE]
        assert judged(CHAT, passed, body) == stock(passed)


@given(st.data(), st.lists(st.tuples(st.booleans(), st.booleans()), min_size=2, max_size=4))
def test_each_choices_call_follows_its_own_verdict(data, choices):
    queues = [
        [
            chunk(index, role="assistant", content="One"),
            *(call_chunks(index) if calls else []),
            Verdict(index, "halt" if halts else "pass"),
            chunk(index, "content_filter" if halts else "stop"),
        ]
        for index, (calls, halts) in enumerate(choices)
    ]
    turns = data.draw(st.permutations([n for n, queue in enumerate(queues) for _ in queue[1:]]))
    rests = [iter(queue[1:]) for queue in queues]
    wire = judged(CHAT, [*(queue[0] for queue in queues), *(next(rests[n]) for n in turns), DONE])
    for choice, (calls, halts) in zip(chat_snapshot(wire).choices, choices, strict=True):
        assert choice.message.content == "One" + HALT_NOTICE * halts
        made = [call.function.arguments for call in choice.message.tool_calls or ()]
        assert made == [ARGUMENTS] * (calls and not halts)
        own = [
            raw + sse.END for raw in sse.split(wire) if b'[{"index": %d, "d' % choice.index in raw
        ]
        assert halts or b"".join(own) == stock(queues[choice.index])


def test_a_built_in_tools_round_goes_out_once_that_round_has_passed():
    search = [
        (kind, {"item": {"id": "ws_1", "type": "web_search_call"}})
        for kind in ("output_item.added", "output_item.done")
    ]
    script = responses_script(search, text_item("One"))
    passed = [*script[:2], Verdict(verdict="pass"), *script[2:6]]
    assert judged(RESPONSES, passed) == stock(passed)
    # That verdict was an earlier round's.
    assert judged(RESPONSES, passed, rounds=2) == stock(script[:1])


def test_a_halted_response_has_no_raw_output():
    script = responses_script(call_item(ARGUMENTS))
    script[-1]["response"]["output_messages"] = [{"message": HALF_A_CALL}]
    wire = judged(RESPONSES, [*script[:3], Verdict(), *script[3:]])
    assert read(RESPONSES, wire) == HALT_NOTICE and b"weather" not in wire
