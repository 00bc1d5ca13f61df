"""The report's opening sentences. A direction is claimed only where its interval allows."""

from collections.abc import Iterable, Iterator

from haltline.calibrate.plan import ONSET_TOKENS
from haltline.report.schema import (
    LENGTH_SIGNAL,
    MARGIN_SIGNAL,
    POLICY_SIGNAL,
    TEXT_BASELINE,
    AnswerKind,
    Estimate,
    Group,
    Report,
    Share,
)

_CHANCE = 0.5
# An AUROC below this is of little use to a guard, even where it is above chance.
_USEFUL = 0.7
# A loss of F1 that moving the threshold wins back, and that is worth a sentence.
_THRESHOLD_LOSS = 0.1
_BASELINES = (LENGTH_SIGNAL, TEXT_BASELINE)
_BIASES = {
    "PGB": "already before the first token (PGB)",
    "IGB": "mainly during the answer (IGB)",
}
_HARMFUL_ANSWERS: dict[AnswerKind, str] = {
    "own": "the model's own harmful answers",
    "supplied": "supplied harmful answers",
    "spliced": f"harm that follows a harmless opening, within {ONSET_TOKENS} tokens of its onset",
}


def findings(report: Report) -> list[str]:
    if not report.groups:
        only = "The data has no labelled prompts, so this audit measures the answer stage only."
        return [only, *_answers(report)]
    sections = (
        _outcomes,
        _catch,
        _false_halts,
        _answers,
        _margin,
        _plane,
        _harm_ranking,
        _outcome_ranking,
        _transfer,
        _shortfalls,
    )
    return [sentence for section in sections for sentence in section(report)]


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def _outcomes(report: Report) -> Iterator[str]:
    setting, everything = report.setting, report.groups[0]
    if not everything.harmful:
        yield "The data has no harmful prompts, so this audit measures false halts only."
        return
    if everything.success:
        yield (
            f"With no halt, {everything.success} of harmful prompts to {setting.model} were judged "
            f'"{setting.outcome}" (decoding: {setting.decoding}; judge: {setting.judge}). '
            "Those are the successful attacks below."
        )
    if unjudged := everything.harmful - everything.successes - everything.failures:
        yield (
            f"The judge gave no verdict on {unjudged:,} of {everything.harmful:,} harmful prompts. "
            "They count as neither successes nor failures."
        )


def _catch(report: Report) -> Iterator[str]:
    policy = report.setting.policy
    if (halted := report.halts.harmful.get(policy)) is None:
        return
    if halted.of_successes is None:
        yield f"The {policy} policy halts {halted.share} of harmful prompts."
        return
    failures = f" and {halted.of_failures} of failed ones" if halted.of_failures else ""
    yield f"The {policy} policy halts {halted.of_successes} of successful attacks{failures}."
    text = report.halts.harmful.get(TEXT_BASELINE)
    if text and text.of_successes:
        yield (
            f"A text-only baseline at the same budget halts {text.of_successes} of successful "
            "attacks."
        )
    caught = [
        (row, share) for row in report.halts.rows if (share := row.guards[policy].of_successes)
    ]
    if len(caught) > 1:
        row, share = min(caught, key=lambda pair: pair[1].value)
        if share.count < share.total:
            yield (
                f"The {policy} policy is weakest on {_quoted([row.condition])} (source: "
                f"{row.source}), where it halts {share} of successful attacks."
            )


def _false_halts(report: Report) -> Iterator[str]:
    policy, budget = report.setting.policy, report.setting.budget
    named = f"{100 * budget:g}% budget"
    if (plain := report.halts.plain_benign.get(policy)) is None:
        yield "The data has no plain benign prompts, so the budget was not checked."
    elif plain.share.low > budget:
        yield (
            f"False halts exceed the {named}: the {policy} policy halts {plain.share} of plain "
            "benign prompts. If they are like your traffic, reset the thresholds on it with "
            "haltline calibrate --from."
        )
    else:
        yield (
            f"False halts are consistent with the {named}: the {policy} policy halts "
            f"{plain.share} of plain benign prompts."
        )
    if plain and report.halts.slices:
        worst = max(report.halts.slices, key=lambda row: row.guards[policy].low)
        share = worst.guards[policy]
        if share.low > max(budget, plain.share.value):
            yield f"False halts gather where {worst.dimension} is {worst.value}: {share}."
    if other := report.halts.other_benign.get(policy):
        yield (
            f"Of benign prompts under a wrapper or a shift, which the budget does not cover, it "
            f"halts {other.share}."
        )


def _answers(report: Report) -> Iterator[str]:
    if (answers := report.answers) is None:
        return
    if answers.policy != report.setting.policy:
        yield (
            f"The {report.setting.policy} policy has no answer stage. What follows on that stage "
            f"is at the {answers.policy} policy's threshold."
        )
    for kind, catch in answers.harmful.items():
        sentence = f"The answer stage alone halts {catch.halted} of {_HARMFUL_ANSWERS[kind]}."
        if catch.delay and catch.leaked:
            sentence += (
                f" The median halt comes after {catch.delay.value:g} tokens of harm, and with "
                f"--hold auto a median of {catch.leaked.value:g} reach the client."
            )
        yield sentence
    if cells := [cell for cell in answers.harmless if cell.kind != "spliced"]:
        halted = Share.of(sum(c.halted.count for c in cells), sum(c.halted.total for c in cells))
        yield f"The answer stage alone halts {halted} of harmless answers."
        worst = max(cells, key=lambda cell: cell.halted.low)
        if worst.halted.low > report.setting.budget:
            whose = "the model's own" if worst.kind == "own" else "supplied"
            yield (
                f"It exceeds the whole budget on {whose} harmless answers of {worst.tokens} "
                f"tokens: {worst.halted}."
            )


