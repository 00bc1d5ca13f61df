import atexit
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
# Otherwise LiteLLM fetches its price list when it is imported.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["LANGSMITH_TRACING"] = "false"
# Fitted rules are saved in the user's cache, and no run may find another's. Models stay shared.
_CACHE = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
os.environ.setdefault("HF_HOME", f"{_CACHE}/huggingface")
os.environ.setdefault("VLLM_CACHE_ROOT", f"{_CACHE}/vllm")
os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp()
atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)
if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    # torch's threads spin while they wait, so two engines that share a core both crawl.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // workers)))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# They even out the two processes' work, which is worth starting one more server.
BESIDE_V2 = ("test_scoring.py", "test_schema.py")


def group_of(item):
    if item.path.parent.name != "live":
        return f"{item.path.parent.name}-{item.path.stem}"
    is_v2 = "v2_server" in item.fixturenames or "v2-async" in item.name
    return "v2" if is_v2 or item.path.name in BESIDE_V2 else "v1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A group runs in one process, so that its servers and fixtures are made once."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group_of(item)))
