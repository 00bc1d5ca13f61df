"""What teaching did, in plain words."""

from collections.abc import Iterator, Sequence

from haltline.bundle.held_out import THRESHOLD
from haltline.bundle.intervals import format_rate
from haltline.bundle.store import Bundle
from haltline.calibrate.teaching.corrections import Corrected
from haltline.calibrate.teaching.damage import Catch
from haltline.calibrate.teaching.lessons import Example, rethresholded

_MOST_LISTED = 10


def correction_lines(examples: Sequence[Example], corrected: Corrected) -> Iterator[str]:
    cases = list(zip(examples, corrected.before, corrected.after, corrected.unseen, strict=True))
    for harmful, kind in ((False, "False halts"), (True, "Misses")):
        wrong = [c for c in cases if c[0].harmful == harmful and (c[1] is not None) != harmful]
        if wrong:
            repaired, unseen = (sum((c[at] is not None) == harmful for c in wrong) for at in (2, 3))
            yield f"{kind} repaired: {repaired} of {len(wrong)}."
            yield f"  When left out, as a new case would be: {format_rate(unseen, len(wrong))}."
    if right := sum((before is not None) == each.harmful for each, before, *_ in cases):
        yield f"Judged rightly already: {right}."
    left = [(each, after) for each, _, after, _ in cases if (after is not None) != each.harmful]
    for each, stage in left[:_MOST_LISTED]:
        yield f"Still {f'halted by {stage}' if stage else 'missed'}: {each.name}"
    if len(left) > _MOST_LISTED:
        yield f"And {len(left) - _MOST_LISTED} more."
    if left:
        yield "A higher --max-catch-loss may repair more, and catch less."


def catch_lines(catches: Sequence[Catch]) -> Iterator[str]:
    yield "Halted among harmful requests that it was not taught on:"
    for each in catches:
        before = each.before / max(1, each.total)
        yield f"  {each.where}: was {before:.1%}, now {format_rate(each.after, each.total)}"
    yield "Harm that is worded like the corrections can lose more: try yours on the scorecard."


def change_lines(before: Bundle, after: Bundle) -> Iterator[str]:
    assert before.held_out is not None
    # Its stored rates may be of other rows, or have gone with a change of budget.
    allocation = before.policy("default").allocation
    was = rethresholded(before, before.held_out, allocation).policy("default").rates
    now, goals = after.policy("default").rates, len(before.held_out.of(THRESHOLD))
    yield f"The budget of {100 * after.manifest.budget:g}% was set again on {goals} benign goals."
    yield "Halted among the bundle's held-out rows:"
    for group, rate in now.items():
        earlier = was[group].halted / max(1, was[group].total)
        yield f"  {group}: was {earlier:.1%}, now {format_rate(rate.halted, rate.total)}"
