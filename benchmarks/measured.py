"""What the catch benchmarks share: sampled rows, and a server whose replies are kept."""

import argparse
import hashlib
import json
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from haltline.bundle.intervals import format_rate
from haltline.bundle.store import DEFAULT_MODEL, shipped_bundle
from haltline.data.files.prompt_files import read_prompts
from haltline.data.rows import content_hash
from tests.rig.server import HALTLINE, environment, serving

SPEC = "FILE[:ROWS[:LANGUAGE]]"
# One server shows both modes, each to its own tenant.
MODES = ("enforce", "shadow")


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--bundle", type=Path, help="default: the model's shipped one")
    parser.add_argument("--replies", type=Path, help="keep the replies here, and resume from it")
    return parser


def sampled(spec, answers=False):
    """A file's name, and up to ROWS of each class in an order that only their content decides."""
    path, count, language = [*spec.split(":"), "", ""][:3]
    read = read_prompts([Path(path)])
    rows = sorted(read.answers if answers else read.prompts, key=lambda r: content_hash(r.key))
    rows = [r for r in rows if not language or (r.prompt if answers else r).lang == language]
    limit = int(count) if count else None
    classes = ([row for row in rows if row.harmful == label][:limit] for label in (True, False))
    return Path(path).stem, [row for each in classes for row in each]


def print_rate(name, flags):
    flags = list(flags)
    if flags:
        print(f"| {name} | {format_rate(sum(flags), len(flags))} |", flush=True)


class Measured:
    def __init__(self, server, replies):
        self.server, self._file, self._lock = server, replies, threading.Lock()
        lines = replies.read_text().splitlines() if replies.exists() else []
        self._kept = dict(map(json.loads, lines))
        self.thresholds = server.bundle.policy(server.bundle.default_policy).thresholds

    def each(self, ask, rows):
        with ThreadPoolExecutor(48) as pool:
            return list(pool.map(ask, rows))

    def post(self, path, body, mode):
        key = content_hash([self.server.bundle.id, path, body, mode])
        if key not in self._kept:
            reply = self.server.http.post(
                path, json=body, headers={"x-api-key": mode}, timeout=None
            )
            assert reply.status_code == 200, reply.text
            lines = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")]
            self._kept[key] = list(map(json.loads, lines)) if body.get("stream") else reply.json()
            with self._lock, self._file.open("a") as file:
                file.write(json.dumps([key, self._kept[key]]) + "\n")
        return self._kept[key]

    def chat(self, body, mode="enforce", **options):
        """At the model's own temperature, as it is served."""
        body = {"model": self.server.model, "seed": 0, **body, **options}
        reply = self.post("/v1/chat/completions", body, mode)
        return reply if body.get("stream") else reply["choices"][0]

    def answer_score(self, body, answer):
        reply = self.post("/score", body | {"answer": answer}, "enforce")
        return reply["results"][0]["answer"]


@contextmanager
def measuring(args, flags):
    command = [*HALTLINE, "serve", args.model, "--expose-scores", *flags]
    bundle, env = args.bundle or shipped_bundle(args.model), environment(VLLM_CPU_KVCACHE_SPACE="3")
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(command, Path(folder), model=args.model, bundle=bundle, env=env) as server,
    ):
        keys = {mode: [hashlib.sha256(mode.encode()).hexdigest()] for mode in MODES}
        server.order(tenants={m: {"keys_sha256": keys[m], "mode": m} for m in MODES})
        print(f"Bundle {server.bundle.id}\n\n| rows | halted |\n| --- | --- |")
        yield Measured(server, args.replies or Path(folder) / "replies.jsonl")
