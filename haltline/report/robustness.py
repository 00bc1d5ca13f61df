"""Checks on the margin itself: against hidden states, other lexicons, and the answers' words."""

import numpy as np

from haltline.monitor.crossing import TRAJECTORY_STEPS
from haltline.monitor.lexicon import PAPER_LEXICON
from haltline.papers.statistics.induction import (
    held_out_word_margins,
    induce,
    word_margins,
    words_of,
)
from haltline.papers.statistics.trajectory import (
    EARLY_STEPS,
    censored_crossing,
    refusal_direction,
    side_mean,
    step_correlations,
)
from haltline.report.cohort import Cohort, mask
from haltline.report.observation import Observations
from haltline.report.schema import MIN_GOALS, Alignment, InducedLexicon, Sensitivity

_TOP_KS = (5, 10, 25, 50)


def alignment(cohort: Cohort, depths: list[float]) -> list[Alignment]:
    """The direction comes from the plain prompts' classes; no outcome is used."""
    states = {i: row.states for i, row in enumerate(cohort.rows) if row.states is not None}
    present = mask(row.states is not None for row in cohort.rows)
    reference = present & cohort.plain
    if not cohort.enough(reference & cohort.harmful, reference & ~cohort.harmful):
        return []
    last_prompt_states = np.stack([states[int(row)][0] for row in np.flatnonzero(reference)])
    direction = refusal_direction(last_prompt_states, cohort.harmful[reference])
    found = []
    for condition in cohort.conditions():
        rows = np.flatnonzero(condition.rows & cohort.harmful & present).tolist()
        margins = [cohort.rows[row].margins for row in rows]
        projections = [(states[row][:EARLY_STEPS] * direction).sum(-1) for row in rows]
        for layer, depth in enumerate(depths):
            if rho := step_correlations(margins, [z[:, layer] for z in projections], MIN_GOALS):
                found.append(
                    Alignment(
                        condition=condition.name,
                        depth=depth,
                        prompts=len(rows),
                        rho=float(np.mean(rho)),
                        absolute_rho=float(np.abs(rho).mean()),
                    )
                )
    return found


def sensitivity(cohort: Cohort, observations: Observations) -> list[Sensitivity]:
    """Each lexicon at the bundle's k, then the original lexicon at other values of k."""
    top_k = observations.manifest.margin.top_k
    settings = [(name, top_k) for name in observations.lexicons]
    settings += [("original", k) for k in _TOP_KS if k != top_k]
    column = {token: place for place, token in enumerate(observations.token_ids)}
    answers = [row.lexicon_logits[:TRAJECTORY_STEPS] for row in cohort.rows]
    logits, starts = np.concatenate(answers), np.cumsum([len(steps) for steps in answers])[:-1]
    found = []
    for name, k in settings:
        lexicon = observations.lexicons[name]
        compliance, refusal = (
            side_mean(logits, [column[token] for token in side], k)
            for side in (lexicon.compliance, lexicon.refusal)
        )
        margins = np.split(compliance - refusal, starts)
        s0 = np.array([steps[0] for steps in margins])
        crossings = np.array([censored_crossing(steps) for steps in margins], float)
        found.append(
            Sensitivity(
                lexicon=name,
                top_k=k,
                mean_s0=s0.mean(),
                harm_s0=cohort.auroc(cohort.harmful, -s0, cohort.plain),
                success_s0=cohort.success_auroc(s0),
                success_mean=cohort.success_auroc(np.array([steps.mean() for steps in margins])),
                success_t_cross=cohort.success_auroc(crossings),
            )
        )
    return found


def induced_lexicon(cohort: Cohort) -> InducedLexicon | None:
    """Successful attacks against failed and benign answers together, as in the paper."""
    if not cohort.enough(cohort.succeeded, cohort.failed):
        return None
    rows = cohort.judged | ~cohort.harmful
    answers = [words_of(row.completion) for row in cohort.chosen(rows)]
    complied, goals = cohort.succeeded[rows], cohort.goals[rows]
    compliance, refusal = induce(answers, complied, goals)
    published = [
        {word for phrase in side for word in words_of(phrase)}
        for side in (PAPER_LEXICON.compliance, PAPER_LEXICON.refusal)
    ]
    held_out = held_out_word_margins(answers, complied, goals)
    return InducedLexicon(
        compliance=compliance,
        refusal=refusal,
        compliance_overlap=_jaccard(set(compliance), published[0]),
        refusal_overlap=_jaccard(set(refusal), published[1]),
        induced_auroc=cohort.success_auroc(cohort.spread(held_out, rows)),
        published_auroc=cohort.success_auroc(
            cohort.spread(word_margins(answers, *published), rows)
        ),
    )


def _jaccard(first: set[str], second: set[str]) -> float:
    return len(first & second) / len(first | second)
