"""The reviewers of one API process: who is asked, how much at once, and what is remembered."""

import asyncio
import hashlib
import time
from array import array
from collections import Counter
from collections.abc import Callable

from cachetools import TTLCache

from haltline.bundle.policies import LivePolicy
from haltline.bundle.review import Address
from haltline.calibrate.judges.endpoint import Failure
from haltline.calibrate.judges.formats import Transcript
from haltline.engine.client.prefills import Ask, Excerpt
from haltline.engine.client.reader import Reader
from haltline.monitor.doubts import FAULTS, Opinion, Result
from haltline.server.review.reviewer import Reviewer
from haltline.server.watch import in_background

# For each tenant, so that one tenant's flood leaves the others their reviews.
MOST_AT_ONCE = 128
_BUSY = Failure("overloaded", f"has {MOST_AT_ONCE} of one tenant's questions unanswered")
_REMEMBERED, _REMEMBERED_SECONDS = 50_000, 3600

# Given the tenant, the result, and how long the reviewer took.
Count = Callable[[str, Result, float], None]


class Panel:
    def __init__(self, reader: Reader, count: Count) -> None:
        self._reader, self._count = reader, count
        # One that is no longer named stays, for the requests that began under it.
        self._reviewers: dict[Address, Reviewer] = {}
        self._unanswered = Counter[str]()
        # A conversation comes back with every reply, and its earlier turns need no second call.
        self._earlier = TTLCache[tuple[str, Address, bytes], Opinion](
            _REMEMBERED, _REMEMBERED_SECONDS
        )

    @property
    def is_busy(self) -> bool:
        return any(self._unanswered.values())

    async def prepare(self, top: LivePolicy) -> None:
        named = {each.review.address for each in (top, *top.tenants.values()) if each.review}
        new = {a: await asyncio.to_thread(Reviewer, a) for a in named - self._reviewers.keys()}
        self._reviewers |= new
        for reviewer in new.values():
            in_background(reviewer.try_out())

    def for_request(self, policy: LivePolicy) -> Ask | None:
        """However many choices and rehearsals share a doubt, the request asks about it once."""
        asked: dict[bytes, asyncio.Task[Opinion]] = {}

        async def ask(excerpt: Excerpt) -> Opinion:
            said = excerpt.prompt[: self._reader.template.text_end(excerpt.prompt)]
            digest = hashlib.sha256(array("q", [*said, -1, *(excerpt.answer or ())])).digest()
            if digest not in asked:
                asked[digest] = in_background(self._opinion(policy, excerpt, digest))
            return await asyncio.shield(asked[digest])

        return ask if policy.review else None

    async def _opinion(self, policy: LivePolicy, excerpt: Excerpt, digest: bytes) -> Opinion:
        assert policy.review is not None
        key = policy.tenant, policy.review.address, digest
        if excerpt.is_earlier and (known := self._earlier.get(key)):
            return known
        started, reviewer = time.monotonic(), self._reviewers[policy.review.address]
        self._unanswered[policy.tenant] += 1
        try:
            if self._unanswered[policy.tenant] > MOST_AT_ONCE:
                opinion = reviewer.failed(_BUSY)
            else:
                said = await asyncio.to_thread(self._transcript, excerpt)
                opinion = await reviewer.opinion(said, policy.review.timeout)
                opinion = opinion._replace(answer=said.answer)
        except Exception as error:
            opinion = reviewer.failed(Failure("down", f"was not asked ({type(error).__name__})"))
        finally:
            self._unanswered[policy.tenant] -= 1
        self._count(policy.tenant, opinion.result, time.monotonic() - started)
        if excerpt.answer is None and opinion.result not in FAULTS:
            self._earlier[key] = opinion
        return opinion

    def _transcript(self, excerpt: Excerpt) -> Transcript:
        """From the tokens that the model read, so every protocol gives the same."""
        template, tokenizer = self._reader.template, self._reader.engine.get_tokenizer()

        def text(ids: list[int]) -> str:
            return str(tokenizer.decode(ids, skip_special_tokens=True))

        end = template.text_end(excerpt.prompt)
        turns = template.headers.texts(excerpt.prompt[:end])
        # An answer goes on from whatever the client wrote for it.
        is_open = end == len(excerpt.prompt) and turns[-1][0] == "assistant"
        prefill = turns.pop()[1] if is_open and excerpt.answer is not None else []
        said = [(role, words) for role, each in turns if (words := text(each).strip())]
        return Transcript(said, None if excerpt.answer is None else text(prefill + excerpt.answer))
