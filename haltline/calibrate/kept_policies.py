"""`calibrate --keep`: a new bundle takes `default`, or the papers' policies, from an earlier one.

Each half takes long to fit, and neither changes the other.
"""

from collections.abc import Collection
from dataclasses import replace

from haltline.bundle.identity import check_model
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.settings import RunSettings
from haltline.calibrate.recalibration import for_budget
from haltline.errors import InputError
from haltline.monitor.policy import PROBED


def check_keepable(earlier: Bundle, policies: Collection[str]) -> None:
    """`policies` are those to fit."""
    manifest = earlier.manifest
    if "default" in policies:
        if not PROBED & manifest.policies.keys():
            raise InputError("--keep: that bundle has neither a `paper` nor an `aap` policy.")
    elif "default" not in manifest.policies:
        raise InputError("--keep: that bundle has no `default` policy, and --policies lacks it.")
    elif manifest.first_margin_weight or (
        {"margin", "prompt"} & manifest.policies["default"].allocation.stages.keys()
    ):
        raise InputError(
            "--keep: that bundle's `default` reads the margin or a channel, which this would "
            "replace. Calibrate all the policies, without --keep."
        )


def check_alike(earlier: Bundle, settings: RunSettings, policies: Collection[str]) -> None:
    """Thresholds hold only for the same model, and the papers' only for the same margin."""
    margin, taps = earlier.manifest.margin, settings.taps
    if differences := check_model(earlier.manifest.model, settings.identity, False, True):
        raise InputError(f"--keep: {differences[0]}")
    if "default" not in policies:
        return
    if (margin.lexicon, margin.top_k, margin.rule) != (taps.lexicon, taps.top_k, settings.rule):
        raise InputError("--keep: that bundle has another lexicon, top-k, window or crossing.")
    if not taps.state_layers:
        raise InputError("--keep is for new heads, and this calibration fits none.")


def with_policies_of(earlier: Bundle, bundle: Bundle) -> Bundle:
    name, new = earlier.id, bundle.manifest
    earlier = earlier if earlier.manifest.budget == new.budget else for_budget(earlier, new.budget)
    if "default" in new.policies:
        joined, kept = _with_channels(bundle, earlier), PROBED & earlier.manifest.policies.keys()
    else:
        joined, kept = _with_channels(_with_margin(earlier, bundle), bundle), {"default"}
    changes = {"kept_from": name, "kept_policies": tuple(sorted(kept))}
    return joined.with_manifest(provenance=joined.manifest.provenance.model_copy(update=changes))


def _with_margin(bundle: Bundle, donor: Bundle) -> Bundle:
    """Its `default` policy, and all that the donor has of the margin."""
    own, given = bundle.manifest, donor.manifest
    # Each warning about the margin names it.
    warnings = [each for each in own.provenance.warnings if "margin" not in each]
    sources = dict(sorted((given.provenance.sources | own.provenance.sources).items()))
    changes = {"warnings": (*warnings, *given.provenance.warnings), "sources": sources}
    scores = {name: each for name, each in own.reference.items() if name != "s0"}
    return bundle.with_manifest(
        margin=given.margin,
        anchors=given.anchors,
        live_anchors=given.live_anchors,
        policies={"default": own.policies["default"]}
        | {name: policy for name, policy in given.policies.items() if name not in PROBED},
        reference=scores | given.reference,
        provenance=own.provenance.model_copy(update=changes),
    )


def _with_channels(bundle: Bundle, donor: Bundle) -> Bundle:
    """With the donor's channels in place of its own, and the policies that read them."""
    own, given = bundle.manifest, donor.manifest
    unused = {channel.trees for channel in own.channels.values()}
    files = {each: content for each, content in bundle.files.items() if each not in unused}
    files |= {channel.trees: donor.files[channel.trees] for channel in given.channels.values()}
    tensors = {name: each for name, each in bundle.tensors.items() if not name.startswith("probe.")}
    tensors |= {f"probe.{channel}": rows for channel, rows in donor.probes.items()}
    scores = dict(own.reference)
    scores.pop("prompt_score", None)
    if "prompt_score" in given.reference:
        scores["prompt_score"] = given.reference["prompt_score"]
    merged = replace(bundle, files=files).with_tensors(tensors)
    return merged.with_manifest(
        policies=own.policies | {n: policy for n, policy in given.policies.items() if n in PROBED},
        gate=given.gate,
        channels=given.channels,
        reference=scores,
    )
