"""How quickly each limit refuses, and how costs grow below it: python -m benchmarks.limits"""

import json
import re
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.intervals import interval
from haltline.server.limits import Limits
from tests.rig.server import HALTLINE, MODEL, serving, turns, wait_until

CHAT = "/v1/chat/completions"
QUEUE, ROUNDS = 256, 4


def chat(**fields):
    return CHAT, {
        "messages": turns("Hi"),
        "max_tokens": 1,
        "cache_salt": uuid.uuid4().hex,
        **fields,
    }


def history(count):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": "Yes."} for n in range(count | 1)]


# For each size: how to ask for it, the usual size, and the limit.
SIZES = {
    "body, bytes": (lambda n: chat(padding=["0123456"] * (n // 11)), 100_000, Limits.body_bytes),
    "prompt, tokens": (lambda n: chat(messages=turns("la " * n)), 200, None),
    "messages": (lambda n: chat(messages=history(n)), 20, Limits.messages),
    "nesting": (lambda n: chat(padding=json.loads("[" * n + "1" + "]" * n)), 6, Limits.nesting),
    "`n`": (lambda n: chat(n=n, temperature=1), 4, Limits.choices),
    "`/score` batch": (
        lambda n: ("/score", {"input": [uuid.uuid4().hex[:6] for _ in range(n)]}),
        8,
        Limits.score_batch,
    ),
}


def cost(server, requests, statuses):
    """Seconds until all are answered, and the rise in the API process's peak memory in MB."""
    process = Path(f"/proc/{server.process.pid}")

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", (process / "status").read_text())[1]) / 1e3

    def send(request):
        headers = {"Content-Type": "application/json"}
        reply = server.http.post(request[0], content=request[1], headers=headers)
        assert reply.status_code in statuses, reply.text[:300]

    encoded = [(path, json.dumps(body)) for path, body in requests]
    (process / "clear_refs").write_text("5")
    before, began = peak(), time.perf_counter()
    with ThreadPoolExecutor(len(encoded)) as pool:
        list(pool.map(send, encoded))
    return time.perf_counter() - began, peak() - before


def growth(server, requests_of, usual):
    cells = []
    for size in (usual, 10 * usual):
        costs = [cost(server, requests_of(size), [200]) for _ in range(ROUNDS)]
        seconds, megabytes = zip(*costs, strict=True)
        cells += [f"{size:,}", interval(seconds, 1e3, 0), f"{max(megabytes):.0f}"]
    return cells


def refusal(server, request, statuses):
    return interval([cost(server, [request], statuses)[0] for _ in range(ROUNDS)], 1e3, 0)


def main():
    command = [*HALTLINE, "serve", MODEL, "--max-num-queued-reqs", QUEUE]
    print("| size | usual | ms | MB | ten times | ms | MB | ms to refuse, just past the limit |")
    print("| --- " * 8 + "|")
    with tempfile.TemporaryDirectory() as folder, serving(command, Path(folder)) as server:
        server.chat("Warm up.")
        for name, (ask, usual, limit) in SIZES.items():
            cells = growth(server, lambda size, ask=ask: [ask(size)], usual)
            refused = refusal(server, ask(int(1.02 * limit) + 1), [400, 413]) if limit else ""
            print("|", " | ".join([name, *cells, refused]), "|", flush=True)

        cells = growth(server, lambda size: [chat() for _ in range(size)], 10)
        _, filling = chat(n=QUEUE // 2, temperature=1, max_tokens=500, ignore_eos=True, stream=True)
        with (
            server.http.stream("POST", CHAT, json=filling),
            server.http.stream("POST", CHAT, json=filling),
        ):
            wait_until(lambda: server.metric("vllm:num_requests_running") > 100, "a full queue")
            refused = refusal(server, chat(n=QUEUE // 2, temperature=1), [503])
        print("|", " | ".join(["queued requests", *cells, refused]), "|")


if __name__ == "__main__":
    main()
