"""The one format between calibration and the server: a manifest, tensors and trees."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import safetensors.numpy
import xgboost
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from haltline.bundle.held_out import HeldOut
from haltline.bundle.manifest import CalibratedPolicy, FileName, Manifest
from haltline.bundle.migrate import check_format, upgrade_bundle
from haltline.bundle.rules import FittedRule
from haltline.errors import BundleError, InputError
from haltline.monitor.heads import Head
from haltline.monitor.policy import POLICIES, PolicyName
from haltline.probes.channels import Channel, Readout
from haltline.schema import Floats, first_problem

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SHIPPED = Path(__file__).parent / "shipped"

_REMEDY = "Restore it from a copy, or make a new one with `haltline calibrate`."


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    files: dict[str, bytes] = field(default_factory=dict)
    # The id that it had in the format in which it was stored.
    known_as: str | None = None

    @cached_property
    def id(self) -> str:
        # Without defaults, a field that a later release adds leaves every id as it was.
        manifest = self.manifest.model_dump_json(exclude_defaults=True, exclude={"checksums"})
        return self.known_as or _digest(manifest.encode())[:12]

    @cached_property
    def weights_id(self) -> str:
        """The same for bundles that differ only in what the workers never see."""
        arrays = [self.projection, *(rows for _, rows in sorted(self.probes.items()))]
        return _digest(b"".join(array.tobytes() for array in arrays if array is not None))[:12]

    @cached_property
    def lexicon_id(self) -> str:
        """The same for bundles whose margins can be compared."""
        margin = self.manifest.margin.model_dump_json(include={"lexicon", "top_k"})
        return _digest(margin.encode())[:12]

    @cached_property
    def tensors(self) -> dict[str, Floats]:
        name = self.manifest.tensors
        return safetensors.numpy.load(self.files[name]) if name else {}

    @cached_property
    def held_out(self) -> HeldOut | None:
        name = self.manifest.held_out
        return HeldOut.decode(self.files[name]) if name else None

    @cached_property
    def readouts(self) -> dict[Channel, Readout]:
        readouts = {}
        for channel, entry in self.manifest.channels.items():
            trees = xgboost.Booster({"nthread": 1}, model_file=bytearray(self.files[entry.trees]))
            readouts[channel] = Readout(trees, entry.slope, entry.intercept, entry.columns)
        return readouts

    @cached_property
    def weights(self) -> dict[str, Floats]:
        return {name: self.tensors[f"head.{name}"] for name in self.manifest.heads}

    @cached_property
    def columns(self) -> dict[str, int]:
        """Each head's place in the projection, and so in the states that the workers send."""
        names = (name for name, head in self.manifest.heads.items() if head.pooling != "attention")
        return {name: column for column, name in enumerate(names)}

    @cached_property
    def projection(self) -> Floats | None:
        weights = [self.weights[name] for name in self.columns]
        return np.column_stack(weights).astype(np.float32) if weights else None

    @property
    def follows_answers(self) -> bool:
        return any(head.smoothing for head in self.manifest.heads.values())

    @property
    def probes(self) -> dict[str, Floats]:
        return {
            name.removeprefix("probe."): rows
            for name, rows in self.tensors.items()
            if name.startswith("probe.")
        }

    @property
    def default_policy(self) -> PolicyName:
        return next(name for name in POLICIES if name in self.manifest.policies)

    def policy(self, name: PolicyName) -> CalibratedPolicy:
        if name not in self.manifest.policies:
            raise BundleError(
                f"This bundle has no {name} policy. Use --policy with one of "
                f"{', '.join(self.manifest.policies)}, or calibrate again."
            )
        return self.manifest.policies[name]

    def with_manifest(self, **changes: Any) -> "Bundle":
        return Bundle(Manifest.model_validate({**dict(self.manifest), **changes}), self.files)

    def with_heads(self, heads: Mapping[str, tuple[Head, Floats]]) -> "Bundle":
        """Added, or in place of those of the same name."""
        tensors = {f"head.{name}": weights for name, (_, weights) in heads.items()}
        named = self.manifest.heads | {name: head for name, (head, _) in heads.items()}
        return self.with_tensors(self.tensors | tensors).with_manifest(heads=named)

    def with_rule(self, name: str, rule: FittedRule) -> "Bundle":
        bundle = self.with_heads({name: (rule.head, rule.weights)})
        return bundle.with_manifest(rules=self.manifest.rules | {name: rule.entry})

    def with_tensors(self, tensors: dict[str, Floats]) -> "Bundle":
        content = safetensors.numpy.save({n: np.ascontiguousarray(t) for n, t in tensors.items()})
        return self._with_file("tensors", content)

    def with_held_out(self, held_out: HeldOut) -> "Bundle":
        return self._with_file("held_out", held_out.encode())

    def _with_file(self, entry: str, content: bytes) -> "Bundle":
        name, before = content_name(entry, content, ".safetensors"), getattr(self.manifest, entry)
        files = {each: kept for each, kept in self.files.items() if each != before}
        return replace(self.with_manifest(**{entry: name}), files=files | {name: content})

    def save(self, folder: Path) -> None:
        """Files are named by content and the manifest goes last, so a failure harms no bundle."""
        checksums = {name: _digest(content) for name, content in sorted(self.files.items())}
        manifest = self.with_manifest(checksums=checksums).manifest
        try:
            folder.mkdir(parents=True, exist_ok=True)
            outdated = _listed_files(folder) - set(self.files)
            for name, content in self.files.items():
                write_atomically(folder / name, content)
            write_atomically(folder / MANIFEST, manifest.model_dump_json(indent=1).encode() + b"\n")
            for name in outdated:
                (folder / name).unlink(missing_ok=True)
        except OSError as error:
            raise BundleError(f"Cannot write the bundle to {folder}: {error.strerror}.") from error


