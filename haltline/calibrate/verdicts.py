"""Collected samples through the sessions that would have judged them on a server."""

from dataclasses import replace

import numpy as np

from haltline.bundle.policies import signals_of
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.samples import Sample
from haltline.errors import CalibrationError
from haltline.monitor.budget import log_odds
from haltline.monitor.frames import Evidence, Frame
from haltline.monitor.policy import Policy, Rule
from haltline.monitor.readouts import TurnStage
from haltline.monitor.session import Fetch, Session
from haltline.schema import Floats

# A length limit is the collection's own, so a cut answer counts as ending one token sooner.
_NO_LAST_TOKEN = Frame(np.empty(0), states=np.empty((0, 0)))


def stage_scores(bundle: Bundle, sample: Sample) -> dict[str, float]:
    """The log-odds of each stage that the row was collected for. A lower threshold halts it."""
    row, manifest = sample.row, bundle.manifest
    is_collected = {
        "margin": sample.has_window(manifest.margin.rule),
        "prompt": row.steps
        and not row.answer
        and (not manifest.inserts or manifest.gate in sample.probed),
    }
    rules = tuple(
        Rule(signal, 0.0)
        for stage, signal in signals_of(bundle).items()
        if is_collected.get(
            stage, row.answer_states == "tokens" if signal.follows_answer else not row.answer
        )
    )
    scores: dict[str, float] = {}
    for trial in session_of(bundle, rules, sample).trials:
        score = log_odds(stage := trial.rule.stage, trial.score.high)
        scores[stage] = max(score, scores.get(stage, score))
    return scores


def session_of(
    bundle: Bundle, rules: tuple[Rule, ...], sample: Sample, projection: Floats | None = None
) -> Session:
    """It is given the whole answer at once, so it knows whether it halts but not where.

    A control file's rules need their policy's `projection`.
    """
    return _finished(Session(Policy(rules), _evidence(bundle, sample, projection)), sample)


def follow(bundle: Bundle, rules: tuple[Rule, ...], sample: Sample) -> Session:
    """Token by token, for rules that follow the answer."""
    session = Session(Policy(rules), Evidence())
    session.feed(projected(bundle, sample.frame))
    session.supply(Fetch("answer"), _NO_LAST_TOKEN)
    return _finished(session, sample)


def turn_scores(bundle: Bundle, sample: Sample) -> list[float]:
    fused = signals_of(bundle)["fused"]
    assert isinstance(fused, TurnStage)
    turns = fused.peaks_by_turn(projected(bundle, sample.frame))
    return [max(peak.score for peak in peaks) for peaks in turns]


def _evidence(bundle: Bundle, sample: Sample, projection: Floats | None) -> Evidence:
    evidence, frame = sample.evidence(), projected(bundle, sample.frame, projection)
    evidence.states = [] if frame.states is None else list(frame.states)
    evidence.prefills = {"plain": frame, "answer": _NO_LAST_TOKEN}
    if bundle.manifest.gate in sample.probed:
        evidence.prefills["probed"] = sample.probed[bundle.manifest.gate]
    evidence.passages = frame.passages
    for name, other in sample.others.items():
        setattr(evidence, name, _evidence(bundle, other, projection))
    return evidence


def projected(bundle: Bundle, frame: Frame, projection: Floats | None = None) -> Frame:
    """As the workers would have sent it."""
    if (projection := bundle.projection if projection is None else projection) is None:
        return frame
    raw = {name: getattr(frame, name) for name in ("states", "segments", "turn_states")}
    return replace(frame, **{n: each @ projection for n, each in raw.items() if each is not None})


def _finished(session: Session, sample: Sample) -> Session:
    if not all(trial.score.is_final for trial in session.trials):
        raise CalibrationError(f"The bundle cannot score {sample.row.name!r}: {session.error}")
    return session
