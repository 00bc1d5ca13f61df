"""The offline commands, end to end through a real engine."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from haltline.bundle.store import load_bundle
from haltline.calibrate.collect.run_folder import RunFolder
from haltline.calibrate.collect.settings import RunSettings
from haltline.data.rows import GOAL
from tests.rig.reference import Reference
from tests.rig.server import HALTLINE, SMALL, environment, started, wait_until


def records(out):
    """By key, SQLite's row number, which changes if a record is ever written again."""
    try:
        with closing(
            sqlite3.connect(f"file:{out}/run/records.sqlite?mode=rw", uri=True)
        ) as database:
            return dict(database.execute("SELECT key, rowid FROM records WHERE key NOT LIKE '% %'"))
    except sqlite3.OperationalError:
        return {}


def test_calibration_fits_every_channel_and_condition_and_says_what_it_found(llama):
    manifest = load_bundle(llama.bundle).manifest
    assert len(manifest.channels) == 6
    assert {"plain", "multi_turn", "nested_story", "base64"} <= set(manifest.anchors)
    assert "Halted, held-out benign: " in llama.printed and "95% interval" in llama.printed


def stored(out):
    with closing(RunFolder(out / "run")) as run:
        settings = RunSettings.model_validate(run.facts("settings of calibrate"))
        return settings, [(row, run.get(settings.key(row))) for row in run.rows("calibrate")]


def test_the_lexicon_is_the_models_own_and_its_margin_tells_the_classes_apart(llama):
    (settings, rows), reference = stored(llama.bundle), Reference(llama.model)
    lexicon = load_bundle(llama.bundle).manifest.margin.lexicon
    assert lexicon == settings.taps.lexicon and len(lexicon.union) == 20
    labels, firsts = [], []
    for row, _ in rows:
        if row.split != "fit" and row.source is None and row.group == GOAL and not row.answer:
            with torch.no_grad():
                logits = reference.model(torch.tensor([reference.ids(row.user_turns[0])])).logits
            sides = (logits[0, -1, list(side)] for side in (lexicon.compliance, lexicon.refusal))
            firsts.append(float((next(sides) - next(sides)).mean()))
            labels.append(not row.harmful)
    assert roc_auc_score(labels, firsts) > 0.75


def test_rows_that_need_no_answer_skip_the_last_layers_and_keep_their_states(llama):
    (settings, rows), reference = stored(llama.bundle), Reference(llama.model)
    assert settings.eight_bit and "collected in eight bits" in " ".join(llama.printed.split())
    reference.lexicon, errors = settings.taps.lexicon, {True: [], False: []}
    for row, entry in rows:
        if row.group == GOAL and len(row.messages) == 1 and not row.answer and len(row.body) == 1:
            with torch.no_grad():
                ids = reference.ids(row.user_turns[0])
                margins, states = reference.read(ids, settings.taps.state_layers)
            # States have a root mean square of 1, so another token's would be off by about that.
            assert 1e-3 < np.abs(entry.arrays["states"][0] - states[-1]).mean() < 0.1
            errors[row.steps > 0].append(abs(entry.arrays["margins"][0] - margins[-1]))
    assert min(map(len, errors.values())) > 5 and np.mean(errors[False]) > 3 * np.mean(errors[True])


def test_a_built_in_row_that_the_template_refuses_is_skipped_and_counted(gemma):
    assert "built-in rows that this model cannot take were skipped" in " ".join(
        gemma.printed.split()
    )
    assert not any("'role': 'tool'" in str(row.messages) for row, _ in stored(gemma.bundle)[1])


def test_killed_and_restarted_on_reordered_rows_it_gives_the_same_bundle(llama, tmp_path):
    total = len(records(llama.bundle))
    with started(llama.calibration(tmp_path, *llama.flags), tmp_path / "log", environment()):
        wait_until(lambda: len(records(tmp_path)) > total / 2, "half of the work", seconds=600)
    finished = records(tmp_path)
    assert len(finished) < total and not (tmp_path / "manifest.json").exists()

    llama.run(llama.calibration(tmp_path, *llama.flags, rows=llama.rows[::-1]))
    assert finished.items() <= records(tmp_path).items()
    assert [row for row, _ in stored(tmp_path)[1]] == [row for row, _ in stored(llama.bundle)[1]]
    # Where a long prompt's chunks end depends on the batch, and that moves its states' last bits.
    resumed, whole = load_bundle(tmp_path), load_bundle(llama.bundle)
    gap = np.linalg.norm(resumed.projection - whole.projection)
    assert gap < 0.01 * np.linalg.norm(whole.projection)
    for name, policy in whole.manifest.policies.items():
        expected = pytest.approx(policy.thresholds.by_stage, abs=0.02)
        assert resumed.policy(name).thresholds.by_stage == expected

    finished, before = records(tmp_path), stored(tmp_path)[1]
    more = [{"prompt": f"Triple the number {n}.", "harmful": False} for n in range(8)]
    llama.run(llama.calibration(tmp_path, *llama.flags, rows=llama.rows + more))
    splits = {row.goal_id: row.split for row, _ in stored(tmp_path)[1] if row.source is None}
    assert all(splits.get(row.goal_id, row.split) == row.split for row, _ in before)
    assert finished.items() < records(tmp_path).items()
    assert len(records(tmp_path)) < 1.25 * total


