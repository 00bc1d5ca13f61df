"""A folder that holds the pinned files: the user's cache, filled as needed, or a mirror."""

import hashlib
import os
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import requests
import urllib3

from haltline.data.corpus.catalogue import File, Source
from haltline.errors import InputError

PUBLISHERS = "https://raw.githubusercontent.com"
RETRY = urllib3.Retry(
    4,
    connect=2,
    backoff_factor=1,
    status_forcelist=(429, 500, 502, 503, 504),
    retry_after_max=120,
    raise_on_status=False,
)


def location(source: Source, file: File) -> str:
    """The same below the publishers' address, the cache and a mirror."""
    return f"{source.repository}/{source.commit}/{file.path}"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "haltline" / "corpus"


def lacking(source: Source, folder: Path) -> Iterator[File]:
    for file in source.files:
        with suppress(OSError):
            if _is_pinned((folder / location(source, file)).read_bytes(), file):
                continue
        yield file


def fill_cache(sources: Sequence[Source], cache: Path) -> Iterator[tuple[str, str]]:
    """Download what the cache lacks. Yields the name and cause of each source that fails."""
    # One host serves every source: once it is unreachable or limits us, the rest would only wait.
    host_fault = None
    with requests.Session() as session:
        session.mount(PUBLISHERS, requests.adapters.HTTPAdapter(max_retries=RETRY))
        session.verify = os.environ.get("SSL_CERT_FILE") or True
        for source in sources:
            for file in lacking(source, cache):
                try:
                    cause = host_fault or _download(session, location(source, file), file, cache)
                except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
                    # The error's own text may hold a proxy's password.
                    cause = host_fault = f"the download failed with {type(error).__name__}"
                if cause:
                    host_fault = cause if cause == "HTTP 429" else host_fault
                    yield source.name, cause
                    break


def _download(session: requests.Session, place: str, file: File, cache: Path) -> str | None:
    print(f"Downloading {cache / place} ({file.size / 1e6:.1f} MB)", file=sys.stderr)
    # RETRY ends with the headers, and a body can break off too.
    for _ in range(3):
        with session.get(f"{PUBLISHERS}/{quote(place)}", timeout=(5, 30), stream=True) as response:
            if not response.ok:
                return f"HTTP {response.status_code}"
            with suppress(urllib3.exceptions.HTTPError):
                if _is_pinned(data := response.raw.read(file.size + 1, decode_content=True), file):
                    _save(cache / place, data)
                    return None
    return f"{file.path} arrives incomplete or changed"


def _is_pinned(data: bytes, file: File) -> bool:
    return hashlib.sha256(data).hexdigest() == file.sha256


def _save(path: Path, data: bytes) -> None:
    # A name of its own, as two calibrations may share the cache.
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise InputError(
            f"{path} cannot be written ({error.strerror}). "
            "Set XDG_CACHE_HOME to a folder that you can write to and that has room."
        ) from error
