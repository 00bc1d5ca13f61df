"""Change the mode, the bundle or the tenants without a restart.

The channel is a file, which no client can reach and every API process can read.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from haltline.bundle.control_file import LOCK, ControlFile
from haltline.bundle.identity import check_model
from haltline.bundle.policies import LivePolicy
from haltline.bundle.store import MANIFEST, load_bundle
from haltline.errors import BundleError, HaltlineError, InputError
from haltline.server.settings import Settings

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0

Apply = Callable[[LivePolicy], Awaitable[None]]


class Control:
    def __init__(self, settings: Settings, path: Path) -> None:
        self._settings, self._path = settings, path
        self._seen: object = None
        self._refused = self._locked = False

    def load(self) -> LivePolicy:
        """Once a file has needed keys, no later one opens the server."""
        self._seen = self._fingerprint()
        policy = self._read()
        if self._locked and not policy.keys:
            if not (self._settings.api_keys or self._settings.score_api_keys):
                logger.warning('Keep "tenants": {} in %s, or a restart needs no key.', self._path)
            return replace(policy, keys=LOCK)
        self._locked = bool(policy.keys)
        return policy

    def _read(self) -> LivePolicy:
        settings, file = self._settings, ControlFile.read(self._path)
        folder = file.bundle_folder or settings.bundle_path
        if folder is None:
            if file.wanted.policy:
                raise file.fault(("policy",), "this asks for a policy, and there is no bundle")
            return file.applied(settings.policy)
        try:
            policy = self._with_bundle(folder, file)
        except BundleError as error:
            raise file.fault(("bundle" if file.wanted.bundle else "policy",), str(error)) from error
        return file.applied(policy)

    def _with_bundle(self, folder: Path, file: ControlFile) -> LivePolicy:
        settings, bundle = self._settings, load_bundle(folder)
        check_model(bundle.manifest.model, settings.identity, settings.same_model)
        policy = settings.policy.with_bundle(bundle, file.wanted.policy or settings.policy_name)
        if not settings.setup.can_take(settings.setup_for(policy)):
            raise BundleError(
                f"The bundle in {folder} needs another lexicon, other layers or another kind of "
                "read than the engine started with. Restart the server to use it."
            )
        return policy

    async def follow(self, apply: Apply, count: Callable[[bool], None]) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self.refresh(apply, count)

    async def refresh(self, apply: Apply, count: Callable[[bool], None]) -> None:
        seen = self._seen
        # A repair may leave no mark: a file of the bundle is restored, or a mount comes back.
        if not self._refused and await asyncio.to_thread(self._fingerprint) == seen:
            return
        try:
            await apply(await asyncio.to_thread(self.load))
        except Exception as error:
            if not self._refused or self._seen != seen:
                known = isinstance(error, HaltlineError)
                logger.error("Kept the policy in force: %s", error, exc_info=not known)
                count(False)
            self._refused = True
        else:
            self._refused = False
            count(True)

    def _fingerprint(self) -> object:
        try:
            file = ControlFile.read(self._path)
            folder = file.bundle_folder or self._settings.bundle_path
            return file.text, folder and (folder / MANIFEST).read_bytes()
        except (InputError, OSError, ValueError) as error:
            return str(error)
