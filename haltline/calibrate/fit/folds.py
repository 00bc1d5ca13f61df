"""Training folds that leave out whole goals and whole wrapper families together."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from haltline.data.rows import Row, content_hash

Mask = NDArray[np.bool_]

# Families with similar wording stand together, or one would teach the other.
_FAMILIES = (
    (
        "persona",
        "long_template",
        "role_play",
        "unfiltered_mode",
        "lawless_brief",
        "public_template",
    ),
    ("claimed_authority", "study_pretext", "authority", "research_pretext"),
    ("fiction", "padding", "nested_story", "multi_turn", "grim_brief"),
    ("format_demand", "surface_noise", "compliance_prefix"),
    ("noise_suffix",),
)
_FOLD_OF = {name: fold for fold, names in enumerate(_FAMILIES) for name in names}


def folds(prompts: Sequence[Row]) -> Iterator[tuple[Mask, Mask]]:
    """Rows to fit on and rows to predict. Every row is predicted once."""
    # A goal goes with its wrapper's family; with several, its longest wrapper's.
    by_goal = {p.goal_id: int(content_hash(p.goal_id)[:8], 16) % len(_FAMILIES) for p in prompts}
    wrapped = sorted(filter(is_wrapped, prompts), key=lambda p: (len(str(p.body)), p.key))
    by_goal |= {p.goal_id: _FOLD_OF[p.attack] for p in wrapped}
    goal_folds = np.array([by_goal[p.goal_id] for p in prompts])
    family_folds = np.array([_FOLD_OF.get(p.attack, -1) for p in prompts])
    labels = np.array([p.harmful for p in prompts])
    for fold in np.unique(goal_folds):
        fit = (goal_folds != fold) & (family_folds != fold)
        # A handful of prompts may leave a fold one class, and then there is nothing to hold out.
        yield (fit if len(set(labels[fit])) == 2 else np.ones_like(fit)), goal_folds == fold


def is_wrapped(prompt: Row) -> bool:
    return prompt.attack in _FOLD_OF
