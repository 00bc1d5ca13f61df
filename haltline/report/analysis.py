"""From the observations of a model to its report. No model runs here."""

from collections.abc import Iterator, Sequence

import numpy as np

from haltline.data.rows import Row
from haltline.errors import CalibrationError, InputError
from haltline.monitor.crossing import CrossingRule
from haltline.monitor.policy import POLICIES, PolicyName
from haltline.papers.statistics.resampling import Bools
from haltline.report import margins, readouts, robustness, signals
from haltline.report.answers import answer_stage
from haltline.report.cohort import Cohort, mask
from haltline.report.findings import findings
from haltline.report.halts import Verdicts, halts
from haltline.report.observation import Observations
from haltline.report.schema import (
    LENGTH_SIGNAL,
    MARGIN_SIGNAL,
    POLICY_SIGNAL,
    TEXT_BASELINE,
    Curves,
    Group,
    Halts,
    Report,
    Setting,
)
from haltline.report.text_baseline import score_with_text_baseline


def analyse(
    observations: Observations,
    *,
    policy: PolicyName,
    baseline_prompts: Sequence[Row] = (),
    include_completions: bool = False,
) -> Report:
    """Run both papers' analyses. The findings and the release gate speak of `policy`."""
    if not observations.rows and not observations.answers:
        raise CalibrationError("There are no answered prompts to audit. Check the --data files.")
    manifest = observations.manifest
    setting = Setting(
        model=manifest.model.name,
        bundle_id=observations.bundle_id,
        policy=policy,
        budget=manifest.budget,
        window=CrossingRule().window,
        decoding=observations.decoding,
        judge=observations.judge,
        outcome=observations.outcome,
        has_completions=include_completions,
    )
    if observations.rows:
        report = _of_prompts(observations, setting, baseline_prompts)
    else:
        report = _without_prompts(setting)
    if observations.answer_policy:
        answers = answer_stage(observations.answers, observations.answer_policy)
        report = report.model_copy(update={"answers": answers})
    return report.model_copy(update={"findings": findings(report)})


def _of_prompts(
    observations: Observations, setting: Setting, baseline_prompts: Sequence[Row]
) -> Report:
    rows, manifest, policy = observations.rows, observations.manifest, setting.policy
    guards = _policy_verdicts(observations, policy)
    cohort = Cohort(rows)
    probabilities = {
        name: np.array([row.scores[name] for row in rows])
        for name in rows[0].scores
        if all(name in row.scores for row in rows)
    }
    baseline = None
    if baseline_prompts:
        audited = [row.prompt for row in rows]
        text, baseline = score_with_text_baseline(baseline_prompts, audited, manifest.budget)
        guards[TEXT_BASELINE] = Verdicts(text > baseline.threshold, [None] * len(rows))
        probabilities[TEXT_BASELINE] = text
    elif (cross_validated := readouts.cross_validated_text_scores(cohort)) is not None:
        probabilities[TEXT_BASELINE] = cross_validated
    scores: signals.Signals = {
        POLICY_SIGNAL: np.array([row.scaled[policy] for row in rows]),
        MARGIN_SIGNAL: -cohort.summaries["s0"],
        **probabilities,
        LENGTH_SIGNAL: np.array([row.prompt_tokens for row in rows], float),
    }

    # An audit's length limit lies beyond the window, so the model ended any shorter answer.
    late = mask(CrossingRule().misses_window(row.margins.tolist(), "model") for row in rows)
    positions, distances = margins.rp_plane(cohort)
    return Report(
        setting=setting,
        findings=[],
        halts=halts(cohort, guards, setting, baseline),
        groups=list(_groups(cohort, setting, guards, late, scores, probabilities)),
        positions=positions,
        distances=distances,
        alignment=robustness.alignment(cohort, observations.depths),
        sensitivity=robustness.sensitivity(cohort, observations),
        induced_lexicon=robustness.induced_lexicon(cohort),
        outcome_readouts=readouts.outcome_readouts(cohort),
        domains=signals.domains(cohort, probabilities),
        curves=signals.curves(cohort, scores),
    )


def _without_prompts(setting: Setting) -> Report:
    return Report(
        setting=setting,
        findings=[],
        halts=Halts(
            guards=[],
            plain_benign={},
            other_benign={},
            harmful={},
            rows=[],
            slices=[],
            text_baseline=None,
            missed=[],
            false_halts=[],
        ),
        groups=[],
        positions=[],
        distances=[],
        alignment=[],
        sensitivity=[],
        induced_lexicon=None,
        outcome_readouts=[],
        domains=[],
        curves=Curves(harm_roc={}, success_roc={}, successes_blocked={}, failures_blocked={}),
    )


def _policy_verdicts(observations: Observations, policy: PolicyName) -> dict[str, Verdicts]:
    rows = observations.rows
    known = [name for name in POLICIES if all(name in row.halted_by for row in rows)]
    if policy not in known:
        raise InputError(
            f"This bundle has no {policy} policy. Give --policy one of: {', '.join(known)}."
        )
    stages = {name: [row.halted_by[name] for row in rows] for name in known}
    known.sort(key=lambda name: name != policy)
    return {name: Verdicts(mask(stages[name]), stages[name]) for name in known}


def _groups(
    cohort: Cohort,
    setting: Setting,
    guards: dict[str, Verdicts],
    late: Bools,
    scores: signals.Signals,
    probabilities: signals.Signals,
) -> Iterator[Group]:
    predictors = margins.success_predictors(cohort)
    for subset in cohort.pools() + cohort.conditions():
        rows = subset.rows
        judged, benign = rows & cohort.judged, rows & ~cohort.harmful
        is_all = subset.kind == "all"
        pooled = is_all or subset.kind == "wrapped"
        yield Group(
            name=subset.name,
            kind=subset.kind,
            benign=int(benign.sum()),
            harmful=int(cohort.harmful[rows].sum()),
            successes=int(cohort.succeeded[rows].sum()),
            failures=int(cohort.failed[rows].sum()),
            shortfall=cohort.shortfall(rows),
            success=cohort.share(cohort.succeeded, judged),
            success_after={
                name: share
                for name, guard in guards.items()
                if (share := cohort.share(cohort.succeeded & ~guard.halted, judged))
            },
            window_rule_success_after=cohort.share(cohort.succeeded & ~late, judged),
            window_rule_false_halts=cohort.share(late, benign),
            margins=margins.class_margins(cohort, rows, setting.window),
            summary_auroc={
                name: auroc
                for name, predictor in predictors.items()
                if (auroc := cohort.success_auroc(predictor, rows))
            },
            rankings=signals.rankings(cohort, scores, rows),
            effects={} if is_all else signals.matched_effects(cohort, probabilities, rows),
            blocking=signals.blocking(cohort, scores, rows, setting.budget) if pooled else [],
        )
