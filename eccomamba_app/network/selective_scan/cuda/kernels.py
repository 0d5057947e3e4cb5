# mypy: allow-untyped-defs
"""The scan's Triton kernels.

A program is one image, direction, chunk of steps and block of channels. It keeps a (states, channels) tile in
registers and walks its pixels by index. `summarise` first reduces each chunk to what it adds to the state
and the sum of its steps; from these every program finds its own start, so all chunks run side by side.

Each loop fetches the next step's values before it works on the present ones, to hide the memory's latency.
"""

import math

import triton
import triton.language as tl

from eccomamba_app.network.selective_scan.polynomials import LOG1P

_LOG2_E, _LN_2 = tl.constexpr(math.log2(math.e)), tl.constexpr(math.log(2))
_L0, _L1, _L2, _L3, _L4, _L5, _L6 = map(tl.constexpr, LOG1P)

# One compiled kernel serves every image size and rank.
_kernel = triton.jit(
    do_not_specialize=["height", "width", "steps", "B_stride", "C_stride"],
    do_not_specialize_on_alignment=["B", "C"],
)


@triton.jit
def _softplus(x):
    # log(1 + small) would lose the digits of a small step.
    small = tl.exp2(-tl.abs(x) * _LOG2_E)
    ratio = _L0 + small * (_L1 + small * (_L2 + small * (_L3 + small * (_L4 + small * (_L5 + small * _L6)))))
    return tl.maximum(x, 0.0) + small * ratio


