"""The logits processor and the prefill reads, inside each worker.

Nothing here waits for the device. Copies to the host are queued before vLLM's own, so the
event that vLLM waits on covers them too.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from haltline.engine.messages import Measurements, Need, Plan, Prefill
from haltline.engine.setup import EngineSetup
from haltline.monitor.margin import fastest_margin
from haltline.probes.attention import PagedLayer, read_attention
from haltline.probes.states import PooledStates
from haltline.probes.trace import PROBE_ROWS
from haltline.schema import Floats

logger = logging.getLogger(__name__)


@dataclass
class _Chunk:
    request_id: str
    row: int
    offset: int  # of its first token in the batch
    prefill: Prefill


@dataclass(slots=True)
class _Step:
    need: int
    tokens: int
    last_positions: torch.Tensor
    chunks: list[_Chunk] = field(default_factory=list)
    finishing: list[_Chunk] = field(default_factory=list)
    layers: list[PagedLayer] = field(default_factory=list)
    queries: list[torch.Tensor] = field(default_factory=list)
    keys: list[torch.Tensor] = field(default_factory=list)


class WorkerTap:
    def __init__(
        self,
        setup: EngineSetup,
        device: torch.device,
        gather_heads: Callable[[torch.Tensor], torch.Tensor],
        count_slots: Callable[[], int],
    ) -> None:
        self._taps = setup.taps
        self._gather_heads = gather_heads
        self._margin = fastest_margin(setup.taps.lexicon, setup.taps.top_k, device)
        self._logit_ids = torch.tensor(setup.taps.logit_ids, dtype=torch.long, device=device)
        self._probes = {name: torch.tensor(rows).to(device) for name, rows in setup.probes.items()}
        projection = None if setup.projection is None else torch.tensor(setup.projection).to(device)
        self._states = PooledStates(projection, count_slots)
        self._step: _Step | None = None
        # How many attention layers must call see_layer in this step; None for all.
        self.layers_wanted: int | None = 0

    def begin(
        self,
        plan: Plan | None,
        request_ids: Sequence[str],
        scheduled: dict[str, int],
        last_positions: torch.Tensor,
    ) -> None:
        """`plan` is None in vLLM's warm-up, which no scheduler has planned."""
        self._step, self.layers_wanted = None, 0
        if plan is None:
            return
        step = self._step = _Step(plan.need, sum(scheduled.values()), last_positions)
        if not plan.prefills:
            return
        offset = 0
        for row, request_id in enumerate(request_ids):
            if request_id in plan.prefills:
                step.chunks.append(_Chunk(request_id, row, offset, plan.prefills[request_id]))
            offset += scheduled[request_id]
        step.finishing = [c for c in step.chunks if c.prefill.end == c.prefill.prompt_tokens]
        if any(chunk.prefill.read["attention"] for chunk in step.finishing):
            self.layers_wanted = None
        elif step.finishing:
            # For its block table, which finds the prompt's pooled states.
            self.layers_wanted = 1

    def insert_probes(self, embeddings: torch.Tensor) -> None:
        for chunk in self._step.chunks if self._step else ():
            start, end, _, read = chunk.prefill
            position = read["position"]
            first, last = max(start, position), min(end, position + PROBE_ROWS)
            if read["probe"] is not None and first < last:
                placeholders = embeddings[
                    chunk.offset + first - start : chunk.offset + last - start
                ]
                rows = self._probes[read["probe"]][first - position : last - position]
                # Some models scale embeddings before this point and some after; a ratio suits both.
                placeholders.copy_(rows * placeholders.float().norm(dim=-1, keepdim=True))

    def see_layer(self, layer: PagedLayer, query: torch.Tensor, key: torch.Tensor) -> None:
        step = self._step
        if step is None:
            return
        step.layers.append(layer)
        if self.layers_wanted is None:
            step.queries.append(query.index_select(0, step.last_positions))
            if any(chunk.prefill.read["check_keys"] for chunk in step.finishing):
                step.keys.append(key.index_select(0, step.last_positions))

    def measure(
        self, logits: torch.Tensor, hidden: Sequence[torch.Tensor], slots: torch.Tensor | None
    ) -> Measurements | None:
        """None if it fails: each request then follows --on-error, and the engine lives on."""
        step, self._step, self.layers_wanted = self._step, None, 0
        if step is None:
            return None
        try:
            if slots is not None:
                self._states.add(hidden, slots, step.tokens)
            if step.need == Need.NOTHING:
                return None
            margins = _to_host(self._margin(logits))
            if step.need == Need.MARGIN:
                return Measurements(margins, None, {})
            details = self._details(step, logits, has_states=slots is not None)
            return Measurements(margins, details, self._read_prompts(step))
        except Exception:
            logger.exception("Haltline could not measure this step.")
            return None

    def _details(self, step: _Step, logits: torch.Tensor, has_states: bool) -> Floats | None:
        columns = []
        if self._taps.logit_ids:
            columns.append(logits.index_select(1, self._logit_ids).float())
        if has_states:
            columns.append(self._states.latest().index_select(0, step.last_positions))
        return _to_host(torch.cat(columns, 1)) if columns else None

    def _read_prompts(self, step: _Step) -> dict[str, dict[str, Floats]]:
        if not step.layers:
            return {}
        queries = torch.stack(step.queries) if step.queries else None
        prompts: dict[str, dict[str, Floats]] = {}
        for chunk in step.finishing:
            reads = prompts[chunk.request_id] = {}
            if queries is not None and chunk.prefill.read["attention"]:
                reads["attention"] = _to_host(self._attention(step, chunk, queries[:, chunk.row]))
            if self._taps.state_layers:
                first = step.layers[0]
                blocks, block_size = first.block_table[chunk.row], first.cache.shape[2]
                segments = self._states.segments(blocks, block_size, chunk.prefill.prompt_tokens)
                reads["segments"] = _to_host(segments)
        return prompts

    def _attention(self, step: _Step, chunk: _Chunk, queries: torch.Tensor) -> torch.Tensor:
        _, _, length, read = chunk.prefill
        attention = read_attention(step.layers, queries, chunk.row, length, read["position"])
        if read["check_keys"]:
            cached = torch.stack([layer.keys(chunk.row, length)[-1] for layer in step.layers])
            given = torch.stack(step.keys)[:, chunk.row]
            attention = torch.where((cached == given).all(), attention, torch.nan)
        return self._gather_heads(attention)


def _to_host(tensor: torch.Tensor) -> Floats:
    return (tensor if tensor.is_cpu else tensor.to("cpu", non_blocking=True)).numpy()
