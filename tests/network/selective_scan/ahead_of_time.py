"""Compiles the Triton kernels for a GPU that is not there, with the arguments of real calls."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


@contextmanager
def compiling(capability):
    """Launches compile for this compute capability and run nothing. Yields the compiled kernels."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    compiled, run = [], JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled.append(run(kernel, *arguments, warmup=True, **options))

    with (
        mock.patch.object(type(triton.runtime.driver), "active", property(lambda _: driver), create=True),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield compiled
