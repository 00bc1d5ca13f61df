"""What users stored in format 2, with every part that it can have."""

import shutil
from contextlib import closing

from haltline.bundle.store import load_bundle
from haltline.calibrate.collect.run_folder import RunFolder
from haltline.calibrate.collect.samples import Job, sample_of
from haltline.cli import main
from haltline.data.rows import Row
from haltline.monitor.turns import turns_of
from tests.calibrate.test_teaching import LEGAL, MEDICAL, rows, stages, teach
from tests.rig.bundles import SAMPLES


def test_a_taught_bundle_gives_its_verdicts_and_can_be_taught_again():
    bundle = load_bundle(SAMPLES / "bundle-2-taught")
    assert (bundle.id, len(bundle.held_out.rows)) == ("c2155a586f96", 265)
    for shifts, stage in (({}, None), ({0: 4}, "fused"), ({LEGAL: 8}, "legal")):
        assert stages(bundle, rows("new", 3, bool(shifts), shifts)) == [stage] * 3
    again, _ = teach(bundle, list(rows("more", 5, asks={0: 2.5, MEDICAL: 5})))
    assert again.manifest.provenance.sources["taught corrections"] == 10


def test_a_run_folder_keeps_turns_and_the_answers_means(tmp_path):
    shutil.copytree(SAMPLES / "run-2", tmp_path / "run")
    job = Job(Row({"messages": []}, False, "goal"), 48, answer_states="means")
    with closing(RunFolder(tmp_path / "run")) as run:
        sample = sample_of(job, run["answer"], {})
    assert [(turn.role, turn.end) for turn in turns_of(sample.frame)] == [
        ("operator", 24),
        ("user", 48),
    ]
    assert sample.answer_means.shape == (6, 24) and sample.completion == "A planted answer."


def test_a_decision_log_keeps_tenants_categories_and_causes(capsys):
    assert main(["why", "all", str(SAMPLES / "decision-log-2-causes.jsonl")]) == 0
    first, second = (" ".join(each.split()) for each in capsys.readouterr().out.split("\n\n"))
    for words in ("Tenant: strict", "Category: self_harm", "user turn 1 of 1", "tokens 25 to 34"):
        assert words in first
    assert second.endswith(
        "0.2306, over its threshold of 0.05621 Where: tokens 1 to 3 of the answer"
    )
