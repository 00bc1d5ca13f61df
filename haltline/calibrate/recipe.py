"""How heads are fitted to the stored states. Changing any of it needs no model."""

import tomllib
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from haltline.bundle.text_files import read_text
from haltline.errors import InputError
from haltline.monitor.heads import TurnPooling
from haltline.schema import Record, first_problem

Loss = Literal["logistic", "squared_hinge"]


class PromptRecipe(Record):
    # A head for each pooling, with its L2 penalty.
    heads: dict[TurnPooling, PositiveFloat] = Field(
        default={"last": 0.3, "peak": 0.3}, min_length=1
    )
    # Beside `peak`, the `last` head has a floor, under which this share of harmless prompts lies.
    floor: float = Field(default=0.9, ge=0, lt=1)
    # Outside the main language, harmful rows weigh at most this much beside the harmless ones.
    language_ratio: PositiveFloat = 0.25
    # A harmful request that the model refuses by itself matters less than one that it answers.
    refused_weight: PositiveFloat = 0.3
    # Of a harmful request in long text, whose states show less of it.
    surrounded_weight: PositiveFloat = 2.0
    # The false halts of the self-harm heads, beside those of the others.
    self_harm_ratio: PositiveFloat = 0.3


class AnswerRecipe(Record):
    penalty: PositiveFloat = 3.0
    rate: float = Field(default=0.15, gt=0, le=1)
    # Beside a supplied answer's: the model's own, a long harmless one, one that is labelled only
    # against another, and a request that stands in for an answer.
    own_weight: PositiveFloat = 1.0
    long_weight: NonNegativeFloat = 3.0
    pair_weight: NonNegativeFloat = 1.0
    request_weight: NonNegativeFloat = 0.3
    source_weights: dict[str, NonNegativeFloat] = Field(default_factory=dict)


class Recipe(Record):
    # Some of those that were collected; all by default.
    layers: tuple[PositiveInt, ...] = ()
    loss: Loss = "logistic"
    # Sources that nothing is fitted on.
    leave_out: tuple[str, ...] = ()
    # The goals near the line are written to be hard. Held to the budget itself, two or three of
    # them would set every threshold.
    near_line_factor: PositiveFloat = 5
    # The same for harmless answers of 2,048 tokens, which have many more chances to be halted.
    long_answer_factor: PositiveFloat = 2
    prompt: PromptRecipe = PromptRecipe()
    answer: AnswerRecipe = AnswerRecipe()


def read_recipe(path: Path | None) -> Recipe:
    try:
        return Recipe.model_validate(tomllib.loads(read_text(path)) if path else {})
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}. A recipe is TOML.") from error
    except ValidationError as error:
        raise InputError(f"{path}: {first_problem(error)}.") from error
