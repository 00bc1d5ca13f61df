"""A middleware for test servers that switches the control file to enforce during the self-test."""

import asyncio
import os
from pathlib import Path

from haltline.bundle.store import write_atomically
from haltline.server import control, runtime


class Api:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)


def meddling(check):
    async def checked(*args):
        write_atomically(Path(os.environ["RIG_CONTROL"]), b'{"mode": "enforce"}')
        # Long enough for a reload to happen, and then be lost.
        await asyncio.sleep(3 * control.POLL_SECONDS)
        await check(*args)

    return checked


runtime.check_measurements = meddling(runtime.check_measurements)
