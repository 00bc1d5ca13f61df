"""Finished work, keyed by a hash of its content and settings, safe against kill -9.

Keys never depend on a row's position: a checkpoint that did once put the second paper's
results on the wrong prompts (its appendix B).
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from haltline.errors import InputError
from haltline.schema import Floats

# Format 2 adds records of turns and of whole answers. Those of format 1 stay as they are.
FORMAT = 2
_FILE = "records.sqlite"


@dataclass(frozen=True)
class Entry:
    facts: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Floats] = field(default_factory=dict)


class RunFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self._explained():
            folder.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(folder / _FILE, timeout=30)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise InputError(
                    f"The run folder {folder} has format {version}, and this Haltline reads up "
                    f"to {FORMAT}. Upgrade it."
                )
            if version < FORMAT:
                self._database.executescript(
                    "CREATE TABLE IF NOT EXISTS records"
                    " (key TEXT PRIMARY KEY, facts TEXT NOT NULL, arrays BLOB NOT NULL);"
                    f"PRAGMA user_version = {FORMAT};"
                )

    def __contains__(self, key: str) -> bool:
        return self.facts(key) is not None

    def facts(self, key: str) -> dict[str, Any] | None:
        with self._explained():
            query = self._database.execute("SELECT facts FROM records WHERE key = ?", (key,))
            row = query.fetchone()
        return None if row is None else dict(json.loads(row[0]))

    def __getitem__(self, key: str) -> Entry:
        with self._explained():
            query = self._database.execute(
                "SELECT facts, arrays FROM records WHERE key = ?", (key,)
            )
            row = query.fetchone()
        if row is None:
            raise KeyError(key)
        return Entry(json.loads(row[0]), safetensors.numpy.load(row[1]))

    def __setitem__(self, key: str, entry: Entry) -> None:
        arrays = {name: np.ascontiguousarray(array) for name, array in entry.arrays.items()}
        row = (key, json.dumps(entry.facts), safetensors.numpy.save(arrays))
        with self._explained(), self._database:
            self._database.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", row)

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"Cannot use the run folder {self.folder}: {error}. Finished work is kept, so "
                "fix the cause and run the same command again."
            ) from error
