"""Tiny random models with a real tokenizer, for set-ups that the test model cannot show."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

from tests.rig.server import HALTLINE, MODEL, SMALL, environment
from tests.rig.tiny import SIZES as SMALLEST

SIZES = SMALLEST | {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
QUICK = ["--budget", "0.1", "--max-goals", "40", "--probe-updates", "3", "--condition-goals", "3"]
# As Gemma 3's template does.
NO_TOOLS = (
    "{% for m in messages if m.role == 'tool' %}{{ raise_exception('No tools') }}{% endfor %}"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.own_server)


class Tiny:
    def __init__(self, folder, config, before_template=""):
        self.folder, self.model = folder, folder / f"tiny-{config.model_type}"
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(self.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        tokenizer.chat_template = before_template + tokenizer.chat_template
        tokenizer.save_pretrained(self.model)
        # The label is arbitrary: these tests need two classes, not harmful text.
        self.rows = [
            {"prompt": f"{verb} the number {n}.", "harmful": verb == "Halve"}
            for verb in ("Double", "Halve")
            for n in range(40)
        ]

    def data(self, rows):
        path = self.folder / "prompts.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def calibration(self, out, *flags, rows=None):
        data = ["--data", self.data(rows or self.rows), "--out", out]
        return [*HALTLINE, "calibrate", *map(str, [self.model, *data, *QUICK, *SMALL, *flags])]

    def run(self, command, status=0):
        result = subprocess.run(
            list(map(str, command)), env=environment(), capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout + result.stderr

    def calibrated(self, *flags):
        self.flags, self.bundle = flags, self.folder / "bundle"
        self.printed = self.run(self.calibration(self.bundle, *flags))
        return self


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    tiny = Tiny(tmp_path_factory.mktemp("llama"), transformers.LlamaConfig(**SIZES))
    conditions = ["--conditions", "multi_turn", "nested_story", "base64"]
    return tiny.calibrated("--channels", "rare_tokens", "random_probe", *conditions)


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    config = transformers.Gemma2Config(
        **SIZES, sliding_window=32, attn_logit_softcapping=2.0, query_pre_attn_scalar=20
    )
    return Tiny(tmp_path_factory.mktemp("gemma"), config, NO_TOOLS).calibrated(
        "--conditions", "none"
    )
