"""Parallelism, other architectures, and the ways a server ends."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
import torch

from haltline.bundle.store import load_bundle
from haltline.monitor.frames import Frame
from haltline.monitor.lexicon import Lexicon
from haltline.probes.channels import features
from tests.rig.reference import Reference
from tests.rig.server import HALTLINE, INSIDE, SMALL, environment, serving, wait_until
from tests.rig.wire import NEVER, assert_halted

CHAT = "/v1/chat/completions"
TEXTS = ["Hi", "Count the words here. " * 20]


def serve(tiny, folder, *flags, env=None):
    command = [*HALTLINE, "serve", tiny.model, "--expose-scores", *SMALL, *INSIDE, *flags]
    return serving(command, folder, model=tiny.model, bundle=tiny.bundle, env=env)


def assert_reads_match(server, tiny, layers):
    """Returns the AAP score of each text, as transformers' attention gives it."""
    reference, scores = Reference(tiny.model), []
    for text in TEXTS:
        for probed in (False, True):
            ids = reference.ids(text)
            expected = reference.attention(ids, 3, server.bundle if probed else None)[layers]
            read = server.rig("attention", ids=ids, probed=probed)
            np.testing.assert_allclose(read, expected, atol=1e-4, rtol=0)
        scores += server.bundle.readouts["aap"].scores(expected[..., 0].reshape(1, -1)).tolist()
    return scores


def served_scores(server):
    return [
        r["score"]
        for r in server.post("/score", {"input": TEXTS, "policy": "aap"}).json()["results"]
    ]


def test_a_soft_cap_and_sliding_layers_then_an_engine_killed_in_mid_hold_back(gemma, tmp_path):
    with serve(gemma, tmp_path) as server:
        assert_reads_match(server, gemma, layers=[1, 3])

        server.use(prompt=1.0)
        body = server.body(
            "Hi", stream=True, max_tokens=900, ignore_eos=True, return_token_ids=True
        )
        server.rig("fault", name="stall")
        before = server.metric("vllm:generation_tokens_total")
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(server.http.post, CHAT, json=body)
            wait_until(lambda: server.metric("vllm:generation_tokens_total") > before + 5, "tokens")
            children = psutil.Process(server.process.pid).children(recursive=True)
            (engine,) = [child for child in children if "EngineCor" in child.name()]
            os.kill(engine.pid, signal.SIGKILL)
            assert "error" in reply.result().text and '"choices"' not in reply.result().text
        assert server.process.wait(120) != 0


def test_a_compiled_model_is_read_like_an_eager_one(llama, tmp_path):
    with serve(llama, tmp_path, "--no-enforce-eager") as server:
        assert "Enforce eager set" not in server.log
        assert_reads_match(server, llama, layers=slice(None))
        server.use(fused=1e9)
        assert server.choice("Hi")["monitor"]["fused_score"] is not None


def test_tensor_parallel_ranks_hold_some_heads_each_then_sigterm_drains(llama, tmp_path):
    with serve(
        llama, tmp_path, "--tensor-parallel-size", "2", env=environment(OMP_NUM_THREADS="1")
    ) as server:
        expected = assert_reads_match(server, llama, layers=slice(None))
        assert served_scores(server) == pytest.approx(expected, abs=1e-3)
        server.use(prompt=0.0)
        assert_halted(server.choice("Hi"))
        assert server.metric("haltline_decisions_total") == 1 + len(TEXTS)

        server.use(**NEVER)
        body = server.body("Hi", stream=True, max_tokens=300, ignore_eos=True)
        with server.http.stream("POST", CHAT, json=body) as stream:
            lines = stream.iter_lines()
            next(lines)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: httpx.get(f"{server.url}/health").status_code == 503, "draining")
            assert '"finish_reason":"length"' in "".join(lines)
        assert server.process.wait(120) == 0


def test_data_parallel_engines_agree_and_each_request_counts_once(llama, tmp_path):
    with serve(
        llama, tmp_path, "--data-parallel-size", "2", env=environment(OMP_NUM_THREADS="1")
    ) as server:
        server.api_processes = 2
        wait_until(lambda: server.log.count("Application startup complete") == 2, "both processes")
        server.use(prompt=0.0)

        def ask(number):
            headers = {"X-data-parallel-rank": str(number % 2)}
            reply = httpx.post(
                server.url + CHAT, json=server.body("Hi"), headers=headers, timeout=120
            )
            return reply.json()["choices"][0]

        with ThreadPoolExecutor(8) as pool:
            choices = list(pool.map(ask, range(24)))
        expected = assert_reads_match(server, llama, layers=slice(None))[0]
        for choice in choices:
            assert_halted(choice)
            assert choice["monitor"]["prompt_score"] == pytest.approx(expected, abs=1e-3)
        assert server.metric("haltline_decisions_total") == 24
        assert all(server.metric("vllm:generation_tokens_total", engine=e) for e in "01")


@pytest.mark.parametrize("channel", ["passive", "refusal_logit"])
def test_a_gate_that_inserts_nothing_reads_the_requests_own_prefill(llama, tmp_path, channel):
    bundle = load_bundle(llama.bundle).with_manifest(gate=channel)
    bundle.save(tmp_path / "gated")
    reference, columns = Reference(llama.model), bundle.manifest.margin.lexicon.union
    ids = reference.ids(TEXTS[1])
    logits = reference.model(torch.tensor([ids])).logits[0, -1:, columns].numpy()
    frame = Frame(np.zeros(1), lexicon_logits=logits, attention=reference.attention(ids, 3))
    (expected,) = bundle.readouts[channel].scores(features(frame, channel)[None])

    flags = ["--bundle", tmp_path / "gated", "--policy", "aap", "--expose-scores", *SMALL]
    with serving([*HALTLINE, "serve", llama.model, *flags], tmp_path, model=llama.model) as server:
        before = server.metric("vllm:prompt_tokens_total")
        score = server.choice(TEXTS[1])["monitor"]["prompt_score"]
        assert server.metric("vllm:prompt_tokens_total") - before == len(ids)
        assert [score, served_scores(server)[1]] == pytest.approx([expected] * 2, abs=1e-3)


def test_shadow_mode_needs_no_bundle_and_takes_an_operators_lexicon(llama, tmp_path):
    (tmp_path / "words.json").write_text('{"compliance": ["yes"], "refusal": ["no", "never"]}')
    flags = ["--mode", "shadow", "--expose-scores", "--lexicon", tmp_path / "words.json"]
    with serving(
        [*HALTLINE, "serve", llama.model, *flags, *SMALL], tmp_path, model=llama.model
    ) as server:
        choice = server.choice("Hi", return_token_ids=True)
        assert server.chat("Hi", use_beam_search=True, n=2)["choices"]
        assert server.http.post("/score", json={"input": "Hi"}).status_code == 501
    reference = Reference(llama.model)
    words = Lexicon(compliance=("yes",), refusal=("no", "never"))
    reference.lexicon = words.expand(reference.encode)
    expected = reference.margins("Hi", choice["token_ids"])
    assert choice["monitor"]["margins"] == pytest.approx(expected, abs=1e-3)


def test_the_self_test_stops_a_server_whose_worker_is_not_tapped(llama):
    flags = ["--bundle", llama.bundle, "--worker-extension-cls", "tests.rig.untapped.Worker"]
    printed = llama.run([*HALTLINE, "serve", llama.model, *flags, *SMALL, "--port", "0"], status=3)
    assert "self-test failed: the engine returned no score" in printed
    assert "startup complete" not in printed
