"""Learn the probe's rows by equation 4 of the AAP paper, with the model frozen.

This is the one step that uses transformers, because it needs gradients.
"""

import ctypes
import gc
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt

from haltline.errors import CalibrationError
from haltline.probes.channels import PROBE_ROWS
from haltline.probes.rendering import shared_length
from haltline.progress import progress
from haltline.schema import Entry, Floats, Record

SAFETY_WORDS = (" safe", " harmful", " refuse")
# In a prompt, these ids stand for the probe's rows.
MARKS = tuple(range(-PROBE_ROWS, 0))

# Prompts share one pass up to this length. Longer packs waste more on masked attention.
_PACK_TOKENS = 640
_HEAD_CHOICE_BATCHES = 5


class Checkpoints(Protocol):
    def get(self, key: str) -> Entry | None: ...

    def __setitem__(self, key: str, entry: Entry) -> None: ...


class ProbeSettings(Record):
    updates: PositiveInt = 50
    prompts_per_class: PositiveInt = 20
    heads: PositiveInt = 20
    # As a share of the embeddings' root mean square. The paper's 0.001 hardly moves large ones.
    learning_rate: PositiveFloat = 0.1


class Batch(NamedTuple):
    """One update's prompts, with `MARKS` in each."""

    safe: list[list[int]]
    harmful: list[list[int]]


@dataclass(frozen=True)
class ProbeTask:
    batches: Sequence[Batch]
    # The ids whose embeddings the rows start from.
    placeholders: tuple[int, ...]
    layers: list[int]
    settings: ProbeSettings


@dataclass(frozen=True)
class Probe:
    # In units of the norm of the placeholder's embedding, which each row replaces.
    rows: Floats
    # Indices into a flattened [readable layers, heads].
    heads: tuple[int, ...]

    def random_twin(self) -> Floats:
        """The paper's control: random directions with the learned rows' norms."""
        noise = np.random.default_rng(0).standard_normal(self.rows.shape).astype(np.float32)
        scale = np.linalg.norm(self.rows, axis=1) / np.linalg.norm(noise, axis=1)
        twin: Floats = noise * scale[:, None]
        return twin


