"""Refusals that the server answers with a status of their own."""

from eccomamba_app.errors import EccoMambaError, InputError

DISK_FULL = "The server's disk is full. Nothing stored earlier is lost. Free some space, then try again."


class NotFoundError(InputError):
    """There is no such case, label version or session."""


class ConflictError(InputError):
    """The request would tie a name or a label to other voxels."""


class StorageError(EccoMambaError):
    """The index or a file cannot be read or written."""
