"""Where the user's data lives, and how files get there whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def home() -> Path:
    """The folder for trained versions, users and caches."""
    chosen = os.environ.get("ECCOMAMBA_HOME") or platformdirs.user_data_dir("eccomamba", appauthor=False)
    return Path(chosen).expanduser().absolute()


def shipped(folder: str) -> Path:
    """A data folder of the distribution: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling with the same suffixes, which takes the place of `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{secrets.token_hex(4)}{''.join(path.suffixes[-3:])[-32:].lower()}")
    try:
        yield draft
        move_into_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def move_into_place(source: Path, target: Path) -> None:
    """Rename a finished file so that it survives a power cut."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if os.access(source, os.W_OK):
        with source.open("rb+") as file:
            os.fsync(file.fileno())
    source.replace(target)
    sync_folder(target.parent)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut. Windows cannot open folders."""
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
