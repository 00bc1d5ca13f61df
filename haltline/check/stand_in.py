"""A bundle that costs what a real one does, for a model that has none. It never halts."""

import numpy as np

from haltline.bundle.manifest import MarginSettings, ModelIdentity
from haltline.bundle.store import DEFAULT_MODEL, Bundle, load_bundle, shipped_bundle
from haltline.monitor.budget import Thresholds

_NEVER = 1e9


def stand_in(
    model: ModelIdentity,
    margin: MarginSettings,
    layers: tuple[int, ...],
    size: int,
    last_only: bool,
) -> Bundle:
    """A shipped bundle's `default` policy and rules, with random weights for layers of `size`."""
    folder = shipped_bundle(DEFAULT_MODEL)
    assert folder is not None
    shipped, width = load_bundle(folder), size * (1 if last_only else len(layers))
    random, manifest = np.random.default_rng(0), shipped.manifest
    thresholds = Thresholds(fused=_NEVER, heads={"answer": _NEVER})
    changes = {
        "model": model,
        "margin": margin,
        "state_layers": layers,
        "last_layer_only": last_only,
        "policies": {
            "default": shipped.policy("default").model_copy(update={"thresholds": thresholds})
        },
        "rules": {n: r.model_copy(update={"threshold": _NEVER}) for n, r in manifest.rules.items()},
        "channels": {},
    }
    bare = Bundle(manifest).with_manifest(**changes, gate=None, tensors=None, held_out=None)
    return bare.with_tensors(
        {
            f"head.{n}": random.standard_normal(width, np.float32) / width**0.5
            for n in manifest.heads
        }
    )
