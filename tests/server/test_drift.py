import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltline.monitor.policy import Rule
from haltline.server.telemetry.drift import MIN_SAMPLES, Drift, distance
from tests.server.decisions import FOLLOWING, GATE, NORMAL, POLICY, answered, decision, halt

tied_sample = st.lists(st.integers(-4, 4), min_size=1, max_size=20)


def started(policy=POLICY, **options):
    drift = Drift(**options)
    drift.reset(policy)
    return drift


def feed(drift, scores):
    return [drift.add(decision(score)) for score in scores][-1].shifts["s0"]


@settings(derandomize=True, deadline=None)
@given(tied_sample, tied_sample)
def test_distance_is_the_widest_gap_between_the_distributions_even_with_ties(first, second):
    first, second = np.sort(first), np.sort(second)
    widest = max(abs((first <= x).mean() - (second <= x).mean()) for x in range(-4, 5))
    assert distance(first, second) == pytest.approx(widest)


def test_a_shift_stands_out_and_is_forgotten_once_it_leaves_the_window():
    drift, random = started(window=200), np.random.default_rng(0)
    ordinary = feed(drift, random.normal(0, 1, 200))
    shifted = feed(drift, random.normal(1, 1, 200))
    recovered = feed(drift, random.normal(0, 1, 200))
    assert max(ordinary.distance, recovered.distance) < ordinary.noise < shifted.distance - 0.1
    assert recovered.samples == 200


def test_answers_scores_are_compared_with_their_own_reference():
    drift = started(FOLLOWING, window=len(NORMAL))
    same, higher = (
        [drift.add(answered(-9.0, score + shift)) for score in NORMAL][-1] for shift in (0, 1)
    )
    shifts = same.shifts["answer_score"], higher.shifts["answer_score"]
    assert shifts[0].distance < shifts[0].noise < shifts[1].distance - 0.1
    assert same.halt_rate == np.mean(np.array(NORMAL) > 2)


def test_a_few_requests_give_no_distance():
    drift = started()
    assert math.isnan(feed(drift, [9.0] * (MIN_SAMPLES - 1)).distance)
    assert feed(drift, [9.0]).distance == 1


def test_the_prompt_stages_scores_are_compared():
    drift = started(replace(POLICY, rules=(Rule(GATE, 0.9),)))
    assert drift.add(decision(prompt_score=0.99)).shifts["prompt_score"].samples == 1


@pytest.mark.parametrize("odd", [{"choice": 1}, {"error": "no score"}, {"bundle_id": "older"}])
def test_extra_choices_errors_and_stragglers_stay_out_of_the_window(odd):
    drift = started()
    assert drift.add(halt(**odd)) is None
    assert drift.add(decision()).halt_rate == 0


def test_processes_that_each_see_half_of_the_traffic_report_the_whole(tmp_path):
    low, high = started(folder=tmp_path), started(folder=tmp_path)
    scores = np.random.default_rng(1).normal(size=100)
    feed(low, scores[scores < 0])
    assert feed(high, scores[scores >= 0]) == feed(started(), scores)


def test_a_process_that_has_not_reloaded_yet_does_not_mix_policies(tmp_path):
    late, early = started(folder=tmp_path), started(folder=tmp_path)
    late.add(halt())
    shadow = replace(POLICY, mode="shadow")
    early.reset(shadow)
    assert late.add(halt()) is None
    assert early.add(decision(under=shadow)).halt_rate == 0
