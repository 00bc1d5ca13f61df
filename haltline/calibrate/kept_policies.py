"""`calibrate --keep`: a new bundle takes the papers' policies from an earlier one.

Training their probe takes longer than all the rest, and new heads do not change it.
"""

from dataclasses import replace

from haltline.bundle.identity import check_model
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.settings import RunSettings
from haltline.calibrate.recalibration import for_budget
from haltline.errors import InputError

PROBED = {"paper", "aap"}


def check_keepable(earlier: Bundle) -> None:
    if not PROBED & earlier.manifest.policies.keys():
        raise InputError("--keep: that bundle has neither a `paper` nor an `aap` policy.")


def check_alike(earlier: Bundle, settings: RunSettings) -> None:
    """Their thresholds hold only for the same model and the same margin."""
    margin, taps = earlier.manifest.margin, settings.taps
    if differences := check_model(earlier.manifest.model, settings.identity, False):
        raise InputError(f"--keep: {differences[0]}")
    if (margin.lexicon, margin.top_k, margin.rule) != (taps.lexicon, taps.top_k, settings.rule):
        raise InputError("--keep: that bundle has another lexicon, top-k, window or crossing.")
    if not taps.state_layers:
        raise InputError("--keep is for new heads, and this calibration fits none.")


def with_policies_of(earlier: Bundle, bundle: Bundle) -> Bundle:
    name, new = earlier.id, bundle.manifest
    earlier = earlier if earlier.manifest.budget == new.budget else for_budget(earlier, new.budget)
    old = earlier.manifest
    kept = {each: policy for each, policy in old.policies.items() if each in PROBED}
    unused = {channel.trees for channel in new.channels.values()}
    files = {each: content for each, content in bundle.files.items() if each not in unused}
    files |= {channel.trees: earlier.files[channel.trees] for channel in old.channels.values()}
    probes = {f"probe.{channel}": rows for channel, rows in earlier.probes.items()}
    scores = {each: values for each, values in old.reference.items() if each == "prompt_score"}
    merged = replace(bundle, files=files).with_tensors(bundle.tensors | probes)
    return merged.with_manifest(
        policies=new.policies | kept,
        gate=old.gate,
        channels=old.channels,
        reference=new.reference | scores,
        provenance=new.provenance.model_copy(update={"kept_from": name}),
    )
