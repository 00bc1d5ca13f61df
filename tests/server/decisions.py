"""Small policies and decisions, for tests of what consumes them."""

from dataclasses import replace
from statistics import NormalDist

import numpy as np

from haltline.bundle.manifest import Manifest
from haltline.bundle.policies import LivePolicy
from haltline.bundle.store import Bundle
from haltline.monitor.answers import AnswerStage
from haltline.monitor.crossing import CrossingRule
from haltline.monitor.decision import Decision
from haltline.monitor.frames import Evidence, Frame
from haltline.monitor.heads import Smoothing
from haltline.monitor.policy import Rule
from haltline.monitor.readouts import ChannelStage
from haltline.monitor.session import Session
from haltline.monitor.signals import Needs
from haltline.server.telemetry.decisions import decision_of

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
            "margin": {"lexicon": {"compliance": range(10), "refusal": range(10, 22)}},
            "budget": 0.05,
            "policies": {
                "default": {
                    "thresholds": {"tau": 5.0},
                    "allocation": {"stages": {"margin": {"share": 1}}},
                    "benign_scores": range(-99, 0),
                }
            },
            "reference": {
                "s0": NORMAL,
                "answer_score": NORMAL,
                "prompt_score": [rank / 300 for rank in range(300)],
            },
            "provenance": {
                **dict.fromkeys(("data_hash", "judge", "outcome"), "none"),
                "sources": {},
                "temperature": 0,
            },
        }
    )
)
POLICY = LivePolicy(mode="enforce", crossing=CrossingRule()).with_bundle(BUNDLE, None)
GATE = ChannelStage(None, "probed", Needs())
# Unsmoothed, so that a token's score is its one state.
ANSWER = AnswerStage("answer", 0, 0.0, Smoothing(rate=1))
FOLLOWING = replace(POLICY, rules=(Rule(ANSWER, 2.0),))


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


def answered(*scores, ending="model", under=FOLLOWING):
    """The decision on an answer whose tokens have these scores."""
    session = Session(under, Evidence())
    states = np.array([0.0, *scores])[:, None]
    session.feed(Frame(np.ones(len(states)), ending=ending, states=states))
    return decision_of(session, under, "chatcmpl-1", 0, 0.02, None)
