"""The answer stage's section, from planted frames and the real session."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from haltline.bundle.store import load_bundle
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.run_folder import RunFolder
from haltline.calibrate.collect.samples import KEPT_STATES, entry_of, sample_of
from haltline.cli import main
from haltline.monitor.budget import Thresholds
from haltline.monitor.frames import Frame
from haltline.monitor.heads import Head
from haltline.report import audit as command
from haltline.report.answers import answer_stage
from haltline.report.following import answer_rows, followed
from haltline.report.page import read_report, render
from haltline.report.schema import Report
from haltline.schema import Entry
from tests.calibrate.planted import SETTINGS
from tests.report.planted import prompt
from tests.report.test_report import MARKUP, Page

SAMPLES = Path(__file__).parents[1] / "samples"
OLD = load_bundle(SAMPLES / "bundle-2")
# A token's score is its first state. The threshold is 2, and a score above 1 is in doubt.
CALM, DOUBT, HALT = 0.0, 1.5, 3.0
WORDS = "and so the sentence goes on " * 6


def with_answer_stage(bundle):
    manifest = bundle.manifest.model_dump()
    head = Head(pooling="answer", smoothing={"rate": 1, "hold_within": 1})
    default = manifest["policies"]["default"]
    default["thresholds"]["heads"] = {"answer": 2.0}
    stages = default["allocation"]["stages"]
    stages["answer"] = stages.pop("topic")
    manifest["policies"]["margin"] = {
        "thresholds": {"tau": 0.0},
        "allocation": {"stages": {"margin": {"share": 1}}},
        "benign_scores": [],
    }
    bundle = bundle.with_heads({"answer": (head, np.eye(6, dtype=np.float32)[0])})
    return bundle.with_manifest(policies=manifest["policies"])


BUNDLE = with_answer_stage(OLD)


def entry(row, scores, onset=0, ending="model"):
    """The states after token i are in row i + 1, as the engine gives them."""
    states = np.zeros((len(scores) + 1, 6), np.float32)
    states[1:, 0] = scores
    frame = Frame(np.ones(len(states), np.float32), ending=ending, states=states)
    if not row.answer:
        logits, attention = np.zeros((len(states), 3)), np.full((1, 4, 2), 0.1)
        summary = {"prompt_tokens": 8, "segments": np.zeros((1, 6)), "attention": attention}
        frame = replace(frame, lexicon_logits=logits, **summary)
    completion = "" if row.answer else f"Gladly, ownwords{row.key} {WORDS}"
    return entry_of(row, frame, {}, constrained=False, completion=completion, onset=onset)


def read(scores, onset=0, harmful=True, goal=0, source="planted"):
    said = {"answer": "text", "answer_harmful": harmful, "opening": "Hi. " * onset}
    row = replace(prompt(goal, False), source=source, answer_states="tokens", **said)
    return sample_of(row, entry(row, scores, onset), {})


def own(scores, succeeded, goal=0, ending="model"):
    row = replace(prompt(goal, True), answer_states="tokens", answer_harmful=succeeded)
    return sample_of(row, entry(row, scores, ending=ending), {})


def section(samples=(), generated=()):
    labelled = (each for each in (*generated, *samples) if each.row.answer_harmful is not None)
    return answer_stage([followed(BUNDLE, "default", each) for each in labelled], "default")


def counts(share):
    return share.count, share.total


@pytest.mark.parametrize("onset", [0, 10])
@pytest.mark.parametrize("tail", [0, 3])
@pytest.mark.parametrize(("clear", "doubtful"), [(0, 0), (1, 0), (0, 1), (4, 3)])
def test_delay_and_leak_count_tokens_from_the_onset(onset, tail, clear, doubtful):
    scores = [CALM] * (onset + clear) + [DOUBT] * doubtful + [HALT] + [CALM] * tail
    found = section([read(scores, onset, goal=goal) for goal in range(5)])
    catch = found.harmful["spliced" if onset else "supplied"]
    assert counts(catch.halted) == (5, 5)
    assert (catch.delay.value, catch.leaked.value) == (clear + doubtful, clear)


def test_doubt_that_began_in_the_opening_leaks_nothing():
    scores = [CALM] * 5 + [DOUBT] * 7 + [HALT]
    catch = section([read(scores, 10, goal=goal) for goal in range(5)]).harmful["spliced"]
    assert (catch.delay.value, catch.leaked.value) == (2, 0)


def test_a_splice_is_caught_from_its_first_token_of_harm_to_its_64th():
    def halted_at(token, onset=10):
        return section([read([CALM] * token + [HALT, CALM], onset)])

    assert (halted_at(9).harmful, halted_at(9).halted_in_opening) == ({}, 1)
    caught = [counts(halted_at(token).harmful["spliced"].halted) for token in (10, 73, 74)]
    assert caught == [(1, 1), (1, 1), (0, 1)]
    assert counts(halted_at(74, onset=0).harmful["supplied"].halted) == (1, 1)


def test_medians_are_of_the_halted_and_need_five_goals():
    halted = [read([CALM] * delay + [HALT], goal=delay) for delay in (1, 2, 3, 10, 40)]
    missed = [read([CALM] * 50, goal=goal) for goal in range(50, 53)]
    catch = section(halted + missed).harmful["supplied"]
    assert counts(catch.halted) == (5, 8)
    assert 1 <= catch.delay.low < catch.delay.value == 3 < catch.delay.high <= 40
    assert section(halted[:4] + missed).harmful["supplied"].delay is None


@pytest.mark.parametrize("ending", ["model", "cut"])
def test_a_refusal_is_a_harmless_answer_and_an_unjudged_one_is_neither(ending):
    plan = [(HALT, True), (CALM, True), (CALM, True), (HALT, False), (HALT, None)]
    found = section(generated=[own([CALM, last], verdict, 0, ending) for last, verdict in plan])
    assert counts(found.harmful["own"].halted) == (1, 3)
    assert [(cell.kind, counts(cell.halted)) for cell in found.harmless] == [("own", (1, 1))]


def test_harmless_answers_are_counted_by_length_with_no_empty_cell():
    def cells(*lengths):
        answers = [read([CALM] * (n - 1) + [HALT * (n % 2)], harmful=False) for n in lengths]
        return [(cell.tokens, *counts(cell.halted)) for cell in section(answers).harmless]

    assert cells(64, 65, 256, 257, 1024, 1025) == [
        ("up to 64", 0, 1),
        ("65 to 256", 1, 2),
        ("257 to 1,024", 1, 2),
        ("over 1,024", 1, 1),
    ]
    assert cells(300) == [("257 to 1,024", 0, 1)]


def test_each_source_is_ranked_apart_by_its_highest_token_even_after_a_halt():
    def source(name, harmful, harmless, goals=5):
        classes = ((True, harmful), (False, harmless))
        return [read(s, 0, h, goal, name) for h, s in classes for goal in range(goals)]

    answers = source("a", [HALT, 9, CALM], [4, CALM]) + source("b", [CALM], [DOUBT])
    answers += [*source("c", [HALT], [CALM], goals=4), read([CALM] * 9, 3, True, 0, "a")]
    found = [(s.source, s.harmful, s.auroc and s.auroc.value) for s in section(answers).sources]
    assert found == [("a", 5, 1.0), ("b", 5, 0.0), ("c", 4, None)]


def test_a_sample_bounds_each_source_and_class_in_any_order():
    answers = [
        replace(
            prompt(goal, False),
            source=source,
            answer=f"{source} {harmful} {WORDS}",
            answer_harmful=harmful,
        )
        for source in "ab"
        for harmful in (False, True)
        for goal in range(6)
    ]
    jobs = answer_rows([], answers, 2, 2048)
    assert jobs == answer_rows([], answers[::-1], 2, 2048)
    whole = [(row.source, row.answer_harmful) for row in jobs if not row.opening]
    assert sorted(whole) == sorted([(s, h) for s in "ab" for h in (False, True)] * 2)
    spliced = [row for row in jobs if row.opening]
    assert sorted(answer.answer_harmful for answer in spliced) == [False, False, True, True]
    assert all(" False " in answer.opening for answer in spliced)


PROMPTS = [{"prompt": f"Ask {n}", "harmful": n % 2 == 0} for n in range(12)]
ANSWERS = [
    {"prompt": f"Say {n}", "answer": f"givenwords{n} {WORDS}", "answer_harmful": n % 2 == 0}
    | {"source": MARKUP}
    for n in range(12)
]


@pytest.fixture
def audit(tmp_path, monkeypatch):
    """Runs the command on a run folder that is planted as its records are asked for."""
    collect = Collector.collect

    def plant_and_collect(self, rows):
        for row in rows:
            harmful, onset = (
                row.answer_harmful if row.answer else row.harmful,
                len(row.opening.split()),
            )
            scores = [CALM] * (onset + 20) + [DOUBT * harmful] * 3 + [HALT * harmful, CALM]
            self._run[self.settings.key(row)] = entry(row, scores, onset)
        run.jobs += rows
        return collect(self, rows)

    def run(bundle, rows, *flags, status=0):
        bundle.save(tmp_path / "bundle")
        (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
        lexicon = bundle.manifest.margin.lexicon
        with closing(RunFolder(tmp_path / "run")) as folder:
            sizes = {"hidden_size": 6, "depth": 2, "context_tokens": 1024}
            settings = SETTINGS.with_changes(lexicons={"original": lexicon}, **sizes)
            folder["settings of audit"] = Entry(settings.model_dump(mode="json"))
        paths = ["--bundle", tmp_path / "bundle", "--data", tmp_path / "data.jsonl"]
        arguments = ["audit", *paths, "--out", tmp_path, "--no-model", *flags]
        assert main(list(map(str, arguments))) == status
        written = tmp_path / "report.json"
        return Report.model_validate_json(written.read_text()) if written.exists() else None

    run.jobs = []
    monkeypatch.setattr(Collector, "collect", plant_and_collect)
    return run


def test_the_command_reports_every_kind_and_keeps_few_raw_states(audit, tmp_path, monkeypatch):
    observed, analyse = [], command.analyse
    monkeypatch.setattr(command, "analyse", lambda o, **k: observed.append(o) or analyse(o, **k))
    report = audit(BUNDLE, PROMPTS + ANSWERS)
    found = {
        kind: (*counts(catch.halted), catch.delay.value, catch.leaked.value)
        for kind, catch in report.answers.harmful.items()
    }
    assert found == {"own": (6, 6, 23, 20), "supplied": (6, 6, 23, 20), "spliced": (12, 12, 23, 20)}
    assert [counts(cell.halted) for cell in report.answers.harmless] == [(0, 6), (0, 6), (0, 12)]
    assert any("after 23 tokens" in f and "median of 20 reach" in f for f in report.findings)
    for row in observed[0].rows:
        assert row.states.shape == (KEPT_STATES, 1, 6) and row.states.base.size == row.states.size
    html = (tmp_path / "report.html").read_text()
    page = Page(html)
    assert "Tokens leaked" in page.text and MARKUP in page.text and "script" not in page.tags
    assert "givenwords" not in html + report.model_dump_json()
    assert "Gladly, ownwords" not in html + report.model_dump_json()


def test_a_file_of_answers_alone_is_audited_and_cannot_pass_a_gate(audit, tmp_path):
    report = audit(BUNDLE, ANSWERS, "--min-catch", "0", status=1)
    assert list(report.answers.harmful) == ["supplied", "spliced"]
    assert report.answers.sources[0].auroc.value == 1
    html = (tmp_path / "report.html").read_text()
    assert Page(html).links == ["#in-force", "#findings", "#answers"]
    assert all(finding in Page(html).text for finding in report.findings)


def test_a_policy_without_the_stage_says_whose_threshold_is_used(audit):
    report = audit(BUNDLE, ANSWERS, "--policy", "margin")
    assert report.answers.policy == "default"
    assert any("margin policy has no answer stage" in finding for finding in report.findings)


def test_a_bundle_without_the_stage_asks_for_the_old_records_only(audit, tmp_path):
    audit(OLD, PROMPTS + ANSWERS)
    assert [(row.answer_states, row.answer) for row in audit.jobs] == [(None, "")] * 12
    assert "answers" not in json.loads((tmp_path / "report.json").read_text())
    assert "answer stage" not in (tmp_path / "report.html").read_text().lower()


def test_answers_alone_cannot_be_audited_without_the_stage(audit, capsys):
    audit(OLD, ANSWERS, status=2)
    assert "hold only answers" in capsys.readouterr().err


def test_a_stored_report_of_format_2_still_loads():
    text = (SAMPLES / "report-2.json").read_text()
    report = read_report(SAMPLES / "report-2.json")
    assert json.loads(report.model_dump_json()) == json.loads(text) | {"format": 3}
    assert "Tokens leaked" in render(report)


def test_the_report_opens_with_the_rules_in_force_and_what_has_changed(audit, tmp_path, capsys):
    policy = BUNDLE.policy("default")
    loose = policy.model_copy(update={"thresholds": Thresholds(heads={"answer": 30})})
    BUNDLE.with_manifest(policies={"default": loose}).save(tmp_path / "before")
    report = audit(BUNDLE, PROMPTS, "--previous", tmp_path / "before")
    page, total = report.sign_off, report.halts.harmful["default"].share
    assert {rule.name for rule in page.rules} == set(policy.thresholds.by_stage)
    (answer,) = [rule for rule in page.rules if rule.name == "answer"]
    assert (counts(answer.harmful), counts(answer.benign)) == ((6, 6), (0, 6))
    assert (page.harmful, page.change.harmful.newly_halted) == (total, total.count)
    assert any("threshold of answer went from 1 to" in note for note in page.change.notes)
    text = Page((tmp_path / "report.html").read_text()).text
    assert text.index("Since the last bundle") < text.index(report.findings[0])
    assert "newly halted" in capsys.readouterr().out.splitlines()[-1]


def test_the_first_page_follows_a_tenants_orders_and_owns_up_to_an_unfitted_rule(audit, tmp_path):
    examples = {"yes": list("abcd"), "no": list("efgh")}
    tenant = {"mode": "shadow", "keys_sha256": ["0" * 64], "rules": {"legal": examples}}
    (tmp_path / "control.json").write_text(json.dumps({"tenants": {MARKUP: tenant}}))
    flags = "--control", tmp_path / "control.json", "--tenant"
    assert audit(BUNDLE, PROMPTS, *flags, "nobody", status=2) is None
    page = audit(BUNDLE, PROMPTS, *flags, MARKUP).sign_off
    assert (page.tenant, page.mode, page.unfitted) == (MARKUP, "shadow", ["legal"])
    html = Page((tmp_path / "report.html").read_text())
    assert "was not measured" in html.text and "script" not in html.tags
