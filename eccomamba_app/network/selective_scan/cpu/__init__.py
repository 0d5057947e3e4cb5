"""The scan on the CPU: lays the tensors out for the Numba kernels and ties them into autograd."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from eccomamba_app.network.selective_scan.cpu import native
from eccomamba_app.network.selective_scan.cpu.native import LANES
from eccomamba_app.network.selective_scan.inputs import Inputs, dense, rows
from eccomamba_app.network.selective_scan.reference import full_rank

CHUNK = 16  # steps between saved states; the backward pass keeps a chunk in the first-level cache
MAX_RANK = 48  # the largest rank of delta that the forward kernel has room for
_KERNELS = f"{__name__}.kernels"


def scan(x: Inputs) -> Tensor:
    if x.u.device.type != "cpu":
        raise ValueError(f"The numba scan runs on the CPU, not on {x.u.device}")
    u, delta, A, B, C, D, bias, weight = x
    channels, training = u.shape[-1], x.need_gradients
    missing = -channels % LANES
    if training or missing or delta.shape[-1] > MAX_RANK:
        delta, weight = full_rank(delta, weight), None
    A = A.transpose(1, 2)
    if missing:
        u, delta, A, D, bias = (F.pad(part, (0, missing)) for part in (u, delta, A, D, bias))
    dtype = torch.bfloat16 if u.dtype == torch.bfloat16 else torch.float32
    delta, B, C = (rows(part, dtype) for part in (delta, B, C))
    tensors = dense(u, dtype), delta, dense(A), B, C, dense(D), dense(bias)
    if training:
        y = _Scan.apply(*tensors)
    else:
        y, _ = _forward(tensors, None if weight is None else dense(weight.transpose(1, 2)), keep=False)
    return (y[..., :channels] if missing else y).to(x.u.dtype)


def _groups(u: Tensor) -> int:
    """The fewest channel groups that give every thread as many tasks."""
    threads = torch.get_num_threads()
    return min(u.shape[-1] // LANES, threads // math.gcd(len(u), threads))


def _kernel(name: str, u: Tensor, A: Tensor) -> native.Kernel:
    return native.load(_KERNELS, name, A.shape[1], int(u.dtype == torch.bfloat16))


def _forward(tensors: tuple[Tensor, ...], weight: Tensor | None, keep: bool) -> tuple[Tensor, Tensor]:
    u, delta, A, B, C, *_ = tensors
    batch, height, width, _ = u.shape
    states = A.new_empty(batch, 4 * math.ceil(height * width / CHUNK) if keep else 1, *A.shape[1:])
    y = torch.empty_like(u)
    partial = y if y.dtype == torch.float32 else A.new_empty(u.shape)
    strides = delta.stride(0), B.stride(0), C.stride(0)
    rank = 0 if weight is None else weight.shape[1]
    _kernel("forward", u, A)(*u.shape, _groups(u), *tensors, states, *strides, weight, rank, keep, partial, y)
    return y, states


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *tensors: Tensor) -> Tensor:
        y, states = _forward(tensors, None, keep=True)
        context.save_for_backward(*tensors, states)
        return y

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, ...]:
        u, delta, A, B, C, D, bias, states = context.saved_tensors
        batch, groups = len(u), _groups(u)
        du, ddelta = A.new_empty(u.shape), delta.new_empty(delta.shape)
        dB, dC = A.new_empty(2, groups, *B.shape)
        dA, dD, dbias = (A.new_zeros(batch, *x.shape) for x in (A, D, bias))
        parts = dA, dB, dC, dD, dbias
        given = u, delta.contiguous(), A, dense(B), dense(C), D, bias, states, dense(dy, u.dtype)
        _kernel("backward", u, A)(
            *u.shape, groups, *given, du, ddelta, *parts, A.new_empty(batch, *A.shape[1:])
        )
        return du, ddelta, *(x.sum(0) if len(x) > 1 else x[0] for x in parts)
