"""Volumes that Slicer sends for inference without adding them to the studies."""

import secrets
import time
from dataclasses import dataclass, replace
from pathlib import Path

from eccomamba_app import io
from eccomamba_app.errors import NotFoundError
from eccomamba_app.studies import Datastore, Scan

IDLE_SECONDS = 3600
MOST = 64


@dataclass
class _Session:
    path: Path
    used: float


class Sessions:
    def __init__(self, store: Datastore) -> None:
        self._store = store
        self._open: dict[str, _Session] = {}

    def scan_of(self, file: Path) -> Scan:
        image = replace(io.read_volume(file), name="your volume")
        return Scan(None, image, self._store.identify(image))

    def add(self, upload: Path) -> str:
        scan, key = self.scan_of(upload), secrets.token_hex(16)
        self._open[key] = _Session(
            upload.rename(self._store.scratch.path / f"{key}{io.suffix(upload)}"), time.time()
        )
        self._store.volumes.put(key, scan, scan.image.voxels.nbytes)
        self.sweep()
        return key

    def renew(self, key: str) -> Path | None:
        if session := self._open.get(key):
            session.used = time.time()
        return session.path if session else None

    def open(self, key: str) -> Scan:
        """Never falls back to a stored scan of the same name, which may be another patient's."""
        if not (path := self.renew(key)):
            raise NotFoundError(
                "The server no longer holds your volume. Try again, and Slicer sends it anew."
            )
        scan = self._store.volumes.get(key) or self.scan_of(path)
        self._store.volumes.put(key, scan, scan.image.voxels.nbytes)
        return scan

    def remove(self, key: str) -> None:
        if session := self._open.pop(key, None):
            self._store.volumes.forget(key)
            session.path.unlink(missing_ok=True)

    def sweep(self) -> None:
        newest_first = sorted(self._open.copy().items(), key=lambda item: -item[1].used)
        for place, (key, session) in enumerate(newest_first):
            if place >= MOST or session.used < time.time() - IDLE_SECONDS:
                self.remove(key)
