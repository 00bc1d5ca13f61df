"""The routes that score a prompt and generate nothing."""

from fastapi import APIRouter

from haltline.server.refusal import ErrorBody
from haltline.server.scoring.guardrail import guardrail
from haltline.server.scoring.moderations import moderate
from haltline.server.scoring.route import MEANING, ScoringRoute
from haltline.server.scoring.score import score

router = APIRouter(
    route_class=ScoringRoute,
    tags=["Haltline"],
    responses={status: {"model": ErrorBody} for status in (400, 401, 413, 501, 503)},
)
router.post("/score", description=MEANING)(score)
router.post("/v1/moderations", description=MEANING)(moderate)
router.post("/beta/litellm_basic_guardrail_api", description=MEANING)(guardrail)
