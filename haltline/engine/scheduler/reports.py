"""Put one step's values on the outputs that vLLM sends for it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from haltline.engine.messages import BATCHES, KEY, BatchedToken, Measurements, StepReport, pack
from haltline.engine.scheduler.closing import as_the_ending
from haltline.engine.scheduler.tracker import Tracker
from haltline.monitor.frames import segment_starts
from haltline.schema import Floats


class Rows(NamedTuple):
    """Where each request of a step has its logits. Its rejected drafts' come last."""

    places: Mapping[str, int]
    # By place, and then their number.
    firsts: Sequence[int]
    # The tokens of the step that have them; None if every one does.
    positions: Sequence[int] | None


class StepReports:
    def __init__(
        self,
        trackers: Mapping[str, Tracker],
        measured: Measurements | None,
        rows: Rows,
        sampled: Mapping[str, int],
    ) -> None:
        """With drafts, `sampled` has the number of each request's tokens before any is cut off."""
        self._trackers, self._measured, self._rows = trackers, measured, rows
        self._sampled = sampled
        # By weights, for each row of logits: the states that it came from, and then its margin.
        self._values: dict[str, Floats] = {}
        if measured is None:
            return
        for name, states in measured.states.items():
            if name not in trackers or not trackers[name].is_unprojected:
                self._values[name] = values = np.empty((rows.firsts[-1], states.shape[1] + 1), "f")
                values[:, :-1] = states if rows.positions is None else states[rows.positions]
                values[:, -1] = (
                    math.nan if measured.margins is None else measured.margins[: len(values)]
                )

    def attach(self, outputs: list[Any]) -> list[Any]:
        """What to send in place of one API process's `outputs`.

        Each keeps its place in the list, by which vLLM 0.36 finds its logprobs.
        """
        (places, firsts, _), tracker_of, sent = self._rows, self._trackers.get, []
        batches: dict[str, list[BatchedToken]] = {name: [] for name in self._values}
        usual, batch = next(iter(batches.items()), (None, []))
        content, size = b"", 0
        if usual is not None:
            content, size = self._values[usual].tobytes(), self._values[usual].strides[0]
        for output in outputs:
            name, tokens = output.request_id, output.new_token_ids
            if (tracker := tracker_of(name)) is None:
                sent.append(output)
            elif (
                tracker.steps < tracker.plain_until
                and tracker.weights == usual
                and output.finish_reason is None
                and len(tokens) == 1
            ):
                # Nearly every token comes this way, which is `_take` with nothing else to do.
                start = firsts[places[name]] * size
                batch.append((name, tracker.steps, tokens[0], row := content[start : start + size]))
                tracker.steps += 1
                if tracker.answer is not None:
                    tracker.answer += row
                sent.append(output)
            else:
                # One that is held leaves an output of no request, which vLLM passes over.
                sent.append(self._take(tracker, output, batches) or type(output)("", []))
        if filled := list(filter(None, batches.values())):
            sent[0].kv_transfer_params = {**(sent[0].kv_transfer_params or {}), BATCHES: filled}
        return sent

    def _take(self, tracker: Tracker, output: Any, batches: Mapping[str, list[Any]]) -> Any:
        """The output to send, if there is one yet."""
        name, tokens, report = output.request_id, output.new_token_ids, None
        first, values = self._first_row(name), self._values.get(tracker.weights)
        if values is None or tracker.answer is None:
            tracker.cache_answer()
        else:
            tracker.answer += values[first + (not tracker.steps) : first + len(tokens)].tobytes()
        if tracker.held is not None:
            (last, report), tracker.held = tracker.held, None
            report = report or StepReport(tracker.ticket["listener"], tracker.steps, [], {})
            report.arrays.update(pack(_last_states(values if tokens else None, first)))
            output = as_the_ending(last, output)
        elif tracker.is_batched and output.finish_reason is None and values is not None:
            for at, token in enumerate(tokens, first):
                batches[tracker.weights].append((name, tracker.steps, token, values[at].tobytes()))
                tracker.steps += 1
        elif tracker.is_reporting and tokens:
            report = self._report(tracker, output)
        if output.finish_reason is not None:
            tracker.cache_answer()
        elif tracker.steps == tracker.max_tokens:
            tracker.held = output, report
            return None
        if report is not None:
            output.kv_transfer_params = {**(output.kv_transfer_params or {}), KEY: report}
        return output

    def _first_row(self, name: str) -> int:
        return self._rows.firsts[self._rows.places[name]]

    def _report(self, tracker: Tracker, output: Any) -> StepReport | None:
        """None while margins are saved up."""
        name, tokens, measured = output.request_id, len(output.new_token_ids), self._measured
        ticket, detailed, first = tracker.ticket, tracker.is_detailed, self._first_row(name)
        if measured is None or measured.margins is None:
            tracker.unsent += [math.nan] * tokens
        else:
            tracker.unsent += measured.margins[first : first + tokens].tolist()
        before, tracker.steps = tracker.steps, tracker.steps + tokens
        tracker.is_reporting = tracker.steps < ticket["steps"]
        tracker.is_detailed = tracker.steps < ticket["detailed_steps"]
        goes_on = tracker.is_reporting and output.finish_reason is None
        if goes_on and before >= ticket["single_steps"]:
            return None
        unsent, tracker.unsent = tracker.unsent, []
        arrays = self._details(tracker, name, tokens) if detailed else {}
        if ticket["follows"] and not before and "states" in arrays:
            tracker.is_batched, tracker.plain_until = True, (tracker.max_tokens or math.inf) - 1
        if ticket["follows"] and tokens < self._sampled.get(name, 0):
            # The answer ends on a draft, so this step has read it already.
            arrays |= _last_states(self._values.get(tracker.weights), first + tokens)
        return StepReport(ticket["listener"], tracker.steps - len(unsent), unsent, pack(arrays))

    def _details(self, tracker: Tracker, name: str, tokens: int) -> dict[str, Floats]:
        arrays: dict[str, Floats] = {}
        if (measured := self._measured) is None:
            return arrays
        first, is_first = self._first_row(name), tracker.steps == tokens
        if measured.logits is not None and tracker.ticket["logits"]:
            arrays["lexicon_logits"] = measured.logits[first : first + tokens]
        if is_first and name in measured.attention:
            arrays["attention"] = measured.attention[name]
        if tracker.weights not in measured.states or tracker.states is None:
            return arrays
        if tracker.is_unprojected:
            logits = self._rows.firsts[self._rows.places[name] + 1] - first
            arrays["states"] = measured.states[name][-logits:][:tokens]
        else:
            arrays["states"] = self._values[tracker.weights][first : first + tokens, :-1]
        return arrays | _summary(tracker, arrays["states"]) if is_first else arrays


def _last_states(values: Floats | None, row: int) -> dict[str, Floats]:
    return {} if values is None else {"last_states": values[row : row + 1, :-1]}


def _summary(tracker: Tracker, states: Floats) -> dict[str, Floats]:
    """Of the prompt. `states` are those from which its first tokens were sampled."""
    assert tracker.states is not None
    rows, ends = (
        tracker.cache.read(tracker.states, tracker.prompt_tokens),
        tracker.ticket["turn_ends"],
    )
    if not rows.size:
        # No step has given finite states yet, so not even their width is known.
        return {}
    arrays = {"turn_states": rows[[end - 1 for end in ends]]} if ends else {}
    ends = ends or [len(rows)]
    return arrays | {
        "states": np.concatenate([rows[-tracker.ticket["last_states"] :], states[1:]]),
        "segments": np.add.reduceat(rows[: ends[-1]], segment_starts(ends)),
    }
