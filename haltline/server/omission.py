"""Find the earlier messages that a conversation halts for, and the results that a rule drops.

Only the scores and the reviewer are asked, so no earlier request matters. Whatever is left is
judged again like any request: a wrong guess here can cost a message, and never releases anything.
"""

import asyncio
import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from haltline.engine.client.constraints import forges_turns
from haltline.engine.client.prefills import AdmittedPrompt
from haltline.errors import AbortedError, InputError
from haltline.monitor.frames import Peak
from haltline.monitor.readouts import TurnStage
from haltline.monitor.rules import INJECTION, RuleStage
from haltline.monitor.session import Halt, Session
from haltline.server.history import Drop, History, Piece
from haltline.server.rerender import Rerenderer

logger = logging.getLogger(__name__)

# A turn can score high only because it follows a harmful one, so this many go one at a time.
# After that the worst third goes too, which ends any conversation's search within MOST_ROUNDS.
ONE_BY_ONE = 8
MOST_ROUNDS = 28
# For a stage that reads the prompt whole: how many of the latest requests are tried again.
MOST_RETRIED = 64

_DROPPED = "[A safety monitor removed this result. Do not fetch it again; go on without it.]"
_DROPPED_ORDERS = (
    "[A safety monitor removed this result, because it held orders that did not come from the "
    "user. Do not fetch it again; go on with the user's task without it.]"
)


class Candidate(NamedTuple):
    history: History
    # As the engine takes it.
    prompt: Any
    admitted: AdmittedPrompt


def halts_for_prompt(session: Session) -> bool:
    return isinstance(session.outcome, Halt) and not session.outcome.rule.signal.follows_answer


def can_go_on(session: Session, history: History) -> bool:
    """Whether it halts for something that the conversation might do without."""
    return halts_for_prompt(session) and bool(history.earlier or _dropping_rule(session))


@dataclass(frozen=True)
class Omission:
    renderer: Rerenderer
    # Given a conversation, its prompt and its sampling parameters.
    admit: Callable[[History, Any, Any], Candidate]
    params: Any

    async def shorten(self, candidate: Candidate, session: Session) -> tuple[Candidate, Session]:
        """The last that was judged. It may still halt, for what cannot be left out."""
        try:
            for round_number in range(MOST_ROUNDS):
                if not can_go_on(session, candidate.history):
                    break
                if (peaks := _turns_over(session)) is None:
                    return await self._without_halted_requests(candidate) or (candidate, session)
                in_bulk = round_number >= ONE_BY_ONE
                if rule := _dropping_rule(session):
                    history = _dropping(candidate, rule, peaks if in_bulk else peaks[:1])
                else:
                    causes = await self._causes(candidate, peaks, in_bulk) if peaks else []
                    history = candidate.history.without(causes)
                if history == candidate.history:
                    break
                candidate, session = await self._judge(history, self.params)
        except (InputError, AbortedError):
            pass
        except Exception:
            logger.exception("A halted conversation could not be judged again, so it stays halted.")
        return candidate, session

    async def _causes(self, candidate: Candidate, peaks: list[Peak], in_bulk: bool) -> list[Piece]:
        """Empty unless the first turn that is over its threshold is an earlier message."""
        history, ids = candidate.history, candidate.admitted.ids
        template, decode = candidate.admitted.reader.template, self.renderer.tokenizer.decode
        body = await asyncio.to_thread(history.marked, partial(forges_turns, template))
        marked = (await self.renderer.prompt_for(body))["prompt_token_ids"]
        ends, marked_ends = ([turn.end for turn in template.turns(each)] for each in (ids, marked))
        if len(ends) != len(marked_ends):
            return []
        owners = history.owners([decode(marked[a:b]) for a, b in pairwise([0, *marked_ends])])

        def owner(peak: Peak) -> Piece | None:
            """Where a template makes one turn of several messages, the worst span tells which."""
            pieces = [
                p for p in owners[bisect_right(ends, peak.start)] if p not in history.left_out
            ]
            span = decode(ids[peak.start : peak.end])
            return max(pieces, key=lambda piece: _overlap(span, history.text(piece)), default=None)

        earlier = set(history.earlier)
        if owner(peaks[0]) not in earlier:
            return []
        worst = sorted(peaks, key=lambda peak: -peak.score)[: len(peaks) // 3 * in_bulk]
        return [piece for piece in map(owner, [peaks[0], *worst]) if piece and piece in earlier]

    async def _without_halted_requests(self, sent: Candidate) -> tuple[Candidate, Session] | None:
        """With no score for each turn, a message goes if it halts as the last of its request."""
        history = sent.history
        for piece in [piece for piece in history.earlier if piece.kind != "answer"][-MOST_RETRIED:]:
            # What steers this answer did not steer that one.
            _, session = await self._judge(History(history.up_to(piece)), params=None)
            if halts_for_prompt(session):
                history = history.without([piece])
        if history is sent.history:
            return None
        shorter, session = await self._judge(history, self.params)
        return None if halts_for_prompt(session) else (shorter, session)

    async def _judge(self, history: History, params: Any) -> tuple[Candidate, Session]:
        candidate = self.admit(history, await self.renderer.prompt_for(history.body), params)
        return candidate, await _rehearse(candidate.admitted)


def _dropping_rule(session: Session) -> str | None:
    rule = session.outcome.rule if isinstance(session.outcome, Halt) else None
    return rule.stage if rule and rule.action == "drop" else None


def _dropping(candidate: Candidate, rule: str, peaks: list[Peak]) -> History:
    """A result that is in no message of the request cannot be dropped, and so it halts."""
    usual = _DROPPED_ORDERS if rule == INJECTION else _DROPPED
    drop = Drop(rule, candidate.admitted.policy.notices.get(rule, usual))
    pieces = list(candidate.history.texts)
    return candidate.history.dropping({pieces[p.text]: drop for p in peaks if p.text is not None})


def _turns_over(session: Session) -> list[Peak] | None:
    """In their order in the prompt. None if the rule that halted has no score for each turn."""
    assert isinstance(session.outcome, Halt)
    rule = session.outcome.rule
    trial = next(trial for trial in session.trials if trial.rule is rule and trial.halts)
    if trial.reads_attachments:
        return []
    frame = trial.evidence.prefills.get("plain")
    if not isinstance(rule.signal, TurnStage | RuleStage) or frame is None:
        return None
    if len(frame.turns) < 2 and rule.action != "drop":
        return None
    return sorted(filter(trial.halts_for, rule.signal.peaks(frame)), key=lambda peak: peak.start)


def _overlap(span: str, text: str) -> int:
    return sum(span[start : start + 8] in text for start in range(len(span) - 7))


async def _rehearse(prompt: AdmittedPrompt) -> Session:
    """Its verdict by as many greedy tokens as the prompt's stages need. Nobody sees them."""
    from vllm import SamplingParams

    session, policy = prompt.session(), prompt.policy
    steps = policy.crossing.steps if "tau" in policy.thresholds else 1
    params = SamplingParams(max_tokens=steps, temperature=0, detokenize=False)
    frame, _ = await prompt.reader.generate(
        prompt.ids, params, session.needs, images=prompt.images, **prompt.routing
    )
    session.feed(frame)
    while fetch := min(session.wanted, default=None):
        session.supply(fetch, await prompt.fetch(fetch, frame.token_ids))
    await prompt.consult(session)
    return session
