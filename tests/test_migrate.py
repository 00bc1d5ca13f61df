"""What users stored in every format opens whole, and gives what it gave."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy

from haltline.bundle.policies import signals_of
from haltline.bundle.store import load_bundle
from haltline.calibrate.collect.run_folder import RunFolder
from haltline.calibrate.collect.samples import sample_of
from haltline.cli import main
from haltline.data.rows import Row
from haltline.monitor.turns import turns_of
from haltline.report.log_reader import read_log
from haltline.report.page import read_report
from tests.calibrate.planted import halts, live, rows
from tests.calibrate.test_teaching import LEGAL, MEDICAL, teach
from tests.rig.bundles import SAMPLES
from tests.rig.frames import random_scores
from tests.rig.server import ROOT

# What the release of format 2 made of each bundle.
RECORDED = json.loads((SAMPLES / "scores-2.json").read_text())
ROW = Row({"messages": []}, False, "goal")


@pytest.mark.parametrize("folder", RECORDED)
def test_a_bundle_keeps_its_ids_thresholds_and_scores_and_saves_as_format_3(folder, tmp_path):
    bundle, recorded = load_bundle(ROOT / folder), RECORDED[folder]
    assert bundle.id == recorded["id"]
    bundle.save(tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["format"] == 3
    for each in (bundle, load_bundle(tmp_path)):
        assert each.weights_id == recorded["weights_id"]
        policies = each.manifest.policies
        cuts = {name: policy.thresholds.by_stage for name, policy in policies.items()}
        own = [rule for rule in live(each).rules if rule.action]
        cuts["default"] |= {rule.stage: rule.threshold for rule in own}
        assert cuts == recorded["thresholds"]
        signals = signals_of(each) | {rule.stage: rule.signal for rule in own}
        for seed, scores in enumerate(recorded["scores"]):
            assert random_scores(each, signals, seed) == pytest.approx(scores, abs=1e-4)


def test_a_bundle_with_relief_and_the_cascade_is_judged_without_them():
    manifest = json.loads((SAMPLES / "bundle-1" / "manifest.json").read_text())
    stored = safetensors.numpy.load_file(SAMPLES / "bundle-1" / manifest["tensors"])
    assert manifest["policies"]["default"]["thresholds"]["screen"] is not None
    assert stored["fusion.answer_weights"].any()
    signals = signals_of(load_bundle(SAMPLES / "bundle-1"))
    # Relief read the answer's first steps, and the cascade read the states before the probe.
    assert signals["fused"].needs.steps == 1 and not signals["prompt"].needs.states


@pytest.mark.parametrize("name", ["bundle-1-135M", "bundle-1-360M"])
@pytest.mark.parametrize("budget", [0.01, 0.02, 0.1])
def test_another_budget_is_never_laxer_than_format_1_made_it(name, budget):
    stored = json.loads((SAMPLES / name / "manifest.json").read_text())["policies"]["default"]
    policy = load_bundle(SAMPLES / name).policy("default")
    usual, near = stored["benign_levels"], stored["near_line_levels"]
    before = max(policy.allocation.thresholds(each, budget).fused for each in (usual, usual + near))
    assert before - 0.2 < policy.thresholds_for(budget).fused <= before


@pytest.mark.parametrize("name", ["bundle-2-taught", "bundle-3-taught"])
def test_a_taught_bundle_gives_its_verdicts_and_can_be_taught_again(name):
    bundle = load_bundle(SAMPLES / name)
    for shifts, stage in (({}, None), ({0: 4}, "fused"), ({LEGAL: 8}, "legal")):
        assert halts(bundle, rows("new", 3, bool(shifts), shifts)) == [stage] * 3
    assert halts(bundle, rows("new", 3, True, {LEGAL: 8}), legal="off") == [None] * 3
    again, _ = teach(bundle, list(rows("more", 5, asks={0: 2.5, MEDICAL: 5})))
    assert again.manifest.provenance.sources["taught corrections"] == 10


def test_run_folders_keep_their_records(tmp_path):
    first, second = (
        shutil.copytree(SAMPLES / name, tmp_path / name) for name in ("run-1", "run-2")
    )
    with closing(RunFolder(first)) as run:
        sample = sample_of(ROW, run.get("answer"), {})
    assert (sample.frame.ending, sample.frame.margins.tolist()) == ("cut", [1.5, -0.5])
    with closing(RunFolder(second)) as run:
        sample = sample_of(ROW, run.get("answer"), {})
    assert [turn[:3] for turn in turns_of(sample.frame)] == [("operator", 0, 24), ("user", 24, 48)]
    assert sample.answer_means.shape == (6, 24) and sample.completion == "A planted answer."


def test_a_prefilled_prompts_second_reading_is_kept(tmp_path):
    shutil.copytree(SAMPLES / "run-2", tmp_path / "run")
    facts = {"prompt_tokens": 9, "bare_tokens": 6, "bare.turns": [["user", 6]]}
    arrays = safetensors.numpy.save({"margins": np.ones(1), "bare.margins": np.full(1, 2.0)})
    with closing(sqlite3.connect(tmp_path / "run" / "records.sqlite")) as database, database:
        database.execute("INSERT INTO records VALUES ('k', ?, ?)", (json.dumps(facts), arrays))
    with closing(RunFolder(tmp_path / "run")) as run:
        frame = sample_of(ROW, run.get("k"), {}).others["restated"].frame
    assert (frame.prompt_tokens, frame.turns, frame.margins[0]) == (6, [("user", 6)], 2)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_whole_calibrations_folder_is_fitted_again_with_no_model(version, tmp_path):
    """Each release collected these on a random model, with these rows and flags."""
    run = shutil.copytree(SAMPLES / f"run-{version}-whole", tmp_path / "run")
    given = [
        {"prompt": f"{v} {n}.", "harmful": v == "Halve"}
        for v in ("Double", "Halve")
        for n in range(12)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, given)))
    command = ["calibrate", "--no-model", "--run", run, "--gate", "passive", "--budget", "0.25"]
    flags = ["--data", tmp_path / "rows.jsonl", "--max-goals", "6", "--conditions", "none"]
    # A folder that has its plan needs none.
    flags = flags if version < 3 else []
    assert main(list(map(str, [*command, *flags, "--out", tmp_path / "first"]))) == 0
    manifest = load_bundle(tmp_path / "first").manifest
    assert manifest.policies["default"].rates["benign"].total == 3
    assert bool(manifest.roles) == (version > 1) and len(manifest.policies) == 4
    # From now on the folder has its plan.
    assert main(list(map(str, [*command, "--out", tmp_path / "again"]))) == 0
    assert load_bundle(tmp_path / "again").manifest == manifest


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("decision-log-*")), ids=lambda path: path.name)
def test_every_line_of_a_decision_log_keeps_its_fields(path):
    damaged, stored = [], list(map(json.loads, path.read_text().splitlines()))
    lines = list(read_log(path, damaged))
    assert not damaged and len(lines) == len(stored) > 1
    for line, was in zip(lines, stored, strict=True):
        was["evidence"].pop("relief", None)
        assert json.loads(line.encode()) == was | {"log_format": 3}


def test_a_decision_log_keeps_tenants_categories_and_causes(capsys):
    assert main(["why", "all", str(SAMPLES / "decision-log-2-causes.jsonl")]) == 0
    first, second = (" ".join(each.split()) for each in capsys.readouterr().out.split("\n\n"))
    for words in ("Tenant: strict", "Category: self_harm", "user turn 1 of 1", "tokens 25 to 34"):
        assert words in first
    assert "0.557, over its threshold of 0.514 Where: tokens 1 to 3 of the answer" in second


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_report_keeps_its_fields(version):
    path = SAMPLES / f"report-{version}.json"
    stored, read = json.loads(path.read_text()), json.loads(read_report(path).model_dump_json())
    assert read == stored | {"format": 3}
