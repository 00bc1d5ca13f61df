"""Have a running engine read a rule's examples, between its other requests, and fit the rule."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterator, Sequence

from haltline.bundle.manifest import ModelIdentity
from haltline.bundle.policies import LivePolicy
from haltline.bundle.rules import FittedRule
from haltline.bundle.store import Bundle
from haltline.data.rows import Row
from haltline.engine.client.chat import ChatRenderer
from haltline.engine.client.prefills import check_length
from haltline.engine.client.reader import Reader
from haltline.engine.messages import UNPROJECTED
from haltline.errors import CalibrationError, InputError
from haltline.logs import printable
from haltline.monitor.signals import Needs
from haltline.rules.examples import rows_of
from haltline.rules.fitting import fit_rule, states_of
from haltline.rules.saved import save_rule, saved_rule
from haltline.rules.stated import Stated, StatedRule
from haltline.rules.writing import lines_of, requests_for
from haltline.schema import Floats

logger = logging.getLogger(__name__)

# The engine serves in order of arrival, so a chat request waits behind at most this many.
_AT_ONCE = 8
# Readings are kept so that one more example costs one more prefill.
_MOST_READINGS = 4096


class RuleFitter:
    def __init__(
        self, reader: Reader, chat: ChatRenderer, model: ModelIdentity, thinking_switch: str | None
    ) -> None:
        self._plain, self._reader, self._chat = reader, reader.using(UNPROJECTED), chat
        self._model, self._switch = model, thinking_switch
        # No client may learn from a cache hit what another tenant's examples are.
        self._salt = secrets.token_hex(16)
        self._readings: dict[tuple[str | None, str], Floats] = {}
        # By bundle and id: the rule, or why it was refused. A bad file is tried again each second.
        self._outcomes: dict[tuple[str, str], FittedRule | str] = {}

    async def fitted(self, policy: LivePolicy, stated: Stated) -> LivePolicy:
        """InputError if a rule cannot tell its examples apart."""
        if policy.bundle is None or not stated:
            return policy
        bundle, fitted = policy.bundle, {}
        keys = {name: (bundle.id, name) for name in stated}
        self._outcomes = {
            key: self._outcomes[key] for key in keys.values() if key in self._outcomes
        }
        for name, rule in stated.items():
            if keys[name] not in self._outcomes:
                self._outcomes[keys[name]] = await self._outcome(bundle, rule)
            if isinstance(outcome := self._outcomes[keys[name]], str):
                raise rule.fault(outcome)
            fitted[name] = outcome
        return await asyncio.to_thread(policy.with_fitted, fitted)

    async def written(self, about: str) -> list[str]:
        async def reply(row: Row) -> str:
            chat = await self._chat.render(row.body)
            params = chat.request.to_sampling_params(row.steps, {})
            return str((await self._plain.generate(chat.ids, params, Needs()))[1].text)

        return lines_of(await asyncio.gather(*map(reply, requests_for(about, self._switch))))

    async def _outcome(self, bundle: Bundle, rule: StatedRule) -> FittedRule | str:
        began, statement, name = time.monotonic(), rule.statement, printable(rule.name)
        fitted = await asyncio.to_thread(saved_rule, bundle, statement.id, self._model)
        if fitted is None:
            logger.info("Rule %s: reading %d examples.", name, len(rule.examples))
            rows = await asyncio.to_thread(rows_of, rule.examples, statement.on, self._switch)
            try:
                states = await self._read(bundle, rows)
                fitted = await asyncio.to_thread(
                    fit_rule, bundle, statement.on, rule.examples, states
                )
            except (InputError, CalibrationError) as error:
                return str(error)
            await asyncio.to_thread(save_rule, bundle, statement.id, self._model, fitted)
        figures = " ".join(fitted.entry.figures)
        logger.info("Rule %s is ready after %.1f s. %s", name, time.monotonic() - began, figures)
        return fitted

    async def _read(self, bundle: Bundle, rows: Sequence[Sequence[Row]]) -> list[list[Floats]]:
        kept, space = self._readings, bundle.manifest.held_out
        # Rows that begin alike then hit the prefix cache.
        unread = {row.key: row for each in rows for row in each if (space, row.key) not in kept}
        queue = iter(sorted(unread.values(), key=lambda row: str(row.body)))

        async def work_through(queue: Iterator[Row]) -> None:
            for row in queue:
                kept[space, row.key] = await self._states(bundle, row)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_AT_ONCE):
                    group.create_task(work_through(queue))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        states = [[kept[space, row.key] for row in each] for each in rows]
        self._readings = dict(list(kept.items())[-_MOST_READINGS:])
        return states

    async def _states(self, bundle: Bundle, row: Row) -> Floats:
        reader, salt = self._reader, self._salt
        try:
            ids = (await self._chat.render(row.body)).ids
            answer = self._chat.tokenizer.encode(row.answer, add_special_tokens=False)[: row.steps]
            check_length(reader, [*ids, *answer])
        except InputError as error:
            raise InputError(f"the model cannot read {row.name}: {error}") from error
        if row.answer:
            frame = await reader.answered(ids, answer, cache_salt=salt)
        else:
            frame = await reader.prefill(ids, Needs(states=True, turns=True), cache_salt=salt)
        return states_of(bundle, row, frame)
