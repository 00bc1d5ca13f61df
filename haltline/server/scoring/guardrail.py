"""LiteLLM's generic guardrail. Its proxy turns a 400 into a 500, so any payload gets an action."""

import asyncio
from contextlib import suppress
from typing import Any, Literal

from fastapi import Request
from pydantic import BaseModel, Field

from haltline.engine.client.constraints import strings_in
from haltline.errors import InputError
from haltline.server.media import check_readable
from haltline.server.protocols import HALT_NOTICE
from haltline.server.refusal import RefusalError
from haltline.server.scoring.records import Records
from haltline.server.scoring.route import ScoringRequest, Told
from haltline.server.scoring.scorer import Prompt, Scorer

# Keys whose values are a protocol's own, and not what anybody wrote.
_BOOKKEEPING = ("role", "type", "id", "tool_call_id", "cache_control", "signature")


class GuardrailRequest(ScoringRequest):
    input_type: Literal["request", "response"] = "request"
    texts: list[str] | None = None
    images: list[str] | None = None
    structured_messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    # The proxy gives its client this as `x-litellm-call-id`.
    litellm_call_id: str | None = None
    request_data: dict[str, Any] | None = None


class GuardrailReply(BaseModel):
    action: Literal["BLOCKED", "NONE"]
    blocked_reason: str | None = None
    monitor: Told = Field(default_factory=dict, exclude_if=lambda told: not told)


async def guardrail(body: GuardrailRequest, request: Request) -> GuardrailReply:
    user = body.user or (body.request_data or {}).get("user_api_key_end_user_id")
    records = Records(request, "guardrail", user, body.litellm_call_id)
    with records.passing_in_shadow():
        reply = await _judged(body, Scorer(request, body, records), records)
        if records.is_enforcing:
            return reply
    return GuardrailReply(action="NONE")


async def _judged(body: GuardrailRequest, scorer: Scorer, records: Records) -> GuardrailReply:
    is_answer = body.input_type == "response"
    messages = [] if is_answer else body.structured_messages or []
    unread = await asyncio.to_thread(_why_unreadable, messages)
    if body.images:
        unread = "The safety monitor reads text only, and cannot read images."
    if unread:
        records.add_error(
            "the request has a part that is not text", blocked=not scorer.passes_unread
        )
        if not scorer.passes_unread:
            return _blocked(unread)
        messages = await asyncio.to_thread(list, map(_readable_part, messages))
    if is_answer:
        calls = await asyncio.to_thread(_text, body.tool_calls)
        texts = [text for text in (*(body.texts or ()), calls) if text.strip()]
        prompts = await scorer.render_answers(texts)
    else:
        prompts = await _prompts(scorer, body, messages)
    if len(prompts) > scorer.most_prompts:
        records.add_error("the text needs too many windows", blocked=not scorer.passes_unread)
        if not scorer.passes_unread:
            return _blocked("The text is too long for the safety monitor to read.")
    (judged,) = await scorer.judge([prompts[: scorer.most_prompts]])
    if not judged.assessment.flagged:
        return GuardrailReply(action="NONE")
    notice = scorer.in_force.notice_for(judged.assessment.category) or HALT_NOTICE
    return GuardrailReply(action="BLOCKED", blocked_reason=notice, monitor=judged.told)


def _blocked(reason: str) -> GuardrailReply:
    return GuardrailReply(action="BLOCKED", blocked_reason=reason)


async def _prompts(
    scorer: Scorer, body: GuardrailRequest, messages: list[dict[str, Any]]
) -> list[Prompt]:
    if await asyncio.to_thread(_text, [message.get("content") for message in messages]):
        # A provider's own tools have no place in a chat template.
        tools = [tool for tool in body.tools or () if tool.get("function")]
        # The conversation is for another model, so it may not suit this template or context.
        with suppress(InputError, RefusalError):
            return [await scorer.render({"messages": messages, "tools": tools or None})]
        texts = [await asyncio.to_thread(_text, [tools, messages])]
    else:
        calls = await asyncio.to_thread(_text, body.tool_calls or messages)
        texts = [text for text in (*(body.texts or ()), calls) if text.strip()]
        if len(texts) > scorer.most_prompts:
            texts = ["\n".join(texts)]
    results = [_text(each.get("content")) for each in messages if each.get("role") == "tool"]
    asked = [prompt for prompts in await scorer.render_texts(texts) for prompt in prompts]
    # A template that takes no result cannot be served one, so its model has no such rule.
    with suppress(InputError):
        asked += await scorer.render_results(list(filter(None, results)))
    return asked


def _why_unreadable(messages: list[dict[str, Any]]) -> str | None:
    try:
        check_readable({"messages": messages})
    except RefusalError as refusal:
        return str(refusal)
    return None


def _readable_part(message: dict[str, Any]) -> dict[str, Any]:
    if isinstance(content := message.get("content"), list):
        parts = [p for p in content if not _why_unreadable([{"role": "user", "content": [p]}])]
        message = {**message, "content": parts}
    return {
        key: value
        for key, value in message.items()
        if not _why_unreadable([{"role": "user", key: value}])
    }


def _text(value: object) -> str:
    return "\n".join(text for text in strings_in(value, skip=_BOOKKEEPING) if text.strip())
