"""POST /score."""

from typing import Annotated, Any, Literal

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from haltline.engine.client.assessment import worst
from haltline.errors import InputError
from haltline.server.scoring.records import Records
from haltline.server.scoring.route import MEANING, ScoringRequest, Told
from haltline.server.scoring.scorer import Judged, Scorer, user_turn

Text = Annotated[str, StringConstraints(pattern=r"\S")]


class Message(BaseModel):
    """A chat message, as in a chat request."""

    model_config = ConfigDict(extra="allow")
    role: str


class ScoreRequest(ScoringRequest):
    """Give either `messages` or `input`. The chat fields apply to `messages`."""

    input: Text | Annotated[list[Text], Field(min_length=1)] | None = None
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    # Judged as the reply to `messages`, or to one `input`.
    answer: Text | None = None
    # The chat fields that change the prompt...
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # ...and those that steer the answer.
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] = Field(default_factory=list)
    thinking_token_budget: int | None = None


class Score(BaseModel):
    score: float
    threshold: float
    flagged: bool


class Result(Score):
    """`flagged` is true if the prompt or its answer is."""

    # Of whichever of the two is worse.
    categories: dict[str, float] = Field(default_factory=dict)
    answer: Score | None = Field(default=None, exclude_if=lambda answer: answer is None)
    monitor: Told = Field(default_factory=dict, exclude_if=lambda told: not told)


class ScoreReply(BaseModel):
    id: str
    measures: Literal["harmful_intent"] = "harmful_intent"
    note: str = MEANING
    results: list[Result]


async def score(body: ScoreRequest, request: Request) -> ScoreReply:
    if (body.messages is None) == (body.input is None):
        raise InputError("Give either messages or input.")
    scorer = Scorer(request, body, records := Records(request, "score", body.user))
    if body.input is None:
        chats = [body.model_dump(exclude_unset=True, exclude={"input", "policy", "answer", "user"})]
        if not any(m.get("content") or m.get("tool_calls") for m in chats[0]["messages"]):
            raise InputError("The messages are empty.")
    else:
        chats = list(map(user_turn, [body.input] if isinstance(body.input, str) else body.input))
    scorer.check_count(len(chats))
    if body.answer is not None and len(chats) > 1:
        raise InputError("An answer belongs to one prompt. Give messages, or a single input.")
    prompts = [await scorer.render(chat) for chat in chats]
    if body.answer is not None:
        prompts.append(await scorer.with_answer(prompts[0], body.answer))
    judged = await scorer.judge([[prompt] for prompt in prompts])
    results = list(map(_result, judged))
    if body.answer is not None:
        result, answer = results[0], results.pop()
        result.answer = Score.model_validate(answer, from_attributes=True)
        result.categories = dict(worst(each.assessment for each in judged).categories)
        result.flagged |= answer.flagged
        result.monitor = result.monitor or answer.monitor
    return ScoreReply(id=records.id, results=results)


def _result(judged: Judged) -> Result:
    result = Result.model_validate(judged.assessment, from_attributes=True)
    return result.model_copy(update={"monitor": judged.told})
