"""Where the user's data lives, and how files get there whole."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs


def home() -> Path:
    """The folder for trained versions, users and caches."""
    chosen = os.environ.get("ECCOMAMBA_HOME") or platformdirs.user_data_dir("eccomamba", appauthor=False)
    return Path(chosen).expanduser().absolute()


def private_folder(path: Path) -> Path:
    """Make a folder for patient data, which only this account can enter."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if path.stat().st_mode & 0o077:
        with suppress(OSError):  # some shares have no modes
            path.chmod(0o700)
    return path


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


def move_into_place(source: Path, target: Path, private: bool = False) -> None:
    """Rename a finished file so that it survives a power cut."""
    if private:
        with suppress(OSError):
            source.chmod(0o600)
    target.parent.mkdir(parents=True, exist_ok=True)
    if os.access(source, os.W_OK):
        with source.open("rb+") as file:
            os.fsync(file.fileno())
    source.replace(target)
    sync_folder(target.parent)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut. Windows cannot open folders."""
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
