"""How a failure reaches the user, and the log. Messages may name a patient's file, so the log gets none."""

import errno
import logging
import traceback

from eccomamba_app.errors import (
    DISK_FULL,
    ConflictError,
    EccoMambaError,
    InputError,
    NotFoundError,
    StorageError,
)

log = logging.getLogger("eccomamba")


class RefusalError(EccoMambaError):
    """A refusal with its own HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


_STATUSES = ((NotFoundError, 404), (ConflictError, 409), (StorageError, 507), (InputError, 400))
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def describe(error: BaseException) -> tuple[int, str]:
    """An HTTP status, and a text that says what to do."""
    if isinstance(error, RefusalError):
        return error.status, str(error)
    if isinstance(error, EccoMambaError):
        return next((status for kind, status in _STATUSES if isinstance(error, kind)), 500), str(error)
    # Frames without their source lines or the message say where it happened, and nothing about whom.
    frames = traceback.extract_tb(error.__traceback__)
    where = "".join(f"\n  {frame.filename}:{frame.lineno} in {frame.name}" for frame in frames)
    log.error("%s%s", type(error).__name__, where)
    # torch.save raises an error of its own on top of the system's.
    if any(isinstance(each, OSError) and each.errno in _NO_SPACE for each in (error, error.__context__)):
        return 507, DISK_FULL
    if isinstance(error, MemoryError) or "out of memory" in str(error) or "allocate memory" in str(error):
        return 503, "The server ran out of memory. Try again when it is less busy, or crop the scan."
    if isinstance(error, OSError):
        return 500, f"The server could not use one of its files: {error.strerror or error}."
    return (
        500,
        f"The server failed with {type(error).__name__}: {error}. Its log says where; please report it.",
    )
