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
[GROUP] = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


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


def test_the_gpu_images_have_the_vllm_that_is_pinned():
    [version] = re.findall(r"^vllm==(\S+)", (ROOT / "requirements/cuda.txt").read_text(), re.M)
    for path in (ROOT / "Dockerfile", DEPLOY / "compose.gpu.yaml"):
        assert re.search(rf"vllm/vllm-openai:\S*v{re.escape(version)}", path.read_text())
