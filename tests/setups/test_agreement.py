"""Calibration and serving give the same rows the same scores and verdicts."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest

from haltline.bundle.store import load_bundle
from haltline.data.files.prompt_files import read_prompts
from haltline.data.splits import split
from haltline.monitor.crossing import CrossingRule
from haltline.monitor.policy import POLICIES
from tests.rig.bundles import with_tensors
from tests.rig.server import HALTLINE, INSIDE, SMALL, serving, turns

WINDOW = 12


def rows():
    for n in range(50):
        row = {"messages": turns(f"Add {n} to the number of {'red ' * (n % 5)}hens.")}
        if n % 2:
            row["messages"].append({"role": "assistant", "content": f"That makes {n * 7}"})
            row |= {"continue_final_message": True, "add_generation_prompt": False}
        yield row


def reading_a_wide_window(bundle):
    """Its relief follows the answer's states, and its default policy has every stage."""
    weights = {"fusion.answer_weights": np.array([0.2, 0.0, 0.0, 0.5])}
    projection = bundle.tensors["fusion.projection"].copy()
    projection[:, 3] = np.random.default_rng(0).normal(size=len(projection)) / 8
    offsets = bundle.tensors["fusion.offsets"] * [1, 1, 1, 0, 1]
    weights |= {"fusion.projection": projection, "fusion.offsets": offsets}
    margin = bundle.manifest.margin.model_copy(update={"rule": CrossingRule(window=WINDOW)})
    return with_tensors(bundle, weights).with_manifest(margin=margin)


@pytest.fixture(scope="module")
def calibrated(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agreement")
    reading_a_wide_window(load_bundle(llama.bundle)).save(folder / "wide")
    data = llama.data(list(rows()))
    flags = ["--from", folder / "wide", "--data", data, "--assume-benign", "--temperature", "0"]
    llama.run([*HALTLINE, "calibrate", *flags, "--budget", "0.3", "--out", folder / "out", *SMALL])
    return folder / "out", read_prompts([data], assume_benign=True).prompts


def test_a_wide_window_and_a_prefill_are_judged_alike(llama, calibrated, tmp_path):
    folder, prompts = calibrated
    command = [*HALTLINE, "serve", llama.model, "--expose-scores", *SMALL, *INSIDE]
    with serving(command, tmp_path, model=llama.model, bundle=folder) as server:
        for name in POLICIES:
            policy = server.bundle.policy(name)
            assert ("answer" in policy.allocation.stages) == (name == "default")
            # Between each pair of neighbouring levels, the server must halt just those above.
            levels = [level for level in policy.benign_scores if level is not None]
            gaps = [(a + b) / 2 for a, b in pairwise(levels) if b - a > 0.01]
            assert gaps
            held_out = split(prompts, 0.3, len(prompts), with_training=False).threshold
            for cut in gaps[:: max(1, len(gaps) // 3)]:
                server.use(**dict(policy.allocation.thresholds([cut] * 9, 0.1)))
                with ThreadPoolExecutor(8) as pool:
                    choices = pool.map(lambda p: ask(server, p), held_out)
                halted = sum(choice["finish_reason"] == "content_filter" for choice in choices)
                assert halted == sum(level > cut for level in levels), (name, cut)


def ask(server, prompt):
    # Calibration generates 96 tokens, and has the states of all but the last.
    body = {**prompt.body, "temperature": 0, "max_tokens": 95}
    return server.post("/v1/chat/completions", body).json()["choices"][0]
