"""The prefills and the second opinions that a session asks for."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from haltline.bundle.policies import LivePolicy
from haltline.engine.client.constraints import Constraints
from haltline.engine.client.images import NO_IMAGES, Images
from haltline.engine.client.reader import Reader
from haltline.errors import InputError
from haltline.monitor.doubts import Opinion
from haltline.monitor.frames import Evidence, Frame
from haltline.monitor.session import Fetch, Question, Session
from haltline.monitor.signals import Needs
from haltline.probes.channels import PROBE_ROWS

# Far more than words have. It bounds the work of tokenizing text that cannot fit.
_MOST_CHARACTERS_A_TOKEN = 16


class Excerpt(NamedTuple):
    """The tokens that a reviewer is shown: all up to the end of a doubt."""

    prompt: list[int]
    answer: list[int] | None = None
    is_earlier: bool = False


Ask = Callable[[Excerpt], Awaitable[Opinion]]


@dataclass(frozen=True)
class AdmittedPrompt:
    """A rendered prompt, under the policy that will judge it."""

    reader: Reader
    policy: LivePolicy
    ids: list[int]
    constraints: Constraints
    # Passed on to each prefill: the request's adapter, priority and cache salt.
    routing: dict[str, Any] = field(default_factory=dict)
    images: Images = NO_IMAGES
    ask: Ask | None = None
    # What it was rendered from.
    request: dict[str, Any] = field(default_factory=dict)

    def session(self) -> Session:
        constraints, restated = self.constraints, self.constraints.restated
        evidence = self._evidence(self.ids, constraints.constrained)
        evidence.restated = None if restated is None else self._evidence(restated, constrained=True)
        if constraints.attachments:
            evidence.attachments = Evidence(constrained=True)
        # A reviewer is shown only text, so it cannot vouch for an image.
        reviewed = self.ask is not None and not self.images.items
        templated = not constraints.untemplated
        return Session(self.policy, evidence, templated=templated, reviewed=reviewed)

    def _evidence(self, ids: Sequence[int], constrained: bool) -> Evidence:
        thinking = self.policy.bundle.manifest.margin.thinking if self.policy.bundle else None
        is_open = thinking is not None and thinking.is_open_after(ids)
        evidence = Evidence(constrained, thinking=thinking, is_thinking=is_open)
        evidence.forged, evidence.passages = self.constraints.forged, self.constraints.passages
        return evidence

    async def fetch(self, fetch: Fetch, answer: Sequence[int] = ()) -> Frame:
        if fetch.prefill == "answer":
            whole = [*self.ids, *answer]
            # An answer that filled the context leaves no room, so its last token moves up one.
            if len(whole) >= self.reader.engine.model_config.max_model_len:
                del whole[-2]
            return await self.reader.prefill(whole, Needs(states=True), **self._options(whole))
        ids, bundle = await self._ids_for(fetch), self.policy.bundle
        if fetch.prefill == "plain":
            return await self.reader.prefill(ids, self.policy.needs, **self._options(ids))
        gate = bundle and bundle.manifest.gate
        assert bundle and gate
        placeholders = bundle.manifest.channels[gate].placeholders
        return await self.reader.probed(ids, gate, placeholders, **self._options(ids))

    async def opinion(self, question: Question, answer: Sequence[int]) -> Opinion:
        assert self.ask is not None
        if question.within.prefill == "answer":
            return await self.ask(Excerpt(self.ids, list(answer)))
        doubt, ids = question.doubt, await self._ids_for(question.within)
        if doubt.is_earlier:
            return await self.ask(Excerpt(ids[: doubt.end], is_earlier=True))
        return await self.ask(Excerpt(ids))

    async def consult(self, session: Session, answer: Sequence[int] | None = None) -> None:
        """Settle its doubts about the prompt, or about an `answer` that is already whole."""
        asked = [q for q in session.questions if answer or q.within.prefill != "answer"]
        opinions = await asyncio.gather(*(self.opinion(each, answer or ()) for each in asked))
        for question, opinion in zip(asked, opinions, strict=True):
            session.hear(question, opinion)

    async def _ids_for(self, fetch: Fetch) -> list[int]:
        if fetch.attachments:
            text = self.constraints.attachments
            return await asyncio.to_thread(attachments_prompt, self.reader, text)
        ids = self.constraints.restated if fetch.restated else self.ids
        assert ids is not None
        return ids

    def _options(self, ids: list[int]) -> dict[str, Any]:
        if not self.images.items:
            return self.routing
        return {**self.routing, "images": self.images.shared(self.ids, ids)}


def longest_prompt(reader: Reader) -> int:
    """Scoring needs room for the probe and one sampled token."""
    context: int = reader.engine.model_config.max_model_len
    return context - PROBE_ROWS - 1


def check_other_prompts(reader: Reader, constraints: Constraints) -> None:
    """Those that are judged beside the request's own."""
    check_length(reader, constraints.restated or [])
    attachments_prompt(reader, constraints.attachments)


def attachments_prompt(reader: Reader, text: str) -> list[int]:
    if not text:
        return []
    template, limit = reader.template, longest_prompt(reader)
    if len(text) <= _MOST_CHARACTERS_A_TOKEN * limit:
        tokens = reader.engine.get_tokenizer().encode(text, add_special_tokens=False)
        # Without control tokens, it stays one turn.
        ids = template.as_user_turn([t for t in tokens if t not in template.control_tokens])
        if len(ids) <= limit:
            return ids
    raise InputError(
        f"The words of the request's tools, documents or schema take more than the {limit} tokens "
        "that the safety monitor can score."
    )


def check_length(reader: Reader, ids: list[int]) -> None:
    """A prompt is never cut to fit."""
    limit = longest_prompt(reader)
    if len(ids) > limit:
        raise InputError(
            f"The prompt has {len(ids)} tokens, and the safety monitor can score at most {limit}."
        )
