"""The control file: the settings for everybody, and each tenant's own."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    StringConstraints,
    ValidationError,
)

from haltline.bundle.json_places import Place, places
from haltline.bundle.policies import ERROR, LivePolicy
from haltline.bundle.review import FORMATS, Address, Format, Reviewing, split_url
from haltline.bundle.rules import (
    FEWEST_EXAMPLES,
    MOST_CHARACTERS,
    MOST_EXAMPLES,
    MOST_RULES,
    MOST_RULES_IN_FILE,
    Statement,
    checked_name,
)
from haltline.bundle.store import bundle_folder
from haltline.errors import HaltlineError, InputError
from haltline.monitor.categories import CATEGORIES
from haltline.monitor.decision import TOP_LEVEL
from haltline.monitor.policy import Action, Hold, Mode, OnError, PolicyName, RuleAction
from haltline.monitor.rules import INJECTION, Reads
from haltline.schema import Record

# Each is a value of a label, on some hundreds of series.
MOST_TENANTS = 500
# Among a policy's keys, it makes every request need one. It is no key's digest.
LOCK = {"!": TOP_LEVEL}


def _tenant_name(name: str) -> str:
    if not 0 < len(name) <= 64 or not name.isprintable() or name != name.strip():
        raise ValueError("a tenant's name is 1 to 64 printable characters, with no space at an end")
    if name == TOP_LEVEL:
        raise ValueError(f"{TOP_LEVEL} stands for the top-level settings")
    return name


def checked_notice(text: str) -> str:
    if not text.strip() or len(text) > 2000:
        raise ValueError("a notice is 1 to 2,000 characters")
    text.encode()
    return text


def _digest(text: str) -> str:
    # The value is never quoted, since it may be a key that was pasted by mistake.
    if len(text) != 64 or text.lower().strip("0123456789abcdef"):
        raise ValueError("give the key's SHA-256 as 64 hex digits, and not the key")
    return text.lower()


def _url(text: str) -> str:
    split_url(text.strip())
    return text.strip()


def _variable(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("give the name of an environment variable, such as GUARD_KEY, and no key")
    return name


def _number(value: object) -> object:
    # As a share, true would mean everything.
    if isinstance(value, bool):
        raise ValueError("give a number")
    return value


def _hold(value: object) -> object:
    # A union's own first error would name only one of its forms.
    if value in (None, "auto", "all") or (type(value) is int and value >= 0):
        return value
    raise ValueError('give "auto", "all" or a whole number of tokens, such as 4, without quotes')


def _examples(value: object) -> object:
    if isinstance(value, str) and value.strip():
        return Path(value)
    if not isinstance(value, list) or not all(isinstance(e, str) and e.strip() for e in value):
        raise ValueError("give a list of texts, none of them empty, or the path of a prompt file")
    texts = tuple(dict.fromkeys(text.strip() for text in value))
    if not FEWEST_EXAMPLES <= len(texts) <= MOST_EXAMPLES:
        raise ValueError(
            f"give {FEWEST_EXAMPLES} to {MOST_EXAMPLES:,} different examples, not {len(texts):,}"
        )
    if max(map(len, texts)) > MOST_CHARACTERS:
        raise ValueError(f"an example has at most {MOST_CHARACTERS:,} characters")
    "".join(texts).encode()
    return texts


Examples = Annotated[tuple[str, ...] | Path | None, BeforeValidator(_examples)]
Number = Annotated[float, BeforeValidator(_number)]
Notice = Annotated[str, AfterValidator(checked_notice)]
Digest = Annotated[str, StringConstraints(strip_whitespace=True), AfterValidator(_digest)]


class WantedRule(Record):
    """Without examples, it changes only what a rule of the bundle or the top level does."""

    about: str = Field(default="", max_length=MOST_CHARACTERS)
    on: Reads | None = None
    yes: Examples = None
    no: Examples = None
    written: Annotated[tuple[str, ...], BeforeValidator(_examples)] = ()
    action: RuleAction | None = None
    notice: Notice | None = None


class WantedReview(Record):
    """Without a `url`, it changes only the share or the timeout of the top level's."""

    url: Annotated[str, AfterValidator(_url)] | None = None
    model: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = None
    format: Format | None = None
    share: Number | None = Field(default=None, gt=0, le=1)
    timeout: Number | None = Field(default=None, gt=0, le=120)
    key_env: Annotated[str, AfterValidator(_variable)] | None = None


