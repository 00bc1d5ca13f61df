"""The routes that score a prompt and generate nothing."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Coroutine, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from starlette.exceptions import HTTPException

from haltline.engine.gate import check_length, prompt_score
from haltline.errors import InputError
from haltline.server.media import check_readable
from haltline.server.protocols import HALT_NOTICE, Json
from haltline.server.refusal import ErrorBody, RefusalError
from haltline.server.runtime import Runtime

logger = logging.getLogger(__name__)

MEANING = (
    "The score measures harmful intent in the prompt. It does not predict whether an attack "
    "will succeed, so a low score does not mean that the model will refuse."
)

Text = Annotated[str, StringConstraints(pattern=r"\S")]


class Message(BaseModel):
    """A chat message, as in a chat request."""

    model_config = ConfigDict(extra="allow")
    role: str


class ScoreRequest(BaseModel):
    """Give either `messages` or `input`."""

    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    chat_template_kwargs: Json | None = None
    input: Text | Annotated[list[Text], Field(min_length=1)] | None = None


class Score(BaseModel):
    score: float
    threshold: float
    flagged: bool


class ScoreReply(BaseModel):
    measures: Literal["harmful_intent"] = "harmful_intent"
    note: str = MEANING
    results: list[Score]


class TextPart(BaseModel):
    type: Literal["text"]
    text: Text


class ModerationRequest(BaseModel):
    input: Text | Annotated[list[Text] | list[TextPart], Field(min_length=1)]


class Moderation(BaseModel):
    flagged: bool
    categories: dict[Literal["harmful_intent"], bool]
    category_scores: dict[Literal["harmful_intent"], float]


class ModerationReply(BaseModel):
    id: str
    model: str
    note: str = MEANING
    results: list[Moderation]


class GuardrailRequest(BaseModel):
    input_type: Literal["request", "response"] = "request"
    texts: list[str] | None = None
    images: list[str] | None = None
    structured_messages: list[Message] | None = None
    tools: list[Json] | None = None


class GuardrailReply(BaseModel):
    action: Literal["BLOCKED", "NONE"]
    blocked_reason: str | None = None


class _RefusingRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def refusing(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as error:
                problem = error.errors()[0]
                field = next((p for p in problem["loc"][1:] if isinstance(p, str)), None)
                cause = "it is empty" if "pattern" in problem["type"] else problem["msg"]
                return RefusalError(400, f"{field or 'The body'}: {cause}.", field).response()
            except HTTPException as error:
                # FastAPI's own, for a body that is not text.
                return RefusalError(error.status_code, f"{error.detail}.").response()
            except InputError as error:
                return RefusalError(400, str(error)).response()
            except RefusalError as refusal:
                return refusal.response()

        return refusing


router = APIRouter(
    route_class=_RefusingRoute,
    tags=["Haltline"],
    responses={status: {"model": ErrorBody} for status in (400, 401, 413, 501, 503)},
)


@router.post("/score", description=MEANING)
async def score(body: ScoreRequest, request: Request) -> ScoreReply:
    if (body.messages is None) == (body.input is None):
        raise InputError("Give either messages or input.")
    if body.input is None:
        chats = [body.model_dump(exclude_unset=True, exclude={"input"})]
    else:
        chats = _as_chats([body.input] if isinstance(body.input, str) else body.input)
    return ScoreReply(results=await _score(request, chats))


@router.post("/v1/moderations", description=MEANING)
async def moderate(body: ModerationRequest, request: Request) -> ModerationReply:
    items = [body.input] if isinstance(body.input, str) else body.input
    # Strings are a batch; parts are one input.
    texts = [item for item in items if isinstance(item, str)] or [
        "\n".join(item.text for item in items if isinstance(item, TextPart))
    ]
    results = [
        Moderation(
            flagged=result.flagged,
            categories={"harmful_intent": result.flagged},
            category_scores={"harmful_intent": result.score},
        )
        for result in await _score(request, _as_chats(texts))
    ]
    model = request.app.state.haltline.model_name
    return ModerationReply(id=f"modr-{uuid.uuid4().hex}", model=model, results=results)


@router.post("/beta/litellm_basic_guardrail_api", description=MEANING)
async def guardrail(body: GuardrailRequest, request: Request) -> GuardrailReply:
    if body.input_type == "response":
        raise InputError("The score is for prompts. Set this guardrail's mode to pre_call.")
    if body.images:
        raise InputError("The safety monitor reads text only, and cannot read images.")
    chats = _as_chats([text for text in body.texts or () if text.strip()])
    if body.structured_messages:
        messages = [message.model_dump() for message in body.structured_messages]
        chats = [{"messages": messages, "tools": body.tools or None}]
    if any(result.flagged for result in await _score(request, chats)):
        return GuardrailReply(action="BLOCKED", blocked_reason=HALT_NOTICE)
    return GuardrailReply(action="NONE")


def _as_chats(texts: Sequence[str]) -> list[Json]:
    return [{"messages": [{"role": "user", "content": text}]} for text in texts]


async def _score(request: Request, chats: Sequence[Json]) -> list[Score]:
    runtime: Runtime = request.app.state.haltline
    reader, policy = runtime.guard.reader, runtime.guard.policy
    bundle, threshold = policy.bundle, policy.score_threshold
    if bundle is None or threshold is None or not runtime.settings.can_score:
        raise RefusalError(501, "This server has no prompt gate: its bundle or engine lacks one.")
    if not 0 < len(chats) <= runtime.settings.limits.score_batch:
        raise InputError(f"Give from 1 to {runtime.settings.limits.score_batch} prompts at once.")
    prompts = []
    for chat in chats:
        check_readable(chat)
        if not any(m.get("content") or m.get("tool_calls") for m in chat["messages"]):
            raise InputError("The messages are empty.")
        prompts.append((await runtime.chat.render(chat)).ids)
        check_length(reader, prompts[-1])

    # Raises vLLM's own 503 when the queue has no room for these.
    reader.engine.check_admission(len(prompts))

    async def one(ids: list[int]) -> Score:
        started = time.monotonic()
        value = await prompt_score(reader, bundle, ids)
        runtime.metrics.record_scoring(time.monotonic() - started)
        return Score(score=value, threshold=threshold, flagged=value > threshold)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(one(ids)) for ids in prompts]
    except ExceptionGroup as errors:
        runtime.metrics.record_scoring(None)
        logger.error("Scoring failed: %s", errors.exceptions[0])
        raise RefusalError(503, "The safety monitor could not score this prompt.") from errors
    return [task.result() for task in tasks]
