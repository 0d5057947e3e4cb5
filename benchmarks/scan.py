"""The CPU scan against the plain reference and against the processor's multiply-add rate.

python -m benchmarks.scan [--repeats N]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.timing import best
from eccomamba_app import process
from eccomamba_app.network.selective_scan import check, cpu, reference
from eccomamba_app.network.selective_scan.cpu import native

# batch, height, width, channels, states, rank
SIZES = {
    "`paper` stage 1": (1, 56, 56, 192, 16, 6),
    "`paper` stage 2": (1, 28, 28, 384, 16, 12),
    "`paper` stage 3": (1, 14, 14, 768, 16, 24),
    "`paper` stage 4": (1, 7, 7, 1536, 16, 48),
    "`compact`, 8 slices": (8, 32, 28, 96, 4, 6),
}
CHAINS = 12  # independent multiply-adds, enough to hide their latency

FIRST_CALL = """
import time, torch
started = time.perf_counter()
from eccomamba_app.network import selective_scan
assert selective_scan.kernel_name("cpu") == "numba"
print(time.perf_counter() - started)
"""


def multiply_adds() -> Callable[[Any], None]:
    from eccomamba_app.network.selective_scan.cpu.simd import floats, load, scratch, store

    def kernel(words: Any) -> None:
        values, held = floats(words[2]), scratch(CHAINS)
        factor = load(values, 0)
        for chain in range(CHAINS):
            store(held, chain * native.LANES, load(values, chain * native.LANES))
        for _ in range(words[1]):
            for chain in range(CHAINS):
                store(held, chain * native.LANES, load(held, chain * native.LANES) * factor + factor)
        for chain in range(CHAINS):
            store(floats(words[3]), chain * native.LANES, load(held, chain * native.LANES))

    return kernel


def peak_rate(repeats: int) -> float:
    """Multiply-adds a second on all threads, with nothing else to do."""
    rounds, values = 2_000_000, torch.rand(CHAINS, native.LANES)
    call = partial(native.load("benchmarks.scan", "multiply_adds"), rounds, values, torch.empty_like(values))
    return torch.get_num_threads() * rounds * values.numel() / best(call, repeats)


def first_calls() -> list[float]:
    """From PyTorch being imported to a checked kernel: with an empty cache, then with a filled one."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        command = [sys.executable, "-c", FIRST_CALL]
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


def row(size: tuple[int, ...], dtype: torch.dtype, peak: float, repeats: int) -> str:
    x = check.example(*size, dtype=dtype)
    updates = 4 * x.u.numel() * x.A.shape[2]
    # As `for_inference` lays them out.
    x = x._replace(A=x.A.mT.contiguous().mT, delta_weight=x.delta_weight.mT.contiguous().mT)
    forward, peer = best(partial(cpu.scan, x), repeats), best(partial(reference.scan, x), 2)
    leaves = type(x)(*(part.detach().requires_grad_() for part in x))
    both = best(lambda: torch.autograd.grad(cpu.scan(leaves), leaves, x.u), repeats)
    return (
        f"{1000 * forward:.2f} ms | {updates / forward / 1e9:.1f} | {peak * forward / updates:.1f} | "
        f"{peer / forward:.0f}x | {1000 * both:.2f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=30)
    repeats = parser.parse_args().repeats
    process.configure()
    peak = peak_rate(repeats)
    print(f"{native.processor()[0]}, threads: {torch.get_num_threads()}.", end=" ")
    print(f"Peak: {peak / 1e9:.0f} G multiply-adds a second.\n")
    print(
        "| Scan | Type | Forward | G updates a second | Cost of an update, in multiply-adds at peak "
        "| Against the reference | With backward |\n|---|---|---|---|---|---|---|"
    )
    for name, size in SIZES.items():
        for dtype in ("float32", "bfloat16"):
            print(f"| {name} | {dtype} | {row(size, getattr(torch, dtype), peak, repeats)} |")
    print("\nFirst call in a process: {:.2f} s with an empty cache, then {:.3f} s.".format(*first_calls()))


if __name__ == "__main__":
    main()
