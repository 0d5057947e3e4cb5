"""Errors meant for users. Each message names the cause and the fix."""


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
