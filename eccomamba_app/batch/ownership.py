"""Tell our own unchanged outputs from files that somebody made or edited."""

import hashlib
import os
from pathlib import Path

from eccomamba_app.errors import InputError
from eccomamba_app.io.sources import fingerprint
from eccomamba_app.storage import checksum, write_atomically


class Ledger:
    """Holds an empty file, named after the path and the content, for each file written under `base`."""

    def __init__(self, marks: Path, base: Path, overwrite: bool = False) -> None:
        self.marks, self.base, self.overwrite = marks, base, overwrite

    def is_ours(self, path: Path) -> bool:
        return path.is_file() and self._present_mark(path).exists()

    def once_wrote(self, path: Path) -> bool:
        """Whatever has become of the file since."""
        return any(self.marks.glob(self._mark(path, "*").name))

    def check(self, path: Path) -> None:
        if os.path.lexists(path) and not self.overwrite and not self.is_ours(path):
            raise InputError(
                f"{path} exists, and was made by something else or edited since. "
                "Move it, choose another output, or replace it with --overwrite."
            )

    def write(self, path: Path, content: bytes) -> None:
        self.check(path)
        old = self._present_mark(path) if path.is_file() else None
        new = self._mark(path, hashlib.sha256(content).hexdigest())
        # Marked first, so that whichever content a kill leaves behind is known as ours.
        self.marks.mkdir(parents=True, exist_ok=True)
        new.touch()
        if old != new:
            write_atomically(path, content)
            if old:
                old.unlink(missing_ok=True)

    def remove_if_ours(self, path: Path) -> None:
        if self.is_ours(path):
            mark = self._present_mark(path)
            path.unlink()
            mark.unlink()

    def _present_mark(self, path: Path) -> Path:
        return self._mark(path, checksum(path))

    def _mark(self, path: Path, digest: str) -> Path:
        return self.marks / f"{fingerprint(path.relative_to(self.base).as_posix())}-{digest[:32]}"
