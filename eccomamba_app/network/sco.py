"""SCO: shifts along orthogonal lines, which repair the continuity of structures on the skips."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from eccomamba_app.network.layers import BatchNorm, Conv, GroupNorm, Linear, Scale
from eccomamba_app.network.shift import AXES, DIAGONALS, DeformableShift, Shift
from eccomamba_app.registry.architecture import Architecture


class ShiftUnit(nn.Module):
    """Mix the channels of shifted copies, one for each line."""

    def __init__(self, width: int, size: int, norm: type[nn.Module], spec: Architecture) -> None:
        super().__init__()
        lines = AXES + DIAGONALS if spec.shift_diagonals else AXES
        reach = spec.shift_size, spec.shift_distances
        self.project_in = nn.Linear(width, width)
        self.norm_in = norm(width)
        self.shifts = nn.ModuleList(
            DeformableShift(width, line, *reach) if spec.shift_deformable else Shift(line, *reach)
            for line in lines
        )
        self.mixers = nn.ModuleList(
            Linear(width, width, "gelu") if size == 1 else Conv(width, width, size, "gelu") for _ in lines
        )
        self.norm_out = norm(width)
        self.project_out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        v = F.gelu(self.norm_in(self.project_in(x)))
        first, *rest = (mix(shift(v)) for shift, mix in zip(self.shifts, self.mixers, strict=True))
        return self.project_out(self.norm_out(sum(rest, first)))


class SCOBlock(nn.Module):
    """The light kind has no 3x3 unit, and batch norms, which do not depend on the image's size."""

    def __init__(self, width: int, spec: Architecture) -> None:
        super().__init__()
        light = spec.sco_kind == "light"
        norm = BatchNorm if light else GroupNorm
        self.norm = norm(width)
        self.units = nn.ModuleList(ShiftUnit(width, size, norm, spec) for size in ((1,) if light else (3, 1)))
        self.scale = Scale(width) if light else nn.Identity()
        self.mlp = nn.Sequential(norm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        if light:
            self.mlp.append(Scale(width))

    def forward(self, x: Tensor) -> Tensor:
        normal = self.norm(x)
        for unit in self.units:
            x = x + self.scale(unit(normal))
        return x + self.mlp(x)


class SCO(nn.Module):
    """Half of the channels pass unchanged."""

    def __init__(self, width: int, depth: int, spec: Architecture) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(SCOBlock(width // 2, spec) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        kept, repaired = x.chunk(2, dim=-1)
        return torch.cat([kept, self.blocks(repaired.contiguous())], dim=-1)
