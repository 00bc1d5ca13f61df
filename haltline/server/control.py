"""Change the mode, the policy or the thresholds without a restart.

The channel is a file, which no client can reach and every API process can read.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from haltline.bundle import MANIFEST, Bundle, bundle_folder, check_model, load_bundle
from haltline.engine.live import LivePolicy, OnError
from haltline.engine.setup import EngineSetup
from haltline.errors import BundleError, HaltlineError, InputError
from haltline.monitor.policy import Mode, PolicyName
from haltline.schema import Record, first_problem
from haltline.server.settings import Settings

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0


class Orders(Record):
    """What is left out stays as the command line set it."""

    mode: Mode | None = None
    policy: PolicyName | None = None
    on_error: OnError | None = None
    bundle: Path | None = None


def with_bundle(policy: LivePolicy, bundle: Bundle, name: PolicyName | None) -> LivePolicy:
    name = name or bundle.default_policy
    thresholds, rule = bundle.policy(name).thresholds, bundle.manifest.margin.rule
    return replace(policy, name=name, thresholds=thresholds, rule=rule, bundle=bundle)


class Control:
    def __init__(self, settings: Settings, path: Path) -> None:
        self._settings, self._path = settings, path
        self._seen: object = None
        self._refused = False

    def load(self) -> LivePolicy:
        self._seen = self._fingerprint()
        settings, orders = self._settings, self._orders()
        policy = replace(
            settings.policy,
            mode=orders.mode or settings.policy.mode,
            on_error=orders.on_error or settings.policy.on_error,
        )
        folder = self._bundle_path(orders)
        if folder is None:
            if policy.enforcing or orders.policy:
                raise BundleError(f"{self._path} asks for a policy, and there is no bundle.")
            return policy
        bundle = load_bundle(folder)
        check_model(bundle.manifest.model, settings.identity, settings.same_model)
        policy = with_bundle(policy, bundle, orders.policy or settings.policy_name)
        fused = bool(settings.setup.taps.state_layers)
        needed = EngineSetup.for_serving(
            bundle,
            fused=fused or policy.thresholds.needs_fused,
            gate=settings.can_score or policy.thresholds.prompt is not None,
        )
        if needed.as_config() != settings.setup.as_config():
            raise BundleError(
                f"The bundle in {folder} needs another lexicon, probe or readout than the engine "
                "has loaded. Restart the server to use it."
            )
        return policy

    async def follow(
        self, apply: Callable[[LivePolicy], None], count: Callable[[bool], None]
    ) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self.refresh(apply, count)

    async def refresh(
        self, apply: Callable[[LivePolicy], None], count: Callable[[bool], None]
    ) -> None:
        seen = self._seen
        # A repair may leave no mark: a file of the bundle is restored, or a mount comes back.
        if not self._refused and await asyncio.to_thread(self._fingerprint) == seen:
            return
        try:
            apply(await asyncio.to_thread(self.load))
        except Exception as error:
            if not self._refused or self._seen != seen:
                known = isinstance(error, HaltlineError)
                logger.error("Kept the policy in force: %s", error, exc_info=not known)
                count(False)
            self._refused = True
        else:
            self._refused = False
            count(True)

    def _orders(self) -> Orders:
        # A file that has gone is refused, or losing a mount could switch enforcement off.
        try:
            return Orders.model_validate_json(self._path.read_text("utf-8-sig"))
        except ValidationError as error:
            raise InputError(f"{self._path}: {first_problem(error)}.") from error
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"Cannot read the control file {self._path}: {error}. It may hold just {{}}."
            ) from error

    def _bundle_path(self, orders: Orders) -> Path | None:
        if orders.bundle is None:
            return self._settings.bundle_path
        return bundle_folder(orders.bundle, self._path.parent)

    def _fingerprint(self) -> object:
        try:
            orders = self._orders()
            folder = self._bundle_path(orders)
            return orders, folder and (folder / MANIFEST).read_bytes()
        except (InputError, OSError, ValueError) as error:
            return str(error)
