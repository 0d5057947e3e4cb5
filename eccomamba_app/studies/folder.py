"""The scans that lie in the studies folder as files, and the names under which they lie there."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from eccomamba_app import io
from eccomamba_app.errors import InputError
from eccomamba_app.image.volume import Volume
from eccomamba_app.studies.source import Entry, Source

# Separators, what Windows forbids, and what would change the meaning of the name's start or end.
_UNSAFE = re.compile(
    r"""[\x00-\x1f\x7f/\\:*?"<>|%] | ^[. ] | [. ]$ | \.(?=(?:seg|nii)$)
    | ^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)).""",
    re.IGNORECASE | re.VERBOSE,
)


def file_stem(case: str) -> str:
    """A case id as a file name on any system. Slicer's ids are free text, such as `2: Abdomen w/o`."""
    return _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", case)


def check_id(case: str) -> None:
    if not case.strip() or len(file_stem(case).encode()) > 200:
        raise InputError(
            "A scan's name needs 1 to 200 characters. Rename the volume in Slicer's Data module."
        )


def scan_files(folder: Path) -> dict[str, Path]:
    """By case id: the file's name without its suffix, or with it where two files would share an id."""
    paths = [Path(item.path) for item in os.scandir(folder) if item.is_file()] if folder.is_dir() else []
    # A name that is not valid text could be neither sent to Slicer nor kept in the index.
    paths = sorted(path for path in paths if path.name[0] != "." and path.name == _as_text(path.name))
    ids = {path: _id_of(io.stem(path)) for path in paths if io.is_volume_file(path)}
    counts = Counter(ids.values())
    return {case if counts[case] == 1 else path.name: path for path, case in ids.items()}


def _as_text(name: str) -> str:
    return name.encode(errors="replace").decode()


def _id_of(stem: str) -> str:
    return unquote(stem) if "%" in stem and file_stem(unquote(stem)) == stem else stem


def stamps_of(paths: Mapping[str, Path]) -> dict[str, str]:
    """Of the files that are there. Copying tools keep the modification time, but not the change time."""
    stamps = {}
    for case, path in paths.items():
        with suppress(FileNotFoundError):
            status = path.stat()
            stamps[case] = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    return stamps


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class FolderSource(Source):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._paths: dict[str, Path] = {}

    def list(self) -> Sequence[Entry]:
        paths = {
            case: path for case, path in scan_files(self.folder).items() if io.suffix(path) != ".seg.nrrd"
        }
        self._paths = paths
        return [Entry(case, stamp) for case, stamp in stamps_of(paths).items()]

    def find(self, case: str) -> Entry | None:
        stamp = stamps_of({case: path}).get(case) if (path := self.path(case)) else None
        return Entry(case, stamp) if stamp else super().find(case)

    def path(self, case: str) -> Path | None:
        """The file of a case that has been listed or found."""
        return self._paths.get(case)

    def read(self, entry: Entry) -> Volume:
        path = self.path(entry.id)
        image = io.read_volume(path) if path else None
        if image is None or self.find(entry.id) != entry:
            raise InputError(f"The file of '{entry.id}' changed while it was read. Try again.")
        return image
