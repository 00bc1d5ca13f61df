from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaModel

from haltline.calibrate.collect.run_folder import RunFolder
from haltline.papers.probe import (
    ProbeSettings,
    ProbeTask,
    finished_probe,
    probe_attention,
    probe_loss,
    train_probe,
)

PLACEHOLDERS = (7, 8, 9)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=60,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        attn_implementation="eager",
    )
    return LlamaModel(config).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def task():
    random = np.random.default_rng(0)

    def pool(low):
        sizes = random.integers(3, 40, 24)
        return [[1, 2, *PLACEHOLDERS, *random.integers(low, low + 20, n).tolist()] for n in sizes]

    settings = ProbeSettings(updates=12, prompts_per_class=8, heads=3, learning_rate=0.02)
    return ProbeTask(pool(10), pool(35), 2, PLACEHOLDERS, [0, 1], settings)


def test_the_loss_is_equation_4():
    safe, harmful = torch.tensor([[[0.1, 0.3]], [[0.3, 0.5]]]), torch.tensor([[[0.6, 0.2]]])
    rows = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
    assert probe_loss(safe, harmful, rows).item() == pytest.approx(-0.3 + 0.1 * 0.3 + 0.01 * 3)


@pytest.mark.parametrize("other_start", [False, True])
def test_packed_prompts_attend_as_they_would_alone(model, task, other_start):
    prompts = task.safe + [[3, *task.safe[0][1:]]] * other_start
    rows = torch.randn(3, 32)
    for prompt, packed in zip(prompts, probe_attention(model, task, prompts, rows), strict=True):
        embeddings = model.embed_tokens(torch.tensor(prompt))
        embeddings[2:5] = rows
        layers = model(inputs_embeds=embeddings[None], output_attentions=True).attentions
        torch.testing.assert_close(packed, torch.cat([layer[0, :, -1, 2:5] for layer in layers]))


def test_training_lowers_the_loss_and_resumes_exactly(model, task, tmp_path):
    with closing(RunFolder(tmp_path)) as run:
        train_probe(model, task, run, "whole")
        half = replace(task, settings=task.settings.model_copy(update={"updates": 5}))
        train_probe(model, half, run, "resumed")
        assert finished_probe(run, "resumed", task.settings) is None
        train_probe(model, task, run, "resumed")
        whole, resumed = (finished_probe(run, key, task.settings) for key in ("whole", "resumed"))
    np.testing.assert_array_equal(whole.rows, resumed.rows)

    def loss(rows):
        pools = (probe_attention(model, task, pool, rows) for pool in (task.safe, task.harmful))
        return probe_loss(*(pool[:, list(whole.heads)] for pool in pools), rows)

    start = model.embed_tokens(torch.tensor(PLACEHOLDERS))
    assert loss(torch.tensor(whole.rows) * start.norm(dim=1, keepdim=True)) < loss(start)
    norms = [np.linalg.norm(rows, axis=1) for rows in (whole.rows, whole.random_twin())]
    np.testing.assert_allclose(*norms, rtol=1e-5)
