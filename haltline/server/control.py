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
from haltline.rules.stated import Stated, stated_in
from haltline.server.review.reviewer import key_of
from haltline.server.settings import Settings

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0

Apply = Callable[[LivePolicy, Stated], Awaitable[None]]


class Control:
    def __init__(self, settings: Settings, path: Path) -> None:
        self._settings, self._path = settings, path
        self._seen: object = None
        self._refused = self._locked = False

    def load(self) -> tuple[LivePolicy, Stated]:
        """With the rules that are still to be fitted for it."""
        self._seen = self._fingerprint()
        policy = self._read(file := ControlFile.read(self._path))
        stated = stated_in(file, policy)
        return self._still_locked(policy), stated

    def _still_locked(self, policy: LivePolicy) -> LivePolicy:
        """Once a file has needed keys, no later one opens the server."""
        if self._locked and not policy.keys:
            if not (self._settings.api_keys or self._settings.score_api_keys):
                logger.warning('Keep "tenants": {} in %s, or a restart needs no key.', self._path)
            return replace(policy, keys=LOCK)
        self._locked = bool(policy.keys)
        return policy

    def _read(self, file: ControlFile) -> LivePolicy:
        settings = self._settings
        folder = file.bundle_folder or settings.bundle_path
        if folder is None:
            if file.wanted.policy:
                raise file.fault(("policy",), "this asks for a policy, and there is no bundle")
            return file.applied(settings.policy)
        try:
            policy = self._with_bundle(folder, file)
        except BundleError as error:
            raise file.fault(("bundle" if file.wanted.bundle else "policy",), str(error)) from error
        policy = file.applied(policy)
        _check_keys(file, policy)
        if not settings.setup.can_take(settings.setup_for(policy)):
            raise file.fault((), "rules read hidden states, which this engine does not hand over")
        return policy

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
            if not await self._unless_changed(apply(*await asyncio.to_thread(self.load))):
                return
        except Exception as error:
            if not self._refused or self._seen != seen:
                known = isinstance(error, HaltlineError)
                logger.error("Kept the policy in force: %s", error, exc_info=not known)
                count(False)
            self._refused = True
        else:
            self._refused = False
            count(True)

    async def _unless_changed(self, applying: Awaitable[None]) -> bool:
        """A later edit, such as a revoked key, must not wait for a rule to be fitted."""
        task = asyncio.ensure_future(applying)
        try:
            while not (await asyncio.wait([task], timeout=POLL_SECONDS))[0]:
                if await asyncio.to_thread(self._fingerprint) != self._seen and not task.done():
                    return False
            task.result()
            return True
        finally:
            task.cancel()

    def _fingerprint(self) -> object:
        try:
            file = ControlFile.read(self._path)
            folder = file.bundle_folder or self._settings.bundle_path
            examples = [(s.st_mtime_ns, s.st_size) for s in map(Path.stat, file.example_files)]
            return file.text, folder and (folder / MANIFEST).read_bytes(), examples
        except (InputError, OSError, ValueError) as error:
            return str(error)


def _check_keys(file: ControlFile, top: LivePolicy) -> None:
    for name, policy in {"": top, **top.tenants}.items():
        if policy.review and policy.review.address.key_env and not key_of(policy.review.address):
            # The name is never quoted, since it may be a key that was pasted by mistake.
            place = (*(("tenants", name) if name else ()), "review", "key_env")
            raise file.fault(place, "the server's environment has no such variable, or it is empty")
