"""The Numba kernels behind `batch_norm`. They are imported only to be compiled.

The rows of `factors` are the scale and the shift of the norm, then the slope and offset of its gradient.
"""

from collections.abc import Callable
from typing import Any

from eccomamba_app.network.batch_norm import ROWS
from eccomamba_app.network.selective_scan.cpu.native import LANES
from eccomamba_app.network.selective_scan.cpu.simd import (
    floats,
    load,
    maximum,
    next_task,
    splat,
    store,
    where_positive,
)


def sums(backward: int) -> Callable[[Any], None]:
    """For each task, the sums of g and of g * x. Forward g is x; backward it is dy, through the ReLU."""

    def kernel(words: Any) -> None:
        rows, width = words[1], words[2]
        x, dy, factors, result = floats(words[3]), floats(words[4]), floats(words[5]), floats(words[6])
        for _ in range(rows):
            task = next_task(words)
            if task * ROWS >= rows:
                break
            for c in range(0, width, LANES):
                plain = weighted = splat(0.0)
                for row in range(task * ROWS, min((task + 1) * ROWS, rows)):
                    value = g = load(x, row * width + c)
                    if backward:
                        normal = value * load(factors, c) + load(factors, width + c)
                        g = where_positive(normal, load(dy, row * width + c))
                    plain += g
                    weighted += g * value
                store(result, 2 * task * width + c, plain)
                store(result, (2 * task + 1) * width + c, weighted)

    return kernel


def apply(backward: int) -> Callable[[Any], None]:
    """The normalised and rectified x, or its gradient."""

    def kernel(words: Any) -> None:
        rows, width = words[1], words[2]
        x, dy, factors, result = floats(words[3]), floats(words[4]), floats(words[5]), floats(words[6])
        for _ in range(rows):
            task = next_task(words)
            if task * ROWS >= rows:
                break
            for row in range(task * ROWS, min((task + 1) * ROWS, rows)):
                for c in range(0, width, LANES):
                    value, scale = load(x, row * width + c), load(factors, c)
                    normal = value * scale + load(factors, width + c)
                    if backward:
                        g = where_positive(normal, load(dy, row * width + c))
                        value = (
                            g * scale + value * load(factors, 2 * width + c) + load(factors, 3 * width + c)
                        )
                    else:
                        value = maximum(normal, 0.0)
                    store(result, row * width + c, value)

    return kernel
