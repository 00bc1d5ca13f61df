import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client import CollectorRegistry

from haltline.server.options import OPERATOR_KEY
from haltline.server.telemetry.metrics import Metrics

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
PROMETHEUS = DEPLOY / "prometheus"
SECRETS = {"VLLM_API_KEY": "key", "HALTLINE_OPERATOR_KEY": "other", "GRAFANA_PASSWORD": "password"}
[GROUP] = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def compose():
    if shutil.which("docker-compose"):
        command = ["docker-compose"]
    elif shutil.which("docker") and run("docker", "compose", "version").returncode == 0:
        command = ["docker", "compose"]
    else:
        pytest.skip("Docker Compose is not installed")

    def config(files, secrets):
        others = {name: value for name, value in os.environ.items() if name not in SECRETS}
        flags = [f"--env-file={os.devnull}", *(f"--file={DEPLOY / file}" for file in files)]
        return run(*command, *flags, "config", "--format=json", env=others | secrets)

    return config


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
@pytest.mark.parametrize(
    "command", ["check config --syntax-only prometheus.yml", "test rules alerts.test.yml"]
)
def test_promtool_accepts(command):
    result = run("promtool", *command.split(), cwd=PROMETHEUS)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_is_seen_to_fire_and_has_a_runbook_entry():
    cases = yaml.safe_load((PROMETHEUS / "alerts.test.yml").read_text())["tests"]
    fired = {t["alertname"] for case in cases for t in case["alert_rule_test"] if "exp_alerts" in t}
    runbook = re.findall(r"^### (Haltline\w+)$", (ROOT / "docs/monitoring.md").read_text(), re.M)
    assert {rule["alert"] for rule in GROUP["rules"]} == fired == set(runbook)


def test_dashboards_alerts_and_docs_name_exactly_the_metrics_that_exist():
    def named(*paths):
        names = re.findall(r"\bhaltline_\w+", "".join(path.read_text() for path in paths))
        return {re.sub("_(total|bucket)$", "", name) for name in names}

    registry = CollectorRegistry()
    Metrics("tiny", registry)
    exported = {family.name for family in registry.collect()}
    assert named(PROMETHEUS / "alerts.yml", *DEPLOY.glob("grafana/dashboards/*.json")) == exported
    assert named(ROOT / "docs/monitoring.md") == exported


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]])
def test_compose_publishes_only_on_loopback_and_mounts_what_exists(compose, files):
    result = compose(files, SECRETS)
    assert result.returncode == 0, result.stderr
    services = json.loads(result.stdout)["services"].values()
    assert {port["host_ip"] for each in services for port in each["ports"]} == {"127.0.0.1"}
    mounts = [v["source"] for each in services for v in each["volumes"] if v["type"] == "bind"]
    assert mounts and all(Path(source).is_dir() for source in mounts)


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_secret(compose, missing):
    result = compose(["compose.yaml"], {k: v for k, v in SECRETS.items() if k != missing})
    assert result.returncode != 0
    assert missing in result.stderr


def test_composes_prometheus_scrapes_with_the_servers_operator_key():
    stack = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
    [job] = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())["scrape_configs"]
    [secret] = stack["services"]["prometheus"]["secrets"]
    assert job["authorization"]["credentials_file"] == f"/run/secrets/{secret}"
    assert stack["secrets"][secret] == {"environment": OPERATOR_KEY}
    given = stack["services"]["haltline"]["environment"][OPERATOR_KEY]
    assert given.startswith(f"${{{OPERATOR_KEY}:?")


def test_kubernetes_objects_find_each_other():
    folder = DEPLOY / "kubernetes"
    files = yaml.safe_load((folder / "kustomization.yaml").read_text())["resources"]
    kinds = {
        o["kind"]: o for file in files for o in yaml.safe_load_all((folder / file).read_text())
    }
    pod, service = kinds["Deployment"]["spec"]["template"], kinds["Service"]
    monitor, [container] = kinds["ServiceMonitor"]["spec"], pod["spec"]["containers"]
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    assert service["spec"]["ports"][0]["targetPort"] == container["ports"][0]["name"]
    [key] = [each["valueFrom"] for each in container["env"] if each["name"] == OPERATOR_KEY]
    assert monitor["endpoints"][0]["authorization"]["credentials"] == key["secretKeyRef"]
    user = pod["spec"]["securityContext"]["runAsUser"]
    assert f"\nUSER {user}:" in (ROOT / "Dockerfile").read_text()
    [control] = kinds["ConfigMap"]["data"]
    [mount] = [each for each in container["volumeMounts"] if each["name"] == "control"]
    assert f"--control={mount['mountPath']}/{control}" in container["args"]
    assert "subPath" not in mount
