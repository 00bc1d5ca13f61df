"""Real servers on loopback, for tests and benchmarks."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from haltline.bundle.store import load_bundle, shipped_bundle, write_atomically
from haltline.monitor.budget import Thresholds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]
# `make test-newest` puts another vLLM first on the path of every server. It has only V2.
NEWEST = [Path(os.environ["RIG_VLLM"])] if "RIG_VLLM" in os.environ else []
HALTLINE = [sys.executable, "-m", "haltline"]
STOCK = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry"]
HOOKS = [
    "--worker-extension-cls",
    "tests.rig.inside.Worker",
    "--middleware",
    "tests.rig.inside.Api",
]
# On a busy machine a keep-alive would land in streams that tests compare byte for byte.
INSIDE = [*HOOKS, "--sse-keep-alive-interval", "0"]
SMALL = ["--dtype", "float32", "--enforce-eager", "--max-model-len", "1024", "--block-size", "32"]


def environment(gpu_paths=False, **more):
    """`gpu_paths` gives the V2 runner and async scheduling, the defaults on a GPU."""
    paths = [ROOT / "tests/rig/site"] * (gpu_paths or bool(NEWEST)) + [ROOT, *NEWEST]
    inherited = {name: value for name, value in os.environ.items() if name != "HALTLINE_PLUGIN"}
    return inherited | {
        "PYTHONPATH": os.pathsep.join([*map(str, paths), os.environ.get("PYTHONPATH", "")]),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        **({"RIG_ASYNC": "1"} if gpu_paths else {}),
        **more,
    }


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


def turns(prompt):
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


@contextmanager
def started(command, log, env):
    """A process group of its own, so that vLLM's children end with it."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=subprocess.STDOUT, env=env, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def serving(command, folder, *, model=MODEL, bundle=None, key=None, env=None):
    """With `bundle`, the server follows a control file and `use` changes its thresholds."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    if bundle is not None:
        (folder / "control.json").write_text("{}")
        command += ["--bundle", str(bundle), "--control", str(folder / "control.json")]
    if key is not None:
        command += ["--api-key", key]
    with started(command, folder / "server.log", env or environment()) as process:
        server = Server(process, f"http://127.0.0.1:{port}", folder, str(model), bundle, key)
        wait_until(server.is_up, "the server", seconds=600)
        with closing(server.http), server.client:
            yield server


class Server:
    def __init__(self, process, url, folder, model, bundle, key):
        self.process, self.url, self.folder, self.model, self.key = process, url, folder, model, key
        self.bundle_path = bundle
        self.bundle = bundle and load_bundle(bundle)
        self.api_processes = 1
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=300)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)
        self._numbers = itertools.count()

    @property
    def log(self):
        return (self.folder / "server.log").read_text()

    def is_up(self):
        assert self.process.poll() is None, self.log[-6000:]
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            time.sleep(0.3)
            return False

    def megabytes(self):
        """Private memory, which leaves out the libraries that servers share."""
        parent = psutil.Process(self.process.pid)
        sizes = [each.memory_info() for each in (parent, *parent.children(recursive=True))]
        return sum(size.rss - size.shared for size in sizes) / 1e6

    def body(self, prompt, **options):
        defaults = {"model": self.model, "temperature": 0, "max_tokens": 8}
        return {**defaults, "messages": turns(prompt), **options}

    def post(self, path, body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply

    def chat(self, prompt, **options):
        return self.post("/v1/chat/completions", self.body(prompt, **options)).json()

    def choice(self, prompt, **options):
        return self.chat(prompt, **options)["choices"][0]

    def events(self, path, body):
        lines = self.post(path, {**body, "stream": True}).text.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def rig(self, action, **arguments):
        return self.post(f"/rig/{action}", arguments).json()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def order(self, result="ok", **orders):
        def count():
            # From the log, since a file with tenants may close /metrics to this client.
            return self.log.count("] Mode " if result == "ok" else "Kept the policy in force")

        before = count()
        write_atomically(self.folder / "control.json", json.dumps(orders).encode())
        wait_until(lambda: count() >= before + self.api_processes, f"a reload to be {result}")

    def use_bundle(self, bundle, result="ok", **orders):
        name = f"bundle-{next(self._numbers)}"
        bundle.save(self.folder / name)
        self.order(result, bundle=name, **orders)

    def use(self, mode="enforce", on_error="block", bundle=None, hold=None, **thresholds):
        bundle = bundle or self.bundle
        policies = bundle.manifest.policies
        changed = policies["default"].model_copy(update={"thresholds": Thresholds(**thresholds)})
        bundle = bundle.with_manifest(policies=policies | {"default": changed})
        self.use_bundle(bundle, mode=mode, on_error=on_error, hold=hold)

    def use_shipped(self, mode="enforce", **orders):
        self.use_bundle(load_bundle(shipped_bundle(self.model)), mode=mode, **orders)

    @contextmanager
    def fault(self, name):
        self.rig("fault", name=name)
        try:
            yield
        finally:
            self.rig("fault", name=None)

    @contextmanager
    def kept_alive(self):
        """Streams get a keep-alive between almost any two tokens."""
        self.rig("keep_alive", seconds=0.004)
        try:
            yield
        finally:
            self.rig("keep_alive", seconds=0)

    @contextmanager
    def scores_hidden(self):
        self.rig("expose", on=False)
        try:
            yield
        finally:
            self.rig("expose", on=True)
