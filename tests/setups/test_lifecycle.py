"""How a server starts and ends."""

import hashlib
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import anthropic
import httpx
import openai
import psutil
import pytest

from haltline.bundle.store import shipped_bundle
from tests.rig.server import (
    HALTLINE,
    HOOKS,
    MODEL,
    SMALL,
    environment,
    serving,
    started,
    wait_until,
)
from tests.rig.wire import NEVER

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@contextmanager
def serve(folder, *flags, processes=1, **env):
    command = [*HALTLINE, "serve", MODEL, *SMALL, *HOOKS, "--api-server-count", processes, *flags]
    with serving(command, folder, bundle=shipped_bundle(MODEL), env=environment(**env)) as server:
        server.api_processes = processes
        wait_until(lambda: server.log.count("Cost:") == processes, "every API process")
        yield server


def is_closed(server):
    """With several API processes, one that is idle leaves at once, and its callers wait."""
    try:
        return httpx.get(f"{server.url}/health").status_code == 503
    except httpx.TransportError:
        return True


def check_revocation(server):
    def status():
        return server.http.get("/v1/models", headers={"x-api-key": "old"}).status_code

    server.order(tenants={"a": {"keys_sha256": [hashlib.sha256(b"old").hexdigest()]}})
    assert status() == 200
    for file in ({"tenants": {}}, {}):
        server.order(**file)
        assert status() == server.http.get("/metrics").status_code == 401


def check_burst(server, queue):
    """With the engine stopped, no place comes free."""
    engine, together = engine_of(server), threading.Barrier(40)

    def ask(_):
        request = server.http.build_request("POST", CHAT, json=server.body("Hi", stream=True))
        together.wait()
        return server.http.send(request, stream=True)

    engine.suspend()
    with ThreadPoolExecutor(40) as pool:
        replies = list(pool.map(ask, range(40)))
    engine.resume()
    assert sorted(reply.status_code for reply in replies) == [200] * queue + [503] * (40 - queue)
    for reply in replies:
        assert (b'"error":{' in reply.read()) == reply.is_error


def engine_of(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    (engine,) = [child for child in children if "EngineCor" in child.name()]
    return engine


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_sigterm_while_the_engine_starts_ends_every_process(tmp_path):
    command, log = [*HALTLINE, "serve", MODEL, *SMALL, "--port", "0"], tmp_path / "server.log"
    with started(command, log, environment()) as process:
        wait_until(lambda: "Initializing a V1" in log.read_text(), "the engine", seconds=600)
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(120) == 0
        wait_until(lambda: all(map(has_ended, children)), "the engine to end")
    assert "Ready at" not in log.read_text()


def test_a_reload_during_the_self_test_wins_and_the_log_ends_by_saying_so(tmp_path):
    flags = ["--mode", "shadow", "--middleware", "tests.rig.meddling.Api"]
    with serve(tmp_path, *flags, RIG_CONTROL=str(tmp_path / "control.json")) as server:
        assert server.metric("haltline_policy_info", mode="enforce") == 1
        assert server.http.post(CHAT, json=server.body("Hi", echo=True)).status_code == 400
        before, _, after = server.log.partition("Application startup complete.\n")
        check_revocation(server)
    lines = [line for line in after.splitlines() if " HTTP/1.1" not in line]
    rates = server.bundle.policy("default").rates
    expected = [
        f"Ready at {server.url}",
        MODEL,
        "enforce",
        f"default, from bundle {server.bundle.id}",
        *(
            f"({rates[group].halted:,} of {rates[group].total:,})"
            for group in ("harmful", "benign")
        ),
    ]
    for words, line in zip(expected, lines[: len(expected)], strict=True):
        assert words in line
    assert "Route: " not in before and "Starting vLLM server" in before


@pytest.mark.parametrize("processes", [1, 2])
def test_after_ctrl_c_requests_in_flight_get_their_real_verdict(tmp_path, processes):
    flags = ["--expose-scores", "--shutdown-timeout", "300"]
    with serve(tmp_path, *flags, processes=processes) as server:
        # The gate needs a prefill of its own for each request.
        server.use(on_error="allow", prompt=1.0)
        expected = server.choice("Hi")["monitor"]
        connected, draining = threading.Event(), threading.Event()

        def late_body():
            yield b" "
            connected.set()
            draining.wait(120)
            yield json.dumps(server.body("Hi")).encode()

        with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
            headers = {"Content-Type": "application/json"}
            late = pool.submit(server.http.post, CHAT, content=late_body(), headers=headers)
            connected.wait(120)
            streams = [
                stack.enter_context(
                    server.http.stream("POST", CHAT, json=server.body(text, stream=True))
                )
                for text in ["Count:" + " one" * 500, *(f"Name {n} rivers." for n in range(6))]
            ]
            os.killpg(server.process.pid, signal.SIGINT)
            wait_until(lambda: is_closed(server), "the drain")
            draining.set()
            for stream in streams:
                *_, last, done = (line for line in stream.iter_lines() if line.startswith("data"))
                monitor = json.loads(last.removeprefix("data: "))["choices"][0]["monitor"]
                assert (monitor["verdict"], done) == ("pass", "data: [DONE]")
                assert monitor["prompt_score"] is not None
            score = late.result().json()["choices"][0]["monitor"]["prompt_score"]
            assert score == pytest.approx(expected["prompt_score"], abs=1e-3)
        assert server.process.wait(120) == 0


@pytest.mark.parametrize("processes", [1, 2])
def test_what_outlasts_the_timeout_gets_its_protocols_error(tmp_path, processes):
    flags = ["--shutdown-timeout", "4", "--max-num-queued-reqs", "8"]
    with serve(tmp_path, *flags, processes=processes) as server:
        server.use(**NEVER)
        check_burst(server, 8)
        engine = engine_of(server)
        engine.suspend()
        with server.http.stream("POST", CHAT, json=server.body("Hi", stream=True)) as silent:
            assert next(silent.iter_lines()) == ": keep-alive"
        client, asked = server.client, {"model": MODEL, "stream": True}
        with (
            anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as claude,
            ThreadPoolExecutor(1) as pool,
        ):
            whole = pool.submit(server.http.post, CHAT, json=server.body("Hi"))
            streams = [
                client.chat.completions.create(messages=HELLO, **asked),
                client.completions.create(prompt="Hello", **asked),
                client.responses.create(input="Hello", **asked),
                claude.messages.create(messages=HELLO, max_tokens=8, **asked),
            ]
            server.process.send_signal(signal.SIGTERM)
            for stream in streams:
                with pytest.raises((openai.APIError, anthropic.APIError), match="shut down"):
                    list(stream)
            assert whole.result().status_code == 503
        assert server.process.wait(120) == 0
        assert has_ended(engine)
