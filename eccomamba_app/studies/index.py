"""The SQLite file that holds a studies folder's records."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from eccomamba_app.errors import DISK_FULL, StorageError

FORMAT = 1
_TABLES = (
    # What each case's voxels hashed to when its source last gave this stamp.
    "contents (case_id TEXT PRIMARY KEY, stamp TEXT, content TEXT, patient TEXT, copied INT)",
    "grids (digest TEXT, content TEXT, affine BLOB, PRIMARY KEY (digest, content))",
    "labels (uid TEXT PRIMARY KEY, case_id TEXT, content TEXT, tag TEXT, delivered INT, record TEXT)",
    # Label files that were in the folder already, by checksum: each is taken in once, for one scan.
    "found (sha256 TEXT, case_id TEXT, PRIMARY KEY (sha256, case_id))",
    "leases (case_id TEXT, user TEXT, content TEXT, opened REAL, until REAL, reversed INT, "
    "PRIMARY KEY (case_id, user))",
    "scores (case_id TEXT PRIMARY KEY, record TEXT)",
    "exchanges (user TEXT, content TEXT, model TEXT, time REAL, version TEXT, shown INT, clicks TEXT, "
    "proposal BLOB, base BLOB, PRIMARY KEY (user, content, model))",
    "runs (id TEXT PRIMARY KEY, record TEXT)",
)


class Index:
    """Each call has its own connection, so threads and processes can share one file.

    The journal is SQLite's default one: a write-ahead log would stop reads on a full disk,
    and does not work on network shares.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if (found := self.read("PRAGMA user_version")[0][0]) > FORMAT:
            raise StorageError(f"{path} has format {found}, from a newer EccoMamba. Upgrade this one.")
        if not found:
            with self.writing() as database:
                for table in _TABLES:
                    database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
                database.execute("CREATE INDEX IF NOT EXISTS labels_by_case ON labels (case_id)")
                database.execute(f"PRAGMA user_version = {FORMAT}")

    def read(self, query: str, *values: object) -> list[Any]:
        with self._connected() as database:
            return database.execute(query, values).fetchall()

    def write(self, statement: str, *values: object) -> None:
        with self.writing() as database:
            database.execute(statement, values)

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """A transaction that keeps other writers out from its start."""
        with self._connected() as database:
            database.execute("PRAGMA synchronous = EXTRA")
            database.execute("BEGIN IMMEDIATE")
            yield database
            database.execute("COMMIT")

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as database:
                yield database
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL or _is_full(self.path.parent):
                raise StorageError(DISK_FULL) from error
            raise StorageError(
                f"Cannot use the index {self.path}: {error}. Nothing was changed. "
                "Check that its disk has free space and can be written, then try again."
            ) from error


def _is_full(folder: Path) -> bool:
    """When it cannot make its journal, SQLite says only that a file would not open."""
    return folder.is_dir() and not shutil.disk_usage(folder).free
