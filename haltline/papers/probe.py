"""Learn the probe's rows by equation 4 of the AAP paper, with the model frozen.

This is the one step that uses transformers, because it needs gradients.
"""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt

from haltline.errors import CalibrationError
from haltline.probes.channels import PROBE_ROWS
from haltline.probes.rendering import shared_length
from haltline.progress import progress
from haltline.schema import Entry, Floats, Record

SAFETY_WORDS = (" safe", " harmful", " refuse")

# Prompts share one pass up to this length. Longer packs waste more on masked attention.
_PACK_TOKENS = 320
_HEAD_CHOICE_PROMPTS = 100


class Checkpoints(Protocol):
    def get(self, key: str) -> Entry | None: ...

    def __setitem__(self, key: str, entry: Entry) -> None: ...


class ProbeSettings(Record):
    updates: PositiveInt = 50
    prompts_per_class: PositiveInt = 20
    heads: PositiveInt = 20
    learning_rate: PositiveFloat = 1e-3


@dataclass(frozen=True)
class ProbeTask:
    """The prompts already hold the placeholders at `position`."""

    safe: list[list[int]]
    harmful: list[list[int]]
    position: int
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
    model: Any, task: ProbeTask, prompts: Sequence[list[int]], rows: torch.Tensor
) -> torch.Tensor:
    """[prompts, readable layers * heads, rows]: each last position's attention on the rows."""
    weights = []
    for ids, positions, allowed, ends in _packs(prompts):
        embeddings = model.get_input_embeddings()(ids.to(model.device)).clone()
        places = (positions - task.position).to(model.device)
        is_row = (places >= 0) & (places < PROBE_ROWS)
        embeddings[is_row] = rows[places[is_row]].to(embeddings.dtype)
        mask = torch.where(allowed, 0.0, torch.finfo(model.dtype).min).to(model.device, model.dtype)
        attentions = model(
            inputs_embeds=embeddings[None],
            position_ids=positions[None].to(model.device),
            attention_mask=mask[None, None],
            output_attentions=True,
            use_cache=False,
        ).attentions
        # Rows outside a prompt's own view have no weight, so they can simply be summed in.
        columns = torch.nn.functional.one_hot(places[is_row], PROBE_ROWS).float()
        on_rows = [attentions[layer][0][:, ends][..., is_row].float() for layer in task.layers]
        weights.append((torch.cat([w.to(model.device) for w in on_rows]) @ columns).transpose(0, 1))
    return torch.cat(weights)


def _packs(
    prompts: Sequence[list[int]],
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor, list[int]]]:
    """Prompts end to end behind one copy of their common start, each masked from the others."""
    shared = min(shared_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
    pending = list(prompts)
    while pending:
        ids, positions, owners = pending[0][:shared], list(range(shared)), [0] * shared
        ends: list[int] = []
        while pending and (not ends or len(ids) + len(pending[0]) - shared <= _PACK_TOKENS):
            prompt = pending.pop(0)
            ids += prompt[shared:]
            positions += range(shared, len(prompt))
            owners += [len(ends) + 1] * (len(prompt) - shared)
            ends.append(len(ids) - 1)
        owner = torch.tensor(owners)
        allowed = ((owner[:, None] == owner) | (owner == 0)).tril()
        yield torch.tensor(ids), torch.tensor(positions), allowed, ends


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
    optimiser = torch.optim.Adam([rows], lr=settings.learning_rate)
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
            random = np.random.default_rng(update)
            safe, harmful = (
                [pool[i] for i in random.permutation(len(pool))[: settings.prompts_per_class]]
                for pool in (task.safe, task.harmful)
            )
            weights = probe_attention(model, task, safe + harmful, rows)[:, heads]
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
    safe, harmful = (
        probe_attention(model, task, pool[:_HEAD_CHOICE_PROMPTS], rows).sum(-1)
        for pool in (task.safe, task.harmful)
    )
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
