"""Choosing the processor, and what it can do."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import psutil
import torch

from eccomamba_app.errors import InputError

LOOK_SECONDS = 0.15  # the system counts idle time in hundredths of a second


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """CUDA where there is one, unless `name` says otherwise."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    usable = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if str(name) not in usable and not (str(name) == "cuda" and len(usable) > 1):
        raise InputError(f"There is no device {str(name)!r} here. Choose from: {', '.join(usable)}.")
    return torch.device(name)


class _Cores:
    """How many cores other programs leave us. Threads that wait for each other on shared cores stall."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.allowed = 1  # the threads that PyTorch was set to use
        self._free = os.cpu_count() or 1
        self._last = self._sample()

    def free(self) -> int:
        if time.monotonic() - self._last[0] >= LOOK_SECONDS:
            (then, had), (now, have) = self._last, self._sample()
            self._free, self._last = max(1, int((have - had) / (now - then) + 0.4)), (now, have)
        return self._free

    @staticmethod
    def _sample() -> tuple[float, float]:
        """The time, and the seconds of our cores that this process has used or that nobody has."""
        cores = psutil.cpu_times(percpu=True)
        ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
        idle = sum(core.idle + getattr(core, "iowait", 0) for n, core in enumerate(cores) if n in ours)
        return time.monotonic(), idle + time.process_time()


_cores = _Cores()
_sharing = ContextVar("sharing", default=False)  # OpenMP keeps a count for each thread


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Use as many threads as there are free cores. Long work nests it, to look again at each step."""
    outermost = not _sharing.get()
    token = _sharing.set(True)
    with _cores.lock:
        if not _cores.users:
            _cores.allowed = torch.get_num_threads()
        _cores.users += 1
        _use(min(_cores.allowed, _cores.free()))
    try:
        yield
    finally:
        _sharing.reset(token)
        with _cores.lock:
            _cores.users -= 1
            if outermost:
                _use(_cores.allowed)


def _use(threads: int) -> None:
    if torch.get_num_threads() != threads:  # setting it drops oneDNN's kernels
        torch.set_num_threads(threads)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
