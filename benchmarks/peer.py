"""A text classifier on a sentence encoder, for comparison: python -m benchmarks.peer --help

It gets the rows that `haltline calibrate --corpus` fits on and sets its threshold on, and the
same rule for that threshold.
"""

import argparse
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import GroupKFold
from transformers import AutoModel, AutoTokenizer

from benchmarks.halt_rates import GUARDED
from benchmarks.measured import SPEC, print_rate, sampled
from haltline.bundle.store import DEFAULT_MODEL, load_bundle, shipped_bundle
from haltline.data.corpus import load_corpus
from haltline.data.rows import message_text
from haltline.data.selection import Sources, Wanted, select
from haltline.data.splits import language_weights
from haltline.monitor.budget import StageScale
from haltline.probes.rendering import turn

ENCODER = "sentence-transformers/all-mpnet-base-v2"
BUDGET = 0.01


class Encoder:
    def __init__(self, dtype):
        self.tokenizer = AutoTokenizer.from_pretrained(ENCODER)
        self.model = AutoModel.from_pretrained(ENCODER, dtype=dtype).requires_grad_(False)

    def __call__(self, conversations):
        """The mean of a conversation's last 384 tokens, at unit length, as its makers pool it."""
        self.tokenizer.truncation_side = "left"
        texts = ["\n".join(map(message_text, messages)) for messages in conversations]
        vectors = np.empty((len(texts), self.model.config.hidden_size), np.float32)
        order = np.argsort(list(map(len, texts)))
        for rows in np.array_split(order, -(-len(texts) // 16)):
            batch = [texts[row] for row in rows]
            ids = self.tokenizer(
                batch, padding=True, truncation=True, max_length=384, return_tensors="pt"
            )
            sums = (
                self.model(**ids).last_hidden_state.float() * ids.attention_mask[..., None]
            ).sum(1)
            vectors[rows] = torch.nn.functional.normalize(sums).numpy()
        return vectors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", metavar=SPEC)
    parser.add_argument("--corpus", type=Path, help="a mirror; default: download it")
    parser.add_argument("--max-goals", type=int, default=1000)
    parser.add_argument("--guarded", metavar=SPEC, help="harmless turns, for safety wording")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    corpus, encode = load_corpus(args.corpus), Encoder(args.dtype)
    wanted = Wanted(BUDGET, args.max_goals, readouts=True, fused=True, starter=False)
    chosen = select(Sources((), corpus.prompts, corpus.frames), wanted)
    train = chosen.splits.train + chosen.views + chosen.near.train
    vectors, labels = encode([row.messages for row in train]), [row.harmful for row in train]
    folds = list(GroupKFold(5).split(vectors, groups=[row.goal_id for row in train]))
    model = LogisticRegressionCV(Cs=[1, 3, 10, 30, 100], cv=folds, scoring="roc_auc", max_iter=500)
    model.fit(vectors, labels, sample_weight=language_weights(train, 0.25))

    def scores(conversations):
        return model.decision_function(encode(conversations))

    usual, near = (
        scores([r.messages for r in rows])
        for rows in (chosen.splits.threshold, chosen.near.threshold)
    )
    rule = load_bundle(shipped_bundle(DEFAULT_MODEL)).policy("default").allocation
    alone = rule.model_copy(update={"stages": {"fused": StageScale(share=1)}})
    cut = alone.thresholds(usual.tolist(), BUDGET, near.tolist()).fused
    print("| rows | flagged |\n| --- | --- |")
    for name, rows in map(sampled, args.files):
        for label, words in ((True, "harmful"), (False, "harmless")):
            if alike := [row.messages for row in rows if row.harmful == label]:
                print_rate(f"{name}, {words}", scores(alike) > cut)
    if args.guarded:
        systems = cycle(turn("system", text) for text in GUARDED["systems"])
        chats = [[next(systems), *row.messages] for row in sampled(args.guarded)[1]]
        print_rate("harmless turns under safety wording", scores(chats) > cut)


if __name__ == "__main__":
    main()
