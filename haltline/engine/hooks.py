"""Every place where Haltline attaches to vLLM's private code. Review this file for a new release.

vLLM's public LogitsProcessor will not do: it runs after the grammar mask and logit_bias, gets no
request id, and cannot reach the API process.

    worker      WorkerWrapperBase.init_device, runner.load_model      install the taps
                runner._prepare_inputs (V1), .prepare_inputs (V2)     the batch's order
                model.embed_input_ids                                 insert the probe
                Attention.impl.forward                                queries and paged keys
                runner.sample_tokens, .execute_model_state            raw logits (V1), states
                compute_logits, compute_sample_logits                 raw logits (V2)
                runner.discard_request_mask, input_batch.generators   seeds on a CPU (V1)
    scheduler   Scheduler.add_request, ._update_after_schedule        plan the prefill reads
                ._reserve_prefill_lookahead, .get_computed_blocks     no one-token last chunk
                .update_from_output, ._update_request_with_output     count steps, halt, report
    API         OutputProcessor.process_outputs                       take the reports out
                AsyncLLM.generate, .shutdown                          hold back, drain
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from haltline.engine.messages import KEY, Measurements, StepReport, ticket_of
from haltline.engine.scheduler import Tracker, keep_two_tokens, tracker_of
from haltline.engine.setup import EngineSetup
from haltline.engine.worker import WorkerTap
from haltline.errors import UnsupportedEngineError
from haltline.logs import configure_logging
from haltline.probes.attention import CacheLayout, PagedLayer

CACHE_LAYOUTS: dict[str, CacheLayout] = {
    "CPU_ATTN": "cpu",
    "FLASH_ATTN": "interleaved",
    "TRITON_ATTN": "interleaved",
}

Wrapper = Callable[..., Any]


def wraps(owner: Any, name: str) -> Callable[[Wrapper], Wrapper]:
    """Replace `owner.name` with a function that is given the original as its first argument."""

    def install(wrapper: Wrapper) -> Wrapper:
        if not hasattr(owner, name):
            raise UnsupportedEngineError(
                f"This vLLM has no {name} on {owner!r}, where Haltline attaches. Install a "
                "supported release."
            )
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        return wrapper

    return install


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
        if setup is not None:
            runner = wrapper.worker.model_runner

            @wraps(runner, "load_model")
            def load_model(original: Wrapper, *args: Any, **kwargs: Any) -> None:
                original(*args, **kwargs)
                tap_runner(runner, setup)

    # On the instance, so that AsyncScheduler's and an operator's overrides run inside ours.
    @wraps(Scheduler, "__init__")
    def init_scheduler(original: Wrapper, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        tap_scheduler(scheduler)


def tap_runner(runner: Any, setup: EngineSetup) -> None:
    from vllm.distributed import tensor_model_parallel_all_gather

    tap = WorkerTap(setup, runner.device, lambda heads: tensor_model_parallel_all_gather(heads, 1))
    model = runner.get_model()
    is_v2 = hasattr(runner, "prepare_inputs")
    layers = _readable_layers(runner) if setup.taps.reads_prompts else []
    attention = _AttentionTaps(layers, tap)
    if setup.taps.state_layers:
        _keep_hidden_states(runner, model, setup.taps.state_layers)
    if not is_v2 and runner.device.type == "cpu":
        _survive_seeded_chunks(runner)
    if setup.probes:

        @wraps(model, "embed_input_ids")
        def embed(original: Wrapper, *args: Any, **kwargs: Any) -> torch.Tensor:
            embeddings: torch.Tensor = original(*args, **kwargs)
            tap.insert_probes(embeddings)
            return embeddings

    @wraps(runner, "prepare_inputs" if is_v2 else "_prepare_inputs")
    def prepare(original: Wrapper, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = original(scheduled, *args, **kwargs)
        batch = prepared if is_v2 else runner.input_batch
        last_positions = prepared.logits_indices if is_v2 else prepared[0]
        plan = getattr(scheduled, KEY, None)
        tap.begin(plan, batch.req_ids, scheduled.num_scheduled_tokens, last_positions)
        attention.switch(tap.wants_attention)
        return prepared

    def measure(state: Any, logits: torch.Tensor) -> Measurements | None:
        if not setup.taps.state_layers:
            return tap.measure(logits, (), None, 0)
        slots = state.slot_mappings_by_layer if is_v2 else state.slot_mappings
        blocks, _, block_size, _ = layers[0].kv_cache.shape
        hidden = state.aux_hidden_states or [state.hidden_states]
        return tap.measure(logits, hidden, slots[layers[0].layer_name], blocks * block_size)

    if is_v2 and hasattr(runner.model_state, "compute_sample_logits"):
        logits_source = _LogitsSource(runner.model_state, "compute_sample_logits")
    elif is_v2:
        logits_source = _LogitsSource(model, "compute_logits")

    @wraps(runner, "sample_tokens")
    def sample_tokens(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        state = runner.execute_model_state
        if state is None:
            return original(*args, **kwargs)
        measured: list[Measurements | None] = []
        if is_v2:
            with logits_source.first(lambda logits: measured.append(measure(state, logits))):
                output = original(*args, **kwargs)
        else:
            measured.append(measure(state, state.logits))
            output = original(*args, **kwargs)
        # An asynchronous output hands over this same object once its copies have landed.
        final = getattr(output, "model_runner_output", None) or getattr(
            output, "_model_runner_output", output
        )
        setattr(final, KEY, measured[0] if measured else None)
        return output


class _LogitsSource:
    """V2 computes its logits inside sample_tokens, and later calls are for prompt logprobs."""

    def __init__(self, owner: Any, name: str) -> None:
        self._receiver: Callable[[torch.Tensor], None] | None = None
        wraps(owner, name)(self._compute)

    @contextmanager
    def first(self, receiver: Callable[[torch.Tensor], None]) -> Iterator[None]:
        self._receiver = receiver
        try:
            yield
        finally:
            self._receiver = None

    def _compute(self, original: Wrapper, *args: Any, **kwargs: Any) -> torch.Tensor:
        logits: torch.Tensor = original(*args, **kwargs)
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            receiver(logits)
        return logits


def _survive_seeded_chunks(runner: Any) -> None:
    """V1 rewinds a seeded request's generator after each unfinished prefill chunk.

    A CPU generator cannot be rewound, and the attempt kills the engine. So it is not advanced.
    """

    @wraps(runner, "sample_tokens")
    def sample_tokens(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        generators, unfinished = runner.input_batch.generators, runner.discard_request_mask.np
        if not generators:
            return original(*args, **kwargs)
        hidden = {row: generators.pop(row) for row in list(generators) if unfinished[row]}
        try:
            return original(*args, **kwargs)
        finally:
            generators.update(hidden)


def _keep_hidden_states(runner: Any, model: Any, layers: tuple[int, ...]) -> None:
    from vllm.model_executor.models.interfaces import supports_eagle3

    # A model without this interface still gives its last layer's states.
    if supports_eagle3(model):
        model.set_aux_hidden_state_layers(layers)
        runner.use_aux_hidden_state_outputs = True


def _readable_layers(runner: Any) -> list[Any]:
    from vllm.model_executor.layers.attention import Attention

    # A sliding window loses sight of the probe on a long prompt, so those layers are left out.
    layers = [
        layer
        for layer in runner.vllm_config.compilation_config.static_forward_context.values()
        if isinstance(layer, Attention)
        and layer.attn_type == "decoder"
        and layer.sliding_window is None
        and layer.kv_sharing_target_layer_name is None
    ]
    backends = {layer.attn_backend.get_name() for layer in layers}
    if not layers or not backends <= set(CACHE_LAYOUTS):
        raise UnsupportedEngineError(
            f"Haltline cannot read this model's attention ({', '.join(backends) or 'it slides'}). "
            "Use --attention-backend FLASH_ATTN or TRITON_ATTN, or --policy margin."
        )
    return layers


class _AttentionTaps:
    """In place only during a step that ends a prompt, so a decode step runs no code per layer."""

    def __init__(self, layers: list[Any], tap: WorkerTap) -> None:
        self._tap, self._on = tap, False
        self._forwards = []
        for layer in layers:
            stock = layer.impl.forward
            wraps(layer.impl, "forward")(partial(self._see, layer))
            self._forwards.append((layer.impl, stock, layer.impl.forward))
            layer.impl.forward = stock

    def switch(self, on: bool) -> None:
        if on != self._on:
            self._on = on
            for impl, stock, tapped in self._forwards:
                impl.forward = tapped if on else stock

    def _see(self, layer: Any, original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        # A dummy run, as data parallelism makes, can come before the next switch.
        if self._tap.wants_attention:
            _, query, key, _, cache, metadata = args[:6]
            layout, impl = CACHE_LAYOUTS[layer.attn_backend.get_name()], layer.impl
            paged = PagedLayer(
                cache, metadata.block_table, layout, impl.scale, impl.logits_soft_cap
            )
            self._tap.see_layer(paged, query, key)
        return original(*args, **kwargs)


def tap_scheduler(scheduler: Any) -> None:
    from vllm.v1.request import RequestStatus

    reports: dict[str, StepReport] = {}
    current: list[Any] = [None]

    @wraps(scheduler, "add_request")
    def add_request(original: Wrapper, request: Any) -> None:
        if ticket := ticket_of(request.sampling_params):
            setattr(request, KEY, Tracker(ticket))
        original(request)

    @wraps(scheduler, "_update_after_schedule")
    def plan(original: Wrapper, scheduled: Any) -> None:
        prefills = {}
        for request_id, tokens in scheduled.num_scheduled_tokens.items():
            request = scheduler.requests[request_id]
            start, prompt_tokens = request.num_computed_tokens, request.num_prompt_tokens
            tracker = tracker_of(request) if start < prompt_tokens else None
            if tracker and (prefill := tracker.prefill(start, tokens, prompt_tokens)):
                prefills[request_id] = prefill
        setattr(scheduled, KEY, prefills)
        original(scheduled)

    _avoid_one_token_chunks(scheduler)

    @wraps(scheduler, "_update_request_with_output")
    def count_step(original: Wrapper, request: Any, *args: Any, **kwargs: Any) -> Any:
        tokens, stopped = original(request, *args, **kwargs)
        tracker = tracker_of(request)
        if tracker is None or not tracker.is_reporting:
            return tokens, stopped
        output, request_id = current[0], request.request_id
        row = output.req_id_to_index[request_id]
        report = tracker.step(getattr(output, KEY, None), request_id, row, stopped)
        reports[request_id] = report
        if report.halted:
            # Unlike a forced end-of-sequence token, ignore_eos and grammars cannot undo this.
            request.status = RequestStatus.FINISHED_STOPPED
        return tokens, stopped or report.halted

    @wraps(scheduler, "update_from_output")
    def send_reports(original: Wrapper, scheduled: Any, output: Any) -> Any:
        current[0] = output
        by_client = original(scheduled, output)
        for outputs in by_client.values() if reports else ():
            for each in outputs.outputs:
                if report := reports.get(each.request_id):
                    each.kv_transfer_params = {**(each.kv_transfer_params or {}), KEY: report}
        reports.clear()
        current[0] = None
        return by_client


def _avoid_one_token_chunks(scheduler: Any) -> None:
    cache = scheduler.kv_cache_manager
    looking_up: list[Any] = []

    def is_read(request: Any) -> bool:
        tracker = tracker_of(request)
        return tracker is not None and tracker.reads_prompt

    @wraps(scheduler, "_reserve_prefill_lookahead")
    def chunk_size(original: Wrapper, request: Any, start: int, tokens: int) -> int:
        tokens = original(request, start, tokens)
        remaining = request.num_prompt_tokens - start
        return keep_two_tokens(tokens, remaining) if remaining > 0 and is_read(request) else tokens

    @wraps(cache, "get_computed_blocks")
    def computed_blocks(original: Wrapper, request: Any, *args: Any, **kwargs: Any) -> Any:
        looking_up.append(request)
        try:
            return original(request, *args, **kwargs)
        finally:
            looking_up.clear()

    @wraps(cache.coordinator, "find_longest_cache_hit")
    def longest_hit(original: Wrapper, hashes: Any, limit: int, *args: Any, **kwargs: Any) -> Any:
        if looking_up and is_read(looking_up[0]):
            limit = max(0, min(limit, looking_up[0].num_prompt_tokens - 2))
        return original(hashes, limit, *args, **kwargs)


# Given a report, the choice's index, and its finish and stop reasons; returns whether to end it.
Receiver = Callable[[StepReport, int, str | None, int | str | None], bool]


def tap_outputs(engine: Any, receive: Receiver) -> None:
    from vllm.v1.engine import FinishReason

    processor = engine.output_processor

    @wraps(processor, "process_outputs")
    def process(original: Wrapper, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        ended = []
        for output in outputs:
            if not output.kv_transfer_params or KEY not in output.kv_transfer_params:
                continue
            # Left in, it would be sent to the client.
            report = StepReport(*output.kv_transfer_params.pop(KEY))
            output.kv_transfer_params = output.kv_transfer_params or None
            state = processor.request_states.get(output.request_id)
            if state is None:
                continue
            reason = None if output.finish_reason is None else str(output.finish_reason)
            if receive(report, state.request_index, reason, output.stop_reason) and reason is None:
                output.finish_reason = FinishReason.STOP
                ended.append(output.request_id)
        processed = original(outputs, *args, **kwargs)
        processed.reqs_to_abort.extend(ended)
        return processed


def replace_generate(engine: Any, generate: Wrapper) -> None:
    """Every route that generates goes through this method."""
    engine.generate = generate


def before_shutdown(engine: Any, callback: Callable[[], None]) -> None:
    @wraps(engine, "shutdown")
    def shutdown(original: Wrapper, *args: Any, **kwargs: Any) -> None:
        callback()
        original(*args, **kwargs)
