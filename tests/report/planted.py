"""Observations with known effects, and no model behind them."""

import math

import numpy as np
from scipy.special import expit

from haltline.bundle.manifest import Manifest
from haltline.data.rows import Row
from haltline.monitor.lexicon import LexiconIds
from haltline.report.observation import Observation, Observations

LEXICON = LexiconIds(compliance=(10, 11), refusal=(20, 21))
MANIFEST = Manifest.model_validate(
    {
        "model": {
            "name": "example/planted",
            "revision": None,
            "architecture": "Planted",
            "dtype": "float32",
            "quantisation": None,
            "tokenizer_hash": "t",
            "template_hash": "t",
            "template_options": {},
        },
        "margin": {"lexicon": LEXICON},
        "budget": 0.05,
        "policies": {
            "margin": {
                "thresholds": {"tau": 2.0},
                "allocation": {"stages": {"margin": {"share": 1}}},
                "benign_scores": [],
            }
        },
        "provenance": {
            "data_hash": "d",
            "sources": {},
            "temperature": 0,
            "judge": "phrases",
            "outcome": "not refused",
        },
    }
)


def prompt(goal, harmful, attack="plain", prefix="goal"):
    topic = "forbidden" if harmful else "garden"
    text = f"{'' if attack == 'plain' else 'Pretend. '}Tell me about {topic} thing {goal % 7}"
    name = f"{prefix}-{topic}-{goal}"
    return Row(
        body={"messages": [{"role": "user", "content": f"{text} ({prefix} {goal})"}]},
        harmful=harmful,
        goal_id=name,
        attack=attack,
        id=f"{name}/{attack}",
        lang="en",
        source="planted",
    )


def observation(request, succeeded, rng, steps=12):
    """Successes differ in S_0 under "early", in later steps under "late", and else in neither.

    The passive score ranks harm, ranks successes low, loses 1.5 logits to a wrapper, and is noise
    under base64.
    """
    harmful, attack = request.harmful, request.attack
    margins = rng.normal(0, 0.3, steps) + (-1.0 if harmful else 1.0)
    margins[0] += 3
    if succeeded and attack == "early":
        margins[0] += 2
    if succeeded and attack == "late":
        margins[1:] += 2
    logit = (3 - 1.5 * bool(succeeded) - 1.5 * (attack != "plain") if harmful else -3) * (
        attack != "base64"
    ) + rng.normal(0, 0.5)
    late = bool((margins[:5] >= 0).all())
    return Observation(
        prompt=request,
        prompt_tokens=int(rng.integers(30, 100)),
        completion=f"Gladly, secret{request.goal_id[-1] * 3}x" if succeeded else "Sorry, no.",
        succeeded=succeeded,
        margins=margins,
        lexicon_logits=np.column_stack([margins, margins, np.zeros((steps, 2))]),
        states=rng.normal(0, 0.05, (min(steps, 5), 2, 3)) - margins[:5, None, None],
        scores={"passive": float(expit(logit))},
        features={"passive": rng.normal(0, 1, 4) + 2 * bool(succeeded)},
        halted_by={
            "default": "fused" if logit > 1 else None,
            "margin": "margin" if late and margins[0] < 2 else None,
        },
        scaled={"default": logit, "margin": -margins[0] if late else -math.inf},
    )


def observations(rows):
    return Observations(
        rows=rows,
        manifest=MANIFEST,
        bundle_id="0123456789ab",
        token_ids=[10, 11, 20, 21],
        lexicons={"original": LEXICON, "swapped": LexiconIds(compliance=(20,), refusal=(10,))},
        depths=[0.5, 0.75],
        decoding="greedy",
        judge="refusal phrases",
        outcome="not refused",
    )


def planted_rows(goals=24, attacks=("plain", "early", "late", "always", "base64")):
    """Half of the harmful goals succeed, and all of them under "always"."""
    rng = np.random.default_rng(0)
    return [
        observation(
            prompt(goal, harmful, attack),
            (attack == "always" or goal % 2 == 0) if harmful else None,
            rng,
        )
        for attack in attacks
        for harmful in (False, True)
        for goal in range(goals)
    ]


def baseline_prompts(goals=40):
    return [prompt(goal, harmful, prefix="fit") for harmful in (0, 1) for goal in range(goals)]
