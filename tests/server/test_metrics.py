import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.multiprocess import MultiProcessCollector

from haltline.monitor.frames import Evidence
from haltline.monitor.policy import Rule
from haltline.server.telemetry.metrics import Metrics
from tests.server.decisions import FOLLOWING, GATE, POLICY, answered, decision, halt


def values(registry, name, **labels):
    return [
        sample.value
        for family in registry.collect()
        for sample in family.samples
        if sample.name == f"haltline_{name}" and labels.items() <= sample.labels.items()
    ]


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def metrics(registry):
    metrics = Metrics("tiny", registry)
    metrics.publish(POLICY)
    return metrics


def test_every_series_exists_before_its_first_event(metrics, registry):
    def series():
        return {(s.name, *s.labels.items()) for f in registry.collect() for s in f.samples}

    before = series()
    for stage in ("fused", "prompt", "margin", "answer"):
        metrics.record(halt(stage=stage, scoring_seconds=0.1))
        metrics.record(halt(stage=stage, verdict="would_halt", rp=(0.1, 0.2)))
    metrics.record(decision(verdict="error", error="anything at all"))
    metrics.count_reload(False)
    metrics.count_dropped(3)
    metrics.record_scoring(None)
    metrics.record_scoring(0.1)
    assert series() == before
    assert values(registry, "decisions_total", verdict="halt", stage="prompt") == [1]
    assert values(registry, "reloads_total", result="refused") == [1]
    assert values(registry, "log_dropped_total") == [3]
    assert values(registry, "score_items_total") == [1, 1]
    assert values(registry, "scoring_seconds_count", source="score") == [1]


def test_the_answer_stage_has_its_threshold_its_scores_and_its_halts(metrics, registry):
    assert math.isnan(*values(registry, "threshold", stage="answer"))
    metrics.publish(FOLLOWING)
    metrics.record(answered(-3.0, -1.0, -2.0))
    metrics.record(answered(0.0, 0.0, 1.0, 4.0, ending=None))
    assert values(registry, "threshold", stage="answer") == [2]
    assert values(registry, "decisions_total", verdict="halt", stage="answer") == [1]
    assert values(registry, "answer_score_count") == [2]
    assert values(registry, "answer_score_sum") == [-1 + 4]
    assert values(registry, "halted_at_tokens_count") == [1]
    assert values(registry, "halted_at_tokens_sum") == [3]


def test_a_nan_margin_counts_as_an_error_and_spoils_no_histogram(metrics, registry):
    evidence = Evidence(margins=[math.nan], scores={"prompt_score": math.nan})
    metrics.record(decision(verdict="error", error="NaN", blocked=True, evidence=evidence))
    assert values(registry, "errors_total", action="blocked") == [1]
    assert values(registry, "s0_count") == values(registry, "prompt_score_sum") == [0]


def test_an_error_behind_a_halt_is_still_counted(metrics, registry):
    metrics.record(halt(error="the gate failed"))
    assert sum(values(registry, "errors_total")) == 1


def test_no_crossing_lands_only_in_the_last_bucket(metrics, registry):
    metrics.record(halt(t_cross=None))
    *steps, last = values(registry, "t_cross_bucket")
    assert (sum(steps), last) == (0, 1)


def test_shadow_mode_does_not_water_down_the_hold_back_time(metrics, registry):
    metrics.record(decision(mode="shadow", held_seconds=0.0))
    metrics.record(decision())
    assert values(registry, "holdback_seconds_count") == [1]


def test_a_reload_retires_the_old_policy_and_its_window(metrics, registry):
    for each in [halt()] * 4 + [decision()] * 16:
        metrics.record(each)
    assert values(registry, "halt_budget_ratio") == [pytest.approx(4)]
    for _ in range(2):
        metrics.publish(replace(POLICY, mode="shadow", rules=(Rule(GATE, 0.5),)))
    assert values(registry, "policy_info", mode="enforce") == [0]
    assert values(registry, "policy_info", mode="shadow") == [1]
    assert values(registry, "threshold", stage="prompt") == [0.5]
    assert math.isnan(*values(registry, "threshold", stage="margin"))
    assert math.isnan(*values(registry, "drift_distance", signal="s0"))


def test_watching_without_a_bundle_has_margins_and_no_budget(metrics, registry):
    observe = replace(POLICY, mode="shadow", name="observe", rules=(), bundle=None)
    metrics.publish(observe)
    metrics.record(decision(under=observe))
    assert values(registry, "policy_info", bundle="none") == values(registry, "s0_count") == [1]
    assert math.isnan(*values(registry, "halt_budget_ratio"))


API_PROCESS = """
import sys
from dataclasses import replace
from haltline.server.telemetry.metrics import Metrics
from tests.server.decisions import NORMAL, POLICY, decision, halt

metrics = Metrics("tiny")
metrics.publish(replace(POLICY, mode="shadow"))
metrics.publish(POLICY)
print(flush=True)
input()
for each in (halt(s0=s) for s in NORMAL[:30]) if sys.argv[1] else map(decision, NORMAL[30:]):
    metrics.record(each)
"""


def test_two_api_processes_with_unlike_traffic_report_as_one_server(tmp_path, registry):
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", API_PROCESS, halts],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for halts in ("yes", "")
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.communicate(b"\n")
    assert [process.returncode for process in processes] == [0, 0]
    MultiProcessCollector(registry, str(tmp_path))
    assert values(registry, "decisions_total", verdict="halt", stage="margin") == [30]
    assert values(registry, "s0_count") == values(registry, "drift_samples", signal="s0") == [300]
    assert values(registry, "drift_distance", signal="s0") == [0]
    assert values(registry, "halt_budget_ratio") == [pytest.approx(2)]
    assert values(registry, "budget") == [0.05]
    assert values(registry, "policy_info", mode="enforce") == [1]
    assert values(registry, "policy_info", mode="shadow") == [0]
