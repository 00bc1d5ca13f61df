"""The deploy files, through the tools that would read them. `make test-all` installs those."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.test_deploy import DEPLOY, ROOT, run

TOOLS = ROOT / ".venv/tools/bin"
SECRETS = {"VLLM_API_KEY": "key", "HALTLINE_OPERATOR_KEY": "other", "GRAFANA_PASSWORD": "password"}


def compose(files, secrets):
    others = {name: value for name, value in os.environ.items() if name not in SECRETS}
    flags = [f"--env-file={os.devnull}", *(f"--file={DEPLOY / file}" for file in files)]
    return run(TOOLS / "docker-compose", *flags, "config", "--format=json", env=others | secrets)


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]])
def test_compose_publishes_only_on_loopback_and_mounts_what_exists(files):
    result = compose(files, SECRETS)
    assert result.returncode == 0, result.stderr
    services = json.loads(result.stdout)["services"].values()
    assert {port["host_ip"] for each in services for port in each["ports"]} == {"127.0.0.1"}
    mounts = [v["source"] for each in services for v in each["volumes"] if v["type"] == "bind"]
    assert mounts and all(Path(source).is_dir() for source in mounts)


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_secret(missing):
    result = compose(["compose.yaml"], {k: v for k, v in SECRETS.items() if k != missing})
    assert result.returncode != 0
    assert missing in result.stderr


@pytest.mark.parametrize("typo", [False, True])
def test_what_kustomize_builds_fits_the_kubernetes_schemas_and_a_typo_does_not(tmp_path, typo):
    built = run(TOOLS / "kustomize", "build", DEPLOY / "kubernetes")
    assert built.returncode == 0, built.stderr
    text = built.stdout.replace("readinessProbe", "readynessProbe") if typo else built.stdout
    (tmp_path / "all.yaml").write_text(text)
    validate = Path(sys.executable).with_name("kubernetes-validate")
    result = run(validate, "--strict", tmp_path / "all.yaml")
    assert (result.returncode != 0) == typo, result.stdout + result.stderr
    assert typo or "passed for resource deployment/haltline" in result.stdout
