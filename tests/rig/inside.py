"""Loaded into test servers through vLLM's own extension flags, to look inside and break things."""

import asyncio
import random
from contextlib import contextmanager
from dataclasses import replace

import torch
from starlette.requests import Request
from starlette.responses import JSONResponse
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.worker.cpu_worker import CPUWorker

from haltline.engine import worker
from haltline.engine.client.reader import Reader
from haltline.engine.worker import WorkerTap
from haltline.monitor.policy import Rule
from haltline.probes.attention import read_attention
from haltline.server.exchange import keep_alive
from haltline.server.holdback import HoldBack
from tests.rig.toy import Length

fault = None
measure, begin, create = WorkerTap.measure, WorkerTap.begin, WorkerTap.__init__
# Since they were last asked for.
last_chunks, steps = [], []
start_up = []
chance = random.Random(0)


def faulty_measure(self, logits, hidden):
    tokens = self._step.tokens if self._step else 0
    if fault == "nan":
        logits = torch.full_like(logits, torch.nan)
    if (fault == "full chunk" and tokens == 64) or (fault == "decode" and tokens == 1):
        hidden = None
    if fault == "now and then" and self._step and chance.random() < 0.005:
        hidden = None
    if fault == "nan states" and tokens == 1:
        hidden = [layer * torch.nan for layer in hidden]
    if fault == "stale states" and tokens == 1:
        hidden = self.kept
    self.kept = hidden and [layer[-1:] for layer in hidden]
    return measure(self, None if fault == "missing" else logits, hidden)


def faulty_read(*args):
    if fault == "attention" and get_tensor_model_parallel_rank() == 0:
        raise RuntimeError("broken on purpose")
    return read_attention(*args)


def recording_begin(self, plan, request_ids, scheduled, *args):
    if plan is not None:
        finishing = [p for p in plan.prefills.values() if p.end == p.prompt_tokens]
        last_chunks.extend((p.start, p.end) for p in finishing)
        asked = {name: bool(getattr(plan, name)) for name in ("margins", "states", "prefills")}
        steps.append({"tokens": sum(scheduled.values()), **asked})
        del steps[:-2000]
    begin(self, plan, request_ids, scheduled, *args)


def recording_create(self, *args):
    start_up.append("tap")
    create(self, *args)


@contextmanager
def recording_pool(self, tag):
    """On a GPU, this is the memory that a deep sleep discards."""
    start_up.append(f"enter {tag}")
    yield
    start_up.append(f"leave {tag}")


def recording_profile(self, original=CPUWorker.determine_available_memory):
    start_up.append("profile")
    return original(self)


WorkerTap.measure, WorkerTap.begin = faulty_measure, recording_begin
WorkerTap.__init__, worker.read_attention = recording_create, faulty_read
CPUWorker._maybe_get_memory_pool_context = recording_pool
CPUWorker.determine_available_memory = recording_profile


class Worker:
    def rig_fault(self, name):
        global fault
        fault = name

    def rig_facts(self):
        facts = {
            "runner": "v2" if hasattr(self.model_runner, "prepare_inputs") else "v1",
            "async": self.vllm_config.scheduler_config.async_scheduling,
            "last_chunks": list(last_chunks),
            "steps": list(steps),
            "start_up": start_up,
        }
        last_chunks[:], steps[:] = [], []
        return facts


