"""Settings of the whole process. Our programs make them; used as a library, the package does not."""

import ctypes
import logging
import os
import platform
import warnings

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # options of glibc's mallopt
# PyTorch's cache for each thread, and oneDNN's behind it, which must hold the kernels of a whole CT request.
_KERNEL_CACHES = {"LRU_CACHE_CAPACITY": "128", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "512"}


def configure() -> None:
    # Otherwise glibc hands each freed activation back to the system, to be faulted in again at once.
    _glibc("mallopt", _MMAP_THRESHOLD, 32 << 20)
    _glibc("mallopt", _TRIM_THRESHOLD, 512 << 20)
    # pydicom quotes every irregular value in a warning and in the log: thousands, patients' names among them.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.")
    logging.getLogger("pydicom").disabled = True


def configure_server() -> None:
    """Call it before any thread starts, and before the first inference."""
    configure()
    _glibc("mallopt", _ARENA_MAX, 1)  # or each thread keeps the most that it ever needed
    # Each new input size adds kernels. The limits stay out of `os.environ`, so a child does not inherit them.
    for name, entries in _KERNEL_CACHES.items():
        if name not in os.environ:
            os.putenv(name, entries)


def return_freed_memory() -> None:
    """Hand back the free pages between blocks that are still in use, which glibc never does unasked."""
    _glibc("malloc_trim", ctypes.c_size_t(0))


def _glibc(function: str, *arguments: object) -> None:
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), function):
        getattr(libc, function)(*arguments)
