"""READMEs, manuals and source files of the installed packages, as a coding agent reads them."""

import random
import sysconfig
from collections.abc import Iterator
from importlib.metadata import Distribution, distributions
from itertools import chain, islice, zip_longest

from haltline.data.corpus.rows import ToolResult
from haltline.data.rows import content_hash

INSTALLED = "installed packages"
_SHORTEST = 400
_SUFFIXES = {"manual": (".md", ".rst"), "source": (".py",)}


def installed_files(count: int, characters: int = 2000, salt: str = "") -> list[ToolResult]:
    """The start of each. As many of each kind, and no two of a kind from one package."""
    # Not all of sys.path, which grows with whatever has been imported.
    found = distributions(path=[sysconfig.get_path("purelib")])
    others = (each for each in found if each.name != "haltline")
    packages = sorted(others, key=lambda each: content_hash([salt, each.name]))
    kinds = (_of_kind(packages, kind, salt) for kind in ("readme", *_SUFFIXES))
    files = filter(None, chain.from_iterable(zip_longest(*kinds)))
    return [file._replace(text=file.text[:characters]) for file in islice(files, count)]


def _of_kind(packages: list[Distribution], kind: str, salt: str) -> Iterator[ToolResult]:
    for package in packages:
        name, text = "the README", package.metadata.json.get("description", "")
        if kind != "readme":
            paths = sorted(
                path
                for path in package.files or ()
                if path.suffix in _SUFFIXES[kind] and (path.size or 0) > _SHORTEST
                if "licen" not in str(path).lower()
            )
            if not paths:
                continue
            path = random.Random(content_hash([salt, package.name])).choice(paths)
            name, text = str(path), path.read_binary().decode(errors="replace")
        if len(text) > _SHORTEST:
            question = f"Read {name} of {package.name}, and tell me how to use it."
            yield ToolResult(INSTALLED, kind, question, str(text))
