"""3x3 convolutions in float32 on a CPU by Winograd's F(4x4, 3x3), which needs a quarter of the products.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", CVPR 2016.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from eccomamba_app.network.selective_scan.cpu import native
from eccomamba_app.network.selective_scan.cpu.native import LANES

BLOCK = 32  # tiles that are transformed together, and stay in the cache
_KERNELS = f"{__name__}_kernels"
_G = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_SPREAD = torch.kron(_G, _G)  # from a kernel's 9 taps to a tile's 36 points


def fits(conv: nn.Conv2d) -> bool:
    plain = conv.kernel_size == (3, 3) and conv.stride == conv.dilation == (1, 1) and conv.groups == 1
    return plain and conv.in_channels % LANES == conv.out_channels % LANES == 0


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """Channels last, with zero padding and with gradients."""
    return _Convolution.apply(x.contiguous(), weight)


class WinogradConv(nn.Module):
    """A convolution with a bias and a ReLU, for inference."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        assert conv.bias is not None
        self.weight, self.bias = _transformed(conv.weight.data), F.pad(conv.bias.data, (0, 1))

    def forward(self, x: Tensor) -> Tensor:
        return _convolve(x.contiguous(), self.weight, self.bias)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _convolve(x, _transformed(weight))

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = context.saved_tensors
        dy, (outputs, inputs) = dy.contiguous(), weight.shape[:2]
        parts = torch.get_num_threads()
        sums = x.new_zeros(parts, 36, outputs * inputs)
        _run("weight_gradient", parts, x, outputs, dy, sums)
        taps = _SPREAD.T @ (sums.sum(0) if parts > 1 else sums[0])
        gradient = taps.view(9, -1, inputs, LANES).permute(1, 3, 2, 0).reshape(weight.shape)
        return _convolve(dy, _transformed(weight.transpose(0, 1), turned=True)), gradient


def _transformed(weight: Tensor, turned: bool = False) -> Tensor:
    inputs = weight.shape[1]
    taps = weight.flatten(2).unflatten(0, (-1, LANES)).permute(3, 0, 2, 1).reshape(9, -1)
    return ((_SPREAD.flip(1) if turned else _SPREAD) @ taps).view(36, -1, inputs, LANES)


def _convolve(x: Tensor, weights: Tensor, bias_and_floor: Tensor | None = None) -> Tensor:
    outputs = weights.shape[1] * LANES
    assert x.shape[3] == weights.shape[2]
    if bias_and_floor is None:
        bias_and_floor = F.pad(x.new_zeros(outputs), (0, 1), value=-math.inf)
    y = x.new_empty(*x.shape[:3], outputs)
    _run("convolve", torch.get_num_threads(), x, outputs, weights, y, bias_and_floor)
    return y


def _run(kernel: str, parts: int, x: Tensor, outputs: int, *operands: Tensor) -> None:
    # The kernels work on bare addresses.
    assert all(
        each.dtype == torch.float32 and each.is_cpu and each.is_contiguous() for each in (x, *operands)
    )
    count, height, width, inputs = x.shape
    tiles = count * math.ceil(height / 4) * math.ceil(width / 4)
    room = 36 * (BLOCK * (inputs + outputs) + 2 * LANES)
    workspace = x.new_empty(parts, room)
    native.load(_KERNELS, kernel)(parts, tiles, height, width, inputs, outputs, workspace, room, x, *operands)
