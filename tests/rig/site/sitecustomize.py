"""Run vLLM's GPU code paths on a CPU: the V2 runner, under Triton's interpreter, and async
scheduling. Only servers that the tests start have this folder on their path."""

import os
import sys
from importlib.machinery import PathFinder
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"
os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"


def pretend_cpu_backend(module):
    module.backends["cpu"] = SimpleNamespace(driver=SimpleNamespace(is_active=lambda: False))


def keep_async_scheduling(module):
    stock = module.CpuPlatform.check_and_update_config

    def check_and_update_config(config):
        stock(config)
        config.scheduler_config.async_scheduling = True

    module.CpuPlatform.check_and_update_config = staticmethod(check_and_update_config)


def top_k_in_torch(module):
    """The interpreter cannot run that kernel, and the CPU build lacks the newest release's."""
    module.HAS_TRITON = False
    module.apply_top_k_top_p_cpu = module.apply_top_k_top_p_pytorch


PATCHES = {
    "triton.backends": pretend_cpu_backend,
    "vllm.v1.sample.ops.topk_topp_sampler": top_k_in_torch,
}
if "RIG_ASYNC" in os.environ:
    PATCHES["vllm.platforms.cpu"] = keep_async_scheduling


class PatchAfterImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in PATCHES:
            return None
        spec = PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def exec_module(module):
            run(module)
            PATCHES[name](module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, PatchAfterImport)
