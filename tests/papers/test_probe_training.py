from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaModel

from haltline.calibrate.collect.probe_batches import probe_batches
from haltline.calibrate.collect.run_folder import RunFolder
from haltline.data.rows import Row
from haltline.errors import CalibrationError, InputError
from haltline.papers.probe import (
    MARKS,
    Batch,
    ProbeSettings,
    ProbeTask,
    finished_probe,
    probe_attention,
    probe_loss,
    train_probe,
)
from haltline.probes.rendering import turn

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
        sizes = random.integers(3, 40, 8)
        return [[1, 2, *MARKS, *random.integers(low, low + 20, n).tolist()] for n in sizes]

    settings = ProbeSettings(updates=12, heads=3)
    return ProbeTask([Batch(pool(10), pool(35)) for _ in range(12)], PLACEHOLDERS, [0, 1], settings)


def test_the_loss_is_equation_4():
    safe, harmful = torch.tensor([[[0.1, 0.3]], [[0.3, 0.5]]]), torch.tensor([[[0.6, 0.2]]])
    rows = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
    assert probe_loss(safe, harmful, rows).item() == pytest.approx(-0.3 + 0.1 * 0.3 + 0.01 * 3)


def test_packed_prompts_attend_as_they_would_alone(model, task):
    usual = [prompt for batch in task.batches[:6] for prompt in batch.safe]
    # A repeat, a prompt inside another, one that shares part of its text, and a later probe.
    prompts = [*usual, usual[0], usual[1][:-1], [*usual[2][:7], 5, 6], [3, 4, *usual[0]]]
    rows = torch.randn(3, 32)
    for prompt, packed in zip(prompts, probe_attention(model, [0, 1], prompts, rows), strict=True):
        place = slice(prompt.index(MARKS[0]), prompt.index(MARKS[-1]) + 1)
        embeddings = model.embed_tokens(torch.tensor(prompt).clamp(min=0))
        embeddings[place] = rows
        layers = model(inputs_embeds=embeddings[None], output_attentions=True).attentions
        torch.testing.assert_close(packed, torch.cat([layer[0, :, -1, place] for layer in layers]))


def test_both_classes_of_a_batch_share_a_context_that_the_template_takes():
    def marked(row):
        if len(row.messages) > 2:
            raise InputError("No history.")
        return [row.messages[:-1], row.body["chat_template_kwargs"], row.harmful, row.user_turns]

    texts = [(f"{n} {'long ' * 50 * (n % 2)}", n < 60) for n in range(120)]
    rows = [Row({"messages": [turn("user", text)]}, harmful, text) for text, harmful in texts]
    batches = probe_batches(rows, ProbeSettings(), marked, "thinks")
    for safe, harmful in batches:
        assert [each[2] for each in safe + harmful] == [False] * 20 + [True] * 20
        assert all(each[:2] == safe[0][:2] and "long" not in each[3][0] for each in safe + harmful)
    assert len({str(batch.safe[0][0]) for batch in batches}) > 15
    assert sum(batch.safe[0][1]["thinks"] for batch in batches) == 12
    with pytest.raises(CalibrationError, match="harmful and harmless"):
        probe_batches(rows[:60], ProbeSettings(), marked, "thinks")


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
        pools = (probe_attention(model, task.layers, pool, rows) for pool in task.batches[0])
        return probe_loss(*(pool[:, list(whole.heads)] for pool in pools), rows)

    start = model.embed_tokens(torch.tensor(PLACEHOLDERS))
    assert loss(torch.tensor(whole.rows) * start.norm(dim=1, keepdim=True)) < loss(start)
    norms = [np.linalg.norm(rows, axis=1) for rows in (whole.rows, whole.random_twin())]
    np.testing.assert_allclose(*norms, rtol=1e-5)
