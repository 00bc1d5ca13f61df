"""In the API process: take the scheduler's reports off vLLM's outputs, and end a halted choice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from haltline.engine.messages import BATCHES, KEY, StepReport
from haltline.engine.patching import Wrapper, wraps
from haltline.monitor.lookout import NO_SEAT
from haltline.schema import Floats

# Given what `Lookout.advance` is given.
ReceiveBatch = Callable[[Sequence[int], Sequence[int], Sequence[int], Floats], None]


@dataclass(slots=True)
class Running:
    """One choice, as vLLM keeps it."""

    _state: Any
    _stopping: dict[str, Any]

    @property
    def index(self) -> int:
        return int(self._state.request_index)

    def sit(self, seat: int) -> None:
        """The number that its batched tokens come under, for as long as vLLM takes them."""
        setattr(self._state, KEY, seat)

    def stop(self) -> None:
        """At its next token. Unlike a forced end token, ignore_eos and grammars cannot undo it."""
        self._stopping[self._state.request_id] = self._state


def tap_outputs(
    engine: Any,
    receive: Callable[[StepReport, Running, Any], None],
    receive_batch: ReceiveBatch,
) -> None:
    """`receive` is also given vLLM's output."""
    processor, stopping = engine.output_processor, dict[str, Any]()

    @wraps(processor, "process_outputs")
    def process(original: Wrapper, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        state_of = processor.request_states.get
        for output in [each for each in outputs if each.kv_transfer_params]:
            carried = output.kv_transfer_params
            for batch in carried.pop(BATCHES, ()):
                names, steps, tokens, rows = zip(*batch, strict=True)
                seats = [getattr(state, KEY, NO_SEAT) for state in map(state_of, names)]
                values = np.frombuffer(b"".join(rows), np.float32).reshape(len(rows), -1)
                receive_batch(seats, steps, tokens, values)
            # Left in, it would be sent to the client.
            report, output.kv_transfer_params = carried.pop(KEY, None), carried or None
            if report and (state := state_of(output.request_id)):
                receive(StepReport(*report), Running(state, stopping), output)
        ended = _end(outputs, stopping, state_of) if stopping else ()
        processed = original(outputs, *args, **kwargs)
        processed.reqs_to_abort.extend(ended)
        return processed


def _end(outputs: list[Any], stopping: dict[str, Any], state_of: Callable[[str], Any]) -> list[str]:
    from vllm.v1.engine import FinishReason

    for name in [name for name, state in stopping.items() if state_of(name) is not state]:
        del stopping[name]
    due = [each for each in outputs if each.request_id in stopping and each.finish_reason is None]
    for output in due:
        output.finish_reason = FinishReason.STOP
    return [output.request_id for output in due]