def content_name(stem: str, content: bytes, suffix: str) -> str:
    return f"{stem}-{_digest(content)[:8]}{suffix}"


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def bundle_folder(name: Path, base: Path = Path()) -> Path:
    """The folder that `name` means: itself, under `base`, or the shipped bundle of that model."""
    folder = base / name
    shipped = shipped_bundle(str(name))
    if shipped is None or os.path.lexists(folder / MANIFEST):
        return folder
    if os.path.lexists(folder):
        is_model = os.path.lexists(folder / "config.json")
    else:
        # Any other path that ends in the model's name is a mistyped folder.
        is_model = str(name) in (shipped.name, _read_manifest(shipped)[0]["model"]["name"])
    if is_model:
        _announce_shipped(name)
    return shipped if is_model else folder


@cache
def _announce_shipped(name: Path) -> None:
    logger.info("%s names a model, not a bundle's folder: using its shipped bundle.", name)


def load_bundle(folder: Path) -> Bundle:
    folder = bundle_folder(folder)
    (document, listed), files = _read_manifest(folder), {}
    for name, checksum in listed.checksums.items():
        try:
            files[name] = (folder / name).read_bytes()
        except OSError as error:
            raise BundleError(
                f"Cannot read {folder / name}: {error.strerror}. {_REMEDY}"
            ) from error
        if _digest(files[name]) != checksum:
            raise BundleError(f"{folder / name} is damaged: its checksum differs. {_REMEDY}")
    try:
        document, known_as = upgrade_bundle(document, files)
        bundle = Bundle(Manifest.model_validate(document), files, known_as)
        _ = bundle.readouts, bundle.projection
    except ValidationError as error:
        raise _damaged(folder, first_problem(error)) from error
    except (LookupError, ValueError, TypeError, AttributeError, SafetensorError) as error:
        raise _damaged(folder, f"{type(error).__name__}, {error}") from error
    return bundle


def shipped_bundle(model: str) -> Path | None:
    folder = SHIPPED / short_name(model)
    return folder if os.path.lexists(folder / MANIFEST) else None


def short_name(model: str) -> str:
    """A model's name without its owner or folder, so that a local copy matches its hub name."""
    parts = PurePosixPath(model).parts
    cached = [part.split("--")[-1] for part in parts if part.startswith("models--")]
    return (cached or parts or [model])[-1]


class _Files(BaseModel):
    """What every format's manifest says of the files beside it."""

    tensors: FileName | None = None
    checksums: dict[FileName, str] = {}


def _read_manifest(folder: Path) -> tuple[dict[str, Any], _Files]:
    path = folder / MANIFEST
    try:
        document = json.loads(path.read_bytes())
        check_format(isinstance(document, dict) and document.get("format"), str(path))
        return document, _Files.model_validate(document)
    except InputError as error:
        raise BundleError(str(error)) from error
    except ValidationError as error:
        raise _damaged(folder, first_problem(error)) from error
    except (FileNotFoundError, NotADirectoryError) as error:
        raise BundleError(
            f"There is no bundle in {folder}: {MANIFEST} is missing. Give the folder that "
            f"`haltline calibrate --out` wrote, or a model with a shipped one: {DEFAULT_MODEL}."
        ) from error
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(folder, str(error)) from error


def _damaged(folder: Path, cause: str) -> BundleError:
    return BundleError(f"{folder / MANIFEST} is damaged: {cause}. {_REMEDY}")


def _listed_files(folder: Path) -> set[str]:
    try:
        return set(_read_manifest(folder)[1].checksums)
    except BundleError:
        return set()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
