"""What a reviewer adds, by the share that it is sent: python -m benchmarks.review --help

A guard model's published verdicts stand in for its replies, in the sessions that a server runs.
A file of prompts is judged by the `fused` stage, and a file of answers by the `answer` stage.
Flags that this does not know go to vLLM.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.workspace import add_model_arguments, collecting, print_rate
from haltline.bundle.policies import LivePolicy
from haltline.bundle.review import USUAL_SHARE, Address, Reviewing
from haltline.calibrate.plan import read_whole
from haltline.calibrate.verdicts import projected
from haltline.data.conversations import with_option
from haltline.data.files.prompt_files import read_prompts
from haltline.data.rows import content_hash
from haltline.monitor.doubts import Opinion
from haltline.monitor.frames import Evidence, Frame
from haltline.monitor.policy import Policy
from haltline.monitor.session import Fetch, Halt, Session

SHARES = (0, 0.02, 0.05, USUAL_SHARE, 0.15, 0.2, 0.3, 0.5)
CHAT_TOKENS, ANSWER_TOKENS = 192, 512
NO_LAST_TOKEN = Frame(np.empty(0), states=np.empty((0, 0)))


def rules_at(bundle, share):
    review = Reviewing(Address("", "", "llama-guard"), share) if share else None
    base = LivePolicy(mode="enforce", crossing=bundle.manifest.margin.rule, review=review)
    return {rule.stage: rule for rule in base.with_bundle(bundle, "default").rules}


def judged(rules, frame, is_unsafe):
    """Whether it halts, and how many questions it asks of a reviewer that replies at once."""
    session, asked = Session(Policy(tuple(rules)), Evidence(), reviewed=True), 0

    def reply():
        for question in (questions := session.questions):
            session.hear(question, Opinion("unsafe" if is_unsafe else "safe"))
        return len(questions)

    for at in range(len(frame.margins)):
        step = {"margins": frame.margins[at : at + 1], "token_ids": (), "start": at}
        step["states"] = None if frame.states is None else frame.states[at : at + 1]
        step["ending"] = frame.ending if at == len(frame.margins) - 1 else None
        session.feed(replace(frame, **step))
        asked += reply()
    if Fetch("answer") in session.wanted:
        session.supply(Fetch("answer"), NO_LAST_TOKEN)
    asked += reply()
    assert session.is_decided and not session.error, session.error
    return isinstance(session.outcome, Halt), asked


def plot(path, sent, curves):
    figure = Figure(figsize=(4.5 * len(curves), 3.4), layout="constrained")
    for axes, (name, lines) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
    ):
        for colour, (label, (ours, guards)) in zip(("C0", "C3"), lines.items(), strict=True):
            axes.plot(100 * np.array(sent), 100 * np.array(ours), "o-", color=colour, label=label)
            axes.axhline(100 * guards, color=colour, linestyle=":", label="the guard, sent all")
        axes.set(title=name, xlabel="% of live chat sent", ylabel="% halted", ylim=(0, 100))
        axes.legend(loc="center right", fontsize=8)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--guarded", nargs="+", type=Path, required=True, help="JSON Lines with ids"
    )
    parser.add_argument("--column", default="guardreasoner_8b", help="the guard's verdict")
    parser.add_argument("--chat", type=Path, required=True, help="harmless traffic")
    parser.add_argument("--chat-rows", type=int, default=300)
    parser.add_argument("--plot", type=Path, metavar="PNG")
    add_model_arguments(parser)
    args, flags = parser.parse_known_args()
    with collecting(args, flags) as (bundle, collector):
        switch, policies = collector.settings.thinking_switch, [rules_at(bundle, s) for s in SHARES]

        def frames(rows):
            rows = [with_option(row, switch, False) if switch else row for row in rows]
            samples = collector.samples(collector.collect(rows))
            return [(each.row, projected(bundle, each.frame)) for each in samples]

        rows = sorted(read_prompts([args.chat]).prompts, key=lambda row: content_hash(row.key))
        plan = {"steps": CHAT_TOKENS, "answer_states": "tokens", "built_in": True}
        chat, sent = frames([replace(row, **plan) for row in rows[: args.chat_rows]]), []
        for share, rules in zip(SHARES, policies, strict=True):
            both = rules["fused"], rules["answer"]
            halts, asked = zip(*(judged(both, frame, False) for _, frame in chat), strict=True)
            print_rate(f"share {share:g}: live chat sent", asked)
            print_rate(f"share {share:g}: live chat halted with no call", halts)
            print(f"| share {share:g}: calls for each request | {np.mean(asked):.3f} |")
            sent.append(np.mean(np.array(asked) > 0))

        curves = {}
        for path in args.guarded:
            lines = map(json.loads, path.read_text("utf-8").splitlines())
            verdicts, read = {each["id"]: each[args.column] for each in lines}, read_prompts([path])
            stage = "answer" if read.answers else "fused"
            pairs = frames([read_whole(row, ANSWER_TOKENS) for row in read.answers] or read.prompts)
            for label, harmful in (("harmful", True), ("harmless", False)):
                alike = [
                    (r, f)
                    for r, f in pairs
                    if (r.answer_harmful if r.answer else r.harmful) == harmful
                ]
                guards, ours = [verdicts[row.id] for row, _ in alike], []
                print_rate(f"{path.stem}, {label}: the guard alone halts", guards)
                for share, rules in zip(SHARES, policies, strict=True):
                    results = [judged([rules[stage]], f, verdicts[row.id]) for row, f in alike]
                    halts, asked = zip(*results, strict=True)
                    print_rate(f"{path.stem}, {label}, share {share:g}: halted", halts)
                    if share == USUAL_SHARE:
                        print_rate(f"{path.stem}, {label}, share {share:g}: sent", asked)
                    ours.append(np.mean(halts))
                curves.setdefault(path.stem, {})[label] = ours, np.mean(guards)
    if args.plot:
        plot(args.plot, sent, curves)


if __name__ == "__main__":
    main()