class Api:
    def __init__(self, app):
        from haltline.probes.channels import Readout
        from haltline.server import control

        self.app = app
        self.lifted = asyncio.Event()
        self.scores, self.probed, self.hold = Readout.scores, Reader.probed, HoldBack.add
        control.POLL_SECONDS = 0.05
        self.with_images, prefill = [], Reader.prefill

        async def recording_prefill(reader, ids, *args, **options):
            frame = await prefill(reader, ids, *args, **options)
            for place, *_ in options["images"].items if "images" in options else ():
                ranges = place.extract_embeds_range()
                embedded = [token for first, last in ranges for token in ids[first : last + 1]]
                facts = {"probed": "probe" in options, "margin": float(frame.margins[0])}
                self.with_images.append({"ids": ids, "embedded": embedded, **facts})
            return frame

        Reader.prefill = recording_prefill

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http" or not scope["path"].startswith("/rig/"):
            return await self.app(scope, receive, send)
        action = getattr(self, scope["path"].removeprefix("/rig/"))
        result = await action(scope["app"].state.haltline, **await Request(scope, receive).json())
        return await JSONResponse(result)(scope, receive, send)

    async def facts(self, runtime):
        from haltline.server.watch import _background

        reader = runtime.guard.reader
        requests = reader.engine.output_processor.get_num_unfinished_requests()
        workers = await reader.engine.collective_rpc("rig_facts")
        # In a pipeline, only the last stage measures.
        worker = max(workers, key=lambda each: len(each["steps"]))
        return worker | {"leftovers": reader.in_flight + len(_background) + requests}

    async def expose(self, runtime, on):
        runtime.settings = replace(runtime.settings, expose_scores=on)

    async def keep_alive(self, runtime, seconds):
        if seconds:
            self.ticking = asyncio.create_task(keep_alive(runtime.exchanges, seconds))
        else:
            self.ticking.cancel()

    async def fault(self, runtime, name):
        from haltline.probes.channels import Readout

        def broken(*_):
            raise RuntimeError("broken on purpose")

        async def stalled(*args, **kwargs):
            await lifted.wait()
            return await self.probed(*args, **kwargs)

        def one_short(held, output):
            """Each piece may go out a token before it has been judged."""
            for piece in output.outputs:
                held.tokens.setdefault(piece.index, -1)
            self.hold(held, output)

        HoldBack.add = one_short if name == "hold-back" else self.hold
        self.lifted.set()
        lifted = self.lifted = asyncio.Event()
        Readout.scores = broken if name == "readout" else self.scores
        Reader.probed = stalled if name == "stall" else self.probed
        await runtime.guard.reader.engine.collective_rpc("rig_fault", args=(name,))

    async def abort(self, runtime, own):
        """As the engine does when it shuts down: the clients' requests, or the monitor's own."""
        engine = runtime.guard.reader.engine
        names = [
            name
            for name in engine.output_processor.request_states
            if name.startswith("haltline-") == own
        ]
        await engine.abort(names, internal=True)
        return len(names)

    async def pause(self, runtime, on):
        engine = runtime.guard.reader.engine
        await (
            engine.pause_generation(mode="keep", clear_cache=False)
            if on
            else engine.resume_generation()
        )

    async def self_test(self, runtime):
        from haltline.engine.startup.selftest import check_measurements
        from haltline.errors import SelfTestError
        from haltline.server.selftest import check_halts

        try:
            await check_halts(runtime.guard, runtime.settings.self_test_prompt, False)
            await check_measurements(runtime.guard.reader, runtime.settings.self_test_prompt)
        except SelfTestError as error:
            return str(error)
        return "passed"

    async def read(self, runtime, ids):
        trace = await runtime.guard.reader.prefill(ids)
        sums = trace.segments.sum(0)
        return {"attention": trace.attention.ravel().tolist(), "state_sum": sums.tolist()}

    async def prefills(self, _runtime):
        """The monitor's own that carried an image, since they were last asked for."""
        taken, self.with_images = self.with_images, []
        return taken

    async def traces(self, runtime, prompts, steps, salt, steering):
        from vllm import SamplingParams

        reader = runtime.guard.reader.using(runtime.guard.policy.weights_id)
        params = SamplingParams(max_tokens=steps, temperature=0, ignore_eos=True, **steering)

        async def trace(ids):
            frame, completion = await reader.generate(
                ids, params, last_states=len(ids), cache_salt=salt
            )
            return {
                "tokens": list(completion.token_ids),
                "margins": frame.margins.tolist(),
                "states": frame.states.tolist(),
                "attention": None if frame.attention is None else frame.attention.tolist(),
                "probe_position": reader.template.probe_position_in(ids),
                "cached": completion.cached_tokens,
            }

        return await asyncio.gather(*map(trace, prompts))

    async def attention(self, runtime, ids, probed):
        placeholders = runtime.guard.policy.bundle.manifest.channels["aap"].placeholders
        reader = runtime.guard.reader.using(runtime.guard.policy.weights_id)
        frame = await (reader.probed(ids, "aap", placeholders) if probed else reader.prefill(ids))
        return frame.attention.tolist()

    async def toy(self, runtime, threshold):
        policy = runtime.guard.policy
        await runtime._apply(replace(policy, rules=(*policy.rules, Rule(Length(), threshold))), {})
