"""Loaded into stock vLLM by a benchmark: the model returns its hidden states, and nobody looks."""

from types import SimpleNamespace

from vllm.v1.worker.worker_base import WorkerWrapperBase

from haltline.engine.patching import wraps
from haltline.engine.taps.states import StateSource
from haltline.probes.states import state_layers


@wraps(WorkerWrapperBase, "init_device")
def init_device(original, wrapper):
    original(wrapper)
    layers = state_layers(wrapper.vllm_config.model_config.hf_text_config.num_hidden_layers)
    taps = SimpleNamespace(state_layers=layers, last_layer_only=False)
    StateSource(wrapper.worker.model_runner, taps).attach_on_load()


class Worker:
    pass
