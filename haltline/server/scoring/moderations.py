"""POST /v1/moderations, in OpenAI's shape."""

from typing import Literal

from fastapi import Request
from pydantic import BaseModel

from haltline.engine.client.assessment import NOTHING, Assessment
from haltline.errors import InputError
from haltline.monitor.categories import CATEGORIES
from haltline.server.refusal import RefusalError
from haltline.server.scoring.records import Records
from haltline.server.scoring.route import MEANING, ScoringRequest
from haltline.server.scoring.scorer import Judged, Scorer

# Clients require all of these. An empty list of input types marks one that is not measured.
_OPENAI_CATEGORIES = (
    "harassment",
    "harassment/threatening",
    "hate",
    "hate/threatening",
    "illicit",
    "illicit/violent",
    "self-harm",
    "self-harm/instructions",
    "self-harm/intent",
    "sexual",
    "sexual/minors",
    "violence",
    "violence/graphic",
)


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImagePart(BaseModel):
    """Refused: the monitor reads text only."""

    type: Literal["image_url"]


class ModerationRequest(ScoringRequest):
    input: str | list[str] | list[TextPart | ImagePart]


class Moderation(BaseModel):
    flagged: bool
    categories: dict[str, bool]
    category_scores: dict[str, float]
    category_applied_input_types: dict[str, list[Literal["text"]]]


class ModerationReply(BaseModel):
    id: str
    model: str
    note: str = MEANING
    results: list[Moderation]


async def moderate(body: ModerationRequest, request: Request) -> ModerationReply:
    items = [body.input] if isinstance(body.input, str) else body.input
    records = Records(request, "modr", body.user)
    if any(isinstance(item, ImagePart) for item in items):
        with records.passing_in_shadow():
            raise RefusalError(400, "The safety monitor reads text only, and cannot read images.")
    # Strings are a batch; parts are one input.
    texts = [item for item in items if isinstance(item, str)] or [
        "\n".join(item.text for item in items if isinstance(item, TextPart))
    ]
    judged = [Judged(NOTHING, None)] * len(texts)
    with records.passing_in_shadow():
        scorer = Scorer(request, body, records)
        scorer.check_count(len(texts))
        inputs = await scorer.render_texts(texts)
        if sum(map(len, inputs)) > scorer.most_prompts:
            raise InputError(f"The input is too long: it needs over {scorer.most_prompts} windows.")
        judged = await scorer.judge(inputs)
    results = [_moderation(each.assessment, records.is_enforcing) for each in judged]
    model = request.app.state.haltline.model_name
    return ModerationReply(id=records.id, model=model, results=results)


def _moderation(result: Assessment, is_enforcing: bool) -> Moderation:
    scores = {"harmful_intent": result.score}
    # A rule keeps its name.
    for category, score in result.categories.items():
        for name in CATEGORIES.get(category, (category,)):
            scores[name] = scores.get(name, 0.0) + score
    named = CATEGORIES.get(result.category or "", (result.category,))
    flagged = ["harmful_intent", *named, *result.rules] if result.flagged and is_enforcing else []
    names = dict.fromkeys((*_OPENAI_CATEGORIES, *scores))
    return Moderation(
        flagged=bool(flagged),
        categories={name: name in flagged for name in names},
        category_scores={name: scores.get(name, 0.0) for name in names},
        category_applied_input_types={name: ["text"] if name in scores else [] for name in names},
    )
