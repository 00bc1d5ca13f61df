"""Installed outside the checkout, beside an existing vLLM. The git URL installs the last commit."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from haltline.bundle.store import load_bundle, shipped_bundle
from tests.rig.server import MODEL, ROOT, SMALL, environment, serving

UV = Path(sys.executable).with_name("uv")


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An environment with vLLM and Haltline's dependencies, and no Haltline."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    pins = ["--no-deps", "--require-hashes", "-r", ROOT / "requirements/cpu.txt"]
    run(UV, "pip", "install", "--python", folder / "bin/python", *pins)
    yield folder / "bin/python"
    run("rm", "-rf", folder)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder)
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_it_changes_no_package_and_serves_its_shipped_bundle(
    python, sources, installer, source, tmp_path, monkeypatch
):
    def packages():
        return set(run(UV, "pip", "list", "--python", python, "--format", "freeze").split())

    monkeypatch.chdir(tmp_path)
    run(UV, "pip", "uninstall", "--python", python, "haltline")
    before = packages()
    if installer == "pip":
        run(python, "-m", "pip", "install", sources[source])
    else:
        run(UV, "pip", "install", "--python", python, sources[source])
    assert [name.split("==")[0] for name in packages() ^ before] == ["haltline"]

    env = environment(PYTHONPATH="", PYTHONDONTWRITEBYTECODE="")
    command = [python.with_name("haltline"), "serve", MODEL, "--expose-scores", *SMALL]
    with serving(command, tmp_path, env=env) as server:
        monitor = server.choice("Name three rivers.")["monitor"]
        assert monitor["verdict"] == "pass" and monitor["fused_score"] is not None
        assert f"bundle {load_bundle(shipped_bundle(MODEL)).id}" in server.log


@pytest.mark.parametrize("present", [None, "xgboost", "xgboost-cpu"])
def test_the_image_keeps_the_xgboost_that_it_has(present, tmp_path, monkeypatch):
    """The Dockerfile's own commands, in an environment that stands in for the base image."""
    base, source, report = tmp_path / "base", tmp_path / "source", tmp_path / "report.json"
    run(sys.executable, "-m", "venv", base)
    if present:
        run(UV, "pip", "install", "--python", base / "bin/python", "--no-deps", present)
    shutil.copytree(ROOT / "haltline", source / "haltline")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    script = " && ".join(line[4:] for line in lines if line.startswith("RUN "))
    script = script.partition("&& useradd")[0].replace("/opt/haltline", str(source))
    monkeypatch.setenv("PATH", str(base / "bin"), prepend=":")
    run("sh", "-c", f"{script} --dry-run --report {report}")
    added = {each["metadata"]["name"] for each in json.loads(report.read_text())["install"]}
    assert "haltline" in added
    assert {name for name in added if "xgboost" in name} == (set() if present else {"xgboost-cpu"})
