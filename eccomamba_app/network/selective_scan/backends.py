"""Which implementation runs on a device: the first that loads and agrees with the reference."""

import importlib
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from eccomamba_app.errors import InputError
from eccomamba_app.network.selective_scan.check import Scan, Variant, verify
from eccomamba_app.network.selective_scan.inputs import Inputs

logger = logging.getLogger(__name__)

_MODULES = {
    "triton": "cuda",
    "mamba-ssm": "mamba",
    "numba": "cpu",
    "chunked": "chunked",
    "reference": "reference",
}
_KERNELS = {"cuda": ("triton", "mamba-ssm"), "cpu": ("numba",)}


@dataclass
class _Record:
    """What is known about one back end on one device. A single fault rules it out."""

    passed: set[Variant] = field(default_factory=set)
    fault: str | None = None


_records: dict[tuple[str, torch.device], _Record] = {}
_checking = threading.Lock()
_forced: ContextVar[str | None] = ContextVar("forced scan back end", default=None)


def choose(inputs: Inputs) -> Scan:
    variant = Variant(inputs.A.shape[2], inputs.u.dtype, inputs.need_gradients)
    return load(_first_working(inputs.u.device, variant))


def kernel_name(device: torch.device | str) -> str:
    """The back end that `selective_scan` uses on a device. Cheapest to ask after the first scan."""
    return _first_working(_indexed(device), None)


def report(device: torch.device | str) -> list[tuple[str, str]]:
    """Each back end for a device, best first, with its status after a check of values and gradients."""
    device = _indexed(device)
    faults = {name: _fault(name, device, Variant(gradients=True)) for name in _candidates(device)}
    used = kernel_name(device)
    return [(name, fault or ("in use" if name == used else "works")) for name, fault in faults.items()]


@contextmanager
def using(name: str) -> Iterator[None]:
    """Run this thread's scans on one back end, with no check and no fall-through."""
    if name not in _MODULES:
        raise InputError(f"There is no scan back end {name!r}. Choose from {', '.join(_MODULES)}.")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def load(name: str) -> Scan:
    return importlib.import_module(f"eccomamba_app.network.selective_scan.{_MODULES[name]}").scan


def _indexed(device: torch.device | str) -> torch.device:
    """The device as its tensors name it: cuda:0 for cuda."""
    return torch.empty(0, device=device).device


def _candidates(device: torch.device) -> tuple[str, ...]:
    return *_KERNELS.get(device.type, ()), "chunked", "reference"


def _first_working(device: torch.device, variant: Variant | None) -> str:
    return _forced.get() or next(name for name in _candidates(device) if not _fault(name, device, variant))


def _fault(name: str, device: torch.device, variant: Variant | None) -> str | None:
    """Why a back end cannot be used. Each variant is checked once; None stands for any."""
    if name == "reference":
        return None
    record = _records.setdefault((name, device), _Record())
    if record.fault or variant in record.passed or (variant is None and record.passed):
        return record.fault
    variant = variant or Variant()
    with _checking, torch.inference_mode(False):
        if not record.fault and variant not in record.passed:
            try:
                verify(load(name), device, variant)
                record.passed.add(variant)
            except (torch.OutOfMemoryError, MemoryError):
                raise  # says nothing about the kernel
            except Exception as error:
                record.fault = _describe(name, error)
                logger.warning("The %s scan is not used on %s (%s).", name, device, record.fault)
                logger.debug("The %s scan's error in full", name, exc_info=True)
    return record.fault


def _describe(name: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == name.replace("-", "_"):
        return "not installed"
    # A compiler's message ends with its cause.
    last_line = str(error).strip().rpartition("\n")[2]
    return f"failed: {type(error).__name__}: {last_line[:300]}"
