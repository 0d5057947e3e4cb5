"""Who may use a server that listens on a network. Each user's address holds a secret of their own."""

import hashlib
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from eccomamba_app.errors import InputError
from eccomamba_app.storage import home, replacing

PREFIX = "/u/"  # the stock extension keeps the address's path on every call, where it drops its login


class User(BaseModel):
    name: str
    added: datetime
    secret_sha256: str


class _File(BaseModel):
    format: Literal[1] = 1
    users: list[User] = []


def all_users() -> list[User]:
    try:
        return _File.model_validate_json(_path().read_bytes()).users
    except FileNotFoundError:
        return []
    except ValidationError as error:
        raise InputError(
            "The list of users is damaged. Remove users.json and add the users again."
        ) from error


def add(name: str) -> str:
    """Return the path of the user's address. Only its hash is kept."""
    if not re.fullmatch(r"\w[\w.@ '-]{0,63}", name):
        raise InputError("A user's name has up to 64 letters, digits, spaces and the signs . @ ' - _")
    secret = secrets.token_urlsafe(24)
    with _editing() as users:
        if any(user.name.casefold() == name.casefold() for user in users):
            raise InputError(f"'{name}' exists. For a new address, run `eccomamba users remove` first.")
        users.append(User(name=name, added=datetime.now(UTC), secret_sha256=_hash(secret)))
    return PREFIX + secret


def remove(name: str) -> None:
    with _editing() as users:
        if name not in (names := [user.name for user in users]):
            raise InputError(f"There is no user '{name}'. The users are: {', '.join(names) or 'none'}.")
        del users[names.index(name)]


def identify(secret: str) -> str | None:
    """The file is read each time, so a removal takes effect at once."""
    hashed = _hash(secret)
    return next(
        (user.name for user in all_users() if secrets.compare_digest(user.secret_sha256, hashed)), None
    )


def _hash(secret: str) -> str:
    # 192 random bits cannot be guessed, so a slow password hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _path() -> Path:
    return home() / "users.json"


@contextmanager
def _editing() -> Iterator[list[User]]:
    home().mkdir(parents=True, exist_ok=True)
    with FileLock(_path().with_suffix(".lock")):
        users = all_users()
        yield users
        with replacing(_path()) as draft:
            draft.touch(mode=0o600)
            draft.write_text(_File(users=users).model_dump_json(indent=2), encoding="utf-8")
