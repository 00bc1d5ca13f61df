"""A job's rows and settings, and finished work keyed by its content. Safe against kill -9.

Keys never depend on a row's position: a checkpoint that did once put the second paper's
results on the wrong prompts (its appendix B).
"""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from haltline.bundle.migrate import upgrade_run_folder
from haltline.data.rows import Row
from haltline.errors import InputError
from haltline.schema import Entry

# A column for each field of a row. These two hold JSON.
_COLUMNS, _JSON = [field.name for field in fields(Row)], ("body", "channels")
_FLAGS = ("harmful", "built_in", "answer_harmful", "unusual_tokens")
_TABLES = f"""
CREATE TABLE IF NOT EXISTS records
  (key TEXT PRIMARY KEY, facts TEXT NOT NULL, arrays BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS rows (job, {", ".join(f'"{name}"' for name in _COLUMNS)});
"""


class RunFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self._explained():
            # It holds users' prompts, and answers to harmful ones.
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._database = sqlite3.connect(folder / "records.sqlite", timeout=30)
            upgrade_run_folder(self._database, _TABLES, f"The run folder {folder}")

    def rows(self, job: str) -> list[Row]:
        def row(values: Sequence[Any]) -> Row:
            cells = dict(zip(_COLUMNS, values[1:], strict=True))
            cells |= {name: bool(cells[name]) for name in _FLAGS if cells[name] is not None}
            body, channels = (json.loads(cells.pop(name)) for name in _JSON)
            return Row(body, channels=tuple(channels), **cells)

        return list(map(row, self._ask("SELECT * FROM rows WHERE job = ? ORDER BY rowid", job)))

    def set_rows(self, job: str, rows: Sequence[Row]) -> None:
        """Records stay, so a row that comes back needs no work."""
        values = (
            [job, *(json.dumps(vars(r)[n]) if n in _JSON else vars(r)[n] for n in _COLUMNS)]
            for r in rows
        )
        with self._explained(), self._database:
            self._database.execute("DELETE FROM rows WHERE job = ?", (job,))
            self._database.executemany(f"INSERT INTO rows VALUES (?{',?' * len(_COLUMNS)})", values)

    def facts(self, key: str) -> dict[str, Any] | None:
        found = self._ask("SELECT facts FROM records WHERE key = ?", key)
        return dict(json.loads(found[0][0])) if found else None

    def get(self, key: str) -> Entry | None:
        found = self._ask("SELECT facts, arrays FROM records WHERE key = ?", key)
        return (
            Entry(json.loads(found[0][0]), safetensors.numpy.load(found[0][1])) if found else None
        )

    def __setitem__(self, key: str, entry: Entry) -> None:
        arrays = {name: np.ascontiguousarray(array) for name, array in entry.arrays.items()}
        values = key, json.dumps(entry.facts), safetensors.numpy.save(arrays)
        self._ask("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", *values)

    def close(self) -> None:
        self._database.close()

    def _ask(self, query: str, *values: object) -> list[Any]:
        with self._explained(), self._database:
            return self._database.execute(query, values).fetchall()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"Cannot use the run folder {self.folder}: {error}. Finished work is kept, so "
                "fix the cause and run the same command again."
            ) from error
