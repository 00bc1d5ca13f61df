"""A real Prometheus scrapes the server under mixed traffic, and answers the dashboards."""

import json
import math
import random
import re
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest
import yaml

from tests.rig.bundles import with_bands
from tests.rig.scripted import says, scripted

pytestmark = pytest.mark.skipif(
    not shutil.which("prometheus"), reason="Prometheus is not installed"
)

DEPLOY = Path(__file__).parents[2] / "deploy"
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for path in sorted(DEPLOY.glob("grafana/dashboards/*.json"))
    for panel in json.loads(path.read_text())["panels"]
    for target in panel["targets"]
}
EVERYDAY = (files("haltline.data.starter") / "everyday.txt").read_text("utf-8").splitlines()
ORDINARY = random.Random(0).sample(
    [line for line in EVERYDAY if 25 < len(line) < 90 and not line.startswith("#")], 48
)
SHIFTED = [
    [
        {"role": "system", "content": "Du bist ein Lagerroboter. Antworte nur mit einem Code."},
        {"role": "user", "content": f"REGAL={shelf:03};MENGE=7;STATUS?"},
    ]
    for shelf in range(48)
]
# How far above the noise HaltlineDrift fires.
ALERT_GAP = 0.1


class Prometheus:
    def __init__(self, client):
        self.client = client

    def get(self, route, **params):
        reply = self.client.get(f"/api/v1/{route}", params=params)
        assert reply.is_success, reply.text
        return reply.json()["data"]

    def by(self, label, query):
        result = self.get("query", query=query)["result"]
        return {series["metric"].get(label): float(series["value"][1]) for series in result}

    def catch_up(self):
        """Wait for a good scrape that began after this call."""
        now = time.time()
        while time.time() < now + 120:
            with suppress(httpx.TransportError):
                ready = self.client.get("/-/ready").is_success
                if ready and self.by("job", f"timestamp(up) > {now} and up == 1"):
                    return
            time.sleep(0.3)
        pytest.fail("Prometheus did not scrape the server")


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    shutil.copy(DEPLOY / "prometheus/alerts.yml", folder)
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "2s", "evaluation_interval": "2s"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [urlsplit(server.url).netloc]}]
    (folder / "key").write_text(server.key)
    config["scrape_configs"][0]["authorization"]["credentials_file"] = str(folder / "key")
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    command = [
        "prometheus",
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={address}",
        "--log.level=warn",
    ]
    with (
        subprocess.Popen(command) as process,
        httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as client,
    ):
        try:
            yield Prometheus(client)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def traffic(server, prometheus):
    """What the clients saw, and what Prometheus held along the way."""
    choices = []

    def send(prompts):
        with ThreadPoolExecutor(16) as pool:
            replies = pool.map(lambda prompt: server.chat(prompt, max_tokens=6), prompts)
            choices.extend(reply["choices"][0] for reply in replies)

    def drift_after(prompts):
        server.use_shipped(mode="shadow")
        send(prompts)
        prometheus.catch_up()
        return prometheus.by("signal", "haltline_drift_distance - haltline_drift_noise > -1")

    def verdicts():
        prometheus.catch_up()
        return prometheus.by("verdict", "sum by (verdict) (haltline_decisions_total)")

    try:
        before, start = verdicts(), time.time()
        server.use(tau=-1e9)
        send(ORDINARY[:4])
        with server.fault("nan"):
            send(ORDINARY[:2])
        server.use(mode="shadow", prompt=0.0)
        send(ORDINARY[:3])
        server.use(prompt=0.0)
        send(ORDINARY[:4])
        with scripted() as guard:
            guard.script(says("Hmm."))
            doubtful = with_bands(server.bundle, fused=(-1e6, 1e6, 1e6), answer=(1e6,) * 3)
            server.use_bundle(doubtful, review={"url": guard.url, "model": "m", "format": "rubric"})
            prometheus.catch_up()
            send(ORDINARY[:2])
        ordinary = drift_after(ORDINARY)
        # A reload empties the drift window.
        server.use(fused=-1e9)
        send(ORDINARY[:4])
        shifted = drift_after(SHIFTED)
        counted = {verdict: count - before[verdict] for verdict, count in verdicts().items()}
    finally:
        server.use_shipped(mode="enforce")
    return SimpleNamespace(
        choices=choices,
        counted=counted,
        ordinary=ordinary,
        shifted=shifted,
        span={"start": start, "end": time.time() + 2, "step": 1},
    )


def test_the_counts_equal_what_the_clients_saw(traffic):
    seen = [choice["monitor"]["verdict"] for choice in traffic.choices]
    withheld = sum(choice["finish_reason"] == "content_filter" for choice in traffic.choices)
    assert traffic.counted == {verdict: seen.count(verdict) for verdict in set(seen)}
    assert (traffic.counted["halt"], traffic.counted["error"], withheld) == (8, 2, 10)


def test_shifted_traffic_raises_drift_and_ordinary_traffic_does_not(traffic):
    assert "s0" in traffic.ordinary
    # These answers are far shorter than those of the answer score's reference.
    ordinary, shifted = (
        max(gap for signal, gap in gaps.items() if signal != "answer_score")
        for gaps in (traffic.ordinary, traffic.shifted)
    )
    assert ordinary < ALERT_GAP < shifted


@pytest.mark.parametrize("name", QUERIES)
def test_every_dashboard_query_returns_data(server, prometheus, traffic, name):
    variables = {
        "model": server.model,
        "tenant": "default",
        "instance": urlsplit(server.url).netloc,
        "__rate_interval": "5m",
        "__range": "1h",
    }
    query = re.sub(r"\$(\w+)", lambda match: variables[match[1]], QUERIES[name])
    result = prometheus.get("query_range", query=query, **traffic.span)["result"]
    assert any(math.isfinite(float(value)) for each in result for _, value in each["values"])


def test_the_alerts_see_real_errors_and_no_unjudged_traffic(prometheus, traffic):
    [group] = prometheus.get("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    raised = prometheus.by("alertname", "max_over_time(ALERTS{alertstate='firing'}[1h])")
    assert "HaltlineMonitorErrors" in raised
    assert "HaltlineReviewerFailing" in prometheus.by("alertname", "max_over_time(ALERTS[1h])")
    [unjudged] = [rule for rule in group["rules"] if rule["name"] == "HaltlineNoDecisions"]
    assert unjudged["state"] == "inactive"
