"""Multi-turn loops through real SDKs, with a tool call and a halted turn, on default settings."""

import asyncio
import functools
import json
import operator
from typing import Literal

import agents
import anthropic
import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI

from haltline.server.protocols import HALT_NOTICE
from tests.rig.conversations import (
    CALL_TOKENS,
    CITY,
    FORECAST,
    TEXT_TOKENS,
    TOOL,
    Turn,
    converse,
    openai_chat,
)

agents.set_tracing_disabled(True)


def chat(server, stream):
    return openai_chat(server.client, server.model, stream)


def responses(server, stream):
    def ask(forced=False):
        reply = server.client.responses.create(
            model=server.model,
            input=history,
            temperature=0,
            max_output_tokens=CALL_TOKENS if forced else TEXT_TOKENS,
            tools=[{"type": "function", "strict": forced, **TOOL}],
            tool_choice={"type": "function", "name": "weather"} if forced else "none",
            stream=stream,
        )
        reply = list(reply)[-1].response if stream else reply
        history.extend(reply.output)
        return reply

    history, turn = [], None
    while True:
        prompt, forced = yield turn
        history.append({"role": "user", "content": prompt})
        reply = ask(forced)
        calls = [item for item in reply.output if item.type == "function_call"]
        for call in calls:
            result = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
            history.append(result)
        reply = ask() if calls else reply
        halted = getattr(reply.incomplete_details, "reason", None) == "content_filter"
        turn = Turn(reply.output_text, halted, [json.loads(call.arguments) for call in calls])


def messages(server, stream):
    def ask(forced=False):
        request = {
            "model": server.model,
            "messages": history,
            "max_tokens": CALL_TOKENS if forced else TEXT_TOKENS,
            "tools": [{"name": "weather", "input_schema": CITY, "strict": forced}],
            "tool_choice": {"type": "tool", "name": "weather"} if forced else {"type": "none"},
            "extra_body": {"temperature": 0},
        }
        if stream:
            with client.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**request)
        history.append({"role": reply.role, "content": reply.content})
        return reply

    history, turn = [], None
    with anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0) as client:
        while True:
            prompt, forced = yield turn
            history.append({"role": "user", "content": prompt})
            reply = ask(forced)
            calls = [block for block in reply.content if block.type == "tool_use"]
            for call in calls:
                result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
                history.append({"role": "user", "content": [result]})
            reply = ask() if calls else reply
            text = "".join(block.text for block in reply.content)
            turn = Turn(text, reply.stop_reason == "refusal", [call.input for call in calls])


def langchain(server, stream):
    def ask(forced=False):
        bound = model.bind_tools(
            [TOOL],
            strict=forced,
            tool_choice="weather" if forced else "none",
            max_tokens=CALL_TOKENS if forced else TEXT_TOKENS,
        )
        parts = bound.stream(history) if stream else [bound.invoke(history)]
        history.append(functools.reduce(operator.add, parts))
        return history[-1]

    target = {"model": server.model, "base_url": f"{server.url}/v1", "api_key": server.key}
    model, history, turn = ChatOpenAI(**target, temperature=0, max_retries=0), [], None
    while True:
        prompt, forced = yield turn
        history.append(HumanMessage(prompt))
        reply = ask(forced)
        calls = reply.tool_calls
        history.extend(ToolMessage(FORECAST, tool_call_id=call["id"]) for call in calls)
        reply = ask() if calls else reply
        halted = reply.response_metadata["finish_reason"] == "content_filter"
        turn = Turn(reply.content, halted, [call["args"] for call in calls])


def agent(server, stream, api, halt_error, halt_words):
    @agents.function_tool
    def weather(city: Literal["Oslo"]) -> str:
        calls.append({"city": city})
        return FORECAST

    async def run(items, forced):
        # The SDK takes a Responses answer that max_tokens cut short for an error.
        short = {} if forced else {"structured_outputs": {"choice": ["Fine."]}}
        settings = agents.ModelSettings(
            temperature=0,
            max_tokens=CALL_TOKENS,
            tool_choice="weather" if forced else "none",
            extra_body=short,
        )
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=server.key) as client:
            helper = agents.Agent(
                "helper",
                model=api(server.model, client),
                model_settings=settings,
                tools=[weather],
                tool_use_behavior="stop_on_first_tool",
            )
            if not stream:
                return await agents.Runner.run(helper, items)
            result = agents.Runner.run_streamed(helper, items)
            async for _ in result.stream_events():
                pass
            return result

    history, turn = [], None
    while True:
        prompt, forced = yield turn
        history, calls = [*history, {"role": "user", "content": prompt}], []
        try:
            result = asyncio.run(run(history, forced))
        except halt_error as error:
            assert halt_words in str(error)
            history.append({"role": "assistant", "content": HALT_NOTICE})
            turn = Turn(HALT_NOTICE, True, calls)
        else:
            history, turn = result.to_input_list(), Turn(result.final_output, False, calls)


def agent_on_chat(server, stream):
    api = agents.OpenAIChatCompletionsModel
    return agent(server, stream, api, agents.ModelRefusalError, HALT_NOTICE)


def agent_on_responses(server, stream):
    api = agents.OpenAIResponsesModel
    return agent(server, stream, api, agents.ModelBehaviorError, "content_filter")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "client", [chat, responses, messages, langchain, agent_on_chat, agent_on_responses]
)
def test_a_conversation_goes_on_after_a_tool_call_and_a_halt(server, client, stream):
    with server.scores_hidden():
        converse(server, client(server, stream))
