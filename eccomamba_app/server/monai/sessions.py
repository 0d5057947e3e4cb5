"""Volumes that Slicer sends for inference without adding them to the studies."""

import secrets
import time
from dataclasses import dataclass, replace
from pathlib import Path

from eccomamba_app import io
from eccomamba_app.errors import NotFoundError
from eccomamba_app.studies import Scan, Studies

IDLE_SECONDS = 3600
MOST = 64
_TELLING = 16  # characters of a key that tell its voxels


@dataclass
class Upload:
    path: Path
    content: str
    used: float
    resumed: bool  # it takes the place of one that had expired, so its scene goes on
    asked: bool = False
    stored: str | None = None  # the content of the case of the volume's name, if that is the same scan


class Sessions:
    def __init__(self, studies: Studies) -> None:
        self._studies = studies
        self._open: dict[str, Upload] = {}
        self._missed: dict[str, float] = {}

    def scan_of(self, file: Path) -> Scan:
        image = replace(io.read_volume(file), name="your volume")
        return Scan(None, image, self._studies.cases.identify(image))

    def add(self, file: Path) -> str:
        scan = self._studies.keep(self.scan_of(file))
        key = scan.content[:_TELLING] + secrets.token_hex(16)
        path = file.rename(self._studies.scratch.path / f"{key}{io.suffix(file)}")
        self._open[key] = Upload(
            path, scan.content, time.time(), bool(self._missed.pop(key[:_TELLING], None))
        )
        self.sweep()
        return key

    def renew(self, key: str) -> Upload | None:
        if upload := self._open.get(key):
            upload.used = time.time()
        elif len(self._missed) < MOST:
            self._missed[key[:_TELLING]] = time.time()
        return upload

    def open(self, key: str) -> tuple[Upload, Scan]:
        """Never falls back to a stored scan of the same name, which may be another patient's."""
        if not (upload := self.renew(key)):
            raise NotFoundError(
                "The server no longer holds your volume. Try again, and Slicer sends it anew."
            )
        image = self._studies.kept(upload.content)
        scan = (
            Scan(None, replace(image, name="your volume"), upload.content)
            if image
            else self.scan_of(upload.path)
        )
        return upload, self._studies.keep(scan)

    def remove(self, key: str) -> None:
        if upload := self._open.pop(key, None):
            upload.path.unlink(missing_ok=True)

    def sweep(self) -> None:
        oldest = time.time() - IDLE_SECONDS
        self._missed = {key: when for key, when in self._missed.copy().items() if when > oldest}
        newest_first = sorted(self._open.copy().items(), key=lambda item: -item[1].used)
        for place, (key, upload) in enumerate(newest_first):
            if place >= MOST or upload.used < oldest:
                self.remove(key)
