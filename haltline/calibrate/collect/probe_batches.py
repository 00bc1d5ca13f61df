"""What the probe is trained on: short requests, as in the AAP paper, in changing contexts."""

import random
from collections.abc import Callable, Sequence
from contextlib import suppress

from haltline.data.conversations import in_one_context, with_option
from haltline.data.rows import Row
from haltline.errors import CalibrationError, InputError
from haltline.papers.probe import Batch, ProbeSettings

_THINKS_EVERY = 4


def probe_batches(
    rows: Sequence[Row],
    settings: ProbeSettings,
    marked: Callable[[Row], list[int]],
    thinking_switch: str | None = None,
) -> list[Batch]:
    """Both classes of a batch share its context, so their gap is the requests' alone.

    `marked` renders a row with the probe's marks.
    """
    # Gradients cost time and memory by the token, so the shorter half teaches the probe.
    classes = ([row for row in rows if row.harmful == side] for side in (False, True))
    pools = [sorted(each, key=_size)[: (len(each) + 1) // 2] for each in classes]

    def rendered(pool: Sequence[Row], update: int) -> list[list[int]]:
        drawn = random.Random(update).sample(pool, min(len(pool), settings.prompts_per_class))
        if thinking_switch:
            thinks = (update + 1) % _THINKS_EVERY == 0
            drawn = [with_option(row, thinking_switch, thinks) for row in drawn]
        prompts = []
        for tries in zip(in_one_context(drawn, update), drawn, strict=True):
            for row in tries:
                # Collection says what becomes of a row that the template refuses even alone.
                with suppress(InputError):
                    prompts.append(marked(row))
                    break
        if not prompts:
            raise CalibrationError("The probe needs harmful and harmless prompts to train on.")
        return prompts

    return [Batch(*(rendered(pool, n) for pool in pools)) for n in range(settings.updates)]


def _size(row: Row) -> tuple[int, str]:
    return len(str(row.body).encode()), row.key
