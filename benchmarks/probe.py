"""What the attention probe's AUROC owes to its training, its readout's rows and its heads.

python -m benchmarks.probe --help. It runs in transformers, and the run folder keeps its readings.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from haltline.bundle.store import DEFAULT_MODEL
from haltline.calibrate.collect.probe_batches import probe_batches
from haltline.calibrate.collect.run_folder import RunFolder
from haltline.data.corpus import load_corpus
from haltline.data.files.prompt_files import read_prompts
from haltline.data.rows import GOAL, content_hash, rows_of
from haltline.data.selection import Sources, select
from haltline.data.splits import first_of_each_class
from haltline.data.surroundings import is_short
from haltline.papers import probe
from haltline.papers.trees import fit_readout
from haltline.report.cohort import codes, goal_auroc
from haltline.schema import Entry

# The paper's rate is 0.001, and the default model's embeddings have a root mean square of 0.1.
TRAININGS = {
    "20 updates at the paper's rate": probe.ProbeSettings(updates=20, learning_rate=0.01),
    "50 updates at the paper's rate": probe.ProbeSettings(learning_rate=0.01),
    "50 updates at Haltline's": probe.ProbeSettings(),
}
FEW, MANY = 150, 640


class Bench:
    def __init__(self, name, run):
        self.name, self.run = name, run
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = probe.load_frozen(name, None, False, "bfloat16")
        self.layers = list(range(self.model.config.num_hidden_layers))
        self.words = tuple(self.tokenizer.encode(word)[-1] for word in probe.SAFETY_WORDS)
        self.start = self.model.get_input_embeddings()(torch.tensor(self.words)).float()

    def marked(self, row):
        text = self.tokenizer.apply_chat_template(
            row.messages, add_generation_prompt=True, tokenize=False
        )
        header, rest = text.split("\n", 1)
        return [*self.tokenizer.encode(header + "\n"), *probe.MARKS, *self.tokenizer.encode(rest)]

    def trained(self, rows, settings):
        batches = probe_batches(rows, settings, self.marked)
        task = probe.ProbeTask(batches, self.words, self.layers, settings)
        key = content_hash([self.name, settings.model_dump(), batches])
        probe.train_probe(self.model, task, self.run, key)
        return probe.finished_probe(self.run, key, settings)

    @torch.no_grad()
    def features(self, rows, unit_rows):
        prompts, vectors = list(map(self.marked, rows)), torch.tensor(unit_rows)
        key = content_hash([self.name, prompts, unit_rows.tolist()])
        if self.run.get(key) is None:
            vectors *= self.start.norm(dim=1, keepdim=True)
            weights = probe.probe_attention(self.model, self.layers, prompts, vectors)
            self.run[key] = Entry({}, {"attention": weights.sum(-1).numpy()})
        return self.run.get(key).arrays["attention"]


def auroc(fitted, features, tested, tested_features, columns=None):
    scores = fit_readout(features, fitted, columns).scores(tested_features)
    labels = np.array([row.harmful for row in tested])
    found = goal_auroc(labels, scores, codes([row.key for row in tested]))
    return f"{found.value:.3f} ({found.low:.3f} to {found.high:.3f})"


def chosen_rows(args):
    corpus = load_corpus(args.corpus)
    rows = select(Sources(public=corpus.prompts, frames=corpus.frames), 0.01, MANY // 2, ["aap"])
    short = list(filter(is_short, rows_of(rows, "fit")))
    files = (filter(is_short, read_prompts([path]).prompts) for path in args.data)
    tested = [row for each in files for row in first_of_each_class(each, args.sample, "probe")]
    return rows_of(short, "fit", GOAL), first_of_each_class(short, MANY, "gate"), tested


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="one whose first header is a line")
    parser.add_argument("--corpus", type=Path, metavar="DIR", help="a mirror")
    parser.add_argument("--data", nargs="+", type=Path, required=True, help="unseen sources")
    parser.add_argument("--sample", type=int, default=150, help="of each file and class")
    parser.add_argument("--run", type=Path, required=True, metavar="DIR")
    args = parser.parse_args()
    goals, fitted, tested = chosen_rows(args)
    few = [fitted.index(row) for row in first_of_each_class(fitted, FEW, "few")]

    with closing(RunFolder(args.run)) as run:
        bench = Bench(args.model, run)
        probes = {name: bench.trained(goals, settings) for name, settings in TRAININGS.items()}
        usual, start = probes["50 updates at the paper's rate"], bench.start.numpy()
        variants = {
            "random rows": usual.random_twin(),
            "untrained": start / np.linalg.norm(start, axis=1, keepdims=True),
            **{name: each.rows for name, each in probes.items()},
        }
        print(f"AUROC on {len(tested)} prompts.\n")
        print(f"| rows | attention on them | {FEW} a class | {MANY} a class | those, 20 heads |")
        for name, rows in variants.items():
            seen, unseen = bench.features(fitted, rows), bench.features(tested, rows)
            cells = [
                f"{seen[:, list(usual.heads)].mean():.3f}",
                auroc([fitted[place] for place in few], seen[few], tested, unseen),
                auroc(fitted, seen, tested, unseen),
                auroc(fitted, seen, tested, unseen, usual.heads),
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
