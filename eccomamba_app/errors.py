"""Errors meant for users. Each message names the cause and the fix."""

import errno
import logging
import threading
import traceback
from contextvars import ContextVar

log = logging.getLogger("eccomamba")
abandoned: ContextVar[threading.Event | None] = ContextVar(
    "set once nobody waits for this work", default=None
)


class EccoMambaError(Exception):
    """The command line and the server show these as plain text, without a traceback."""


class InputError(EccoMambaError):
    """A scan, label, data set or option cannot be used as given."""


class UnsuitableScanError(InputError):
    """A readable scan is not of the kind that the model was trained for."""


class ModelError(EccoMambaError):
    """A model is unknown, damaged or not in a state that allows the request."""


DISK_FULL = "The server's disk is full. Nothing stored earlier is lost. Free some space, then try again."


class NotFoundError(InputError):
    """There is no such case, label version or session."""


class ConflictError(InputError):
    """The request would tie a name or a label to other voxels."""


class StorageError(EccoMambaError):
    """The index or a file cannot be read or written."""


class DiskFullError(StorageError):
    def __init__(self, message: str = DISK_FULL) -> None:
        super().__init__(message)


class BusyError(EccoMambaError):
    """Work of this kind is running already."""


class OutOfMemoryError(EccoMambaError):
    """A later attempt may work."""


def printable(text: object) -> str:
    """Without control characters, or the stand-ins for a file name's undecodable bytes."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text))


def sentence(clause: str | None) -> str:
    return f"{clause[0].upper()}{clause[1:].rstrip('.')}." if clause else ""


def stop_if_abandoned() -> None:
    """Long work calls this between its steps."""
    if (event := abandoned.get()) and event.is_set():
        raise InputError("The client left before the answer was ready.")


def explained(error: BaseException) -> EccoMambaError:
    """Any failure in a server, as one for users. Messages may name a patient, so the log gets none."""
    if isinstance(error, EccoMambaError):
        return error
    frames = traceback.extract_tb(error.__traceback__)
    where = "".join(f"\n  {frame.filename}:{frame.lineno} in {frame.name}" for frame in frames)
    log.error("%s%s", type(error).__name__, where)
    no_space = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    # torch.save raises an error of its own on top of the system's.
    if any(isinstance(each, OSError) and each.errno in no_space for each in (error, error.__context__)):
        return DiskFullError()
    if isinstance(error, MemoryError) or "out of memory" in str(error) or "allocate memory" in str(error):
        return OutOfMemoryError(
            "The server ran out of memory. Try again when it is less busy, or crop the scan."
        )
    if isinstance(error, OSError):
        return EccoMambaError(f"The server could not use one of its files: {error.strerror or error}.")
    return EccoMambaError(
        f"The server failed with {type(error).__name__}: {error}. Its log says where; please report it."
    )