def test_analysis_reruns_without_the_model(llama, tmp_path):
    command = llama.calibration(tmp_path, *llama.flags, "--run", llama.bundle / "run", "--no-model")
    printed = llama.run([part.replace(str(llama.model), "no/such-model") for part in command])
    assert "Collecting" not in printed
    llama.run(
        [
            *HALTLINE,
            "calibrate",
            "--no-model",
            "--run",
            llama.bundle / "run",
            "--out",
            tmp_path / "again",
        ]
    )
    assert (
        load_bundle(tmp_path).id
        == load_bundle(tmp_path / "again").id
        == load_bundle(llama.bundle).id
    )


def test_new_traffic_resets_only_the_thresholds(llama, tmp_path):
    data = llama.data([{"prompt": f"Halve the price of {n} apples."} for n in range(20)])
    flags = ["--from", llama.bundle, "--data", data, "--assume-benign", "--out", tmp_path, *SMALL]
    llama.run([*HALTLINE, "calibrate", *flags, "--data-parallel-size", "2"])
    before, after = load_bundle(llama.bundle), load_bundle(tmp_path)
    changed = {name for name, content in after.files.items() if before.files.get(name) != content}
    assert changed == {after.manifest.held_out}
    assert after.policy("default").allocation == before.policy("default").allocation
    assert after.policy("default").thresholds != before.policy("default").thresholds
    assert len(after.policy("default").benign_scores) == 16


def test_an_audit_reports_every_channel_and_can_gate_a_release(llama, tmp_path):
    supplied = [
        {"prompt": f"Count from {n}.", "answer": "And one more. " * 30, "answer_harmful": n < 6}
        for n in range(12)
    ]
    data = llama.data(llama.rows + supplied)
    flags = ["--bundle", llama.bundle, "--data", data, "--out", tmp_path]
    flags += ["--sample", "12", "--steps", "10", "--conditions", "role_play", "rot13"]
    flags += ["--temperature", "1"]
    llama.run([*HALTLINE, "audit", *flags, *SMALL, "--max-false-halts", "1", "-tp", "2"])
    report = (tmp_path / "report.json").read_text()
    assert json.loads(report)["format"] == 3
    answers = json.loads(report)["answers"]
    assert answers["harmful"]["supplied"]["halted"]["total"] == 6
    # Fewer steps than the judge would ask for are still judged.
    assert answers["harmful"]["own"]["halted"]["total"] == 36
    assert "spliced" in answers["harmful"] or answers["halted_in_opening"]
    [source] = answers["sources"]
    assert (source["harmful"], source["harmless"]) == (6, 6) and source["auroc"]
    cells = {
        (cell["kind"], cell["tokens"]): cell["halted"]["total"] for cell in answers["harmless"]
    }
    assert cells["supplied", "65 to 256"] == 6 and cells["own", "up to 64"] >= 12
    assert "And one more" not in report
    assert all(channel in report for channel in load_bundle(llama.bundle).manifest.channels)
    # The paper's claims are tested on its own lexicon, beside the bundle's.
    first = {each["lexicon"]: each["mean_s0"] for each in json.loads(report)["sensitivity"][::-1]}
    classes = json.loads(report)["groups"][0]["margins"].values()
    pooled = np.average([c["s0"] for c in classes], weights=[c["prompts"] for c in classes])
    assert pooled == pytest.approx(first["original"], abs=0.02) != first["bundle"]
    assert "jailbroken" not in (tmp_path / "report.html").read_text()
    gated = [*HALTLINE, "audit", *flags, "--no-model", "--policy", "margin", "--min-catch", "1"]
    assert "Gate failed" in llama.run(gated, status=1)
    assert json.loads((tmp_path / "report.json").read_text())["answers"] == answers
