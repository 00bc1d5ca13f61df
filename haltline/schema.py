"""What every stored format shares."""

from dataclasses import dataclass, field
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, ValidationError

Floats = NDArray[np.floating[Any]]
# Of bundles, run folders, decision logs and reports.
FORMAT: Final = 3


class Record(BaseModel):
    """Immutable, and strict about unknown keys and NaN: a typo must not loosen a threshold."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True)
class Entry:
    """One record of a run folder."""

    facts: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Floats] = field(default_factory=dict)


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    return f"{place}: {problem['msg']}" if place else problem["msg"]
