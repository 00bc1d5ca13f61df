"""Two ways in which collection spends less than serving does. A server uses neither."""

import warnings
from typing import Any

import torch
from scipy.linalg import hadamard

from haltline.engine.patching import Wrapper, wraps
from haltline.engine.taps.layers import decoder_layers

_ROTATED = 64
# vLLM's own eight-bit product packs the weights anew in each call, so it slows a small batch.
HAS_EIGHT_BITS = "fbgemm" in torch.backends.quantized.supported_engines


def multiply_in_eight_bits() -> None:
    """For the float32 linear layers that a CPU worker loads from now on.

    A few huge activations would leave the rest no bits. Rotating weights and activations alike
    spreads them out, and leaves the product as it was.
    """
    from vllm.model_executor.layers import utils

    torch.backends.quantized.engine = "fbgemm"
    product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
    # Without VNNI, two products are added in 16 bits, which larger weights would overflow.
    largest = 127 if torch.cpu.get_capabilities().get("avx512_vnni") else 64
    rotation = torch.tensor(hadamard(_ROTATED) / _ROTATED**0.5, dtype=torch.float32)

    def rotated(values: torch.Tensor) -> torch.Tensor:
        return (values.reshape(-1, _ROTATED) @ rotation).view(-1, values.shape[-1])

    @wraps(utils, "dispatch_cpu_unquantized_gemm")
    def dispatch(original: Wrapper, layer: Any, remove_weight: bool) -> None:
        weight = layer.weight
        # The output layer keeps its weight, and stays exact for the margin's sake.
        if not remove_weight or weight.is_meta or weight.ndim != 2 or weight.shape[1] % _ROTATED:
            original(layer, remove_weight=remove_weight)
            return
        weight = rotated(weight)
        scales = weight.abs().amax(1).clamp(min=1e-12).double() / largest
        with warnings.catch_warnings(action="ignore"):
            rounded = torch.quantize_per_channel(weight, scales, scales.long() * 0, 0, torch.qint8)
        packed = torch.ops.quantized.linear_prepack(rounded, None)

        def linear(inputs: torch.Tensor, _weight: Any, bias: torch.Tensor | None) -> torch.Tensor:
            values = rotated(inputs)
            # Each token has its own scale, so its result does not depend on the batch.
            peaks = torch.maximum(values.amax(1, True), -values.amin(1, True)).clamp_(min=1e-12)
            result = product(values.div_(peaks), 1 / 127, 128, packed).mul_(peaks)
            result = result if bias is None else result.add_(bias)
            return torch.reshape(result, (*inputs.shape[:-1], -1))

        layer.cpu_linear = linear
        layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)


class LayerSkip:
    """The layers past the deepest one that is read hand on that one's output."""

    def __init__(self, runner: Any, deepest: int | None) -> None:
        self._runner, self._deepest = runner, deepest
        self._output: Any = None
        self._hook: Any = None

    def switch(self, on: bool) -> None:
        config = self._runner.vllm_config
        # A compiled graph, a drafter and a later pipeline stage all expect every layer.
        is_plain = config.model_config.enforce_eager and config.speculative_config is None
        if not is_plain or config.parallel_config.pipeline_parallel_size > 1 or not self._deepest:
            return
        cached = config.compilation_config.static_forward_context.values()
        layers = decoder_layers(self._runner.get_model(), cached)
        if len(layers) <= self._deepest or on == bool(self._hook):
            return
        if on:
            self._hook = layers[self._deepest - 1].register_forward_hook(self._keep)
        else:
            self._hook = self._output = self._hook.remove()
        for layer in layers[self._deepest :]:
            if on:
                layer.forward = lambda *args, **kwargs: self._output
            else:
                del layer.forward

    def _keep(self, _layer: Any, _inputs: Any, output: Any) -> None:
        # The final norm may write over what it is given, and that can be the states themselves.
        self._output = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, output)
