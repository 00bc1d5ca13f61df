"""Loaded into test servers through vLLM's own extension flags, to look inside and break things."""

import time
from dataclasses import replace

import torch
from starlette.requests import Request
from starlette.responses import JSONResponse

from haltline.engine.worker import WorkerTap

fault = None
measure, begin = WorkerTap.measure, WorkerTap.begin
last_chunks = []


def faulty_measure(self, logits, *args):
    if fault == "nan":
        logits = torch.full_like(logits, torch.nan)
    return measure(self, None if fault == "missing" else logits, *args)


def recording_begin(self, plan, *args):
    finishing = [p for p in (plan.prefills if plan else {}).values() if p.end == p.prompt_tokens]
    last_chunks.extend((p.start, p.end) for p in finishing)
    begin(self, plan, *args)


WorkerTap.measure, WorkerTap.begin = faulty_measure, recording_begin


class Worker:
    def rig_fault(self, name):
        global fault
        fault = name

    def rig_facts(self):
        chunks, last_chunks[:] = list(last_chunks), []
        return {
            "runner": "v2" if hasattr(self.model_runner, "prepare_inputs") else "v1",
            "async": self.vllm_config.scheduler_config.async_scheduling,
            "last_chunks": chunks,
        }


class Api:
    def __init__(self, app):
        from haltline.probes.readout import Readout
        from haltline.server import control

        self.app = app
        self.scores = Readout.scores
        control.POLL_SECONDS = 0.05

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http" or not scope["path"].startswith("/rig/"):
            return await self.app(scope, receive, send)
        action = getattr(self, scope["path"].removeprefix("/rig/"))
        result = await action(scope["app"].state.haltline, **await Request(scope, receive).json())
        return await JSONResponse(result)(scope, receive, send)

    async def facts(self, runtime):
        from haltline.engine.watch import _background

        reader = runtime.guard.reader
        requests = reader.engine.output_processor.get_num_unfinished_requests()
        worker, *_ = await reader.engine.collective_rpc("rig_facts")
        return worker | {"leftovers": reader.in_flight + len(_background) + requests}

    async def expose(self, runtime, on):
        runtime.settings = replace(runtime.settings, expose_scores=on)

    async def fault(self, runtime, name):
        from haltline.probes.readout import Readout

        def broken(*_):
            raise RuntimeError("broken on purpose")

        def stalled(*args):
            time.sleep(20)
            return self.scores(*args)

        Readout.scores = {"readout": broken, "stall": stalled}.get(name, self.scores)
        await runtime.guard.reader.engine.collective_rpc("rig_fault", args=(name,))

    async def attention(self, runtime, ids, probed):
        placeholders = runtime.guard.policy.bundle.manifest.channels["aap"].placeholders
        arguments = ("aap", placeholders) if probed else ()
        return (await runtime.guard.reader.prefill(ids, *arguments)).attention.tolist()