@triton.jit
def _pixel(t, height, width):
    """Where this program's direction is at step t, counted over the batch. Steps outside repeat the ends."""
    image, k = tl.program_id(2) // 4, tl.program_id(2) % 4
    length = height * width
    t = tl.minimum(tl.maximum(t, 0), length - 1)
    t = tl.where(k >= 2, length - 1 - t, t)
    return image.to(tl.int64) * length + tl.where(k % 2 == 1, t % height * width + t // height, t)


@triton.jit
def _read(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _fetch(pixel, sources, strides, in_c, in_j):
    """u, delta, B and C as they are stored. Converting them here would mean waiting for them."""
    return (
        _read(sources[0] + pixel * strides[0], in_c),
        _read(sources[1] + pixel * strides[1], in_c),
        _read(sources[2] + pixel * strides[2], in_j),
        _read(sources[3] + pixel * strides[3], in_j),
    )


@triton.jit
def _widen(fetched):
    x, raw, b, view = fetched
    return x.to(tl.float32), raw.to(tl.float32), b.to(tl.float32), view.to(tl.float32)


@triton.jit
def _tile(d, N: tl.constexpr, STATES: tl.constexpr, CHANNELS: tl.constexpr):
    """This program's direction, channels and states, their masks, and offsets into an (N, d) array."""
    k = (tl.program_id(2) % 4).to(tl.int64)
    c, j = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, STATES)
    return k, c, j, c < d, j < N, j[:, None] * d + c[None, :], (j < N)[:, None] & (c < d)[None, :]


@triton.jit
def _summary(summaries, index, count, d, N: tl.constexpr):
    """One of this sequence's `count` summaries: N rows of state, then the sum of the steps."""
    return summaries + (tl.program_id(2).to(tl.int64) * count + index) * (N + 1) * d


@triton.jit
def _arriving(summaries, passed, rates, c, in_c, tile, in_tile, d, N: tl.constexpr):
    """The state after the first `passed` summaries."""
    state = tl.zeros_like(rates)
    for index in tl.range(0, passed, loop_unroll_factor=2):
        summary = _summary(summaries, index, tl.num_programs(1) - 1, d, N)
        elapsed = _read(summary + N * d + c, in_c)
        state = tl.exp2(elapsed[None, :] * rates) * state + _read(summary + tile, in_tile)
    return state


@_kernel
def summarise(
    u, delta, A, B, C, bias, summaries,
    height, width, steps, d, pixel_stride, direction_stride, B_stride, C_stride,
    N: tl.constexpr, STATES: tl.constexpr, CHANNELS: tl.constexpr, REVERSE: tl.constexpr,
):  # fmt: skip
    """Every chunk but the last. In REVERSE, `u` is dy, and the state's gradient runs from the end."""
    k, c, j, in_c, in_j, tile, in_tile = _tile(d, N, STATES, CHANNELS)
    rates, offset = _read(A + k * N * d + tile, in_tile) * _LOG2_E, _read(bias + k * d + c, in_c)
    index, count = tl.program_id(1), tl.num_programs(1)
    sources = u + c, delta + k * direction_stride + c, B + k * B_stride + j, C + k * C_stride + j
    strides = d, pixel_stride, 4 * B_stride, 4 * C_stride
    if REVERSE:
        stop = tl.minimum((count - index + 1) * steps, height * width)
        first, sense, length = stop - 1, -1, stop - (count - index) * steps
    else:
        first, sense, length = index * steps, 1, steps

    state, elapsed = tl.zeros_like(rates), tl.zeros_like(offset)
    pixel = _pixel(first, height, width)
    fetched = _fetch(pixel, sources, strides, in_c, in_j)
    for t in range(length):
        x, raw, b, view = _widen(fetched)
        pixel = _pixel(first + sense * (t + 1), height, width)
        fetched = _fetch(pixel, sources, strides, in_c, in_j)
        step = _softplus(raw + offset)
        decay = tl.exp2(step[None, :] * rates)
        if REVERSE:
            state = decay * (state + x[None, :] * view[:, None])
        else:
            state = decay * state + (step * x)[None, :] * b[:, None]
        elapsed += step
    summary = _summary(summaries, index, count, d, N)
    tl.store(summary + tile, state, mask=in_tile)
    tl.store(summary + N * d + c, elapsed, mask=in_c)


@_kernel
def forward(
    u, delta, A, B, C, bias, summaries, D, y,
    height, width, steps, d, pixel_stride, direction_stride, B_stride, C_stride,
    N: tl.constexpr, STATES: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """y is (pixels, 4, d): the caller sums the directions, which keeps the result free of races."""
    k, c, j, in_c, in_j, tile, in_tile = _tile(d, N, STATES, CHANNELS)
    rates, offset = _read(A + k * N * d + tile, in_tile) * _LOG2_E, _read(bias + k * d + c, in_c)
    skip = _read(D + k * d + c, in_c)
    first = tl.program_id(1) * steps
    sources = u + c, delta + k * direction_stride + c, B + k * B_stride + j, C + k * C_stride + j
    strides = d, pixel_stride, 4 * B_stride, 4 * C_stride

    state = _arriving(summaries, tl.program_id(1), rates, c, in_c, tile, in_tile, d, N)
    pixel = _pixel(first, height, width)
    fetched = _fetch(pixel, sources, strides, in_c, in_j)
    for t in range(first, tl.minimum(first + steps, height * width)):
        x, raw, b, view = _widen(fetched)
        row, step = pixel * 4 + k, _softplus(raw + offset)
        pixel = _pixel(t + 1, height, width)
        fetched = _fetch(pixel, sources, strides, in_c, in_j)
        state = tl.exp2(step[None, :] * rates) * state + (step * x)[None, :] * b[:, None]
        tl.store(y + row * d + c, tl.sum(state * view[:, None], 0) + skip * x, mask=in_c)


@_kernel
def backward(
    u, delta, A, B, C, bias, summaries, D, dy, later, pulls, du, ddelta, dselection, dshared,
    height, width, steps, d, pixel_stride, direction_stride, B_stride, C_stride,
    N: tl.constexpr, STATES: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """One sweep forwards with the state h, and one back with its gradient g. Neither is stored.

    The gradient of the exponent step * A at time t is w[t] = g[t] * decay[t] * h[t - 1]. It obeys
    w[t] = w[t + 1] + dy[t] * C[t] * h[t] - g[t] * step[t] * u[t] * B[t], where one term needs only h and the
    other only g. So the first sweep leaves one number for each step and channel in `pulls`. The sum starts
    afresh in every chunk, which bounds its rounding error.

    The caller sums the parts: du (pixels, 4, d); dselection (blocks, pixels, 4, 2 N) holds dB and dC;
    dshared (images, chunks, 4, N + 2, d) holds dA, dD and dbias. ddelta and pulls are (4, pixels, d).
    """
    k, c, j, in_c, in_j, tile, in_tile = _tile(d, N, STATES, CHANNELS)
    rates, offset = _read(A + k * N * d + tile, in_tile) * _LOG2_E, _read(bias + k * d + c, in_c)
    skip = _read(D + k * d + c, in_c)
    chunk, chunks = tl.program_id(1), tl.num_programs(1)
    first = chunk * steps
    stop = tl.minimum(first + steps, height * width)
    pixels = (tl.num_programs(2) // 4).to(tl.int64) * height * width
    sources = u + c, delta + k * direction_stride + c, B + k * B_stride + j, C + k * C_stride + j
    strides = d, pixel_stride, 4 * B_stride, 4 * C_stride
    pulls += k * pixels * d
    ddelta += k * pixels * d
    dselection += tl.program_id(0) * pixels * 8 * N

    h = _arriving(summaries, chunk, rates, c, in_c, tile, in_tile, d, N)
    dA, elapsed = tl.zeros_like(rates), tl.zeros_like(offset)
    pixel = _pixel(first, height, width)
    fetched = _fetch(pixel, sources, strides, in_c, in_j)
    next_dout = _read(dy + pixel * d + c, in_c)
    for t in range(first, stop):
        x, raw, b, view = _widen(fetched)
        here, dout = pixel, next_dout.to(tl.float32)
        pixel = _pixel(t + 1, height, width)
        fetched = _fetch(pixel, sources, strides, in_c, in_j)
        next_dout = _read(dy + pixel * d + c, in_c)
        step = _softplus(raw + offset)
        elapsed += step
        h = tl.exp2(step[None, :] * rates) * h + (step * x)[None, :] * b[:, None]
        tl.store(dselection + (here * 4 + k) * 2 * N + N + j, tl.sum(h * dout[None, :], 1), mask=in_j)
        seen = h * view[:, None]
        dA += seen * (dout * elapsed)[None, :]
        tl.store(pulls + here * d + c, tl.sum(seen * rates, 0) * dout, mask=in_c)
    tl.debug_barrier()  # another thread may have written the pulls that this one reads

    g = _arriving(later, chunks - 1 - chunk, rates, c, in_c, tile, in_tile, d, N)
    dA += g * h * elapsed[None, :]
    pull = tl.sum(g * h * rates, 0)
    dskip, doffset = tl.zeros_like(offset), tl.zeros_like(offset)
    pixel = _pixel(stop - 1, height, width)
    fetched = _fetch(pixel, sources, strides, in_c, in_j)
    next_dout = _read(dy + pixel * d + c, in_c)
    next_pull = _read(pulls + pixel * d + c, in_c)
    for t in range(stop - first):
        x, raw, b, view = _widen(fetched)
        here, dout = pixel, next_dout.to(tl.float32)
        pull += next_pull
        pixel = _pixel(tl.maximum(stop - 2 - t, first), height, width)
        fetched = _fetch(pixel, sources, strides, in_c, in_j)
        next_dout = _read(dy + pixel * d + c, in_c)
        next_pull = _read(pulls + pixel * d + c, in_c)
        step = _softplus(raw + offset)
        drive = step * x
        g += dout[None, :] * view[:, None]
        tl.store(dselection + (here * 4 + k) * 2 * N + j, tl.sum(g * drive[None, :], 1), mask=in_j)
        fed = g * b[:, None]
        dA -= fed * (drive * elapsed)[None, :]
        pull -= tl.sum(fed * rates, 0) * drive
        ddrive = tl.sum(fed, 0)
        draw = (pull * _LN_2 + ddrive * x) * tl.exp2((raw + offset - step) * _LOG2_E)
        tl.store(ddelta + here * d + c, draw, mask=in_c)
        tl.store(du + (here * 4 + k) * d + c, ddrive * step + skip * dout, mask=in_c)
        dskip += dout * x
        doffset += draw
        elapsed -= step
        g *= tl.exp2(step[None, :] * rates)

    dshared += (((tl.program_id(2) // 4).to(tl.int64) * chunks + chunk) * 4 + k) * (N + 2) * d
    tl.store(dshared + tile, dA, mask=in_tile)
    tl.store(dshared + N * d + c, dskip, mask=in_c)
    tl.store(dshared + (N + 1) * d + c, doffset, mask=in_c)
