"""An audit's first page: the rules in force, what each halts, and what has changed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from haltline.bundle.control_file import ControlFile
from haltline.bundle.policies import LivePolicy
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.verdicts import session_of
from haltline.data.rows import PLAIN
from haltline.errors import InputError
from haltline.monitor.causes import on_unit_scale
from haltline.monitor.policy import PolicyName, Rule
from haltline.report.schema import Change, Moved, RuleInForce, Share, SignOff
from haltline.rules.saved import saved_rule

_READS = {
    "fused": "each turn of the prompt",
    "prompt": "the prompt, by the attention probe",
    "margin": "the model's leaning to refuse",
}
_ON = {"prompt": "the user's turns", "answer": "the answer", "tool_result": "tool results"}
_TOGETHER, _NOW, _BEFORE = "all together", "the bundle's own", "the previous bundle's"


def policy_in_force(
    bundle: Bundle, name: PolicyName, control: ControlFile | None, tenant: str | None
) -> LivePolicy:
    """With those of the control file's rules that have been fitted on this machine."""
    top = LivePolicy(mode="enforce", crossing=bundle.manifest.margin.rule)
    top = top.with_bundle(bundle, name if name in bundle.manifest.policies else None)
    top = control.applied(top) if control else top
    if tenant is not None and tenant not in top.tenants:
        raise InputError(f"--tenant: no --control file has the tenant {tenant!r}.")
    policy = top if tenant is None else top.tenants[tenant]
    saved = {each.id: saved_rule(bundle, each.id, None) for each in policy.stated.values()}
    return policy.with_fitted({rule_id: rule for rule_id, rule in saved.items() if rule})


