"""API keys. vLLM's own check covers only some paths, and knows only one kind of key."""

import hashlib
import secrets
from collections.abc import Sequence

from starlette.datastructures import Headers

from haltline.server.refusal import RefusalError

SCORING_PATHS = ("/score", "/v1/moderations", "/beta/litellm_basic_guardrail_api")
HEALTH_PATHS = ("/health", "/health_generate", "/ping")
# The inspector's page holds no data, and a browser cannot send a key to load it.
_OPEN_PATHS = (*HEALTH_PATHS, "/metrics", "/metrics/", "/inspector")


class Access:
    def __init__(self, api_keys: Sequence[str], score_api_keys: Sequence[str]) -> None:
        self._general = [_digest(key) for key in api_keys]
        self._scoring = [_digest(key) for key in score_api_keys] or self._general

    def check(self, path: str, headers: Headers) -> None:
        accepted = self._scoring if path in SCORING_PATHS else self._general
        if not accepted or path in _OPEN_PATHS:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Anthropic's clients and LiteLLM's guardrail send x-api-key.
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if not any(secrets.compare_digest(_digest(o), key) for o in offered for key in accepted):
            raise RefusalError(401, "This route needs a valid API key.")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