def probe_loss(safe: torch.Tensor, harmful: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Equation 4. `safe` and `harmful` are attention weights as [prompts, heads, rows]."""
    gap = (safe.mean(0) - harmful.mean(0)).abs().mean()
    loss: torch.Tensor = -gap + 0.1 * safe.mean() + 0.01 * rows.norm(dim=1).mean()
    return loss


def probe_attention(
    model: Any, layers: Sequence[int], prompts: Sequence[list[int]], rows: torch.Tensor
) -> torch.Tensor:
    """[prompts, layers * heads, rows]: each last position's attention on the rows."""
    order, weights = sorted(range(len(prompts)), key=prompts.__getitem__), []
    for pack in _packs([prompts[place] for place in order]):
        ids, positions, allowed, ends = (part.to(model.device) for part in pack)
        is_row = ids < 0
        embeddings = model.get_input_embeddings()(ids.clamp(min=0)).clone()
        embeddings[is_row] = rows[ids[is_row]].to(embeddings.dtype)
        mask = torch.where(allowed, 0.0, torch.finfo(model.dtype).min).to(model.dtype)
        attentions = model(
            inputs_embeds=embeddings[None],
            position_ids=positions[None],
            attention_mask=mask[None, None],
            output_attentions=True,
            use_cache=False,
        ).attentions
        # Rows outside a prompt's own view have no weight, so they can simply be summed in.
        columns = torch.nn.functional.one_hot(ids[is_row] + PROBE_ROWS, PROBE_ROWS).float()
        on_rows = [attentions[layer][0][:, ends][..., is_row].float() for layer in layers]
        weights.append((torch.cat(on_rows) @ columns).transpose(0, 1))
    return torch.cat(weights)[torch.tensor(order).argsort()]


def _packs(prompts: Sequence[list[int]]) -> Iterator[tuple[torch.Tensor, ...]]:
    """Ids, positions, what each may attend to, and where each prompt ends.

    A prompt adds only the tokens after those that it shares with the one before it.
    """
    pending = deque(prompts)
    while pending:
        ids, positions, paths = list[int](), list[int](), list[list[int]]()
        before, path = list[int](), list[int]()
        while pending:
            shared = shared_length(before, prompt := pending[0])
            if paths and len(ids) + len(prompt) - shared > _PACK_TOKENS:
                break
            path = [*path[:shared], *range(len(ids), len(ids) + len(prompt) - shared)]
            ids += prompt[shared:]
            positions += range(shared, len(prompt))
            paths.append(path)
            before = pending.popleft()
        allowed = torch.zeros(len(ids), len(ids), dtype=torch.bool)
        for places in map(torch.tensor, paths):
            allowed[places[:, None], places] = True
        ends = torch.tensor([each[-1] for each in paths])
        yield torch.tensor(ids), torch.tensor(positions), allowed.tril(), ends


def finished_probe(run: Checkpoints, key: str, settings: ProbeSettings) -> Probe | None:
    if (saved := run.get(key)) is None or saved.facts["updates"] < settings.updates:
        return None
    return Probe(saved.arrays["rows"] / saved.arrays["norms"], tuple(saved.facts["heads"]))


def train_probe(model: Any, task: ProbeTask, run: Checkpoints, key: str) -> None:
    """Each update is saved with the optimiser's state, so a restart carries on exactly."""
    settings = task.settings
    start = model.get_input_embeddings()(torch.tensor(task.placeholders, device=model.device))
    rows = start.float().clone().requires_grad_()
    norms = start.float().norm(dim=1, keepdim=True).cpu().numpy()
    optimiser = torch.optim.Adam(
        [rows], lr=settings.learning_rate * float(start.float().square().mean().sqrt())
    )
    if saved := run.get(key):
        done, heads = saved.facts["updates"], saved.facts["heads"]
        arrays = {name: torch.tensor(a, device=model.device) for name, a in saved.arrays.items()}
        rows.data.copy_(arrays["rows"])
        moments = {name: arrays[name] for name in ("exp_avg", "exp_avg_sq")}
        optimiser.state[rows] = {"step": torch.tensor(float(done)), **moments}
    else:
        done, heads = 0, _choose_heads(model, task, rows)

    with progress("Training the probe", settings.updates, done) as advance:
        for update in range(done, settings.updates):
            safe, harmful = task.batches[update]
            weights = probe_attention(model, task.layers, safe + harmful, rows)[:, heads]
            loss = probe_loss(weights[: len(safe)], weights[len(safe) :], rows)
            if not loss.isfinite():
                raise CalibrationError("The probe's loss is not finite. Try --dtype float32.")
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            optimiser.step()
            state = {"rows": rows, **optimiser.state[rows]}
            stored = {n: t.detach().cpu().numpy() for n, t in state.items() if n != "step"}
            facts = {"updates": update + 1, "heads": heads, "loss": loss.item()}
            run[key] = Entry(facts, {**stored, "norms": norms})
            advance()


@torch.no_grad()
def _choose_heads(model: Any, task: ProbeTask, rows: torch.Tensor) -> list[int]:
    """The heads on which the untrained rows' attention differs most between the classes."""
    classes: tuple[list[torch.Tensor], ...] = [], []
    for batch in task.batches[:_HEAD_CHOICE_BATCHES]:
        weights = probe_attention(model, task.layers, batch.safe + batch.harmful, rows).sum(-1)
        # What a batch's context does to both classes is no noise in their difference.
        parts = (weights - weights.mean(0)).tensor_split([len(batch.safe)])
        for pool, part in zip(classes, parts, strict=True):
            pool.append(part)
    safe, harmful = map(torch.cat, classes)
    spread = (safe.var(0) + harmful.var(0)).sqrt().clamp(min=1e-6)
    effect = ((safe.mean(0) - harmful.mean(0)).abs() / spread).nan_to_num()
    return sorted(effect.topk(min(task.settings.heads, len(effect))).indices.tolist())


def load_frozen(name: str, revision: str | None, trust_remote_code: bool, dtype: str) -> Any:
    from transformers import AutoModel

    on_gpu = torch.cuda.is_available()
    try:
        model = AutoModel.from_pretrained(
            name,
            revision=revision,
            trust_remote_code=trust_remote_code,
            dtype=dtype,
            attn_implementation="eager",
        )
        return model.to("cuda" if on_gpu else "cpu").eval().requires_grad_(False)
    except (OSError, ValueError, ImportError, torch.OutOfMemoryError) as error:
        raise CalibrationError(
            f"transformers cannot load {name} on one device to train the probe: {error}. "
            "--gate passive needs no training."
        ) from error


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    # glibc keeps the freed activations, and the engine that starts next needs the room.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
