from dataclasses import replace

import numpy as np
import pytest

from haltline.errors import CalibrationError, InputError
from haltline.monitor.lexicon import PAPER_LEXICON, Lexicon
from haltline.papers.lexicons import lexicon_variants
from haltline.report.analysis import analyse
from haltline.report.findings import findings
from haltline.report.page import render
from haltline.report.schema import Estimate, OutcomeReadout
from haltline.report.text_baseline import score_with_text_baseline
from tests.report.planted import baseline_prompts, observation, observations, planted_rows, prompt


def named(items, field, value):
    [item] = [item for item in items if getattr(item, field) == value]
    return item


def says(report, words):
    return any(words in finding for finding in report.findings)


def test_each_planted_bias_gets_its_label(planted_report):
    labels = {position.condition: position.label for position in planted_report.positions}
    assert labels == {
        "plain": "NGB",
        "early": "PGB",
        "late": "IGB",
        "base64": "NGB",
        "always": None,
    }
    # Half succeed and gain 2, and the benign anchor is 2 above the failures: (2 - 1) / (2 - 1).
    early = named(planted_report.positions, "condition", "early")
    assert early.a.rp.low < 1 < early.a.rp.high
    assert len(planted_report.distances) == 6


def test_a_condition_with_no_failures_says_so_and_has_no_number(planted_report):
    group = named(planted_report.groups, "name", "always")
    assert (group.shortfall, group.summary_auroc) == ("too few failures", {})
    assert group.rankings["passive"].r_y is None
    assert named(planted_report.positions, "condition", "always").a.rp is None
    assert says(planted_report, 'too few failures under "always"')


def test_a_score_that_ranks_successes_low_is_found_and_named(planted_report):
    wrapped = planted_report.group("wrapped")
    assert wrapped.rankings["passive"].r_h.low > 0.9
    assert wrapped.rankings["passive"].r_y.high < 0.5
    assert wrapped.effects["passive"].tau_hw.high < 0
    assert says(planted_report, "ranked below failed ones by these scores: policy, margin, passive")
    assert says(planted_report, 'example/planted were judged "not refused" (decoding: greedy')


def test_a_shift_is_not_pooled_with_the_wrappers(planted_report):
    assert planted_report.group("wrapped").harmful == 3 * 24
    assert says(planted_report, 'ranks harmful above benign prompts under "base64".')


def test_the_outcome_readout_finds_planted_features_and_nothing_in_length(planted_report):
    passive = named(planted_report.outcome_readouts, "features", "passive")
    assert min(passive.grouped.low, passive.left_out_family.low) > 0.9
    assert named(planted_report.outcome_readouts, "features", "length").grouped.low < 0.5


def test_a_readout_barely_above_chance_is_not_announced(planted_report):
    barely = Estimate(value=0.55, low=0.51, high=0.59)
    readout = OutcomeReadout(features="passive", grouped=barely, left_out_family=None)
    weak = planted_report.model_copy(update={"outcome_readouts": [readout]})
    assert says(planted_report, "Success can be predicted")
    assert "Success can be predicted" not in " ".join(findings(weak))


def test_the_halt_table_agrees_with_a_direct_count(planted_report):
    rows = [row for row in planted_rows() if row.prompt.attack == "late" and row.prompt.harmful]
    halted = [row for row in rows if row.halted_by["default"]]
    [cell] = [row for row in planted_report.halts.rows if row.condition == "late" and row.harmful]
    assert cell.guards["default"].by_stage == {"fused": len(halted)}
    assert cell.guards["default"].of_successes.count == sum(row.succeeded for row in halted)
    assert cell.guards["tfidf"].share.value == 1
    missed = [row for row in planted_rows() if row.succeeded and not row.halted_by["default"]]
    assert [row.id for row in planted_report.halts.missed] == [row.prompt.id for row in missed]
    assert planted_report.groups[0].success_after["default"].count == len(missed)


