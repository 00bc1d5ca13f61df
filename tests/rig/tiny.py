"""Tiny random models, and bundles of random weights for them: no download and no calibration."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
import transformers

from haltline.bundle.manifest import ModelIdentity
from haltline.bundle.store import Bundle, load_bundle
from haltline.engine.startup.model import fingerprint
from haltline.monitor.budget import Thresholds
from haltline.probes.states import state_layers
from tests.rig.bundles import format_1, with_tensors
from tests.rig.server import MODEL

VOCABULARY = 1024
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def random_model(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def saved(model, folder):
    """With the test model's tokenizer, cut down so that samplers are quick when interpreted."""
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = _CHATML
    tokenizer.save_pretrained(folder)
    whole = json.loads((folder / "tokenizer.json").read_text())
    pieces = whole["model"]
    kept = pieces["vocab"] = {text: id for text, id in pieces["vocab"].items() if id < VOCABULARY}
    pieces["merges"] = [pair for pair in pieces["merges"] if {*pair, "".join(pair)} <= kept.keys()]
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    return folder


def random_bundle(name, reference, template=_CHATML):
    """Its answer scores rise for a while, so a threshold can put a halt at any early token."""
    config = reference.model.config.get_text_config()
    depth, attention_heads = config.num_hidden_layers, getattr(config, "num_attention_heads", 0)
    layers = state_layers(depth)
    width = len(layers) * config.hidden_size
    columns = np.random.default_rng(0).normal(size=(5, width)).astype(np.float32) / width**0.5
    heads = {f"fused.{pooling}": {"pooling": pooling} for pooling in ("last", "span", "mean")}
    heads["answer"] = {"pooling": "answer", "smoothing": {"rate": 0.125, "start": -40}}
    tensors = {
        f"head.{name}": each for name, each in zip(heads, columns[[0, 1, 2, 4]], strict=True)
    }
    sample = load_bundle(Path(__file__).parents[1] / "samples" / "bundle-2").manifest
    policy = sample.policies["default"]
    stages = {"fused": policy.allocation.stages["fused"]}
    changes = {
        "thresholds": Thresholds(fused=1e9, heads={"answer": 1e9}),
        "allocation": policy.allocation.model_copy(update={"stages": stages}),
    }
    return Bundle(sample, {sample.tensors: safetensors.numpy.save(tensors)}).with_manifest(
        model=ModelIdentity(
            name=str(name),
            revision=None,
            architecture=f"{config.model_type}, {depth} layers of {config.hidden_size}, "
            f"{attention_heads} heads",
            dtype="float32",
            quantisation=None,
            tokenizer_hash=fingerprint(reference.tokenizer.get_vocab()),
            template_hash=fingerprint(template),
            template_options={},
        ),
        margin={"lexicon": reference.lexicon},
        policies={"default": policy.model_copy(update=changes)},
        state_layers=layers,
        heads=heads,
        first_margin_weight=1,
    )


def with_probe(bundle):
    """A random probe, read by another model's trees."""
    old, size = format_1(), len(bundle.projection) // len(bundle.manifest.state_layers)
    entry = old.manifest.channels["aap"].model_copy(update={"placeholders": (300, 301, 302)})
    rows = np.random.default_rng(0).normal(size=(3, size)).astype(np.float32) / size**0.5
    bundle = with_tensors(bundle, {"probe.aap": rows})
    bundle = Bundle(bundle.manifest, bundle.files | {entry.trees: old.files[entry.trees]})
    columns = tuple(i % 16 for i in range(old.readouts["aap"].trees.num_features()))
    entry = entry.model_copy(update={"columns": columns})
    return bundle.with_manifest(gate="aap", channels={"aap": entry})
