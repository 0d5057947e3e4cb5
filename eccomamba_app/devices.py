"""Choosing the processor, and what it can do."""

import ctypes
import os
import platform
from functools import cache

import torch

from eccomamba_app.errors import InputError

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # options of glibc's mallopt
# PyTorch's cache for each thread, and oneDNN's behind it, which must hold the kernels of a whole CT request.
_KERNEL_CACHES = {"LRU_CACHE_CAPACITY": "128", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "512"}


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """CUDA where there is one, unless `name` says otherwise."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    usable = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if str(name) not in usable and not (str(name) == "cuda" and len(usable) > 1):
        raise InputError(f"There is no device {str(name)!r} here. Choose from: {', '.join(usable)}.")
    return torch.device(name)


@cache
def keep_freed_memory() -> None:
    """Stop glibc from handing each freed activation back to the system, to be faulted in again at once."""
    _glibc("mallopt", _MMAP_THRESHOLD, 32 << 20)
    _glibc("mallopt", _TRIM_THRESHOLD, 512 << 20)


def share_freed_memory() -> None:
    """One pool for all threads, or each keeps the most that it ever needed. Call it before they start."""
    _glibc("mallopt", _ARENA_MAX, 1)


def limit_kernel_caches() -> None:
    """Each new input size adds kernels, up to hundreds of MB a thread. Call it before the first inference.

    The limits stay out of `os.environ`, so a child that is given that does not inherit them.
    """
    for name, entries in _KERNEL_CACHES.items():
        if name not in os.environ:
            os.putenv(name, entries)


def return_freed_memory() -> None:
    """Hand back the free pages between blocks that are still in use, which glibc never does unasked."""
    _glibc("malloc_trim", ctypes.c_size_t(0))


def _glibc(function: str, *arguments: object) -> None:
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), function):
        getattr(libc, function)(*arguments)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
