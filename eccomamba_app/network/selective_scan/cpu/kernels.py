"""The scan's Numba kernels. `native.load` compiles each for a number of states and caches it.

A task is one image and one group of channels, in all four directions, so no two threads write the same
output. It goes through the pixels in chunks, and through a chunk in vectors of 16 channels, whose states
stay in registers. Memory is thus read in runs of whole pixels, whatever the direction.
"""

from collections.abc import Callable
from typing import Any

from eccomamba_app.network.selective_scan.cpu import CHUNK, MAX_RANK
from eccomamba_app.network.selective_scan.cpu.native import LANES
from eccomamba_app.network.selective_scan.cpu.simd import (
    LOG2_E,
    accumulate,
    clip,
    exp2,
    floats,
    flush_denormals,
    inline,
    integers,
    load,
    load_bfloat16,
    load_some,
    next_task,
    prefetch,
    restore_denormals,
    rolled,
    rough_exp2,
    scratch,
    softplus,
    splat,
    store,
    store_bfloat16,
    totals,
)


@inline
def _visit(pixels: Any, image: int, direction: int, first: int, height: int, width: int) -> None:
    """The pixels of a chunk's steps. Steps outside the image repeat its ends, for prefetching."""
    length = height * width
    for t in range(CHUNK):
        rolled()
        step = clip(first + t, 0, length - 1)
        if direction >= 2:
            step = length - 1 - step
        if direction & 1:
            column = step // height
            step = (step - column * height) * width + column
        pixels[t] = image * length + step


def _precision(bfloat16: int) -> tuple[Any, Any, Any]:
    return (load_bfloat16, store_bfloat16, rough_exp2) if bfloat16 else (load, store, exp2)


