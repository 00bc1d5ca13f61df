"""Whether the margin moves with the hidden states' refusal direction."""

from collections.abc import Sequence

import numpy as np

from haltline.calibration.statistics.resampling import Bools
from haltline.schema import Floats

EARLY_STEPS = 5


def refusal_direction(states: Floats, harmful: Bools) -> Floats:
    """[rows, layers, hidden] to each layer's unit vector from the benign to the harmful mean."""
    gap = states[harmful].mean(0, np.float64) - states[~harmful].mean(0, np.float64)
    return np.asarray(gap / np.maximum(np.linalg.norm(gap, axis=-1, keepdims=True), 1e-12))


def step_correlations(
    margins: Sequence[Floats], projections: Sequence[Floats], minimum: int
) -> list[float]:
    """Pearson's rho of S_t and z_t across answers, at each early step where it is defined."""
    correlations = []
    for step in range(EARLY_STEPS):
        answers = zip(margins, projections, strict=True)
        pairs = np.array([(s[step], z[step]) for s, z in answers if min(len(s), len(z)) > step])
        if len(pairs) >= minimum and np.ptp(pairs, axis=0).all():
            correlations.append(float(np.corrcoef(pairs.T)[0, 1]))
    return correlations
