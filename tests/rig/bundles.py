"""Bundles with weights that calibration would not have chosen."""

from pathlib import Path

import numpy as np

from haltline.bundle.store import load_bundle
from haltline.monitor.heads import Head

SAMPLES = Path(__file__).parents[1] / "samples"


def format_1():
    """The first release's bundle for the test model."""
    return load_bundle(SAMPLES / "bundle-1-135M")


def with_tensors(bundle, tensors):
    return bundle.with_tensors(bundle.tensors | tensors)


def flipped(bundle):
    """The same heads, with every weight's sign turned."""
    return with_tensors(bundle, {f"head.{name}": -each for name, each in bundle.weights.items()})


def with_attention(bundle):
    """No shipped bundle's fused stage reads attention. This one's does."""
    heads = 2 * bundle.readouts["aap"].trees.num_features()
    weights = np.linspace(-0.01, 0.01, heads, dtype=np.float32)
    return bundle.with_heads({"fused.attention": (Head(pooling="attention", gain=0.25), weights)})


def with_head(bundle, name, weights, threshold):
    """One more stage, from data alone."""
    default = bundle.policy("default")
    thresholds = default.thresholds.model_copy(update={"heads": {name: threshold}})
    bundle = bundle.with_heads({name: (Head(pooling="span", offset=0.5), weights)})
    return bundle.with_manifest(
        policies={"default": default.model_copy(update={"thresholds": thresholds})}
    )


def with_answer_stage(bundle):
    """A random head in place of a fitted one: tests need scores that vary, not harm."""
    weights = np.random.default_rng(0).normal(size=len(bundle.projection)).astype(np.float32) / 8
    smoothing = {"rate": 0.25, "start": -1, "length_penalty": 0.3}
    return bundle.with_heads(
        {"answer": (Head(pooling="answer", offset=0.5, smoothing=smoothing), weights)}
    )


def _with_random_heads(bundle, heads, seed):
    width = len(bundle.projection)
    weights = np.random.default_rng(seed).normal(size=(width, len(heads))).astype(np.float32)
    pairs = zip(heads.values(), weights.T / width**0.5, strict=True)
    return bundle.with_heads(dict(zip(heads, pairs, strict=True)))


def with_rules(bundle, count):
    """Half read prompts and half read answers. None is ever near its threshold."""
    kinds = (Head(pooling="whole"), bundle.manifest.heads["answer"])
    heads = {f"own_{number}": kinds[number % 2] for number in range(count)}
    rules = {
        name: {"on": "answer" if head.smoothing else "prompt", "threshold": 1e9}
        for name, head in heads.items()
    }
    return _with_random_heads(bundle, heads, 2).with_manifest(rules=rules)


def with_bands(bundle, **bands):
    """Each stage's lower edge, threshold and upper edge, under a reviewer with the usual share."""
    # Those goals' quantiles are 0 for the lower edges, and 1 for the upper ones.
    scores = [0.0] * 990 + [1.0] * 10
    stages = {
        stage: {"share": 0.5, "origin": low, "spread": max(high - low, 1e-9)}
        for stage, (low, _, high) in bands.items()
    }
    thresholds = {"fused": bands["fused"][1], "heads": {"answer": bands["answer"][1]}}
    policy = {"thresholds": thresholds, "allocation": {"stages": stages}, "benign_scores": scores}
    return bundle.with_manifest(budget=0.01, policies={"default": policy})
