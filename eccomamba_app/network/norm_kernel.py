"""The Numba kernel behind `FusedNorm`. It is imported only to be compiled."""

from collections.abc import Callable
from typing import Any

from eccomamba_app.network.selective_scan.cpu.native import LANES
from eccomamba_app.network.selective_scan.cpu.simd import (
    floats,
    load,
    load_bfloat16,
    next_task,
    splat,
    sqrt,
    store,
    store_bfloat16,
    total,
)

ROWS = 16  # pixels in a task


def layer_norm(bfloat16_in: int, bfloat16_out: int) -> Callable[[Any], None]:
    """The last vector of a pixel may overlap the one before it; `fresh` is 1 in its new lanes."""
    load_x = load_bfloat16 if bfloat16_in else load
    load_gate, store_y = (load_bfloat16, store_bfloat16) if bfloat16_out else (load, store)

    def kernel(words: Any) -> None:
        rows, width = words[1], words[2]
        x, gate, y = floats(words[3]), floats(words[4]), floats(words[5])
        weight, bias, constants = floats(words[6]), floats(words[7]), floats(words[8])
        fresh, share, epsilon = load(constants, 0), constants[LANES], constants[LANES + 1]
        gated, last, vectors = words[4] != 0, width - LANES, (width + LANES - 1) // LANES
        for _ in range(rows):
            first = next_task(words) * ROWS
            if first >= rows:
                break
            for row in range(first, min(first + ROWS, rows)):
                at = row * width
                sums = load_x(x, at + last) * fresh
                for v in range(vectors - 1):
                    sums += load_x(x, at + v * LANES)
                mean = splat(total(sums) * share)
                off = (load_x(x, at + last) - mean) * fresh
                squares = off * off
                for v in range(vectors - 1):
                    off = load_x(x, at + v * LANES) - mean
                    squares += off * off
                factor = 1 / sqrt(total(squares) * share + epsilon)
                for v in range(vectors):
                    c = min(v * LANES, last)
                    value = (load_x(x, at + c) - mean) * factor * load(weight, c) + load(bias, c)
                    store_y(y, at + c, value * load_gate(gate, at + c) if gated else value)

    return kernel
