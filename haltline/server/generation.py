"""One prompt's choices. However often the conversation is judged, each has one decision."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from haltline.monitor.decision import Decision
from haltline.monitor.session import Session
from haltline.server.history import Json
from haltline.server.omission import Candidate, Omission, can_go_on, halts_for_prompt
from haltline.server.release import Outputs, watched
from haltline.server.source import RequestSource
from haltline.server.telemetry.decisions import decision_of
from haltline.server.watch import Watch, in_background


@dataclass(frozen=True)
class Generation:
    request_id: str
    params: Any
    options: Json
    exposed: bool
    # For the reply.
    tell: Callable[[Decision], None]
    # For the metrics and the log, with the request as it was judged.
    record: Callable[[Decision, Json], None]

    def as_it_is(self, candidate: Candidate) -> Outputs:
        return self._start(candidate, partial(self._report, candidate))[1]

    async def leaving_out(self, sent: Candidate, omission: Omission) -> Outputs:
        """A halt is kept back while it may be the only outcome, and an earlier message's doing."""
        endings, halts, has_begun = list[Any](), list[Decision](), False

        def report(decision: Decision) -> None:
            if decision.blocked and not has_begun:
                halts.append(decision)
            else:
                self._report(sent, decision)

        def begin() -> None:
            nonlocal has_begun
            has_begun = True
            while halts:
                self._report(sent, halts.pop(0))

        (sessions, outputs), shorter = self._start(sent, report), sent
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    if not has_begun:
                        if all(piece.finish_reason == "content_filter" for piece in output.outputs):
                            endings.append(output)
                            continue
                        begin()
                        while endings:
                            yield endings.pop(0)
                    yield output
            if not has_begun and all(map(halts_for_prompt, sessions)):
                shorter, _ = await omission.shorten(sent, sessions[0])
        finally:
            if shorter is sent:
                begin()
        if shorter is sent:
            for ending in endings:
                yield ending
            return
        async with aclosing(self.as_it_is(shorter)) as outputs:
            async for output in outputs:
                yield output

    def shadowing(self, sent: Candidate, omission: Omission) -> Outputs:
        """The reply is to the request as sent, and the record is of what enforcing would do."""
        search: asyncio.Future[tuple[Candidate, Session]] | None = None

        async def record(decision: Decision) -> None:
            nonlocal search
            session = sessions[decision.choice]
            search = search or asyncio.ensure_future(omission.shorten(sent, session))
            shorter, session = await search
            if shorter is not sent:
                names = decision.request_id, decision.choice
                source = RequestSource(shorter.admitted, session.evidence.token_ids)
                decision = decision_of(session, sent.admitted.policy, *names, 0.0, None, source)
            self.record(_of(shorter, decision), shorter.history.body)

        def report(decision: Decision) -> None:
            if can_go_on(sessions[decision.choice], sent.history):
                self.tell(decision)
                in_background(record(decision))
            else:
                self._report(sent, decision)

        sessions, outputs = self._start(sent, report)
        return outputs

    def _start(
        self, candidate: Candidate, report: Callable[[Decision], None]
    ) -> tuple[list[Session], Outputs]:
        watch = Watch(candidate.admitted, self.request_id, self.params.n, report, self.exposed)
        outputs = watched(watch, self.exposed, candidate.prompt, self.params, self.options)
        return watch.sessions, outputs

    def _report(self, candidate: Candidate, decision: Decision) -> None:
        decision = _of(candidate, decision)
        self.tell(decision)
        self.record(decision, candidate.history.body)


def _of(candidate: Candidate, decision: Decision) -> Decision:
    history = candidate.history
    if not history.left_out and not history.drops:
        return decision
    return replace(decision, left_out=history.indexes, dropped=history.dropped)
