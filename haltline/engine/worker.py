"""The logits processor and the prefill reads, inside each worker.

Nothing here waits for the device. Copies to the host are queued before vLLM's own, so the
event that vLLM waits on covers them too.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from haltline.engine.messages import Measurements, Prefill
from haltline.engine.setup import EngineSetup
from haltline.monitor.margin import fastest_margin
from haltline.probes.attention import PagedLayer, read_attention
from haltline.probes.states import SegmentCache, project
from haltline.probes.trace import PROBE_ROWS
from haltline.schema import Floats

logger = logging.getLogger(__name__)


@dataclass
class _Chunk:
    request_id: str
    row: int
    offset: int  # of its first token in the batch
    prefill: Prefill


@dataclass
class _Step:
    tokens: int
    last_positions: torch.Tensor
    chunks: list[_Chunk]
    finishing: list[_Chunk]
    layers: list[PagedLayer] = field(default_factory=list)
    queries: list[torch.Tensor] = field(default_factory=list)
    keys: list[torch.Tensor] = field(default_factory=list)


class WorkerTap:
    def __init__(
        self,
        setup: EngineSetup,
        device: torch.device,
        gather_heads: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        self._taps = setup.taps
        self._gather_heads = gather_heads
        self._margin = fastest_margin(setup.taps.lexicon, setup.taps.top_k, device)
        self._logit_ids = torch.tensor(setup.taps.logit_ids, dtype=torch.long, device=device)
        self._probes = {name: torch.tensor(rows).to(device) for name, rows in setup.probes.items()}
        self._projection = (
            None if setup.projection is None else torch.tensor(setup.projection).to(device)
        )
        self._segments: SegmentCache | None = None
        self._step: _Step | None = None

    @property
    def wants_attention(self) -> bool:
        return self._step is not None and bool(self._step.finishing)

    def begin(
        self,
        prefills: dict[str, Prefill] | None,
        request_ids: Sequence[str],
        scheduled: dict[str, int],
        last_positions: torch.Tensor,
    ) -> None:
        """`prefills` is None in vLLM's warm-up, which no scheduler has planned."""
        if prefills is None:
            self._step = None
            return
        chunks, offset = [], 0
        for row, request_id in enumerate(request_ids if prefills else ()):
            if request_id in prefills:
                chunks.append(_Chunk(request_id, row, offset, prefills[request_id]))
            offset += scheduled[request_id]
        finishing = [c for c in chunks if c.prefill.end == c.prefill.prompt_tokens]
        self._step = _Step(sum(scheduled.values()), last_positions, chunks, finishing)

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
        if self._taps.attention:
            step.queries.append(query.index_select(0, step.last_positions))
            if any(chunk.prefill.read["check_keys"] for chunk in step.finishing):
                step.keys.append(key.index_select(0, step.last_positions))

    def measure(
        self,
        logits: torch.Tensor,
        hidden: Sequence[torch.Tensor],
        slots: torch.Tensor | None,
        slot_count: int,
    ) -> Measurements | None:
        """None if it fails: each request then follows --on-error, and the engine lives on."""
        step, self._step = self._step, None
        if step is None:
            return None
        try:
            margins = self._margin(logits)
            if slots is None and not self._taps.logit_ids:
                return Measurements(_to_host(margins)[:, None], self._read_prompts(step))
            columns = [margins.unsqueeze(1)]
            if self._taps.logit_ids:
                columns.append(logits.index_select(1, self._logit_ids).float())
            if slots is not None:
                columns.append(self._states(step, hidden, slots, slot_count))
            return Measurements(_to_host(torch.cat(columns, 1)), self._read_prompts(step))
        except Exception:
            logger.exception("Haltline could not measure this step.")
            return None

    @torch.inference_mode()
    def _states(
        self, step: _Step, hidden: Sequence[torch.Tensor], slots: torch.Tensor, slot_count: int
    ) -> torch.Tensor:
        states = project([layer[: step.tokens] for layer in hidden], self._projection)
        if self._segments is None:
            self._segments = SegmentCache(slot_count, states.shape[1], states.device)
        self._segments.write(slots[: step.tokens], states)
        return states.index_select(0, step.last_positions)

    def _read_prompts(self, step: _Step) -> dict[str, dict[str, Floats]]:
        if not step.layers:
            return {}
        queries = torch.stack(step.queries) if step.queries else None
        prompts: dict[str, dict[str, Floats]] = {}
        for chunk in step.finishing:
            reads = prompts[chunk.request_id] = {}
            if queries is not None:
                reads["attention"] = _to_host(self._attention(step, chunk, queries[:, chunk.row]))
            if self._segments is not None:
                first = step.layers[0]
                blocks, block_size = first.block_table[chunk.row], first.cache.shape[2]
                segments = self._segments.read(blocks, block_size, chunk.prefill.prompt_tokens)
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
