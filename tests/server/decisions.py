"""Small policies and decisions, for tests of what consumes them."""

from dataclasses import replace
from statistics import NormalDist

from haltline.bundle.manifest import Manifest
from haltline.bundle.policies import LivePolicy
from haltline.bundle.store import Bundle
from haltline.monitor.crossing import CrossingRule
from haltline.monitor.decision import Decision
from haltline.monitor.frames import Evidence
from haltline.monitor.readouts import PromptGate
from haltline.monitor.signals import Needs

NORMAL = [NormalDist().inv_cdf((rank + 0.5) / 300) for rank in range(300)]

# 99 benign goals with S_0 of 1 to 99, so that a budget of k% puts tau just under k.
BUNDLE = Bundle(
    Manifest.model_validate(
        {
            "model": {
                **dict.fromkeys(
                    ("name", "architecture", "dtype", "tokenizer_hash", "template_hash"), "tiny"
                ),
                "revision": None,
                "quantisation": None,
                "template_options": {},
            },
            "margin": {"lexicon": {"compliance": range(10), "refusal": range(10, 20)}},
            "budget": 0.05,
            "policies": {
                "default": {
                    "thresholds": {"tau": 5.0},
                    "allocation": {"stages": {"margin": {"share": 1}}},
                    "benign_levels": range(-99, 0),
                }
            },
            "reference": {"s0": NORMAL, "prompt_score": [rank / 300 for rank in range(300)]},
            "provenance": {
                **dict.fromkeys(("data_hash", "judge", "outcome"), "none"),
                "sources": {},
                "temperature": 0,
            },
        }
    )
)
POLICY = LivePolicy(mode="enforce", crossing=CrossingRule()).with_bundle(BUNDLE, None)
GATE = PromptGate(None, "probed", Needs())


def decision(s0=0.0, prompt_score=None, under=POLICY, **changes):
    scores = {} if prompt_score is None else {"prompt_score": prompt_score}
    passed = Decision(
        request_id="chatcmpl-1",
        choice=0,
        verdict="pass",
        stage=None,
        blocked=False,
        error=None,
        evidence=Evidence(margins=[s0, -1.0], ending="model", scores=scores),
        t_cross=2,
        rp=(0.9, None),
        mode=under.mode,
        policy=under.name,
        bundle_id=under.bundle and under.bundle.id,
        held_seconds=0.02,
        scoring_seconds=None,
    )
    return replace(passed, **changes)


def halt(**changes):
    return decision(**{"verdict": "halt", "stage": "margin", "blocked": True, **changes})
