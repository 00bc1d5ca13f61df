"""Make the model hand over a few layers' hidden states, as it does for an EAGLE-3 drafter.

They are outputs of the forward pass, so they need no attention backend and survive CUDA graphs.
Layer n is the residual stream after n layers, as in transformers' `hidden_states[n]`.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from haltline.engine.architectures import IGNORE_AUX_LAYERS, UNREADABLE_LAYERS
from haltline.engine.patching import Wrapper, wraps
from haltline.engine.setup import Taps
from haltline.engine.taps.layers import return_layer_outputs
from haltline.errors import UnsupportedEngineError
from haltline.probes.states import LAST_LAYER_ONLY

logger = logging.getLogger(__name__)

States = Sequence[torch.Tensor]


def is_v2(runner: Any) -> bool:
    return hasattr(runner, "prepare_inputs")


class StateSource:
    def __init__(self, runner: Any, taps: Taps) -> None:
        self._runner = runner
        self._ours = () if taps.last_layer_only else taps.state_layers
        self._drafters: tuple[int, ...] = ()
        # What the model returns: both kinds, by depth.
        self._returned = sorted(self._ours)

    def of(self, state: Any) -> States | None:
        """Ours, out of a step's. None if the model has not returned what it was asked for."""
        if not self._ours:
            return [state.hidden_states]
        returned: States = state.aux_hidden_states or ()
        if len(returned) != len(self._returned):
            return None
        return self._pick(returned, self._ours) if self._drafters else returned

    @property
    def deepest(self) -> int | None:
        """The last layer that has to run for them; None if that is the model's last."""
        return self._returned[-1] if self._ours else None

    def attach_on_load(self) -> None:
        """In the runner's loading, since the worker then notes what a pipeline stage receives."""

        @wraps(self._runner, "load_model")
        def load_model(original: Wrapper, *args: Any, **kwargs: Any) -> None:
            with self._joining_the_drafters():
                original(*args, **kwargs)
            self._attach()

    @contextmanager
    def _joining_the_drafters(self) -> Iterator[None]:
        """Some models can be given their layers only once."""
        runner = self._runner
        if not self._ours or not runner.use_aux_hidden_state_outputs:
            yield
            return
        if is_v2(runner):
            from vllm.v1.worker.gpu import model_runner

            owner, name = model_runner, "set_eagle3_aux_hidden_state_layers"
        else:
            owner, name = runner, "_setup_eagle3_aux_hidden_state_outputs"
        stock = getattr(owner, name, None)

        @wraps(owner, name)
        def set_up(original: Wrapper, *args: Any, **kwargs: Any) -> None:
            wraps(runner.get_model(), "set_aux_hidden_state_layers")(self._join)
            original(*args, **kwargs)

        try:
            yield
        finally:
            setattr(owner, name, stock)

    def _attach(self) -> None:
        runner = self._runner
        if self._ours and not self._drafters and not self._ask_the_model():
            logger.warning("%s: %s", runner.model_config.architecture, LAST_LAYER_ONLY)
            self._ours = ()
        if not self._ours:
            return
        runner.use_aux_hidden_state_outputs = True
        if getattr(runner, "speculator", None) is not None:
            wraps(runner.speculator, "propose")(self._propose)
        elif hasattr(runner, "drafter"):
            wraps(runner, "propose_draft_token_ids")(self._propose_in_v1)

    def _join(self, original: Wrapper, layers: Sequence[int]) -> None:
        self._drafters = tuple(sorted(set(layers)))
        self._returned = sorted({*self._ours, *layers})
        original(tuple(self._returned))

    def _ask_the_model(self) -> bool:
        runner, model = self._runner, self._runner.get_model()
        architecture = runner.model_config.architecture
        has_aux = architecture not in IGNORE_AUX_LAYERS and _set_aux_layers(model, self._ours)
        if runner.parallel_config.pipeline_parallel_size > 1:
            _relay_down_the_pipeline(runner, has_aux)
        if has_aux or architecture in UNREADABLE_LAYERS:
            return has_aux
        registered = runner.vllm_config.compilation_config.static_forward_context.values()
        return return_layer_outputs(model, self._ours, registered)

    def _pick(self, returned: States, layers: Sequence[int]) -> list[torch.Tensor]:
        return [
            each for layer, each in zip(self._returned, returned, strict=True) if layer in layers
        ]

    def _only_the_drafters(self, returned: States | None) -> States | None:
        return self._pick(returned, self._drafters) if returned and self._drafters else None

    def _propose(self, original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        """A drafter that is given any aux states uses them, in place of the last layer's."""
        if "aux_hidden_states" in kwargs:
            kwargs["aux_hidden_states"] = self._only_the_drafters(kwargs["aux_hidden_states"])
            return original(*args, **kwargs)
        return original(*args[:4], self._only_the_drafters(args[4]), *args[5:], **kwargs)

    def _propose_in_v1(self, original: Wrapper, *args: Any) -> Any:
        self._runner.use_aux_hidden_state_outputs = bool(self._drafters)
        try:
            return original(*args[:5], self._only_the_drafters(args[5]), *args[6:])
        finally:
            self._runner.use_aux_hidden_state_outputs = True


def _set_aux_layers(model: Any, layers: tuple[int, ...]) -> bool:
    from vllm.model_executor.models.interfaces import supports_eagle3

    # A vision model may declare the interface around a language model that lacks it.
    with suppress(AssertionError, AttributeError):
        if supports_eagle3(model):
            model.set_aux_hidden_state_layers(layers)
            return True
    return False


def _relay_down_the_pipeline(runner: Any, has_aux: bool) -> None:
    """What vLLM does while loading, when it is a drafter that wants the states."""
    from vllm.v1.worker.gpu.spec_decode.eagle import eagle3_utils

    model = runner.get_model()
    refusal = UnsupportedEngineError(
        f"vLLM does not pass the hidden states of {runner.model_config.architecture} from one "
        "pipeline stage to the next. Use --tensor-parallel-size instead, or --policy margin."
    )
    if not has_aux:
        raise refusal
    try:
        eagle3_utils.verify_supports_aux_hidden_states_over_pp(model, "Haltline")
    except ValueError as error:
        raise refusal from error
    handler, config = runner.pp_handler, runner.model_config
    # From 0.36 the handler adds the slots, and before that the model did.
    allocate = getattr(handler, "allocate_intermediate_tensors", None)
    if allocate is None:
        eagle3_utils.reserve_aux_intermediate_tensor_slots(model)
    handler.configure_aux_hidden_state_relay(model)
    if not runner.is_first_pp_rank:
        tokens, dtype = runner.max_num_tokens, config.dtype
        with_ours = (
            allocate(model, dtype, tokens, config.mrope_num_dims)
            if allocate
            else model.make_empty_intermediate_tensors(tokens, dtype, runner.device)
        )
        # The runner has buffers of its own among them, such as a vision model's positions.
        runner.intermediate_tensors.tensors.update(with_ours.tensors)
