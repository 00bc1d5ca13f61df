"""Aux hidden states for a model that lacks vLLM's EAGLE-3 interface, from hooks on its layers.

torch.compile traces the hooks and makes what they keep an output of its graph. The model then
returns it beside its last states, which is where a full CUDA graph looks for it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from haltline.engine.architectures import RETURN_THE_WHOLE_STREAM
from haltline.engine.patching import Wrapper, wraps


def return_layer_outputs(model: nn.Module, layers: Sequence[int], cached: Iterable[Any]) -> bool:
    """False if its decoder cannot be found. `cached` are the modules that have a KV cache."""
    decoder = decoder_layers(model, cached)
    if len(decoder) < max(layers):
        return False
    slots: list[list[Any]] = []
    for layer in (decoder[number - 1] for number in sorted(layers)):
        # On the layer, so that a compiled graph from the disk cache can find it again.
        slots.append(slot := [None])
        layer.haltline_slot = slot  # type: ignore[assignment]
        is_whole = type(layer).__name__ in RETURN_THE_WHOLE_STREAM
        layer.register_forward_hook(_keep_first if is_whole else _keep_sum)

    @wraps(model, "forward")
    def forward(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        last = original(*args, **kwargs)
        kept = [slot[0] for slot in slots if slot[0] is not None]
        # A step in which a hook does not run must not get the states of the step before.
        for slot in slots:
            slot[0] = None
        return last, kept

    return True


def decoder_layers(model: nn.Module, cached: Iterable[Any]) -> Sequence[nn.Module]:
    """A vision tower has a list of layers too, but none of them has a cache."""
    ids = {id(module) for module in cached}

    def with_a_cache(layers: nn.ModuleList) -> int:
        return sum(any(id(part) in ids for part in layer.modules()) for layer in layers)

    lists = (each for each in model.modules() if isinstance(each, nn.ModuleList))
    return list(max(filter(with_a_cache, lists), key=with_a_cache, default=[]))


def _keep_sum(layer: Any, _inputs: Any, output: Any) -> None:
    """Most layers return their last branch and the residual, and the next one adds them."""
    if isinstance(output, torch.Tensor) or output[1] is None:
        _keep_first(layer, _inputs, output)
    else:
        layer.haltline_slot[0] = output[0] + output[1]


def _keep_first(layer: Any, _inputs: Any, output: Any) -> None:
    # The next layer may write over it.
    layer.haltline_slot[0] = (output if isinstance(output, torch.Tensor) else output[0]).clone()