def forward(n: int, bfloat16: int) -> Callable[[Any], None]:
    """u, delta, B, C and y are all float32 or all bfloat16; `partial` sums the directions in float32.

    With a `rank`, delta has that many values for each pixel and direction, which `weight` spreads over the
    channels. With `keep`, `states` gets the state at the end of every chunk, for the backward pass.
    """
    read, write, power = _precision(bfloat16)
    wide = -(-n // LANES) * LANES

    def kernel(words: Any) -> None:
        batch, height, width, d, groups = words[1], words[2], words[3], words[4], words[5]
        u, delta, A, B = floats(words[6]), floats(words[7]), floats(words[8]), floats(words[9])
        C, D, bias, states = floats(words[10]), floats(words[11]), floats(words[12]), floats(words[13])
        delta_stride, B_stride, C_stride = words[14], words[15], words[16]
        weight, rank, keep = floats(words[17]), words[18], words[19]
        partial, y = floats(words[20]), floats(words[21])
        chunks = (height * width + CHUNK - 1) // CHUNK
        pixels, ahead = integers(CHUNK), integers(CHUNK)
        h, rates, steps, sums = scratch(n), scratch(n), scratch(CHUNK), scratch(CHUNK)
        near_B, near_C, near_delta = scratch(wide), scratch(wide), scratch(MAX_RANK)
        mode = flush_denormals()
        for _ in range(batch * groups):
            task = next_task(words)
            if task >= batch * groups:
                break
            image, group = task // groups, task % groups
            start, stop = d // LANES * group // groups, d // LANES * (group + 1) // groups
            for k in range(4):
                for chunk in range(chunks):
                    count = clip(height * width - chunk * CHUNK, 0, CHUNK)
                    _visit(pixels, image, k, chunk * CHUNK, height, width)
                    _visit(ahead, image, k, (chunk + 1) * CHUNK, height, width)
                    for t in range(CHUNK):
                        rolled()
                        row, coming = pixels[t] * 4 + k, ahead[t] * 4 + k
                        for j in range(0, n, LANES):
                            store(near_B, t * wide + j, load_some(B, row * B_stride + j, n - j, bfloat16))
                            store(near_C, t * wide + j, load_some(C, row * C_stride + j, n - j, bfloat16))
                        for j in range(0, rank, LANES):
                            rolled()
                            low = load_some(delta, row * delta_stride + j, rank - j, bfloat16)
                            store(near_delta, t * MAX_RANK + j, low)
                        prefetch(delta, coming * delta_stride >> bfloat16)
                        prefetch(B, coming * B_stride >> bfloat16)
                        prefetch(C, (coming * C_stride + n - 1) >> bfloat16)
                    for block in range(start, stop):
                        c = block * LANES
                        offset, skip = load(bias, k * d + c), load(D, k * d + c)
                        if rank:
                            for t in range(CHUNK):
                                store(sums, t * LANES, offset)
                            for j in range(rank):
                                rolled()
                                spread = load(weight, (k * rank + j) * d + c)
                                for t in range(CHUNK):
                                    accumulate(sums, t * LANES, spread * near_delta[t * MAX_RANK + j])
                            for t in range(CHUNK):
                                store(steps, t * LANES, load(sums, t * LANES))
                        else:
                            for t in range(count):
                                rolled()
                                prefetch(delta, ((ahead[t] * 4 + k) * delta_stride + c) >> bfloat16)
                                raw = read(delta, (pixels[t] * 4 + k) * delta_stride + c)
                                store(steps, t * LANES, raw + offset)
                        for t in range(count):
                            rolled()
                            store(steps, t * LANES, softplus(load(steps, t * LANES)))
                        slot = (((image * 4 + k) * chunks + chunk if keep else image) * d + c) * n
                        for j in range(n):
                            before = load(states, slot - keep * d * n + j * LANES) if chunk else splat(0)
                            store(h, j * LANES, before)
                            store(rates, j * LANES, load(A, (k * n + j) * d + c) * LOG2_E)
                        for t in range(count):
                            rolled()
                            prefetch(u, (ahead[t] * d + c) >> bfloat16)
                            prefetch(partial, ahead[t] * d + c)
                            at = pixels[t] * d + c
                            x, step = read(u, at), load(steps, t * LANES)
                            drive, out = step * x, skip * x
                            for j in range(n):
                                decay = power(step * load(rates, j * LANES))
                                state = decay * load(h, j * LANES) + drive * near_B[t * wide + j]
                                store(h, j * LANES, state)
                                out += state * near_C[t * wide + j]
                            if k:
                                out += load(partial, at)
                            if k < 3:
                                store(partial, at, out)
                            else:
                                write(y, at, out)
                        for j in range(n):
                            store(states, slot + j * LANES, load(h, j * LANES))
        restore_denormals(mode)

    return kernel


def backward(n: int, bfloat16: int) -> Callable[[Any], None]:
    """Replays each chunk from its saved state, then walks it in reverse.

    u, delta, dy and ddelta are all float32 or all bfloat16; B and C are float32; all are contiguous.
    Gradients that several tasks share come out in parts: dB and dC by group, dA, dD and dbias by image.
    """
    read, write, power = _precision(bfloat16)

    def kernel(words: Any) -> None:
        batch, height, width, d, groups = words[1], words[2], words[3], words[4], words[5]
        u, delta, A, B = floats(words[6]), floats(words[7]), floats(words[8]), floats(words[9])
        C, D, bias, states = floats(words[10]), floats(words[11]), floats(words[12]), floats(words[13])
        dy, du, ddelta, dA = floats(words[14]), floats(words[15]), floats(words[16]), floats(words[17])
        dB, dC, dD, dbias = floats(words[18]), floats(words[19]), floats(words[20]), floats(words[21])
        carried = floats(words[22])
        chunks = (height * width + CHUNK - 1) // CHUNK
        pixels, ahead = integers(CHUNK), integers(CHUNK)
        h, g, rates, drates = scratch(n), scratch(n), scratch(n), scratch(n)
        steps, slopes = scratch(CHUNK), scratch(CHUNK)
        earlier, decays = scratch(CHUNK * n), scratch(CHUNK * n)
        lanes_B, lanes_C = scratch(CHUNK * n), scratch(CHUNK * n)
        mode = flush_denormals()
        for _ in range(batch * groups):
            task = next_task(words)
            if task >= batch * groups:
                break
            image, group = task // groups, task % groups
            start, stop = d // LANES * group // groups, d // LANES * (group + 1) // groups
            for k in range(4):
                for chunk in range(chunks - 1, -1, -1):
                    count = clip(height * width - chunk * CHUNK, 0, CHUNK)
                    _visit(pixels, image, k, chunk * CHUNK, height, width)
                    _visit(ahead, image, k, (chunk - 1) * CHUNK, height, width)
                    for i in range(count * n):
                        rolled()
                        store(lanes_B, i * LANES, 0)
                        store(lanes_C, i * LANES, 0)
                    for block in range(start, stop):
                        c = block * LANES
                        slot = (((image * 4 + k) * chunks + chunk - 1) * d + c) * n
                        for j in range(n):
                            prefetch(states, slot - d * n + j * LANES)
                            store(h, j * LANES, load(states, slot + j * LANES) if chunk else splat(0))
                            store(rates, j * LANES, load(A, (k * n + j) * d + c))
                        offset, skip = load(bias, k * d + c), load(D, k * d + c)
                        for t in range(count):
                            rolled()
                            raw = read(delta, (pixels[t] * 4 + k) * d + c) + offset
                            step = softplus(raw)
                            store(steps, t * LANES, step)
                            store(slopes, t * LANES, power((raw - step) * LOG2_E))
                        for t in range(count):
                            rolled()
                            prefetch(delta, ((ahead[t] * 4 + k) * d + c) >> bfloat16)
                            prefetch(u, (ahead[t] * d + c) >> bfloat16)
                            prefetch(dy, (ahead[t] * d + c) >> bfloat16)
                            at, row = pixels[t] * d + c, (pixels[t] * 4 + k) * n
                            step, dout = load(steps, t * LANES), read(dy, at)
                            drive, scaled = step * read(u, at), step * LOG2_E
                            for j in range(n):
                                i = (t * n + j) * LANES
                                decay = power(scaled * load(rates, j * LANES))
                                store(decays, i, decay)
                                store(earlier, i, load(h, j * LANES))
                                state = decay * load(h, j * LANES) + drive * B[row + j]
                                store(h, j * LANES, state)
                                accumulate(lanes_C, i, state * dout)
                        slot = (image * d + c) * n
                        for j in range(n):
                            later = load(carried, slot + j * LANES) if chunk < chunks - 1 else splat(0)
                            store(g, j * LANES, later)
                            store(drates, j * LANES, 0)
                        dskip, doffset = splat(0), splat(0)
                        for t in range(count - 1, -1, -1):
                            rolled()
                            prefetch(ddelta, ((ahead[t] * 4 + k) * d + c) >> bfloat16)
                            prefetch(du, ahead[t] * d + c)
                            at, row = pixels[t] * d + c, (pixels[t] * 4 + k) * n
                            x, step, dout = read(u, at), load(steps, t * LANES), read(dy, at)
                            drive, ddrive, dstep = step * x, splat(0), splat(0)
                            for j in range(n):
                                i = (t * n + j) * LANES
                                dstate = load(g, j * LANES) + dout * C[row + j]
                                accumulate(lanes_B, i, dstate * drive)
                                ddrive += dstate * B[row + j]
                                dstate *= load(decays, i)
                                store(g, j * LANES, dstate)
                                dexponent = dstate * load(earlier, i)
                                accumulate(drates, j * LANES, dexponent * step)
                                dstep += dexponent * load(rates, j * LANES)
                            store(du, at, ddrive * step + (skip * dout + (load(du, at) if k else splat(0))))
                            draw = (dstep + ddrive * x) * load(slopes, t * LANES)
                            write(ddelta, (pixels[t] * 4 + k) * d + c, draw)
                            doffset += draw
                            dskip += dout * x
                        for j in range(n):
                            store(carried, slot + j * LANES, load(g, j * LANES))
                            accumulate(dA, ((image * 4 + k) * n + j) * d + c, load(drates, j * LANES))
                        accumulate(dD, (image * 4 + k) * d + c, dskip)
                        accumulate(dbias, (image * 4 + k) * d + c, doffset)
                    for i in range(0, count * n, LANES):
                        rolled()
                        store(earlier, i, totals(lanes_B, i * LANES))
                        store(decays, i, totals(lanes_C, i * LANES))
                    for t in range(count):
                        rolled()
                        row = ((group * batch * height * width + pixels[t]) * 4 + k) * n
                        for j in range(n):
                            dB[row + j] = earlier[t * n + j]
                            dC[row + j] = decays[t * n + j]
        restore_denormals(mode)

    return kernel
