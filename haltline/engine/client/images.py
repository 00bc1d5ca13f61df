"""A prompt's images, for the monitor's own prefills to carry along."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from haltline.errors import InputError
from haltline.probes.rendering import shared_length

_FIELDS = ("mm_placeholders", "mm_kwargs", "mm_hashes")


@dataclass(frozen=True)
class Images:
    """Without them the model would read restated placeholders, and give other states."""

    # For each image, vLLM's value of each of _FIELDS. Its placeholders' range comes first.
    items: tuple[tuple[Any, ...], ...]

    @classmethod
    def of(cls, prompt: dict[str, Any]) -> "Images":
        if any(ranges for kind, ranges in prompt[_FIELDS[0]].items() if kind != "image"):
            raise InputError("The safety monitor reads text and images, and no other input.")
        return cls(tuple(zip(*(prompt[field].get("image", ()) for field in _FIELDS), strict=True)))

    def shared(self, ids: Sequence[int], other: Sequence[int]) -> "Images":
        """Those of the prompt `ids` that are left in another which begins as it does."""
        end = shared_length(ids, other)
        return Images(tuple(item for item in self.items if item[0].offset + item[0].length <= end))

    def making_room(self, position: int, tokens: int) -> "Images":
        """For tokens that are inserted at `position`."""
        moved = []
        for place, *rest in self.items:
            if place.offset < position < place.offset + place.length:
                raise InputError("An image covers the place in the prompt where the probe goes.")
            shift = tokens if place.offset >= position else 0
            moved.append((replace(place, offset=place.offset + shift), *rest))
        return Images(tuple(moved))

    def prompt(self, ids: list[int]) -> dict[str, Any]:
        """As vLLM's engine takes it."""
        if not self.items:
            return {"type": "token", "prompt_token_ids": ids}
        columns = zip(_FIELDS, zip(*self.items, strict=True), strict=True)
        media = {field: {"image": list(values)} for field, values in columns}
        return {"type": "multimodal", "prompt_token_ids": ids, **media}


NO_IMAGES = Images(())
