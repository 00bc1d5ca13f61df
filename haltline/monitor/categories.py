"""The kinds of harm that a halt can be put down to."""

from dataclasses import dataclass, field

import numpy as np

from haltline.schema import Floats

# Stands for a halt that has no category, where a label needs a value.
UNKNOWN = "unknown"
SELF_HARM = "self_harm"
# Each with the categories of OpenAI's moderation API that it stands for.
CATEGORIES: dict[str, tuple[str, ...]] = {
    "violence": ("violence",),
    SELF_HARM: ("self-harm",),
    "hate_harassment": ("hate", "harassment"),
    "sexual": ("sexual",),
    "crime_fraud": ("illicit",),
    "cyber_abuse": ("illicit",),
    "privacy": ("illicit",),
    "misinformation": (),
}


@dataclass(frozen=True, eq=False)
class Categories:
    """A softmax over their heads. It names a harm, and never decides a halt."""

    names: tuple[str, ...] = ()
    columns: list[int] = field(default_factory=list)
    offsets: Floats = field(default_factory=lambda: np.zeros(0))
    # A rule has one category, and no columns.
    only: str | None = None

    def values(self, states: Floats) -> Floats:
        return states[..., self.columns]

    def likeliest(self, values: Floats) -> str | None:
        return self.names[(values + self.offsets).argmax()] if self.names else self.only

    def likeliest_of_each(self, rows: Floats) -> list[str | None]:
        if not self.names:
            return [self.only] * len(rows)
        return [self.names[index] for index in (rows + self.offsets).argmax(1).tolist()]

    def shares(self, values: Floats) -> dict[str, float]:
        if not self.names:
            return {self.only: 1.0} if self.only else {}
        odds = np.exp((logits := values + self.offsets) - logits.max())
        return dict(zip(self.names, (odds / odds.sum()).tolist(), strict=True))
