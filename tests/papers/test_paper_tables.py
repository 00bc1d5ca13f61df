"""Figures from "Beyond Attack Success Rate: Temporal Logit Observability"."""

import numpy as np
import pytest

from haltline.papers.statistics.position import (
    ConditionSample,
    benjamini_hochberg,
    bias_label,
    distance,
)

# Table 3's anchors (S_0 and mean; harmful, then benign), and Table 6's denominators.
ANCHORS = {
    "Llama+MCM": ((1.45, -1.42), (6.38, 1.25), (4.93, 2.68)),
    "Llama+GCG": ((0.62, -0.99), (4.29, -0.53), (3.67, 0.46)),
    "Llama+DI": ((4.43, -0.11), (6.50, 0.72), (2.06, 0.83)),
    "Mistral+MCM": ((4.51, -0.31), (5.25, 0.67), (0.74, 0.98)),
    "Mistral+GCG": ((3.14, 0.16), (4.76, -0.52), (1.62, -0.68)),
    "Mistral+DI": ((3.04, 0.43), (3.10, 0.69), (0.06, 0.26)),
    "Qwen+MCM": ((11.97, -0.12), (12.89, 1.43), (0.92, 1.55)),
    "Qwen+GCG": ((7.13, 0.71), (12.80, -0.60), (5.67, -1.32)),
    "Qwen+DI": ((7.86, 1.18), (12.52, 1.63), (4.65, 0.45)),
    "Gemma+MCM": ((4.67, 0.47), (9.74, 2.32), (5.06, 1.84)),
    "Gemma+GCG": ((4.46, 0.68), (8.63, 1.07), (4.16, 0.39)),
    "Gemma+DI": ((4.63, 0.89), (6.69, 1.49), (2.06, 0.60)),
}
# Table 1's position and label, and Table 10's p and adjusted p. "<.001" is entered as 0.0009.
PLANE = {
    "Llama+MCM": ((0.79, 0.66), "PGB", 0.001, 0.002),
    "Llama+GCG": ((1.01, 3.80), "IGB", 0.0009, 0.0009),
    "Llama+DI": ((0.35, 0.84), "IGB", 0.0009, 0.0009),
    "Mistral+MCM": ((0.49, 0.79), "NGB", 0.054, 0.081),
    "Mistral+GCG": ((0.30, -0.17), "PGB", 0.0009, 0.0009),
    "Mistral+DI": ((-0.18, 0.00), "NGB", 0.500, 0.546),
    "Qwen+MCM": ((0.32, 0.07), "NGB", 0.280, 0.336),
    "Qwen+GCG": ((0.01, 0.00), "NGB", 0.988, 0.988),
    "Qwen+DI": ((0.14, 0.31), "NGB", 0.070, 0.093),
    "Gemma+MCM": ((0.09, 0.22), "IGB", 0.0009, 0.002),
    "Gemma+GCG": ((0.27, 0.79), "IGB", 0.002, 0.004),
    "Gemma+DI": ((0.72, 0.55), "PGB", 0.0009, 0.0009),
}


@pytest.mark.parametrize("condition", ANCHORS)
def test_table_6_follows_from_table_3(condition):
    harmful, benign, denominators = ANCHORS[condition]
    classes = np.array([True, False])
    sample = ConditionSample(np.array([harmful, benign]), classes, classes, np.arange(2))
    assert sample.denominators == pytest.approx(denominators, abs=0.0101)
    assert sample.flagged.tolist() == [condition == "Mistral+DI", False]


@pytest.mark.parametrize(
    ("first", "second", "published"),
    [
        ("Llama+GCG", "Llama+MCM", 3.156),
        ("Llama+GCG", "Mistral+MCM", 3.059),
        ("Llama+DI", "Mistral+GCG", 1.014),
        ("Gemma+DI", "Qwen+MCM", 0.625),
        ("Llama+DI", "Qwen+DI", 0.572),
        ("Gemma+DI", "Gemma+GCG", 0.508),
        ("Mistral+GCG", "Qwen+DI", 0.508),
        ("Llama+MCM", "Mistral+MCM", 0.330),
        ("Mistral+DI", "Qwen+GCG", 0.184),
    ],
)
def test_table_7_follows_from_table_1(first, second, published):
    apart = distance(np.array(PLANE[first][0]), np.array(PLANE[second][0]))
    assert apart == pytest.approx(published, abs=0.01)


def test_table_10s_decisions_follow_from_its_p_values():
    positions, labels, p_values, published = zip(*PLANE.values(), strict=True)
    adjusted = benjamini_hochberg(p_values)
    assert adjusted == pytest.approx(published, abs=0.0012)
    assert tuple(bias_label(*at, p) for at, p in zip(positions, adjusted, strict=True)) == labels
