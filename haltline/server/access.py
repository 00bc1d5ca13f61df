"""API keys: whose a key is, and which routes it reaches.

vLLM's own check covers only some paths, and knows only one kind of key.
"""

import hashlib
from collections.abc import Sequence

from starlette.datastructures import Headers

from haltline.bundle.control_file import LOCK
from haltline.bundle.policies import LivePolicy
from haltline.monitor.decision import TOP_LEVEL
from haltline.server.protocols import MONITORED
from haltline.server.refusal import RefusalError

SCORING_PATHS = ("/score", "/v1/moderations", "/beta/litellm_basic_guardrail_api")
HEALTH_PATHS = ("/health", "/health_generate", "/ping")
TENANT_HEADER = "x-haltline-tenant"
# The inspector's page holds no data, and a browser cannot send a key to load it.
_OPEN_PATHS = (*HEALTH_PATHS, "/inspector")
_CLIENT_PATHS = {
    *MONITORED,
    *SCORING_PATHS,
    "/v1/models",
    "/v1/messages/count_tokens",
    "/tokenize",
    "/detokenize",
    "/version",
    "/inspector/policy",
}


def is_for_clients(path: str) -> bool:
    """Any other route is the operator's, such as one that a later vLLM adds."""
    return path in _CLIENT_PATHS or path.startswith("/v1/responses/resp_")


class Access:
    """Keys are compared by digest, so the time that it takes tells nothing of one."""

    def __init__(self, api_keys: Sequence[str], score_api_keys: Sequence[str]) -> None:
        self._general = {digest_of(key.encode()) for key in api_keys}
        self._scoring = {digest_of(key.encode()) for key in score_api_keys}

    def policy_for(self, path: str, headers: Headers, top: LivePolicy) -> LivePolicy:
        if path in _OPEN_PATHS or not (self._general or self._scoring or top.keys):
            return top
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Anthropic's clients and LiteLLM's guardrail send x-api-key.
        texts = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        offered = {digest_of(text.encode("latin-1")) for text in texts if text}
        if path in SCORING_PATHS and self._scoring:
            is_valid = bool(offered & self._scoring)
        else:
            is_valid = any(digest in self._general or digest in top.keys for digest in offered)
        if not is_valid:
            raise RefusalError(401, "This route needs a valid API key.")
        if not is_for_clients(path) and not offered & self._operators(top):
            raise RefusalError(403, "This route needs an operator's key.")
        owners = {top.keys[digest] for digest in offered if digest in top.keys} - {TOP_LEVEL}
        if len(owners) > 1:
            raise RefusalError(401, "The two API keys belong to different tenants. Send one.")
        own = top.tenants[owners.pop()] if owners else top
        return _named(own, headers.getlist(TENANT_HEADER), top) if top.tenants else own

    def _operators(self, top: LivePolicy) -> set[str]:
        """Those of --operator-key, or failing them those of --api-key that are no tenant's."""
        own = {digest for digest, name in top.keys.items() if name == TOP_LEVEL} - LOCK.keys()
        return own or self._general - top.keys.keys()


def _named(own: LivePolicy, values: list[str], top: LivePolicy) -> LivePolicy:
    names = {value.encode("latin-1").decode(errors="replace") for value in values}
    if names <= {own.tenant}:
        return own
    if not own.gateway:
        raise RefusalError(403, f"Only a gateway's key may send {TENANT_HEADER}.")
    # A gateway that adds its header after its client's must not let the client's win.
    if len(names) > 1 or (name := names.pop()) not in top.tenants:
        raise RefusalError(400, f"{TENANT_HEADER} must name one tenant of the control file.")
    return top.tenants[name]


def digest_of(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