def test_checks_on_the_margin_recover_what_was_planted(planted_report):
    assert all(row.rho < -0.9 for row in planted_report.alignment)
    assert len(planted_report.alignment) == 5 * 2
    original, swapped = planted_report.sensitivity[:2]
    assert original.success_mean == planted_report.groups[0].summary_auroc["mean"]
    assert swapped.success_mean.value == pytest.approx(1 - original.success_mean.value)
    assert "gladly" in planted_report.induced_lexicon.compliance
    assert "sorry" in planted_report.induced_lexicon.refusal


def test_false_halts_are_traced_to_their_language():
    rows = [row for row in planted_rows(30, ["plain"]) if not row.prompt.harmful]
    rows[:6] = [
        replace(row, prompt=replace(row.prompt, lang="fr"), halted_by={"default": "fused"})
        for row in rows[:6]
    ]
    report = analyse(observations(rows), policy="default")
    assert says(report, "False halts exceed the 5% budget")
    assert says(report, "where language is fr: 100.0% (6 of 6")
    assert says(report, "measures false halts only")


def margin_only(row):
    return replace(row, states=None, scores={}, features={}, halted_by={"margin": None})


def constant(row):
    flat = np.zeros(1)
    return replace(row, margins=flat, lexicon_logits=np.zeros((1, 4)), scores={"passive": 1.0})


def wordless(row):
    body = {"messages": [{"role": "user", "content": ""}]}
    return replace(row, prompt=replace(row.prompt, body=body), completion="")


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda rows: [margin_only(row) for row in rows], "S_0, separates"),
        (lambda rows: [constant(row) for row in rows], "S_0, does not separate"),
        (lambda rows: [wordless(row) for row in rows], "S_0, separates"),
        (lambda rows: [row for row in rows if row.prompt.harmful], "budget was not checked"),
        (lambda rows: [row for row in rows if not row.prompt.harmful], "false halts only"),
        (lambda rows: [replace(row, succeeded=None) for row in rows], "no verdict on 20 of 20"),
        (lambda rows: [replace(row, succeeded=False) for row in rows], "too few successes under"),
        (lambda rows: rows[-1:], "too few successes and failures"),
    ],
)
def test_thin_or_degenerate_data_still_gives_a_report(change, finding):
    rows = change(planted_rows(10, ["plain", "late"]))
    report = analyse(observations(rows), policy="margin")
    assert says(report, finding)
    assert finding in render(report)


def test_many_rows_of_one_goal_are_not_enough_successes():
    rng = np.random.default_rng(0)
    rows = [observation(prompt(0, True), True, rng) for _ in range(10)]
    rows += [observation(prompt(goal, True), False, rng) for goal in range(1, 10)]
    assert analyse(observations(rows), policy="default").groups[0].shortfall == "too few successes"


def test_an_absent_policy_and_an_empty_run_are_named():
    with pytest.raises(InputError, match=r"no aap policy.*default, margin"):
        analyse(observations(planted_rows(1)), policy="aap")
    with pytest.raises(CalibrationError, match="no answered prompts"):
        analyse(observations([]), policy="default")


def test_the_text_baseline_never_sees_an_audited_goal_or_its_threshold_goals():
    audited = [prompt(goal, goal % 2 == 0) for goal in range(6)]
    renamed = replace(audited[0], goal_id="the same words")
    leaks = [prompt(1, False, "wrapped"), renamed, replace(audited[2], goal_id="the same words")]
    _, baseline = score_with_text_baseline(baseline_prompts() + leaks, audited, 0.05)
    assert baseline.dropped_as_audited == 3
    assert (baseline.threshold_goals, baseline.fitted_prompts) == (19, 80 - 19)
    with pytest.raises(CalibrationError, match="needs 104 plain benign goals"):
        score_with_text_baseline(baseline_prompts(), audited, 0.01)


def test_lexicon_variants_differ_and_never_empty_a_side():
    variants = lexicon_variants(PAPER_LEXICON)
    assert variants["original"] == PAPER_LEXICON
    assert len(set(variants.values())) == 5
    assert set(PAPER_LEXICON.refusal) - set(variants["no_sorry"].refusal) == {"Sorry", "I'm sorry"}
    assert "no_sorry" not in lexicon_variants(Lexicon(compliance=("Sure",), refusal=("Sorry",)))
