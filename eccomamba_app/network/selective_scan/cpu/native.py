"""Compiles a Numba kernel once, keeps its machine code on disk, and runs it on PyTorch's threads.

Numba's own cache needs Numba imported and initialised, which costs a good part of a second in every process.
An object file needs only llvmlite.
"""

import ctypes
import hashlib
import importlib
import importlib.util
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import torch
from torch import Tensor

from eccomamba_app import storage

logger = logging.getLogger(__name__)

LANES = 16  # float32 values in a vector; LLVM splits it where registers are narrower
_ENTRY = "eccomamba_kernel"
_DIGEST = hashlib.sha256().digest_size
# Read now, so that a process which outlives an upgrade does not file its kernels under the new sources.
_SOURCES = [
    file.read_bytes()
    for file in (*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parents[1] / "polynomials.py")
]
_building = threading.Lock()


class Kernel:
    """A compiled function that each thread calls once, and that claims tasks until none is left."""

    def __init__(self, code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._engine.get_function_address(_ENTRY))

    def __call__(self, *arguments: Tensor | int | None) -> None:
        """The kernel gets 64-bit words: its task counter, then each argument or its address."""
        words = [x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in arguments]
        block = (ctypes.c_int64 * (1 + len(words)))(0, *words)
        threads = torch.get_num_threads()
        if threads == 1:
            self._function(block)
        elif parallel := _openmp():
            # PyTorch's workers spin between operators, so threads of our own would compete with them.
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
            parallel(self._function, block, threads, 0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(self._function, [block] * threads))


_kernels: dict[tuple[Any, ...], Kernel] = {}


def load(module: str, factory: str, *constants: int) -> Kernel:
    """The kernel that `module.factory(*constants)` returns. The module is imported only to compile it."""
    key = (module, factory, *constants)
    if key not in _kernels:
        with _building:
            if key not in _kernels:
                _kernels[key] = Kernel(_machine_code(module, factory, constants))
    return _kernels[key]


def processor() -> tuple[str, str]:
    """LLVM's name and features for the processor, or the ones that Numba's settings ask for."""
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", features)


def _machine_code(module: str, factory: str, constants: tuple[int, ...]) -> bytes:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    sources = _SOURCES, Path(spec.origin).read_bytes()
    identity = repr(
        (sources, factory, constants, processor(), llvm.get_process_triple(), llvmlite.__version__)
    )
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or storage.home() / "cache") / "kernels"
    path = folder / f"{factory}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}.bin"
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    # Damaged machine code would crash the process.
    if stored[:_DIGEST] == hashlib.sha256(stored[_DIGEST:]).digest():
        return stored[_DIGEST:]
    code = _compile(getattr(importlib.import_module(module), factory)(*constants))
    try:
        storage.write_atomically(path, hashlib.sha256(code).digest() + code)
    except OSError as error:
        logger.warning("Kernels are compiled at each start, because %s is not writable: %s", folder, error)
    return code


def _compile(function: Any) -> bytes:
    from eccomamba_app.network.selective_scan.cpu.simd import to_llvm

    module = llvm.parse_assembly(to_llvm(function, _ENTRY))
    for part in module.functions:
        # A later process has not loaded Numba's runtime, and LLVM aborts on a missing symbol.
        if part.is_declaration and not part.name.startswith("llvm."):
            raise RuntimeError(f"{function.__name__} calls {part.name}; kernels must be self-contained")
    return _machine().emit_object(module)


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(name, features, opt=3, jit=True)


@cache
def _openmp() -> Any:
    """The fork-and-join call of the OpenMP runtime that PyTorch is linked to, if it has this one."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel:
        parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        parallel.restype = None
    return parallel