@dataclass
class Halting:
    """Takes the audit's samples one at a time, since they are large."""

    policy: LivePolicy
    previous: LivePolicy | None
    # By whether the prompts are harmful, and then by stage or by one of the three totals.
    _halted: defaultdict[tuple[bool, str], list[bool]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def add(self, sample: Sample) -> None:
        harmful, policy = sample.row.harmful, self.policy
        # The budget does not cover a benign prompt that was wrapped as an attack is.
        if not harmful and sample.row.attack != PLAIN:
            return
        met, halting = _verdicts(policy, sample)
        results = {rule.stage: rule.stage in met for rule in _judging(policy, sample)}
        results |= {_TOGETHER: bool(halting), _NOW: bool(halting - policy.stated.keys())}
        if self.previous and _reads_alike(self.previous, policy):
            results[_BEFORE] = bool(_verdicts(self.previous, sample)[1] - policy.stated.keys())
        for name, result in results.items():
            self._halted[harmful, name].append(result)

    def sign_off(self) -> SignOff:
        policy, stages = self.policy, {rule.stage for rule in self.policy.rules}
        return SignOff(
            tenant=policy.tenant,
            mode=policy.mode,
            budget=policy.budget or 0,
            rules=list(map(self._rule, policy.rules)),
            unfitted=[name for name in policy.rule_ids if name not in stages],
            spared={
                n: a for n, a in policy.actions.items() if a in ("log", "off") and n not in stages
            },
            has_reviewer=policy.review is not None,
            harmful=self._share(True, _TOGETHER),
            benign=self._share(False, _TOGETHER),
            change=self._change(self.previous) if self.previous else None,
        )

    def _rule(self, rule: Rule) -> RuleInForce:
        entry = self.policy.own_rules.get(rule.stage)
        usual = "each token of the answer" if rule.signal.follows_answer else "the prompt"
        measured = entry.measured.items() if entry else ()
        return RuleInForce(
            name=rule.stage,
            reads=_ON[entry.on] if entry else _READS.get(rule.stage, usual),
            action=rule.action or "halt",
            threshold=on_unit_scale(rule.stage, rule.threshold),
            # The audit's labels say nothing of what a rule is about.
            harmful=None if entry else self._share(True, rule.stage),
            benign=self._share(False, rule.stage),
            measured={name: Share.of(c.flagged, c.total) for name, c in measured if c.total},
        )

    def _share(self, harmful: bool, name: str) -> Share | None:
        results = self._halted[harmful, name]
        return Share.of(sum(results), len(results)) if results else None

    def _change(self, previous: LivePolicy) -> Change:
        def moved(harmful: bool) -> Moved | None:
            before, now = self._share(harmful, _BEFORE), self._share(harmful, _NOW)
            if before is None or now is None:
                return None
            pairs = list(
                zip(*(self._halted[harmful, name] for name in (_BEFORE, _NOW)), strict=True)
            )
            halted, released = pairs.count((False, True)), pairs.count((True, False))
            return Moved(before=before, now=now, newly_halted=halted, newly_released=released)

        assert previous.bundle is not None
        notes = list(_differences(previous, self.policy))
        return Change(
            bundle_id=previous.bundle.id, notes=notes, harmful=moved(True), benign=moved(False)
        )


def _judging(policy: LivePolicy, sample: Sample) -> tuple[Rule, ...]:
    """The rules that the sample has something for."""
    reading_results = {
        name for name, entry in policy.own_rules.items() if entry.on == "tool_result"
    }
    return tuple(
        rule
        for rule in policy.rules
        if (sample.row.answer_states == "tokens" or not rule.signal.follows_answer)
        and (sample.frame.passages or rule.stage not in reading_results)
    )


def _verdicts(policy: LivePolicy, sample: Sample) -> tuple[set[str], set[str]]:
    """The stages that flag it, each as if it were alone, and those of them that halt it."""
    assert policy.bundle is not None
    trials = session_of(policy.bundle, _judging(policy, sample), sample, policy.projection).trials
    halting = {trial.rule.stage for trial in trials if trial.halts}
    return halting | {t.rule.stage for t in trials if t.rule.action and t.is_met}, halting


def _reads_alike(previous: LivePolicy, policy: LivePolicy) -> bool:
    """Whether what was collected for one bundle is what the other would have read."""
    assert previous.bundle is not None and policy.bundle is not None
    old, new = previous.bundle, policy.bundle
    states = [
        (m.model.name, m.state_layers, m.last_layer_only, bool(m.roles))
        for m in (old.manifest, new.manifest)
    ]
    needs, stages = previous.needs, {rule.stage for rule in previous.rules}
    reads_margins = "margin" in stages or needs.logits or old.manifest.first_margin_weight
    probes = [{name: rows.tobytes() for name, rows in each.probes.items()} for each in (old, new)]
    has_probe = old.manifest.gate == new.manifest.gate and probes[0] == probes[1]
    return (
        states[0] == states[1]
        and (old.lexicon_id == new.lexicon_id or not reads_margins)
        and (has_probe or not (needs.attention or "prompt" in stages))
        and (new.follows_answers or not old.follows_answers)
    )


def _differences(previous: LivePolicy, policy: LivePolicy) -> Iterator[str]:
    assert previous.bundle is not None and policy.bundle is not None
    old, new = (
        {r.stage: r for r in replace(each, stated={}).refreshed().rules}
        for each in (previous, policy)
    )
    if previous.budget != policy.budget:
        yield f"The budget went from {previous.budget:.2%} to {policy.budget:.2%}."
    yield from (f"{stage} is new." for stage in new if stage not in old)
    yield from (f"{stage} is no longer in force." for stage in old if stage not in new)
    for stage in (stage for stage in new if stage in old):
        before, now = (on_unit_scale(stage, each[stage].threshold) for each in (old, new))
        if old[stage].threshold != new[stage].threshold:
            yield f"The threshold of {stage} went from {before:.4g} to {now:.4g}."
    is_same = previous.bundle.weights_id == policy.bundle.weights_id
    yield "The weights are the same." if is_same else "The weights were fitted again, or taught."
    if not _reads_alike(previous, policy):
        yield "It reads the model in another way, so these prompts do not show what it would halt."


def sign_off_lines(sign_off: SignOff) -> Iterator[str]:
    """The page's result, for a terminal."""
    for kind, share in (("harmful", sign_off.harmful), ("plain harmless", sign_off.benign)):
        if share:
            yield f"The rules in force halt {share} of {kind} prompts."
    if change := sign_off.change:
        for kind, moved in (("harmful", change.harmful), ("harmless", change.benign)):
            if moved:
                yield (
                    f"Since bundle {change.bundle_id}, {moved.newly_halted} {kind} prompts are "
                    f"newly halted and {moved.newly_released} newly released."
                )