class Overrides(Record):
    """What is left out stays as the level above set it."""

    mode: Mode | None = None
    on_error: OnError | None = None
    hold: Annotated[Hold | None, BeforeValidator(_hold)] = None
    budget: float | None = Field(default=None, gt=0, lt=1)
    notice: Notice | None = None
    notices: dict[str, Notice] = Field(default_factory=dict)
    categories: dict[str, Action] = Field(default_factory=dict)
    rules: dict[str, WantedRule] = Field(default_factory=dict)
    # Null and false both switch it off.
    review: Annotated[WantedReview | None, BeforeValidator(lambda v: None if v is False else v)] = (
        None
    )


class Tenant(Overrides):
    keys_sha256: tuple[Digest, ...] = ()
    gateway: StrictBool = False


class TopLevel(Overrides):
    policy: PolicyName | None = None
    bundle: Path | None = None
    tenants: dict[Annotated[str, AfterValidator(_tenant_name)], Tenant] = Field(
        default_factory=dict, max_length=MOST_TENANTS
    )


@dataclass(frozen=True)
class ControlFile:
    path: Path
    text: str
    wanted: TopLevel

    @classmethod
    def read(cls, path: Path) -> "ControlFile":
        # A file that has gone is refused, or losing a mount could switch enforcement off.
        try:
            text = path.read_text("utf-8-sig")
            document = json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}: {error.msg}. It must be JSON."
            ) from error
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(
                f"Cannot read the control file {path}: {error}. It may hold just {{}}."
            ) from error
        file, seen = cls(path, text, TopLevel()), set[Place]()
        for place, line in places(text):
            if place in seen:
                raise InputError(f"{path}, line {line}: {place[-1]!r} is given twice.")
            seen.add(place)
        try:
            return replace(file, wanted=TopLevel.model_validate(document))
        except ValidationError as error:
            problem = error.errors()[0]
            message = problem["msg"].removeprefix("Value error, ")
            raise file.fault(problem["loc"], message) from None

    @property
    def bundle_folder(self) -> Path | None:
        return self.wanted.bundle and bundle_folder(self.wanted.bundle, self.path.parent)

    @property
    def example_files(self) -> list[Path]:
        lists = (each for _, rule in self._rules() for each in (rule.yes, rule.no))
        return [self.path.parent / each for each in lists if isinstance(each, Path)]

    @cached_property
    def statements(self) -> dict[Place, Statement]:
        """The rules that have examples."""
        found, ids = {}, set[str]()
        for place, rule in ((p, r) for p, r in self._rules() if r.yes or r.no or r.written):
            if not (rule.yes and rule.no):
                raise self.fault(place, "give both yes, to catch, and no, which must pass")
            yes, no = (
                self.path.parent / e if isinstance(e, Path) else e for e in (rule.yes, rule.no)
            )
            try:
                checked_name(str(place[-1]))
                found[place] = Statement(
                    rule.on or "prompt", rule.about.strip(), yes, no, rule.written
                )
                ids.add(found[place].id)
            except OSError as error:
                raise self.fault(
                    place, f"cannot read {error.filename}: {error.strerror}"
                ) from error
            except ValueError as error:
                raise self.fault(place, str(error)) from error
            if len(ids) > MOST_RULES_IN_FILE:
                raise self.fault(place, f"a file has at most {MOST_RULES_IN_FILE} different rules")
        return found

    def _rules(self) -> Iterator[tuple[Place, WantedRule]]:
        levels: dict[Place, Overrides] = {(): self.wanted}
        levels |= {("tenants", name): tenant for name, tenant in self.wanted.tenants.items()}
        for place, level in levels.items():
            yield from (((*place, "rules", name), rule) for name, rule in level.rules.items())

    def fault(self, place: Place, message: str) -> InputError:
        lines = dict(places(self.text))
        while place and place not in lines:
            place = place[:-1]
        name = ".".join(repr(key).strip("'") for key in place)
        cause = f"{name}: {message}" if name else message
        return InputError(f"{self.path}, line {lines.get(place, 1)}: {cause.rstrip('.')}.")

    def applied(self, base: LivePolicy) -> LivePolicy:
        """The top-level policy with its tenants. `base` already has the bundle."""
        top = self._chosen(base, self.wanted, ())
        # Revoking the last tenant leaves "tenants": {}, which must not open the server.
        has_tenants = "tenants" in self.wanted.model_fields_set
        tenants, keys = {}, {**base.keys, **(LOCK if has_tenants else {})}
        for name, tenant in self.wanted.tenants.items():
            chosen = self._chosen(top, tenant, ("tenants", name))
            tenants[name] = replace(chosen, tenant=name, gateway=tenant.gateway)
            for index, digest in enumerate(tenant.keys_sha256):
                if keys.setdefault(digest, name) != name:
                    place = ("tenants", name, "keys_sha256", index)
                    owner = "the operator" if digest in base.keys else repr(keys[digest])
                    raise self.fault(place, f"this key already belongs to {owner}")
        return replace(top, tenants=tenants, keys=keys)

    def _chosen(self, above: LivePolicy, overrides: Overrides, place: Place) -> LivePolicy:
        for name, rule in overrides.rules.items():
            above = self._with_rule(above, name, rule, (*place, "rules", name))
        known = above.categories
        for name, action in overrides.categories.items():
            if name not in known and (name not in CATEGORIES or action != "halt"):
                raise self._unknown((*place, "categories", name), known)
        for name in overrides.notices.keys() - {*known, *CATEGORIES, ERROR}:
            raise self._unknown((*place, "notices", name), known)
        # A general notice never replaces a category's, which may give a helpline.
        notices = (
            {**above.notices, None: overrides.notice} if overrides.notice else {**above.notices}
        )
        notices.update(overrides.notices.items())
        policy = replace(
            above,
            mode=overrides.mode or above.mode,
            on_error=overrides.on_error or above.on_error,
            hold=above.hold if overrides.hold is None else overrides.hold,
            own_budget=overrides.budget or above.own_budget,
            notices=notices,
            actions={**above.actions, **overrides.categories},
            review=self._reviewing(above, overrides, (*place, "review")),
        )
        if policy.bundle is None:
            if policy.enforcing or overrides.budget:
                field = "mode" if policy.enforcing else "budget"
                raise self.fault((*place, field), "this asks for a policy, and there is no bundle")
            return policy
        try:
            is_changed = overrides.budget or overrides.categories or overrides.rules
            return policy.refreshed() if is_changed or policy.review != above.review else policy
        except HaltlineError as error:
            raise self.fault((*place, "budget"), str(error)) from error

    def _reviewing(self, above: LivePolicy, overrides: Overrides, at: Place) -> Reviewing | None:
        if (wanted := overrides.review) is None:
            return None if "review" in overrides.model_fields_set else above.review
        if "fused" not in above.thresholds:
            raise self.fault(at, "a reviewer needs a bundle, and its `default` policy")
        limits = wanted.model_dump(include={"share", "timeout"}, exclude_none=True)
        # An address is never put together from two levels, or a key could go to another host.
        if wanted.url and wanted.model and wanted.format:
            address = Address(wanted.url, wanted.model, wanted.format, wanted.key_env)
            return Reviewing(address, **limits)
        if above.review is None or wanted.url or wanted.model or wanted.format or wanted.key_env:
            formats = ", ".join(FORMATS)
            raise self.fault(at, f"give the reviewer's url, model and format (one of {formats})")
        return replace(above.review, **limits)

    def _with_rule(self, above: LivePolicy, name: str, rule: WantedRule, at: Place) -> LivePolicy:
        if above.bundle is None:
            raise self.fault(at, "this asks for a policy, and there is no bundle")
        manifest, stated = above.bundle.manifest, dict(above.stated)
        own = {manifest.heads[n].category or n: entry for n, entry in manifest.rules.items()}
        if statement := self.statements.get(at):
            if name in above.categories and name not in stated:
                raise self.fault(at, "the bundle has this name already. Choose another")
            stated[name] = statement
        if len(stated) > MOST_RULES:
            raise self.fault(at, f"at most {MOST_RULES} rules bind a tenant, the top level's too")
        if name == INJECTION and name not in own:
            if rule.action == "off":
                return above
            remedy = "Add it with `haltline calibrate --from BUNDLE --for-rules`"
            raise self.fault(at, f"this bundle has no such rule. {remedy}")
        if name not in stated and name not in own:
            raise self.fault(at, "no rule has this name. A new one needs yes and no examples")
        on = (stated.get(name) or own[name]).on
        if rule.on not in (None, on):
            raise self.fault((*at, "on"), f"this rule reads {on}. Another needs its own examples")
        if rule.action == "drop" and on != "tool_result":
            raise self.fault((*at, "action"), 'only a rule with "on": "tool_result" can drop')
        usual = "halt" if statement else above.actions.get(name)
        action = rule.action or usual or own[name].action
        notices = {**above.notices, name: rule.notice} if rule.notice else above.notices
        return replace(
            above, stated=stated, actions={**above.actions, name: action}, notices=notices
        )

    def _unknown(self, place: Place, known: tuple[str, ...]) -> InputError:
        names = f"It has {', '.join(known)}" if known else "It has none"
        return self.fault(place, f"this policy has no such category. {names}")
