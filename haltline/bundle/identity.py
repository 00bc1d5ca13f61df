"""Whether a bundle is for the model that is being served."""

from haltline.bundle.manifest import ModelIdentity
from haltline.bundle.store import short_name
from haltline.errors import BundleError

# Rounding between these was measured to move every score very little, but for the probe's.
_ALIKE = {"float32", "bfloat16"}


def check_model(
    calibrated: ModelIdentity, served: ModelIdentity, same_model: bool, uses_probe: bool = False
) -> list[str]:
    """Raise if the thresholds cannot hold for the served model; return lesser differences."""
    remedy = f"Run `haltline calibrate {served.name}` with the flags that you serve with."
    renamed = short_name(calibrated.name).lower() != short_name(served.name).lower()
    if calibrated.architecture != served.architecture or (renamed and not same_model):
        same_shape = calibrated.architecture == served.architecture
        hint = " If these are the same weights under another name, pass --same-model."
        raise BundleError(
            f"The bundle is for another model: {calibrated.name}, not {served.name}. {remedy}"
            + (hint if same_shape else "")
        )
    for what, before, now in (
        ("tokenizer", calibrated.tokenizer_hash, served.tokenizer_hash),
        ("chat template", calibrated.template_hash, served.template_hash),
        ("set of chat template options", calibrated.template_options, served.template_options),
    ):
        if before != now:
            raise BundleError(f"The bundle was calibrated with another {what}. {remedy}")
    # A folder has no revision to compare.
    if calibrated.revision and served.revision not in (None, calibrated.revision):
        weights = f"revision {calibrated.revision}, and this is {served.revision}"
    elif calibrated.quantisation != served.quantisation:
        weights = f"quantisation {calibrated.quantisation}, and this is {served.quantisation}"
    else:
        weights = None
    if weights and not same_model:
        raise BundleError(
            f"The bundle was calibrated on other weights: {weights}. {remedy} To trust its "
            "thresholds anyway, pass --same-model."
        )
    dtypes = {calibrated.dtype, served.dtype}
    if len(dtypes) == 1 or (dtypes == _ALIKE and not uses_probe):
        return []
    return [
        f"The bundle was calibrated with dtype {calibrated.dtype}, and the server has "
        f"{served.dtype}. Scores can shift: check the halt rate in shadow mode, or run `haltline "
        "calibrate --from`."
    ]
