"""The SQLite file of a studies folder. It can be lost: what matters also lies beside the label files."""

import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from eccomamba_app.errors import DiskFullError, StorageError, log
from eccomamba_app.studies.migrations import MIGRATIONS

FORMAT = len(MIGRATIONS)
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Index:
    """Each call has its own connection, so threads and processes can share one file.

    The journal is SQLite's default one: a write-ahead log would stop reads on a full disk,
    and does not work on network shares.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.refills: list[Callable[[], None]] = []  # called after a lost index was made anew
        self._prepare("PRAGMA quick_check(1)")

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
            database.executescript("PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON")
            database.execute("BEGIN IMMEDIATE")
            yield database
            database.execute("COMMIT")

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        with self._opened() as database:
            if _format_of(database) == FORMAT:
                yield database
                return
        self._prepare()
        for refill in self.refills:
            refill()
        with self._opened() as database:
            yield database

    def _prepare(self, check: str = "SELECT 'ok'") -> None:
        """Bring the file to the current format, and set a damaged one aside."""
        with self._opened() as database:
            if _format_of(database, check) == FORMAT:
                return
        with FileLock(self.path.with_suffix(".lock")):
            with self._opened() as database:
                found = _format_of(database, check)
            if found is None:
                aside = self.path.replace(self.path.with_name(f"index-damaged-{time.time():.0f}.sqlite"))
                self.path.with_name(f"{self.path.name}-journal").unlink(missing_ok=True)
                log.warning(
                    "The index was damaged, and is rebuilt from the label files. It is now %s.", aside
                )
            elif found > FORMAT:
                raise StorageError(
                    f"{self.path} has format {found}, from a newer EccoMamba. Upgrade this one."
                )
            with self._opened() as database:
                database.execute("BEGIN IMMEDIATE")
                for migrate in MIGRATIONS[found or 0 :]:
                    migrate(database, self.path.parent)
                database.execute(f"PRAGMA user_version = {FORMAT}")
                database.execute("COMMIT")

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as database:
                yield database
        except sqlite3.DatabaseError as error:
            code, folder = getattr(error, "sqlite_errorcode", None), self.path.parent
            # When it cannot make its journal, SQLite says only that a file would not open.
            if code == sqlite3.SQLITE_FULL or (folder.is_dir() and not shutil.disk_usage(folder).free):
                raise DiskFullError from error
            advice = "Check that its disk has free space and can be written, then try again."
            advice = "Start the server again, which rebuilds it." if code in _DAMAGED else advice
            raise StorageError(
                f"Cannot use the index {self.path}: {error}. Nothing was changed. {advice}"
            ) from error


def _format_of(database: sqlite3.Connection, check: str = "SELECT 'ok'") -> int | None:
    """None if the file is damaged."""
    try:
        sound = database.execute(check).fetchone() == ("ok",)
        return database.execute("PRAGMA user_version").fetchone()[0] if sound else None
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode in _DAMAGED:
            return None
        raise
