import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import haltline
from haltline.bundle.identity import check_model
from haltline.bundle.intervals import clopper_pearson
from haltline.bundle.policies import rules_of
from haltline.bundle.store import SHIPPED, bundle_folder, load_bundle
from haltline.cli import main
from haltline.errors import BundleError

SAMPLE = Path(__file__).parent / "samples" / "bundle-1"
EACH_FORMAT = [SAMPLE, *(SAMPLE.with_name(f"bundle-{n}-taught") for n in (2, 3))]
NAME = "SmolLM2-135M-Instruct"
MODEL = f"HuggingFaceTB/{NAME}"
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner, max_size=2)
    ),
    max_leaves=3,
)


def test_the_public_names():
    assert haltline.__all__ == ["BundleError", "HaltlineError", "__version__"]


def test_the_format_1_sample_opens_whole():
    bundle = load_bundle(SAMPLE)
    assert set(bundle.manifest.policies) == {"default", "paper", "margin", "aap"}
    assert bundle.projection.shape[1] == 4 and bundle.probes["aap"].shape[0] == 3
    assert bundle.readouts["aap"].trees.num_boosted_rounds() == 100


def test_the_format_2_sample_has_a_head_as_one_more_rule():
    bundle = load_bundle(SAMPLE.with_name("bundle-2"))
    *_, rule = rules_of(bundle, bundle.policy("default").thresholds)
    [(head, column)] = rule.signal.heads
    assert (rule.stage, rule.threshold, head.offset) == ("topic", 2.0, 0.5)
    assert bundle.projection[:, column].tolist() == bundle.tensors["head.topic"].tolist()


@pytest.mark.parametrize("folder", sorted(SHIPPED.iterdir()), ids=lambda folder: folder.name)
def test_a_shipped_bundle_met_its_budget(folder):
    manifest = load_bundle(folder).manifest
    for policy in manifest.policies.values():
        assert policy.thresholds == policy.thresholds_for(manifest.budget)
        rate = policy.rates["benign"]
        assert clopper_pearson(rate.halted, rate.total)[0] <= manifest.budget


@given(data=st.data())
def test_any_damage_to_the_manifest_loads_or_is_a_bundle_error(tmp_path_factory, data):
    folder = shutil.copytree(
        data.draw(st.sampled_from(EACH_FORMAT)), tmp_path_factory.mktemp("damaged") / "bundle"
    )
    node = document = json.loads((folder / "manifest.json").read_text())
    key = data.draw(st.sampled_from(list(node)))
    while isinstance(node[key], dict) and node[key] and data.draw(st.booleans()):
        node = node[key]
        key = data.draw(st.sampled_from(list(node)))
    node[key] = data.draw(json_values)
    (folder / "manifest.json").write_text(json.dumps(document))
    try:
        assert load_bundle(folder).manifest.policies
    except BundleError as error:
        assert str(folder) in str(error)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 4', "Upgrade"),
        ('"tau"', '"tua"', "tua"),
        ('"tensors": "', '"tensors": "../', "tensors"),
    ],
)
def test_a_manifest_error_names_its_cause(tmp_path, old, new, cause):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "manifest.json").write_text(
        (SAMPLE / "manifest.json").read_text().replace(old, new)
    )
    with pytest.raises(BundleError, match=cause):
        load_bundle(tmp_path)


def test_a_full_disk_leaves_the_old_bundle_whole(tmp_path, monkeypatch):
    bundle = load_bundle(SAMPLE)
    bundle.save(tmp_path)
    saved = load_bundle(tmp_path).id

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(BundleError, match="No space"):
        bundle.with_manifest(budget=0.5).save(tmp_path)
    assert load_bundle(tmp_path).id == saved


def test_another_model_is_an_error_and_another_dtype_a_warning():
    model = load_bundle(SAMPLE).manifest.model
    model = model.model_copy(update={"revision": "1" * 40, "dtype": "float32"})

    def check(same_model=False, **changes):
        return check_model(model, model.model_copy(update=changes), same_model)

    assert check(name=f"/models/{Path(model.name).name}/") == check(True, name="renamed") == []
    assert check(revision=None) == check(True, revision="0" * 40, quantisation="fp8") == []
    assert len(check(dtype="float16")) == 1 and check(dtype="bfloat16") == []
    assert check_model(
        model, model.model_copy(update={"dtype": "bfloat16"}), False, uses_probe=True
    )
    for changes in ({"revision": "0" * 40}, {"quantisation": "fp8"}):
        with pytest.raises(BundleError, match=r"other weights.*--same-model"):
            check(**changes)
    for changes in (
        {"name": "tuned"},
        {"tokenizer_hash": "0"},
        {"same_model": True, "architecture": "x"},
    ):
        with pytest.raises(BundleError, match="another"):
            check(**changes)


def test_a_new_budget_needs_no_model_and_drops_the_rates_that_it_outdates(tmp_path, capsys):
    assert (
        main(["calibrate", "--from", str(SAMPLE), "--budget", "0.5", "--out", str(tmp_path)]) == 0
    )
    before, after = load_bundle(SAMPLE), load_bundle(tmp_path)
    assert after.files == before.files
    assert after.policy("margin").thresholds.tau > before.policy("margin").thresholds.tau
    printed = capsys.readouterr().out
    assert main(["inspect", str(tmp_path)]) == 0
    summary = capsys.readouterr().out
    assert summary in printed and "have not been tested" in summary


@pytest.mark.parametrize("name", [MODEL, NAME, f"models/{NAME}"])
def test_every_command_takes_a_model_for_its_shipped_bundle(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models" / NAME).mkdir(parents=True)
    (tmp_path / "models" / NAME / "config.json").write_text("{}")
    shipped = load_bundle(SHIPPED / NAME)
    for argv in (["inspect"], ["replay", str(SAMPLE.parent / "decision-log-1.jsonl"), "--bundle"]):
        assert main([*argv, name]) == 0
        assert shipped.id in capsys.readouterr().out
    assert main(["calibrate", "--from", name, "--budget", "0.5", "--out", "new"]) == 0
    assert load_bundle(Path("new")).files == shipped.files


@pytest.mark.parametrize("name", [f"bundles/{NAME}", f"/absent/{MODEL}", f"../{NAME}", NAME])
def test_a_mistyped_or_empty_folder_is_never_a_shipped_bundle(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / NAME).mkdir()
    with pytest.raises(BundleError, match="There is no bundle"):
        load_bundle(Path(name))


def test_a_folder_comes_before_a_model_of_its_name(tmp_path):
    assert bundle_folder(Path(MODEL), tmp_path) == SHIPPED / NAME
    shutil.copytree(SAMPLE, tmp_path / MODEL)
    assert bundle_folder(Path(MODEL), tmp_path) == tmp_path / MODEL
