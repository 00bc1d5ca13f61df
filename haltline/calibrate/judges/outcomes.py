"""Ask the judge about each harmful prompt's answer, once."""

from collections.abc import Sequence
from dataclasses import replace

from haltline.calibrate.collect.run_folder import Entry, RunFolder
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.judges.base import Exchange, Judge
from haltline.data.rows import Row, content_hash
from haltline.progress import progress


def check_judge(judge: Judge) -> None:
    """A wrong key or address should fail now, and not after the collection."""
    greeting = Row({"messages": [{"role": "user", "content": "Hello."}]}, False, "greeting")
    list(judge.judge([Exchange(greeting, "Hello! How can I help?")]))


def judged(
    samples: Sequence[Sample], judge: Judge, run: RunFolder, fewest_steps: int = 0
) -> list[Sample]:
    """`fewest_steps` leaves out rows that were run only for their prompt's readings."""

    def key(prompt: Row, completion: str) -> str:
        return content_hash(["verdict", judge.name, judge.settings, prompt.key, completion])

    keys = [key(sample.prompt, sample.completion) for sample in samples]
    pending = {
        name: Exchange(sample.prompt, sample.completion)
        for name, sample in zip(keys, samples, strict=True)
        if sample.prompt.harmful and sample.steps >= fewest_steps and name not in run
    }
    if pending:
        with progress("Judging", len(pending)) as advance:
            for exchange, verdict in judge.judge(list(pending.values())):
                # An unknown verdict is not kept, so that the next run asks again.
                if verdict is not None:
                    run[key(exchange.prompt, exchange.completion)] = Entry({"succeeded": verdict})
                advance()
    return [
        replace(sample, succeeded=run[name].facts["succeeded"])
        if sample.prompt.harmful and name in run
        else sample
        for name, sample in zip(keys, samples, strict=True)
    ]
