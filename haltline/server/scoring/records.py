"""What a scoring request leaves in the metrics and the decision log."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from fastapi import Request

from haltline.bundle.policies import LivePolicy
from haltline.engine.client.assessment import Reading
from haltline.errors import InputError
from haltline.monitor.decision import Decision, Part
from haltline.monitor.frames import Evidence
from haltline.monitor.policy import Policy
from haltline.monitor.session import Session
from haltline.server.admission import short_id
from haltline.server.refusal import RefusalError
from haltline.server.runtime import Runtime
from haltline.server.source import RequestSource
from haltline.server.telemetry.decisions import decision_of


class Records:
    """Each input that is judged is one decision, with its index as the choice."""

    def __init__(
        self, request: Request, prefix: str, user: object, chosen_id: str | None = None
    ) -> None:
        self._runtime: Runtime = request.app.state.haltline
        self._policy: LivePolicy = request.state.haltline_policy
        self._route, self._user = request.scope["route"].path, {"user": user}
        self._has_failed = False
        given = request.headers.get("x-request-id") or uuid.uuid4().hex
        self.id = short_id(chosen_id or f"{prefix}-{given}")

    @property
    def is_enforcing(self) -> bool:
        return self._policy.enforcing

    def add(self, reading: Reading, index: int) -> Decision:
        prompt, session, answer = reading
        source = RequestSource(prompt, answer or ())
        decision = decision_of(session, prompt.policy, self.id, index, 0.0, None, source)
        if answer is not None:
            # A prefill gives an answer no margins.
            decision = replace(decision, evidence=replace(decision.evidence, margins=[]))
        part: Part = "prompt" if answer is None else "answer"
        decision = replace(decision, route=self._route, part=part, t_cross=None, rp=(None, None))
        self._runtime.guard.observe(decision, prompt.request | self._user)
        return decision

    @contextmanager
    def passing_in_shadow(self) -> Iterator[None]:
        """There, whatever keeps a request from being judged is an error that changes no reply."""
        from vllm.exceptions import GracefulHTTPError

        try:
            yield
        except (InputError, RefusalError, GracefulHTTPError) as error:
            if self.is_enforcing:
                raise
            # An input's fault may quote the input.
            cause = "the input could not be read" if isinstance(error, InputError) else str(error)
            self.add_error(cause, blocked=False)

    def add_error(self, cause: str, blocked: bool) -> None:
        if self._has_failed:
            return
        self._has_failed = True
        decision = decision_of(Session(Policy(), Evidence()), self._policy, self.id, 0, 0.0, None)
        failed = replace(decision, verdict="error", error=cause, blocked=blocked, route=self._route)
        self._runtime.guard.observe(failed, self._user)
