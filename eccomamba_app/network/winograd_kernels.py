"""The Numba kernels behind `winograd`. They are imported only to be compiled.

A tile is 4x4 output pixels, which read 6x6 input pixels. Transformed, the convolution of a block of tiles is
36 matrix products. Each of `parts` tasks takes its share of the blocks, in a workspace of its own.
"""

from collections.abc import Callable
from typing import Any

from eccomamba_app.network.selective_scan.cpu.native import LANES
from eccomamba_app.network.selective_scan.cpu.simd import (
    accumulate,
    floats,
    inline,
    load,
    maximum,
    next_task,
    rolled,
    scratch,
    splat,
    store,
)
from eccomamba_app.network.winograd import BLOCK


@inline
def _corner(tile: int, height: int, width: int) -> tuple[int, int, int]:
    """A tile's image, first row and first column."""
    across, down = (width + 3) // 4, (height + 3) // 4
    return tile // (across * down), tile // across % down * 4, tile % across * 4


@inline
def _pixel(x: Any, at: int, inside: bool) -> Any:
    return load(x, at) if inside else splat(0.0)


@inline
def _mix_input(d: Any, into: Any, at: int, step: int) -> None:
    outer, inner = d[4] - d[2], 2.0 * (d[3] - d[1])
    even, odd = d[4] - 4.0 * d[2], d[3] - 4.0 * d[1]
    store(into, at, 4.0 * (d[0] - d[2]) + outer)
    store(into, at + step, even + odd)
    store(into, at + 2 * step, even - odd)
    store(into, at + 3 * step, outer + inner)
    store(into, at + 4 * step, outer - inner)
    store(into, at + 5 * step, d[5] - d[3] - 2.0 * inner)


@inline
def _mix_output(m: Any) -> Any:
    near, far, near_gap, far_gap = m[1] + m[2], m[3] + m[4], m[1] - m[2], m[3] - m[4]
    return m[0] + near + far, near_gap + 2.0 * far_gap, near + 4.0 * far, near_gap + 8.0 * far_gap + m[5]


@inline
def _mix_gradient(y: Any, into: Any, at: int, step: int) -> None:
    """The transpose of `_mix_output`."""
    even, odd = y[0] + y[2], y[1] + y[3]
    wide_even, wide_odd = y[0] + 4.0 * y[2], 2.0 * y[1] + 8.0 * y[3]
    store(into, at, y[0])
    store(into, at + step, even + odd)
    store(into, at + 2 * step, even - odd)
    store(into, at + 3 * step, wide_even + wide_odd)
    store(into, at + 4 * step, wide_even - wide_odd)
    store(into, at + 5 * step, y[3])


@inline
def _four(x: Any, at: int, step: int) -> Any:
    return load(x, at), load(x, at + step), load(x, at + 2 * step), load(x, at + 3 * step)


@inline
def _six(x: Any, at: int, step: int) -> Any:
    a, b, c, d = _four(x, at, step)
    return a, b, c, d, load(x, at + 4 * step), load(x, at + 5 * step)


@inline
def _plane(channels: int) -> int:
    """The odd vector keeps the 36 planes out of each other's cache sets."""
    return BLOCK * channels + LANES


@inline
def _transform_inputs(x: Any, size: Any, channels: int, first: int, count: int, half: Any, into: Any) -> None:
    height, width = size
    plane = _plane(channels)
    for tile in range(count):
        image, top, left = _corner(first + tile, height, width)
        for channel in range(0, channels, LANES):
            for line in range(6):
                rolled()
                row = top + line - 1
                at, seen = ((image * height + row) * width + left) * channels + channel, 0 <= row < height
                d = (
                    _pixel(x, at - channels, seen and left > 0),
                    _pixel(x, at, seen),
                    _pixel(x, at + channels, seen and left + 1 < width),
                    _pixel(x, at + 2 * channels, seen and left + 2 < width),
                    _pixel(x, at + 3 * channels, seen and left + 3 < width),
                    _pixel(x, at + 4 * channels, seen and left + 4 < width),
                )
                _mix_input(d, half, 6 * line * LANES, LANES)
            for line in range(6):
                rolled()
                at = line * plane + tile * channels + channel
                _mix_input(_six(half, line * LANES, 6 * LANES), into, at, 6 * plane)


@inline
def _products(a: Any, at: int, row: int, step: int, b: Any, b_at: int, b_step: int, count: int) -> Any:
    """Four rows of `a` times one vector's columns of `b`, summed over `count` steps."""
    first = second = third = fourth = splat(0.0)
    for _ in range(count):
        rolled()
        column = load(b, b_at)
        first += a[at] * column
        second += a[at + row] * column
        third += a[at + 2 * row] * column
        fourth += a[at + 3 * row] * column
        at += step
        b_at += b_step
    return first, second, third, fourth


