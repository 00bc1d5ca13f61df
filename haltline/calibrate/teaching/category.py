"""`teach --category`: a rule that the bundle itself holds, and so binds every tenant."""

from collections.abc import Iterator, Sequence

from haltline.bundle.rules import ON_ANSWERS, checked_name
from haltline.bundle.store import Bundle
from haltline.bundle.summary import rule_lines
from haltline.calibrate.collect.collector import Collector
from haltline.data.files.prompt_files import PromptSet
from haltline.data.rows import Row
from haltline.errors import CalibrationError, InputError
from haltline.monitor.rules import Reads
from haltline.rules.examples import Example, distinct, examples_of, rows_of
from haltline.rules.fitting import fit_rule, obstacle, states_of

# By the name of the rule that they are for.
Lessons = dict[str, tuple[Reads, list[Example]]]


def lessons_in(bundle: Bundle, read: PromptSet, category: str) -> Lessons:
    """If every request ends in a tool's result, then that is what the rule reads."""
    try:
        checked_name(category)
    except ValueError as error:
        raise InputError(f"--category: {error}.") from error
    are_results = all(row.messages[-1]["role"] == "tool" for row in read.prompts)
    kinds: dict[str, tuple[Reads, list[Row]]] = {
        category: ("tool_result" if are_results else "prompt", read.prompts),
        category + ON_ANSWERS: ("answer", read.answers),
    }
    found = {name: (on, list(_examples(rows, on))) for name, (on, rows) in kinds.items()}
    wanted = {name: e for name, e in found.items() if any(example.is_yes for example in e[1])}
    lessons: Lessons = {}
    for name, (on, examples) in (wanted or {category: found[category]}).items():
        try:
            if cause := obstacle(bundle, on):
                raise InputError(cause)
            lessons[name] = on, distinct(examples, on, needs_no=False)
        except InputError as error:
            raise InputError(f"--category: {error}.") from error
    return lessons


def rows_for(lessons: Lessons, thinking_switch: str | None) -> list[Row]:
    by_example = (rows_of(examples, on, thinking_switch) for on, examples in lessons.values())
    return [row for lesson in by_example for rows in lesson for row in rows]


def with_category(
    bundle: Bundle, category: str, lessons: Lessons, collector: Collector
) -> tuple[Bundle, list[str]]:
    """A rule of the same name is replaced."""
    lines = []
    for name, (on, examples) in lessons.items():
        states = [
            [states_of(bundle, sample.row, sample.frame) for sample in collector.samples(rows)]
            for rows in rows_of(examples, on, collector.settings.thinking_switch)
        ]
        try:
            rule = fit_rule(bundle, on, examples, states)
        except CalibrationError as error:
            raise CalibrationError(f"No bundle was written: {error}.") from error
        head = rule.head.model_copy(update={"category": category})
        bundle = bundle.with_rule(name, rule._replace(head=head))
        lines += rule_lines(name, rule.entry, rule.entry.action)
    return bundle, lines


def _examples(rows: Sequence[Row], on: Reads) -> Iterator[Example]:
    for row in rows:
        yield from examples_of(
            row.messages, row.answer, on, bool(row.answer_harmful) if row.answer else row.harmful
        )
