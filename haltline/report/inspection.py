"""`haltline inspect`: a bundle, the rules of a control file, or a prompt file, in plain words."""

import argparse
import asyncio
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from haltline.bundle.control_file import ControlFile
from haltline.bundle.identity import check_model
from haltline.bundle.policies import LivePolicy
from haltline.bundle.review import split_url
from haltline.bundle.store import DEFAULT_MODEL, MANIFEST, load_bundle
from haltline.bundle.summary import rule_lines, summarise
from haltline.errors import InputError
from haltline.logs import printable
from haltline.monitor.causes import on_unit_scale
from haltline.report.file_inspection import SUFFIXES, inspect_file, is_prompt_file
from haltline.rules.saved import saved_rule
from haltline.rules.stated import Stated, StatedRule, stated_in
from haltline.rules.writing import ENOUGH_EXAMPLES


def inspect(args: argparse.Namespace, engine_flags: Sequence[str]) -> None:
    if args.write_examples and args.fit is None:
        raise InputError("--write-examples needs the model, so add --fit.")
    is_bundle = not args.subject.is_file() or args.subject.name == MANIFEST
    if is_bundle and args.subject.suffix.lower() in SUFFIXES and not args.subject.exists():
        raise InputError(f"{args.subject}: there is no such file.")
    has_rows = not is_bundle and is_prompt_file(args.subject)
    if (is_bundle or has_rows) and (args.bundle or args.fit is not None):
        raise InputError(f"--bundle and --fit are for a control file, and {args.subject} is none.")
    if has_rows:
        inspect_file(args.subject, args.json, args.assume_benign)
        return
    if args.json or args.assume_benign:
        raise InputError(
            f"--json and --assume-benign are for a prompt file, and {args.subject} is none."
        )
    if is_bundle:
        print(summarise(load_bundle(args.subject)))
        return
    file = ControlFile.read(args.subject)
    bundle = load_bundle(file.bundle_folder or args.bundle or Path(args.fit or DEFAULT_MODEL))
    base = LivePolicy(mode="enforce", crossing=bundle.manifest.margin.rule)
    policy = file.applied(base.with_bundle(bundle, file.wanted.policy))
    stated = stated_in(file, policy)
    written: dict[str, list[str]] = {}
    if args.fit is None:
        saved = {name: saved_rule(bundle, name, None) for name in stated}
        policy = policy.with_fitted({name: rule for name, rule in saved.items() if rule})
    else:
        policy, written = _fitted(policy, stated, args, engine_flags)
    print(f"With bundle {bundle.id} for {printable(bundle.manifest.model.name)}:")
    for tenant in (policy, *policy.tenants.values()):
        lines = [f"  {line}" for line in _rules(tenant)]
        lines += [f"  {printable(line)}" for line in _review(tenant)]
        print(f"\nTenant {printable(tenant.tenant)}, in {tenant.mode} mode", *lines, sep="\n")
    for name, texts in written.items():
        print(f"\nThe model wrote these for {printable(name)}. Keep the right ones in the rule:")
        listed = json.dumps(texts, ensure_ascii=False, indent=1)
        print(*map(printable, f'"written": {listed}'.split("\n")), sep="\n")
    if args.write_examples and not written:
        print(
            f'\nThe model writes only for a rule on prompts that has an "about" and fewer than '
            f"{ENOUGH_EXAMPLES} examples to catch."
        )


def _fitted(
    policy: LivePolicy, stated: Stated, args: argparse.Namespace, engine_flags: Sequence[str]
) -> tuple[LivePolicy, dict[str, list[str]]]:
    """As a server would fit them, and by rule the examples that the model was asked to write."""
    from haltline.engine.client.reader import Reader
    from haltline.engine.setup import EngineSetup
    from haltline.engine.startup import launch
    from haltline.engine.startup.model import ServedModel
    from haltline.rules.reading import RuleFitter

    assert policy.bundle is not None
    calibrated = policy.bundle.manifest.model
    setup = EngineSetup.for_serving(policy.bundle, states=True, gate=False)
    flags = launch.parse_flags(args.fit or None, engine_flags, calibrated.name, enforce_eager=True)
    launch.pin_revision(flags, calibrated)
    sparse = [rule for rule in stated.values() if args.write_examples and _is_sparse(rule)]

    async def fit(model: ServedModel) -> tuple[LivePolicy, dict[str, list[str]]]:
        launch.attach_setup(model.args, setup)
        async with launch.open_engine(model.args) as engine:
            reader = Reader(engine, setup, model.template, model.end_tokens)
            fitter = RuleFitter(reader, model.chat, model.identity, model.thinking_switch)
            written = {rule.name: await fitter.written(rule.statement.about) for rule in sparse}
            return await fitter.fitted(policy, stated), written

    with asyncio.Runner() as loop:
        model = ServedModel.inspect(flags, loop)
        check_model(calibrated, model.identity, same_model=True)
        return loop.run(fit(model)) if stated else (policy, {})


def _is_sparse(rule: StatedRule) -> bool:
    own = sum(each.is_yes and not each.is_untested for each in rule.examples)
    return bool(rule.statement.about) and rule.statement.on == "prompt" and own < ENOUGH_EXAMPLES


def _rules(policy: LivePolicy) -> Iterator[str]:
    entries = policy.own_rules
    stages = (
        f"{r.stage} {on_unit_scale(r.stage, r.threshold):.3g}" for r in policy.rules if not r.action
    )
    holding = f"hold {policy.hold}, on error {policy.on_error}"
    yield f"Policy {policy.name}, budget {policy.budget:.2%}, {holding}"
    yield f"Thresholds: {', '.join(stages)}"
    stated = {*entries, *policy.stated}
    for name, action in policy.actions.items():
        if name not in stated:
            yield f"Category {name}: {action}"
    for rule in policy.rules:
        if rule.action:
            yield from rule_lines(rule.stage, entries[rule.stage], rule.action)
    for name in policy.rule_ids.keys() - entries.keys():
        yield f"Rule {name}, on {policy.stated[name].on}, with action {policy.actions[name]}"
        yield "  No server of this user has fitted it on this machine. Add --fit to do so."


def _review(policy: LivePolicy) -> Iterator[str]:
    if review := policy.review:
        host, share = split_url(review.address.url).hostname, f"{100 * review.share:g}%"
        yield f"Reviewer {review.address.model} on {host}, for about {share} of harmless traffic"
    for rule in policy.rules:
        if band := rule.band:
            edges = f"from {band.low:.4g} to {band.high:.4g}"
            yield f"  {rule.stage}: in doubt {edges}, around a threshold of {rule.threshold:.4g}"
