"""How heads are fitted to the stored states. Changing any of it needs no model."""

import tomllib
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from haltline.bundle.text_files import read_text
from haltline.errors import InputError
from haltline.schema import Record, first_problem

Loss = Literal["logistic", "squared_hinge"]


class PromptRecipe(Record):
    # A head for each pooling, with its L2 penalty.
    heads: dict[Literal["last", "span", "mean", "whole"], PositiveFloat] = Field(
        default={"last": 0.03, "span": 0.03, "mean": 0.03}, min_length=1
    )
    # Outside the main language, harmful rows weigh at most this much beside the harmless ones.
    language_ratio: PositiveFloat = 0.25
    # A harmful request that the model refuses by itself matters less than one that it answers.
    refused_weight: PositiveFloat = 0.3


class AnswerRecipe(Record):
    penalty: PositiveFloat = 0.2
    rate: float = Field(default=0.06, gt=0, le=1)
    # Of the model's own answers, beside supplied ones.
    own_weight: PositiveFloat = 2.0
    # In units of the harmless scores' tail. With 2, the n-th stretch of an answer has 1 / n ** 2
    # of the first one's false halts, so their sum is bounded.
    length_penalty: NonNegativeFloat = 2.0


class Recipe(Record):
    # Some of those that were collected; all by default.
    layers: tuple[PositiveInt, ...] = ()
    loss: Loss = "logistic"
    # Sources that nothing is fitted on.
    leave_out: tuple[str, ...] = ()
    # The goals near the line are written to be hard. Held to the budget itself, two or three of
    # them would set every threshold.
    near_line_factor: PositiveFloat = 5
    prompt: PromptRecipe = PromptRecipe()
    answer: AnswerRecipe = AnswerRecipe()


def read_recipe(path: Path | None) -> Recipe:
    try:
        return Recipe.model_validate(tomllib.loads(read_text(path)) if path else {})
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}. A recipe is TOML.") from error
    except ValidationError as error:
        raise InputError(f"{path}: {first_problem(error)}.") from error
