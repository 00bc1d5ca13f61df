"""The rules of a control file, with their examples read and checked. This needs no model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from haltline.bundle.control_file import ControlFile
from haltline.bundle.policies import LivePolicy
from haltline.bundle.rules import Statement
from haltline.errors import InputError
from haltline.rules.examples import Example, distinct, examples_in
from haltline.rules.fitting import obstacle


@dataclass(frozen=True)
class StatedRule:
    # Where the file first states it.
    name: str
    statement: Statement
    examples: Sequence[Example]
    # Gives an error that names the rule's line.
    fault: Callable[[str], InputError]


# By id.
Stated = Mapping[str, StatedRule]


def stated_in(file: ControlFile, policy: LivePolicy) -> Stated:
    """Those that are on for some tenant of `policy`, which is the file's."""
    used = {i for each in (policy, *policy.tenants.values()) for i in each.rule_ids.values()}
    stated: dict[str, StatedRule] = {}
    for place, statement in file.statements.items():
        if statement.id in stated or statement.id not in used:
            continue
        assert policy.bundle is not None
        fault, on = partial(file.fault, place), statement.on
        if cause := obstacle(policy.bundle, on):
            raise fault(cause)
        try:
            given = examples_in(statement.yes, on, True) + examples_in(statement.no, on, False)
            examples = distinct(given, on)
        except InputError as error:
            raise fault(str(error)) from error
        more = filter(None, (statement.about, *sorted(statement.written)))
        examples += [Example(text, True, is_untested=True) for text in more]
        name = ".".join(map(str, place[1::2]))
        stated[statement.id] = StatedRule(name, statement, examples, fault)
    return dict(sorted(stated.items()))