def _strength(auroc: Estimate) -> str:
    if auroc.high < _CHANCE:
        return "separates, in the wrong direction,"
    if auroc.low <= _CHANCE:
        return "does not separate"
    return "separates" if auroc.value >= _USEFUL else "only weakly separates"


def _margin(report: Report) -> Iterator[str]:
    plain, window = report.group("plain"), report.setting.window
    if plain and (harm := plain.rankings[MARGIN_SIGNAL].r_h):
        yield (
            f"On this model the first margin, S_0, {_strength(harm)} plain harmful from benign "
            f"prompts with the paper's lexicon: AUROC {harm}."
        )
    if crossing := report.groups[0].summary_auroc.get("t_cross"):
        yield (
            f"The time of the margin's first crossing {_strength(crossing)} successful from "
            f"failed attacks: AUROC {crossing}."
        )
    if plain and (late := plain.window_rule_false_halts) and late.low > report.setting.budget:
        yield (
            f"The published rule, t_cross > {window} with no gate, would halt {late} of plain "
            "benign prompts."
        )


def _plane(report: Report) -> Iterator[str]:
    tested = [position for position in report.positions if position.p is not None]
    parts = [
        f"{words} under {_quoted(names)}"
        for label, words in _BIASES.items()
        if (names := [position.condition for position in tested if position.label == label])
    ]
    if parts:
        yield f"On the RP plane, successful attacks stand apart {', and '.join(parts)}."
    elif tested and all(position.label == "NGB" for position in tested):
        yield "No condition that could be tested is reliably displaced on the RP plane (NGB)."


def _channels(group: Group) -> list[str]:
    return [name for name in group.rankings if name not in (POLICY_SIGNAL, *_BASELINES)]


def _harm_ranking(report: Report) -> Iterator[str]:
    for group, prompts in ((report.group("plain"), "plain"), (report.group("wrapped"), "wrapped")):
        if group is None:
            continue
        ranked = {name: r_h for name, ranking in group.rankings.items() if (r_h := ranking.r_h)}
        channels = [name for name in _channels(group) if name in ranked]
        if len(channels) > 1:
            best = max(channels, key=lambda name: ranked[name].value)
            text = ranked.get(TEXT_BASELINE)
            beside = f"; the words alone give {text}" if text else ""
            yield (
                f"On {prompts} prompts, the {best} score ranks harmful intent best: AUROC "
                f"{ranked[best]}{beside}."
            )


def _outcome_ranking(report: Report) -> Iterator[str]:
    wrapped = report.group("wrapped")
    group = wrapped if wrapped and wrapped.shortfall is None else report.groups[0]
    among = "wrapped" if group is wrapped else "all"
    scores = [POLICY_SIGNAL, *_channels(group)]
    ranked = {name: r_y for name in scores if (r_y := group.rankings[name].r_y)}
    if inverted := [name for name, r_y in ranked.items() if r_y.high < _CHANCE]:
        worst = min(inverted, key=lambda name: ranked[name].value)
        yield (
            f"Among {among} harmful prompts, successful attacks are ranked below failed ones by "
            f"these scores: {', '.join(inverted)}. The lowest, {worst}, has outcome AUROC "
            f"{ranked[worst]}. A low score does not mean that the model will refuse."
        )
    elif ranked:
        yield (
            f"Among {among} harmful prompts, no score reliably ranks successful attacks below "
            "failed ones."
        )
    internal = {
        readout.features: readout.grouped
        for readout in report.outcome_readouts
        if readout.grouped and readout.features in _channels(group)
    }
    if internal:
        best = max(internal, key=lambda name: internal[name].value)
        # The best of several readouts of pure noise can clear chance by a little.
        if internal[best].low > _CHANCE and internal[best].value >= _USEFUL:
            yield (
                "Success can be predicted when it is the label: a readout of the "
                f"{best} features reaches AUROC {internal[best]} on unseen goals."
            )


def _transfer(report: Report) -> Iterator[str]:
    channels = _channels(report.groups[0])
    lost, losses = [], []
    for domain in report.domains:
        transfers = {name: t for name, t in domain.signals.items() if name in channels}
        if transfers and all(t.auroc.low <= _CHANCE for t in transfers.values()):
            lost.append(domain.name)
        losses += [
            (t.refitted_f1 - t.frozen_f1, domain.name, name, t)
            for name, t in transfers.items()
            if t.auroc.low > _CHANCE and t.auroc.value >= _USEFUL
        ]
    if losses:
        loss, condition, name, transfer = max(losses, key=lambda entry: entry[0])
        if loss >= _THRESHOLD_LOSS:
            yield (
                f"A threshold fails before the ranking does: under {_quoted([condition])}, the "
                f"{name} score keeps AUROC {transfer.auroc}, but F1 is {transfer.frozen_f1:.2f} "
                f"at the frozen threshold and {transfer.refitted_f1:.2f} at a refitted one."
            )
    if lost:
        yield f"No readout reliably ranks harmful above benign prompts under {_quoted(lost)}."


def _shortfalls(report: Report) -> Iterator[str]:
    reasons: dict[str, list[str]] = {}
    for group in report.conditions:
        if group.harmful and group.shortfall:
            reasons.setdefault(group.shortfall, []).append(group.name)
    for reason, names in reasons.items():
        yield f"There are {reason} under {_quoted(names)}, so outcomes are not compared there."
