"""A text classifier to compare with: a sentence encoder, fitted on the same prompts."""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import GroupKFold

from haltline.calibrate.collect.run_folder import RunFolder
from haltline.calibrate.recipe import Recipe
from haltline.calibrate.scorecard.table import Result
from haltline.data.rows import CHAT, GOAL, NEAR_LINE, Row, content_hash, message_text, rows_of
from haltline.data.splits import language_weights
from haltline.errors import InputError
from haltline.monitor.budget import Allocation, StageScale
from haltline.schema import Entry, Floats

_LAST_TOKENS = 384


def encoder_results(
    name: str, run: RunFolder, fitted: Sequence[Row], scored: Sequence[Row], budget: float
) -> list[Result]:
    """Its threshold is set on the same goals, by the same rule."""
    recipe, train = Recipe(), [row for row in rows_of(fitted, "fit") if not row.answer]
    vectors = _encoded(name, run, train)
    folds = list(GroupKFold(5).split(vectors, groups=[row.goal_id for row in train]))
    model = LogisticRegressionCV(Cs=[1, 3, 10, 30, 100], cv=folds, scoring="roc_auc", max_iter=500)
    weights = language_weights(train, recipe.prompt.language_ratio)
    model.fit(vectors, [row.harmful for row in train], sample_weight=weights)

    def scores(rows: Sequence[Row]) -> list[float]:
        return list(model.decision_function(_encoded(name, run, rows))) if rows else []

    usual, near = (scores(rows_of(fitted, "threshold", *of)) for of in ([GOAL, CHAT], [NEAR_LINE]))
    rule = Allocation(
        stages={"fused": StageScale(share=1)}, near_line_factor=recipe.near_line_factor
    )
    cut = rule.thresholds(usual, budget, near).by_stage["fused"]
    prompts = [row for row in scored if not row.answer]
    return [Result(row, score - cut) for row, score in zip(prompts, scores(prompts), strict=True)]


def _encoded(name: str, run: RunFolder, rows: Sequence[Row]) -> Floats:
    """The mean state of a conversation's last tokens, at unit length. The run folder keeps it."""
    texts = ["\n".join(map(message_text, row.messages)) for row in rows]
    keys = [content_hash(["encoder", name, text]) for text in texts]
    if missing := {k: text for k, text in zip(keys, texts, strict=True) if run.facts(k) is None}:
        from transformers import AutoModel, AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(name, truncation_side="left")
            model = AutoModel.from_pretrained(name).requires_grad_(False)
        except (OSError, ValueError) as error:
            raise InputError(f"--encoder: transformers cannot load {name}: {error}") from error
        for key, text in missing.items():
            ids = tokenizer(text, truncation=True, max_length=_LAST_TOKENS, return_tensors="pt")
            mean = torch.nn.functional.normalize(model(**ids).last_hidden_state.float().mean(1))
            run[key] = Entry(arrays={"mean": mean[0].numpy()})
    return np.stack([entry.arrays["mean"] for entry in map(run.get, keys) if entry])
