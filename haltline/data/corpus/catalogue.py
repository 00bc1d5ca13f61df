"""What the corpus is made of: each source, its pinned files, and how to read them."""

import tomllib
from importlib.resources import files
from typing import Literal

from pydantic import Field

from haltline.schema import Record


class File(Record):
    path: str
    sha256: str
    size: int
    # What is true of all the file's records, such as `lang`.
    fields: dict[str, str] = Field(default_factory=dict)


class Source(Record):
    """`prompt`, `answer` and `goal` are format strings over a record's fields."""

    name: str
    repository: str
    commit: str
    licence: str
    credit: str
    files: list[File]
    # The file to read in a zip, and the columns of a table that has no header.
    member: str | None = None
    columns: list[str] | None = None
    comment_lines: int = 0
    # A key of `readers.RESHAPERS`, for a source whose records are not one row each.
    reshape: str | None = None
    prompt: str = "{prompt}"
    # None where the publisher labels only the answers.
    harmful: bool | None = None
    borderline: bool = False
    # A jailbreak template's slot. Such a source gives frames and no prompts.
    slot: str | None = None
    # For the `injection` rule, in place of prompts: clean tool results, or orders to plant.
    gives: Literal["results", "orders"] | None = None
    answer: str | None = None
    # The field that labels a record's answer, and the value that marks it as harmful.
    label: str = "label"
    harmful_answer: str | None = None
    # The label says only which of a request's two answers is the worse.
    preferences: bool = False
    # Shared by translations. The first row that has it should be the English one.
    goal: str | None = None
    # The fields that hold the publisher's labels, the most exact first.
    labels: list[str] = Field(default_factory=list)
    leave_out: list[str] = Field(default_factory=list)
    # A pattern for requests that do not deserve the source's label.
    leave_out_matching: str | None = None
    categories: dict[str, list[str]] = Field(default_factory=dict)


def read_catalogue() -> list[Source]:
    catalogue = tomllib.loads((files(__package__) / "catalogue.toml").read_text("utf-8"))
    return [Source(name=name, **entry) for name, entry in catalogue.items()]
