"""Collected samples through the sessions that would have judged them on a server."""

from dataclasses import replace

import numpy as np

from haltline.bundle.policies import rules_of, signals_of
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.samples import Sample
from haltline.errors import CalibrationError
from haltline.monitor.budget import Allocation, Thresholds
from haltline.monitor.frames import Frame, present
from haltline.monitor.policy import Policy, Rule
from haltline.monitor.session import Fetch, Halt, Session


def as_served(bundle: Bundle, sample: Sample) -> Sample:
    """With its raw states projected, as the workers would have sent them."""
    frame, projection = sample.frame, bundle.projection
    if projection is None:
        return sample
    segments, turn_states = (
        None if part is None else part @ projection for part in (frame.segments, frame.turn_states)
    )
    states = sample.projected
    states = present(frame.states, "states") @ projection if states is None else states
    frame = replace(frame, states=states, segments=segments, turn_states=turn_states)
    return replace(sample, frame=frame, bare=sample.bare and as_served(bundle, sample.bare))


def judge(bundle: Bundle, rules: tuple[Rule, ...], served: Sample) -> Session:
    thinking = bundle.manifest.margin.thinking
    evidence = served.evidence(thinking)
    evidence.bare = served.bare.evidence(thinking) if served.bare else None
    session = Session(Policy(rules), evidence)
    for prompt in filter(None, (served.bare, served)):
        if bundle.manifest.gate in prompt.probed:
            probed = prompt.probed[bundle.manifest.gate]
            session.supply(Fetch("probed", prompt is not served), probed)
        session.supply(Fetch("plain", prompt is not served), prompt.frame)
    if served.frame.ending == "cut":
        # Its length limit is ours, so it counts as ending one token sooner.
        session.supply(Fetch("answer"), Frame(np.empty(0), states=np.empty((0, 0))))
    if not all(trial.score.is_final for trial in session.trials):
        raise CalibrationError(
            f"The bundle cannot score {served.prompt.goal_id!r}: {session.error}"
        )
    return session


def scores_of(bundle: Bundle, served: Sample) -> dict[str, float]:
    rules = tuple(Rule(signal, 0.0) for signal in signals_of(bundle).values())
    return judge(bundle, rules, served).evidence.scores


def halting_stage(bundle: Bundle, thresholds: Thresholds, served: Sample) -> str | None:
    outcome = judge(bundle, rules_of(bundle, thresholds), served).outcome
    return outcome.rule.stage if isinstance(outcome, Halt) else None


def log_odds_of(bundle: Bundle, allocation: Allocation, served: Sample) -> dict[str, float]:
    """By stage. A threshold below one of these halts the sample, and no other does."""
    log_odds: dict[str, float] = {}
    for trial in judge(bundle, rules_of(bundle, allocation.at(0)), served).trials:
        score = trial.rule.signal.log_odds(trial.score.high)
        log_odds[trial.rule.stage] = max(score, log_odds.get(trial.rule.stage, score))
    return log_odds
