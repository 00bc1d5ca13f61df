"""Every place where Haltline attaches to vLLM's private code. Review this file for a new release.

vLLM's public LogitsProcessor will not do: it runs after the grammar mask and logit_bias, gets no
request id, and cannot reach the API process.

    worker      WorkerWrapperBase.init_device, worker.load_model      install the taps
    taps/runner.py
                runner._prepare_inputs (V1), .prepare_inputs (V2)     the batch's order and drafts
                model.embed_input_ids                                 insert the probe
                runner.sample_tokens, .execute_model_state            raw logits (V1), states
                compute_logits, compute_sample_logits                 raw logits (V2)
                ModelRunnerOutput.req_ids                             carry the measurements
                runner.discard_request_mask, input_batch.generators   seeds on a CPU (V1)
    taps/states.py
                runner.load_model, .use_aux_hidden_state_outputs      take the model's aux states
                runner._setup_eagle3_aux_hidden_state_outputs (V1)    add ours to a drafter's
                model_runner.set_eagle3_aux_hidden_state_layers (V2)  the same
                runner.propose_draft_token_ids (V1)                   hand a drafter only its own
                runner.speculator.propose (V2)                        the same
                eagle3_utils, runner.pp_handler,
                runner.intermediate_tensors                           relay them down a pipeline
    taps/layers.py
                model.forward, the decoder's layers                   aux states where it has none
    taps/shortcuts.py (collection only)
                utils.dispatch_cpu_unquantized_gemm, .cpu_linear      multiply in eight bits
                the decoder's layers                                  skip those that nothing reads
    taps/attention.py
                Attention.impl.forward                                queries and paged keys
    taps/scheduler.py
                Scheduler.add_request, ._update_after_schedule        plan the reads
                ._clip_prefill_chunk_end (from 0.36),
                ._reserve_prefill_lookahead                           no one-token last chunk
                .get_computed_blocks, .find_longest_cache_hit,
                their _for_connector and _per_group forms,
                connector.get_num_new_matched_tokens                  no hit without its states
                BlockPool.cache_full_blocks                           keep a block's states
                .update_from_output                                   pair values with tokens
                .finish_requests                                      keep a stopped answer's states
    scheduler/closing.py
                Request.max_tokens, EngineCoreOutput                  a step that is never sent
    taps/outputs.py
                OutputProcessor.process_outputs, .request_states      take reports, end a halt
    API         AsyncLLM.collective_rpc                               load another bundle's weights
                AsyncLLM.generate                                     hold back
                AsyncLLM.shutdown, ._client_count (client/drain.py)   drain
                AsyncLLM.check_admission                              let extra prefills in
    client/reservations.py
                AsyncLLM.check_admission, .admission_stats,
                OutputProcessor.add_request                           keep a place in the queue
    client/chat.py
                render.app_state.init_render_app_state                render with no engine
    startup/launch.py
                api_server.entry.setup_server                         exit on a signal
"""

import multiprocessing
import signal
from functools import partial
from typing import Any

from haltline.engine.messages import KEY
from haltline.engine.patching import Wrapper, wraps
from haltline.engine.setup import EngineSetup
from haltline.engine.taps.runner import tap_runner
from haltline.engine.taps.scheduler import tap_scheduler
from haltline.engine.taps.shortcuts import LayerSkip, multiply_in_eight_bits
from haltline.engine.taps.states import StateSource
from haltline.engine.worker import WorkerTap
from haltline.logs import configure_logging

_LOAD, _SKIP = f"{KEY}_load", f"{KEY}_skip"


def install() -> None:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    configure_logging()

    @wraps(WorkerWrapperBase, "init_device")
    def init_device(original: Wrapper, wrapper: Any) -> None:
        setup = EngineSetup.from_config(wrapper.vllm_config.additional_config)
        if setup is not None and setup.probes:
            # Takes the embedding out of the compiled graph. It is set in the worker alone, so
            # clients still cannot send tensors.
            wrapper.vllm_config.model_config.enable_prompt_embeds = True
        original(wrapper)
        _ignore_ctrl_c()
        if setup is not None:
            # The worker's and not the runner's, whose allocations a deep sleep discards. It still
            # comes before vLLM measures the memory that is left for its cache.
            @wraps(wrapper.worker, "load_model")
            def load_model(original: Wrapper, *args: Any, **kwargs: Any) -> None:
                runner = wrapper.worker.model_runner
                states = StateSource(runner, setup.taps)
                states.attach_on_load()
                if setup.eight_bit:
                    multiply_in_eight_bits()
                original(*args, **kwargs)
                tap = tap_runner(runner, setup, states)
                setattr(wrapper.worker, _LOAD, partial(_load, tap))
                setattr(wrapper.worker, _SKIP, LayerSkip(runner, states.deepest).switch)

    # On the instance, so that AsyncScheduler's and an operator's overrides run inside ours.
    @wraps(Scheduler, "__init__")
    def init_scheduler(original: Wrapper, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        tap_scheduler(scheduler)
        _ignore_ctrl_c()


def _ignore_ctrl_c() -> None:
    """A terminal signals the whole process group. The parent stops this one, after the drain."""
    if multiprocessing.parent_process() is not None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _load(tap: WorkerTap, parts: dict[str, str]) -> None:
    tap.load(EngineSetup.decode(parts))


async def load_weights(engine: Any, setup: EngineSetup) -> None:
    """Into every worker of every engine that this process sends requests to."""
    await engine.collective_rpc(_LOAD, args=(setup.encode(),))


async def skip_unread_layers(engine: Any, on: bool) -> None:
    """While this is on, logits mean nothing and blocks lack the deep layers' keys."""
    await engine.collective_rpc(_SKIP, args=(on,))


def replace_generate(engine: Any, generate: Wrapper) -> None:
    """Every route that generates goes through this method."""
    engine.generate = generate


def always_admit(engine: Any, id_prefix: str) -> None:
    """A full queue must not turn away the prefill that judges a request already inside it."""

    @wraps(engine, "check_admission")
    def check_admission(original: Wrapper, n: int = 1, request_id: str | None = None) -> None:
        if request_id is None or not request_id.startswith(id_prefix):
            original(n, request_id)