def convolve() -> Callable[[Any], None]:
    """y = max(x * weights + bias, floor). The weights are (36, outputs / LANES, inputs, LANES)."""

    def kernel(words: Any) -> None:
        parts, tiles, height, width = words[1], words[2], words[3], words[4]
        inputs, outputs, room = words[5], words[6], words[8]
        x, weights, y, bias = floats(words[9]), floats(words[10]), floats(words[11]), floats(words[12])
        floor, half, plane = splat(bias[outputs]), scratch(36), _plane(outputs)
        for _ in range(parts):
            part = next_task(words)
            if part >= parts:
                break
            spread = floats(words[7] + 4 * part * room)
            mixed = floats(words[7] + 4 * (part * room + 36 * _plane(inputs)))
            stop = tiles * (part + 1) // parts
            for first in range(tiles * part // parts, stop, BLOCK):
                count = min(BLOCK, stop - first)
                _transform_inputs(x, (height, width), inputs, first, count, half, spread)
                for point in range(36):
                    for channel in range(0, outputs, LANES):
                        column = (point * outputs + channel) * inputs
                        for tile in range(0, count, 4):  # rows past `count` give results that nobody reads
                            at = point * _plane(inputs) + tile * inputs
                            sums = _products(spread, at, inputs, 1, weights, column, LANES, inputs)
                            for n in range(4):
                                store(mixed, point * plane + (tile + n) * outputs + channel, sums[n])
                for tile in range(count):
                    image, top, left = _corner(first + tile, height, width)
                    for channel in range(0, outputs, LANES):
                        for line in range(6):
                            rolled()
                            at = line * plane + tile * outputs + channel
                            sums = _mix_output(_six(mixed, at, 6 * plane))
                            for n in range(4):
                                store(half, (6 * n + line) * LANES, sums[n])
                        for line in range(min(4, height - top)):
                            rolled()
                            sums = _mix_output(_six(half, 6 * line * LANES, LANES))
                            at = ((image * height + top + line) * width + left) * outputs + channel
                            for n in range(4):
                                if left + n < width:
                                    store(y, at + n * outputs, maximum(sums[n] + load(bias, channel), floor))

    return kernel


def weight_gradient() -> Callable[[Any], None]:
    """Adds the gradient of the transformed weights to `sums`: (parts, 36, outputs / LANES, inputs, LANES)."""

    def kernel(words: Any) -> None:
        parts, tiles, height, width = words[1], words[2], words[3], words[4]
        inputs, outputs, room = words[5], words[6], words[8]
        x, dy, sums = floats(words[9]), floats(words[10]), floats(words[11])
        half, plane = scratch(36), _plane(outputs)
        for _ in range(parts):
            part = next_task(words)
            if part >= parts:
                break
            spread = floats(words[7] + 4 * part * room)
            mixed = floats(words[7] + 4 * (part * room + 36 * _plane(inputs)))
            stop = tiles * (part + 1) // parts
            for first in range(tiles * part // parts, stop, BLOCK):
                count = min(BLOCK, stop - first)
                _transform_inputs(x, (height, width), inputs, first, count, half, spread)
                for tile in range(count):
                    image, top, left = _corner(first + tile, height, width)
                    for channel in range(0, outputs, LANES):
                        for line in range(4):
                            rolled()
                            at = ((image * height + top + line) * width + left) * outputs + channel
                            seen = top + line < height
                            d = (
                                _pixel(dy, at, seen),
                                _pixel(dy, at + outputs, seen and left + 1 < width),
                                _pixel(dy, at + 2 * outputs, seen and left + 2 < width),
                                _pixel(dy, at + 3 * outputs, seen and left + 3 < width),
                            )
                            _mix_gradient(d, half, 6 * line * LANES, LANES)
                        for line in range(6):
                            rolled()
                            at = line * plane + tile * outputs + channel
                            _mix_gradient(_four(half, line * LANES, 6 * LANES), mixed, at, 6 * plane)
                for point in range(36):
                    for channel in range(0, outputs, LANES):
                        column = ((36 * part + point) * outputs + channel) * inputs
                        for row in range(0, inputs, 4):
                            at, dy_at = point * _plane(inputs) + row, point * plane + channel
                            found = _products(spread, at, 1, inputs, mixed, dy_at, outputs, count)
                            for n in range(4):
                                accumulate(sums, column + (row + n) * LANES, found[n])

    return kernel
