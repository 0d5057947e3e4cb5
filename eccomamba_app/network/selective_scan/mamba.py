"""The scan on mamba-ssm's CUDA extension, which needs a channels-first copy for each direction."""

import torch
from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
from torch import Tensor

from eccomamba_app.network.selective_scan.inputs import Inputs
from eccomamba_app.network.selective_scan.reference import full_rank, sum_on_pixels, visits


def scan(x: Inputs) -> Tensor:
    _, height, width, d = x.u.shape
    inputs = x.u.unsqueeze(3).expand(-1, -1, -1, 4, -1), full_rank(x.delta, x.delta_weight), x.B, x.C
    u, delta, B, C = (_sequences(part.to(x.u.dtype)) for part in inputs)
    y = selective_scan_fn(
        u.flatten(1, 2),
        delta.flatten(1, 2),
        x.A.float().flatten(0, 1).contiguous(),
        B,
        C,
        x.D.float().flatten(),
        delta_bias=x.delta_bias.float().flatten(),
        delta_softplus=True,
    )
    return sum_on_pixels(y.unflatten(1, (4, d)).permute(0, 3, 1, 2), height, width).contiguous()


def _sequences(x: Tensor) -> Tensor:
    """(b, H, W, 4, c) to (b, 4, c, H * W) in visiting order."""
    return torch.stack([part.transpose(1, 2) for part in visits(x)], dim=1)
