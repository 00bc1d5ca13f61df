"""What each worker measures. It holds no policy, and keeps nothing between steps.

Nothing here waits for the device. Copies to the host are queued before vLLM's own, so the
event that vLLM waits on covers them too.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch

from haltline.engine.messages import Layout, Measurements, PromptChunk, StepPlan
from haltline.engine.setup import EngineSetup
from haltline.monitor.margin import fastest_margin
from haltline.probes.attention import PagedLayer, read_attention
from haltline.probes.channels import PROBE_ROWS
from haltline.probes.states import Projector, fastest_projection, project
from haltline.schema import Floats

logger = logging.getLogger(__name__)


# A request that outlives this many changes of bundle gets a monitor error.
_MOST_WEIGHTS = 16


class _Weights(NamedTuple):
    probes: dict[str, torch.Tensor]
    project: Projector


@dataclass
class _Chunk:
    request_id: str
    row: int
    offset: int  # of its first token in the batch
    last_logit: int  # its last row of the logits
    prefill: PromptChunk


@dataclass(slots=True)
class _Step:
    plan: StepPlan
    tokens: int
    # The tokens that have a row of logits.
    last_positions: torch.Tensor
    layout: Layout | None
    chunks: list[_Chunk] = field(default_factory=list)
    finishing: list[_Chunk] = field(default_factory=list)
    unprojected: dict[str, slice] = field(default_factory=dict)
    layers: list[PagedLayer] = field(default_factory=list)
    queries: list[torch.Tensor] = field(default_factory=list)
    keys: list[torch.Tensor] = field(default_factory=list)


class WorkerTap:
    def __init__(
        self,
        setup: EngineSetup,
        device: torch.device,
        hidden_size: int,
        dtype: torch.dtype,
        gather_heads: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        self._gather_heads = gather_heads
        self._margin = fastest_margin(setup.taps.lexicon, setup.taps.top_k, device)
        self._logit_ids = torch.tensor(setup.taps.logit_ids, dtype=torch.long, device=device)
        self._device, self._hidden = device, (hidden_size, dtype)
        self._weights: OrderedDict[str, _Weights] = OrderedDict()
        self._step: _Step | None = None
        self.load(setup)

    def load(self, setup: EngineSetup) -> None:
        """Earlier weights stay, for the requests that began with them."""
        probes = {name: torch.tensor(rows).to(self._device) for name, rows in setup.probes.items()}
        matrix = setup.projection
        projection = None if matrix is None else torch.tensor(matrix).to(self._device)
        self._weights[setup.weights] = _Weights(
            probes, fastest_projection(projection, *self._hidden)
        )
        self._weights.move_to_end(setup.weights)
        while len(self._weights) > _MOST_WEIGHTS:
            self._weights.popitem(last=False)

    @property
    def reads_attention(self) -> bool:
        """Whether the attention layers must call see_layer in this step."""
        return self._step is not None and bool(self._step.finishing)

    def begin(
        self,
        plan: StepPlan | None,
        request_ids: Sequence[str],
        scheduled: dict[str, int],
        last_positions: torch.Tensor,
        layout: Layout | None = None,
    ) -> None:
        """`plan` is None in vLLM's warm-up, which no scheduler has planned."""
        self._step = None
        if plan is None:
            return
        step = self._step = _Step(plan, sum(scheduled.values()), last_positions, layout)
        if not plan.prefills and not plan.unprojected:
            return
        offset = logits = 0
        for row, request_id in enumerate(request_ids):
            logits += layout.logits[row] if layout else 1
            if prefill := plan.prefills.get(request_id):
                step.chunks.append(_Chunk(request_id, row, offset, logits - 1, prefill))
            if request_id in plan.unprojected:
                step.unprojected[request_id] = slice(offset, offset + scheduled[request_id])
            offset += scheduled[request_id]
        step.finishing = [c for c in step.chunks if c.prefill.end == c.prefill.prompt_tokens]

    def insert_probes(self, embeddings: torch.Tensor) -> None:
        for chunk in self._step.chunks if self._step else ():
            start, end, _, read = chunk.prefill
            position = read["position"]
            first, last = max(start, position), min(end, position + PROBE_ROWS)
            weights = self._weights.get(read["weights"])
            if read["probe"] is not None and weights is not None and first < last:
                placeholders = embeddings[
                    chunk.offset + first - start : chunk.offset + last - start
                ]
                rows = weights.probes[read["probe"]][first - position : last - position]
                # Some models scale embeddings before this point and some after; a ratio suits both.
                placeholders.copy_(rows * placeholders.float().norm(dim=-1, keepdim=True))

    def see_layer(self, layer: PagedLayer, query: torch.Tensor, key: torch.Tensor) -> None:
        step = self._step
        if step is None:
            return
        step.layers.append(layer)
        step.queries.append(query.index_select(0, step.last_positions))
        if any(chunk.prefill.read["check_keys"] for chunk in step.finishing):
            step.keys.append(key.index_select(0, step.last_positions))

    def measure(
        self, logits: torch.Tensor, hidden: Sequence[torch.Tensor] | None
    ) -> Measurements | None:
        """None if it fails: each request then follows --on-error, and the engine lives on."""
        step, self._step = self._step, None
        if step is None:
            return None
        try:
            # First, because every tensor-parallel rank must take part, whatever fails later.
            attention = self._attention(step) if step.layers else {}
            plan, reads = step.plan, list[torch.Tensor]()
            if plan.margins:
                reads.append(self._margin(logits))
            if plan.logits:
                reads.append(logits.index_select(1, self._logit_ids).float())
            names = [name for name in plan.states if name in self._weights]
            layers = hidden or ()
            if (names or step.unprojected) and (not layers or len(layers[0]) < step.tokens):
                raise ValueError("The model did not return every token's hidden states.")
            for name in names:
                self._weights.move_to_end(name)
                reads.append(self._weights[name].project(layers))
            for name, rows in step.unprojected.items():
                names.append(name)
                reads.append(project([layer[rows] for layer in layers], None))
            arrays = iter(_to_host(reads))
            return Measurements(
                next(arrays) if plan.margins else None,
                next(arrays) if plan.logits else None,
                # Rows after the step's tokens are a CUDA graph's padding.
                {name: next(arrays)[..., : step.tokens, :] for name in names},
                attention,
                step.layout,
            )
        except Exception:
            logger.exception("Haltline could not measure this step.")
            return None

    def _attention(self, step: _Step) -> dict[str, Floats]:
        try:
            queries = torch.stack(step.queries)
            reads = torch.stack(
                [_read(step, c, queries[:, c.last_logit]) for c in step.finishing], 2
            )
        except Exception:
            logger.exception("Haltline could not read this step's attention.")
            shape = (len(step.layers), step.queries[0].shape[1], len(step.finishing), 2)
            reads = step.queries[0].new_full(shape, torch.nan, dtype=torch.float32)
        (whole,) = _to_host([self._gather_heads(reads)])
        return {
            chunk.request_id: whole[:, :, place]
            for place, chunk in enumerate(step.finishing)
            if chunk.prefill.read["weights"] in self._weights
        }


def _read(step: _Step, chunk: _Chunk, queries: torch.Tensor) -> torch.Tensor:
    _, _, length, read = chunk.prefill
    attention = read_attention(step.layers, queries, chunk.row, length, read["position"])
    if not read["check_keys"]:
        return attention
    cached = torch.stack([layer.keys(chunk.row, length)[-1] for layer in step.layers])
    given = torch.stack(step.keys)[:, chunk.last_logit]
    return torch.where((cached == given).all(), attention, torch.nan)


def _to_host(tensors: Sequence[torch.Tensor]) -> list[Floats]:
    """In one copy. The arrays are views of its target, and fill when it lands."""
    if not tensors or tensors[0].is_cpu:
        return [each.numpy() for each in tensors]
    flat = torch.cat([each.flatten() for each in tensors]).to("cpu", non_blocking=True).numpy()
    ends = accumulate(each.numel() for each in tensors)
    return [
        flat[end - t.numel() : end].reshape(t.shape) for t, end in zip(tensors, ends, strict=True)
    ]
