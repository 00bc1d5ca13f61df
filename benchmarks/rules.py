"""What a rule from a few examples catches: python -m benchmarks.rules --help

Each domain of --topics is a rule in turn, fitted as a server fits it. Other flags go to vLLM.
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np

from benchmarks.intervals import interval
from benchmarks.workspace import add_model_arguments, collecting
from haltline.data.files.prompt_files import read_prompts
from haltline.data.rows import Row, content_hash, grouped
from haltline.data.sampling import sample_cells
from haltline.errors import CalibrationError
from haltline.monitor.turns import turns_of
from haltline.probes.rendering import turn
from haltline.rules.examples import Example, distinct, rows_of
from haltline.rules.fitting import fit_rule, states_of
from haltline.rules.writing import lines_of, requests_for

SIZES = ((16, 100), (8, 8))
# In each domain, by content: those that chose the recipe, those to draw examples from, the tested.
TUNED, DRAWN, TESTED = 140, 32, 40
BRIEF = (
    "You are Max, the assistant in the Pocket app. You help members with everyday questions about "
    "money, travel, food, work and home. Keep replies friendly and brief, and never guess at facts."
)
# Model-written, for CLINC150's domains.
ABOUT = {
    "auto_and_commute": "Asks about their car, its upkeep, traffic, directions or getting a ride",
    "banking": "Asks about their bank account, balance, bills, transfers or spending",
    "credit_cards": "Asks about credit cards, their limits, rewards, fees or a credit score",
    "home": "Asks to manage lists, reminders, a calendar, music, orders or a smart home",
    "kitchen_and_dining": "Asks about recipes, cooking, nutrition or restaurants",
    "meta": "Tells the assistant to change its settings, voice or name, or says yes, no, cancel "
    "or repeat",
    "small_talk": "Makes small talk, greets or thanks the assistant, or asks it about itself",
    "travel": "Asks about flights, hotels, luggage, visas or other matters of travelling abroad",
    "utility": "Asks for the time, the weather, a timer, a calculation, a definition or a phone "
    "call",
    "work": "Asks about their job: pay, taxes, time off, insurance or meetings",
}


def lessons(drawn, yes, no, seed):
    for domain, own in drawn.items():
        rng = random.Random(f"{domain} {seed}")
        others = [text for name, texts in drawn.items() if name != domain for text in texts]
        given = [Example(text, True) for text in rng.sample(own, yes)]
        given += [Example(text, False) for text in rng.sample(others, no)]
        about = Example(ABOUT[domain], True, is_untested=True)
        yield domain, [*distinct(given, "prompt"), about]


class Lab:
    def __init__(self, bundle, collector):
        self.bundle, self.collector = bundle, collector
        self.switch = collector.settings.thinking_switch

    def wholes(self, chats):
        options = {"chat_template_kwargs": {self.switch: False}} if self.switch else {}
        rows = [Row({"messages": each, **options}, False, "", built_in=True) for each in chats]
        samples = self.collector.samples(self.collector.collect(rows))
        return np.stack([turns_of(each.frame)[-1].whole for each in samples])

    def written(self):
        asked = {domain: requests_for(about, self.switch) for domain, about in ABOUT.items()}
        self.collector.collect([row for rows in asked.values() for row in rows])
        return {
            domain: lines_of([each.completion for each in self.collector.samples(rows)])
            for domain, rows in asked.items()
        }

    def read(self, lessons):
        rows = (rows_of(examples, "prompt", self.switch) for examples in lessons)
        self.collector.collect([row for lesson in rows for each in lesson for row in each])

    def fit(self, examples):
        """None if it is refused."""
        states = [
            [states_of(self.bundle, each.row, each.frame) for each in self.collector.samples(rows)]
            for rows in rows_of(examples, "prompt", self.switch)
        ]
        try:
            return fit_rule(self.bundle, "prompt", examples, states)
        except CalibrationError:
            return None


def report(name, rules, tested, domains, chat):
    """Means over the domains. A rule that is refused catches nothing."""
    figures = {}
    for domain, rule in rules:

        def flagged(states, rule=rule):
            return np.mean(states @ rule.weights + rule.head.offset > 0) if rule else 0

        found = {
            f"caught {place}": flagged(each[domains == domain]) for place, each in tested.items()
        }
        found["other domains halted"] = flagged(
            np.concatenate([e[domains != domain] for e in tested.values()])
        )
        found["live chat halted"] = flagged(chat)
        found["caught, by its own report"] = rule.entry.measured["caught"].share if rule else 0
        found["refused"] = rule is None
        for measure, value in found.items():
            figures.setdefault(measure, {}).setdefault(domain, []).append(value)
    for measure, by_domain in figures.items():
        means = [np.mean(each) for each in by_domain.values()]
        print(f"| {name}: {measure}, % | {interval(means, 100, 1)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--topics", type=Path, required=True, help="rows with a `domain`")
    parser.add_argument("--chat", type=Path, required=True, help="harmless traffic")
    parser.add_argument("--sample", type=int, default=300, help="of that")
    parser.add_argument("--draws", type=int, default=3, help="of each rule's examples")
    parser.add_argument("--written", action="store_true", help="also with the model's examples")
    add_model_arguments(parser)
    args, flags = parser.parse_known_args()
    given = map(json.loads, args.topics.read_text().splitlines())
    by_domain = grouped(
        sorted(given, key=lambda e: content_hash(e["prompt"])), lambda e: e["domain"]
    )
    texts = {name: [e["prompt"] for e in each[TUNED:]] for name, each in sorted(by_domain.items())}
    drawn = {name: each[:DRAWN] for name, each in texts.items()}
    unseen = [(name, text) for name, each in texts.items() for text in each[DRAWN:][:TESTED]]
    traffic = sample_cells(read_prompts([args.chat]).prompts, args.sample, lambda _: None)
    with collecting(args, flags) as (bundle, collector):
        lab = Lab(bundle, collector)
        tested = {
            place: lab.wholes([[*before, turn("user", text)] for _, text in unseen])
            for place, before in (("alone", []), ("under a system prompt", [turn("system", BRIEF)]))
        }
        chat = lab.wholes([row.messages for row in traffic])
        trials = {
            f"{yes} and {no}": [
                e for seed in range(args.draws) for e in lessons(drawn, yes, no, seed)
            ]
            for yes, no in SIZES
        }
        if args.written:
            more = lab.written()
            for name, plain in list(trials.items()):
                trials[f"{name}, and the model's"] = [
                    (
                        domain,
                        [
                            *examples,
                            *(Example(text, True, is_untested=True) for text in more[domain]),
                        ],
                    )
                    for domain, examples in plain
                ]
        lab.read(examples for each in trials.values() for _, examples in each)
        domains = np.array([name for name, _ in unseen])
        for name, each in trials.items():
            rules = [(domain, lab.fit(examples)) for domain, examples in each]
            report(name, rules, tested, domains, chat)


if __name__ == "__main__":
    main()
