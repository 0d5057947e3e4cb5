"""The scan on CUDA: sizes the Triton kernels' grids and ties them into autograd."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from eccomamba_app.network.selective_scan.cuda import kernels
from eccomamba_app.network.selective_scan.inputs import Inputs, dense, rows
from eccomamba_app.network.selective_scan.reference import full_rank

# A program is one warp. A larger tile spills the backward kernel's registers.
_TILE, _MOST_CHANNELS = 1024, 64
_WARPS_PER_MULTIPROCESSOR = 16
_LONGEST_CHUNK = 256  # bounds the rounding error of the backward pass


class Plan(NamedTuple):
    states: int  # a tile's sides are powers of two
    channels: int
    blocks: int
    chunks: int
    steps: int


def plan(batch: int, length: int, d: int, n: int, multiprocessors: int) -> Plan:
    """Enough chunks to fill the GPU, but at most sqrt(length): each program folds the earlier summaries."""
    states = 1 << (n - 1).bit_length()
    channels = max(1, min(_MOST_CHANNELS, _TILE // states))
    blocks = math.ceil(d / channels)
    wanted = math.ceil(multiprocessors * _WARPS_PER_MULTIPROCESSOR / (batch * 4 * blocks))
    steps = max(min(math.ceil(length / wanted), _LONGEST_CHUNK), math.ceil(math.sqrt(length)))
    return Plan(states, channels, blocks, math.ceil(length / steps), steps)


def scan(x: Inputs) -> Tensor:
    dtype = x.u.dtype if x.u.dtype in (torch.bfloat16, torch.float16) else torch.float32
    tensors = (
        dense(x.u, dtype),
        rows(full_rank(x.delta, x.delta_weight), dtype, last=2),
        dense(x.A.mT),
        rows(x.B, dtype),
        rows(x.C, dtype),
        dense(x.delta_bias),
        dense(x.D),
    )
    return (_Scan.apply(*tensors) if x.need_gradients else _forward(*tensors)[0]).to(x.u.dtype)


@cache
def _multiprocessors(device: torch.device) -> int:
    # Triton's interpreter runs on the CPU.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


class _Launcher:
    """The grid and the arguments that all kernels of one scan share."""

    def __init__(self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, bias: Tensor) -> None:
        self.batch, height, width, self.d = u.shape
        self.n = A.shape[1]
        self.plan = plan(self.batch, height * width, self.d, self.n, _multiprocessors(u.device))
        self._A = A
        self._tensors = delta, A, B, C, bias
        sizes = height, width, self.plan.steps, self.d, *delta.stride()[:2], B.stride(0), C.stride(0)
        self._sizes = *sizes, self.n, self.plan.states, self.plan.channels

    def run(self, kernel: Any, chunks: int, first: Tensor, *others: Tensor, **constants: bool) -> None:
        grid = self.plan.blocks, chunks, 4 * self.batch
        # Triton launches on the current device, whatever the tensors say.
        with torch.cuda.device_of(first):
            kernel[grid](
                first, *self._tensors, *others, *self._sizes, **constants, num_warps=1, enable_fp_fusion=True
            )

    def summaries(self, source: Tensor, reverse: bool) -> Tensor:
        if self.plan.chunks == 1:
            return self._A  # any float32 address will do, as nothing is read
        result = self._A.new_empty(self.batch, 4, self.plan.chunks - 1, self.n + 1, self.d)
        self.run(kernels.summarise, self.plan.chunks - 1, source, result, REVERSE=reverse)
        return result


def _forward(*tensors: Tensor) -> tuple[Tensor, Tensor]:
    *shared, D = tensors
    u, launcher = shared[0], _Launcher(*shared)
    summaries = launcher.summaries(u, reverse=False)
    parts = u.new_empty(*u.shape[:3], 4, launcher.d)
    launcher.run(kernels.forward, launcher.plan.chunks, u, summaries, D, parts)
    # Without a type, autocast would first copy the parts to float32. The sum is in float32 anyway.
    return parts.sum(3, dtype=u.dtype), summaries


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *tensors: Tensor) -> Tensor:
        y, summaries = _forward(*tensors)
        context.save_for_backward(*tensors, summaries)
        return y

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, ...]:
        *shared, D, summaries = context.saved_tensors
        u, delta, A, *_ = shared
        launcher = _Launcher(*shared)
        pixels, n, d = len(delta), launcher.n, launcher.d
        blocks, chunks = launcher.plan.blocks, launcher.plan.chunks
        dy = dense(dy, u.dtype)
        later = launcher.summaries(dy, reverse=True)
        du, ddelta = u.new_empty(*u.shape[:3], 4, d), u.new_empty(4, pixels, d)
        dselection = A.new_empty(blocks, 4 * pixels, 2 * n)
        dshared = A.new_empty(launcher.batch * chunks, 4, n + 2, d)
        outputs = A.new_empty(ddelta.shape), du, ddelta, dselection, dshared
        launcher.run(kernels.backward, chunks, u, summaries, D, dy, later, *outputs)
        dB, dC = dselection.sum(0).to(u.dtype).chunk(2, dim=1)
        dA, dD, dbias = dshared.sum(0).split([n, 1, 1], dim=1)
        return du.sum(3, dtype=u.dtype), ddelta.transpose(0, 1), dA, dB, dC, dbias[:, 0], dD[:, 0]
