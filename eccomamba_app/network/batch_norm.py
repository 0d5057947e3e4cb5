"""Batch norm and ReLU for training on a CPU, in two passes over memory each way."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from eccomamba_app.network.selective_scan.cpu import native

ROWS = 64  # pixels in a task
_KERNELS = f"{__name__}_kernels"


def norm_and_relu(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """For float32 maps with channels last, in whole vectors."""
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum
    assert x.dtype == torch.float32 and x.shape[-1] == norm.num_features and not x.shape[-1] % native.LANES
    x, mean, variance = x.contiguous(), norm.running_mean, norm.running_var
    if norm.training:
        count = x.numel() // x.shape[-1]
        first, second = _sums(x) / count
        mean, variance = first.float(), (second - first**2).clamp(min=0).float()
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (count / max(count - 1, 1)), norm.momentum)
    return _Norm.apply(x, norm.weight, norm.bias, mean, (variance + norm.eps).rsqrt(), norm.training)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, inverse: Tensor, own: bool
    ) -> Tensor:
        """`own`: the mean and the inverse deviation are those of `x`, and so take part in its gradient."""
        scale = weight * inverse
        factors = torch.stack([scale, bias - mean * scale])
        context.save_for_backward(x, factors, mean, inverse)
        context.own = own
        return _run("apply", x, None, factors, torch.empty_like(x))

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, factors, mean, inverse = context.saved_tensors
        dy = dy.contiguous()
        dbias, weighted = _sums(x, dy, factors)
        dweight = (weighted - mean * dbias) * inverse
        share = -factors[0] * (context.own * x.shape[-1] / x.numel())
        slope = share * dweight * inverse
        factors = torch.stack([*factors, slope.float(), (share * dbias - slope * mean).float()])
        return _run("apply", x, dy, factors, torch.empty_like(x)), dweight.float(), dbias.float(), *[None] * 3


def _sums(x: Tensor, dy: Tensor | None = None, factors: Tensor | None = None) -> Tensor:
    tasks = math.ceil(x.numel() / x.shape[-1] / ROWS)
    return _run("sums", x, dy, factors, x.new_empty(tasks, 2, x.shape[-1])).sum(0, dtype=torch.float64)


def _run(kernel: str, x: Tensor, dy: Tensor | None, factors: Tensor | None, result: Tensor) -> Tensor:
    native.load(_KERNELS, kernel, int(dy is not None))(
        x.numel() // x.shape[-1], x.shape[-1], x, dy, factors, result
    )
    return result
