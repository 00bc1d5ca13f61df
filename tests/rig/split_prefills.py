"""Has the scheduler end a state-space model's prefill at each block that it caches.

vLLM would save that state in the middle of a step, which 0.32's CPU kernels cannot do.
"""

import torch
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from tests.rig import inside
from tests.rig.server import NEWEST

layers = [MambaMixer2]
if NEWEST:
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

    layers.append(QwenGatedDeltaNetAttention)


def without_checkpoints(kernel):
    """The newest Python passes two more arguments, which say where to save those states."""

    def call(*arguments):
        assert arguments[-2] is None
        return kernel(*arguments[:-2])

    return call


for layer in layers:
    # How vLLM 0.32 asks for that, and how later releases do.
    for name in {"get_kv_cache_spec", "get_cache_checkpoint_alignment"} & set(vars(layer)):
        delattr(layer, name)
for name in ("mamba_chunk_scan_fwd_cpu", "chunk_gated_delta_rule_cpu") if NEWEST else ():
    setattr(torch.ops._C, name, without_checkpoints(getattr(torch.ops._C, name)))


class Worker(inside.Worker):
    pass
