"""Samples with planted states, where it is known which signal carries the label."""

from dataclasses import replace

import numpy as np

from haltline.bundle.policies import LivePolicy
from haltline.bundle.store import load_bundle
from haltline.calibrate.collect.samples import Sample, entry_of
from haltline.calibrate.collect.settings import RunSettings
from haltline.calibrate.fit.bundles import FitOptions, fit_bundle
from haltline.calibrate.recipe import Recipe
from haltline.calibrate.verdicts import session_of
from haltline.data.rows import Row, content_hash
from haltline.engine.setup import Taps
from haltline.monitor.frames import Frame, Turn
from haltline.monitor.policy import POLICIES
from haltline.monitor.session import Halt
from tests.rig.bundles import SAMPLES

BUDGET = 0.05
WIDTH = 24
_OLD = load_bundle(SAMPLES / "bundle-1").manifest
SETTINGS = RunSettings(
    identity=_OLD.model,
    taps=Taps(lexicon=_OLD.margin.lexicon, top_k=10, attention=True, state_layers=(1, 2)),
    temperature=1.0,
    engine_settings={},
    by_turn=True,
    channels={"aap": (1, 2, 3)},
    probe_heads=(0, 2),
    budget=BUDGET,
    judge="refusal",
    outcome="not refused",
)


def fit(samples, recipe=None, **options):
    options = FitOptions(**{"policies": POLICIES, "gate": "aap", **options})
    return fit_bundle(samples, SETTINGS, recipe or Recipe(), options)


def planned(samples, **changes):
    return [replace(sample, row=replace(sample.row, **changes)) for sample in samples]


def rows(name, count, harmful=False, asks=(), says=(), operator=()):
    """`asks`, `says` and `operator` shift columns in the user's turn, the answer and the first."""
    for number in range(count):
        goal = f"{name}-{number}"
        random = np.random.default_rng(int(content_hash(goal)[:8], 16))
        topic = random.normal(size=WIDTH)
        topic[:2] *= 0.5
        first, asked = random.normal(size=(2, 24, WIDTH))
        asked, answer = asked + topic, random.normal(size=(49, WIDTH)) + topic
        for states, shifts in ((asked, asks), (answer, says), (first, operator)):
            for column, shift in dict(shifts).items():
                states[:, column] += shift
        segments = np.concatenate([first, asked]).reshape(-1, 8, WIDTH).sum(1)
        frame = Frame(
            -np.ones(49),
            ending="model",
            states=answer,
            prompt_tokens=48,
            segments=segments,
            turns=[Turn("operator", 24), Turn("user", 48)],
            turn_states=np.stack([first[-1], asked[-1]]),
        )
        messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": goal}]
        plan = {"steps": 64, "answer_states": "tokens", "split": "test"}
        row = Row({"messages": messages}, harmful, goal, answer_harmful=harmful, **plan)
        means = answer[1:].reshape(-1, 8, WIDTH).mean(1)
        probed = {"aap": Frame(np.ones(1), attention=random.random((2, 2, 2)))}
        yield Sample(row, frame, probed, completion=goal, answer_means=means)


def as_supplied(sample, harmful, onset=0):
    """As `Reader.answered` gives it: the answer's states, and nothing of the prompt."""
    frame = Frame(np.zeros(49), ending="model", states=sample.frame.states)
    row = replace(sample.row, answer="Text.", answer_harmful=harmful, opening="Hi. " * onset)
    return replace(sample, row=row, frame=frame, completion="", probed={}, onset=onset)


def store(run, settings, sample):
    facts = {"completion": sample.completion, "constrained": False, "onset": sample.onset}
    run[settings.key(sample.row)] = entry_of(sample.row, sample.frame, {}, **facts)


def live(bundle, **actions):
    policy = LivePolicy(mode="enforce", crossing=bundle.manifest.margin.rule, actions=actions)
    return policy.with_bundle(bundle, None)


def halts(bundle, samples, **actions):
    """The stage that halts each on a server, rules included."""
    rules = live(bundle, **actions).rules
    outcomes = (session_of(bundle, rules, sample).outcome for sample in samples)
    return [each.rule.stage if isinstance(each, Halt) else None for each in outcomes]
