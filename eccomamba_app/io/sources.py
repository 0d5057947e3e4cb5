"""What finding volume files and finding DICOM have in common. It loads no DICOM library."""

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path


def is_address(source: str | Path) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def stamp_of(status: os.stat_result) -> str:
    """Changes when the file is rewritten."""
    return f"{status.st_size}-{status.st_mtime_ns}"


def is_hidden(name: str) -> bool:
    """Of a file, a folder, or a path in a zip."""
    return any(part not in (".", "..") and part.startswith((".", "__MACOSX")) for part in name.split("/"))


def walk(root: Path, unreadable: Callable[[OSError], None] | None = None) -> Iterator[Path]:
    """The files at any depth that are not hidden, in order."""
    visited = set()  # links may form a loop
    for parent, folders, names in os.walk(root, onerror=unreadable, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        yield from (Path(parent, name) for name in sorted(names) if not is_hidden(name))
