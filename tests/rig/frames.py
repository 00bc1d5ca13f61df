"""Seeded values, shaped as the engine would send them for a bundle."""

import numpy as np

from haltline.monitor.frames import Evidence, Frame, Turn
from haltline.monitor.policy import Policy, Rule
from haltline.monitor.session import Fetch, Session


def random_scores(bundle, signals, seed):
    """Every stage's score, and the fused stage's category, for an answer of 100 tokens."""
    random, projection = np.random.default_rng(seed), bundle.projection
    turns = (
        [Turn("operator", 20), Turn("user", 50), Turn("tool", 61)] if bundle.manifest.roles else []
    )
    gate = bundle.manifest.channels.get(bundle.manifest.gate)
    heads = bundle.readouts[bundle.manifest.gate].trees.num_features() if gate else 4
    attention = random.uniform(0, 0.02, (1, max([heads, *((gate and gate.columns) or ())]), 2))
    states, segments, lasts = (
        random.normal(size=(count, len(projection))) @ projection
        for count in (100, 9 if turns else 8, 3)
    )
    frame = Frame(
        random.normal(size=100),
        ending="model",
        states=states,
        prompt_tokens=61,
        segments=8 * segments,
        turns=turns,
        turn_states=lasts,
        attention=attention,
    )
    session = Session(Policy(tuple(Rule(each, 1e9) for each in signals.values())), Evidence())
    session.supply(Fetch("probed"), frame)
    session.feed(frame)
    assert session.error is None, session.error
    return session.evidence.scores | {"category": session.evidence.peak("fused").category}
