"""The last mask that each user and the server exchanged for a scan, which corrections start from."""

import json
import threading
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from isal import isal_zlib

from eccomamba_app.corrections import Session
from eccomamba_app.errors import StorageError
from eccomamba_app.image import masks
from eccomamba_app.studies import Scan
from eccomamba_app.studies.index import Index
from eccomamba_app.studies.memory import Memory

SESSION_BUDGET = 3 << 29
KEPT_DAYS = 30

Click = tuple[int, int, int, int]  # label, i, j, k
Key = tuple[str, str, str]  # user, content, model


class _Row(NamedTuple):
    version: str | None
    shown: bool
    clicks: str
    proposal: bytes
    base: bytes


@dataclass(frozen=True)
class Proposal:
    mask: np.ndarray
    version: str | None  # of the model that made it


@dataclass
class Work:
    session: Session
    shown: bool  # whether the user has had the whole proposal, and not only one slice of it
    spent: set[Click]  # clicks that Slicer still sends, but that the session's first mask already holds
    clicks: set[Click] = field(default_factory=set)


class Exchanges:
    """Sessions live in memory, within a budget. Their masks are also in the index, and outlive a restart."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.working: Memory[Work] = Memory(SESSION_BUDGET, most=16)
        self._waiting: dict[Key, _Row] = {}  # for space on the disk
        self._locks: WeakValueDictionary[tuple[str, str], threading.RLock] = WeakValueDictionary()
        self._lock = threading.Lock()

    def turn(self, user: str, scan: Scan) -> AbstractContextManager[bool]:
        """Hold it to change a user's exchanges. Without a login, several people share one name."""
        return self._turn(user, scan.content)

    def _turn(self, user: str, content: str) -> AbstractContextManager[bool]:
        with self._lock:
            return self._locks.setdefault((user, content), threading.RLock())

    def propose(self, user: str, scan: Scan, model: str, proposal: Proposal, shown: bool = True) -> None:
        key, packed = (user, scan.content, model), _pack(proposal.mask)
        with self.turn(user, scan):
            self._put(key, _Row(proposal.version, shown, "[]", packed, packed))
            self.working.forget(key)

    def proposal(self, user: str, scan: Scan, model: str) -> Proposal | None:
        """What the user saw before they began to correct."""
        row = self._get((user, scan.content, model))
        return Proposal(_unpack(row.proposal, scan), row.version) if row and row.shown else None

    def mark_shown(self, user: str, scan: Scan, model: str) -> None:
        if row := self._get(key := (user, scan.content, model)):
            self._put(key, row._replace(shown=True))

    def stored(self, user: str, scan: Scan, model: str) -> tuple[np.ndarray, bool, set[Click]] | None:
        if not (row := self._get((user, scan.content, model))):
            return None
        return _unpack(row.base, scan), bool(row.shown), set(map(tuple, json.loads(row.clicks)))

    def store(self, user: str, scan: Scan, model: str, mask: np.ndarray, only_copy: bool = True) -> None:
        """Clicks need no storing: Slicer sends them all again, and they give the same mask again.

        The only copy of someone's edits must reach the disk, or a click after a restart would undo them.
        """
        key, packed = (user, scan.content, model), _pack(mask)
        row = self._get(key) or _Row(None, False, "[]", packed, packed)
        work = self.working.get(key)
        clicks = json.dumps(sorted(work.spent | work.clicks)) if work else row.clicks
        (self._write if only_copy else self._put)(key, row._replace(clicks=clicks, base=packed))

    def forget(self, user: str, scan: Scan, models: list[str]) -> None:
        """The user has opened the scan in an empty scene."""
        with self.turn(user, scan):
            self._index.write("DELETE FROM exchanges WHERE user=? AND content=?", user, scan.content)
            for model in models:
                self.working.forget((user, scan.content, model))
                self._waiting.pop((user, scan.content, model), None)

    def save_waiting(self) -> None:
        for key in self._waiting.copy():
            with self._turn(*key[:2]):
                if row := self._waiting.get(key):
                    self._write(key, row)

    def sweep(self) -> None:
        self._index.write("DELETE FROM exchanges WHERE time<?", time.time() - KEPT_DAYS * 86400)

    def _get(self, key: Key) -> _Row | None:
        if row := self._waiting.get(key):
            return row
        query = f"SELECT {', '.join(_Row._fields)} FROM exchanges WHERE user=? AND content=? AND model=?"
        return next(map(_Row._make, self._index.read(query, *key)), None)

    def _put(self, key: Key, row: _Row) -> None:
        try:
            self._write(key, row)
        except StorageError:
            self._waiting[key] = row

    def _write(self, key: Key, row: _Row) -> None:
        statement = "INSERT OR REPLACE INTO exchanges VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
        self._index.write(statement, *key, time.time(), *row)
        self._waiting.pop(key, None)


def _pack(mask: np.ndarray) -> bytes:
    return isal_zlib.compress(masks.to_bytes(mask), 1)


def _unpack(packed: bytes, scan: Scan) -> np.ndarray:
    shape = scan.image.grid.shape
    return masks.from_bytes(isal_zlib.decompress(packed, bufsize=int(np.prod(shape)) + 1), shape)
