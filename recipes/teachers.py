"""Large networks that start from encoders pretrained on photographs, and label what a data set leaves out.

They need `pip install timm`, which downloads the encoders from Hugging Face. Neither ships.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from eccomamba_app.architecture import Architecture
from eccomamba_app.network import EccoMamba, Outputs
from eccomamba_app.network.layers import ConvBlock, Expand, channels_first


class Encoder(NamedTuple):
    name: str
    zoom: float  # of the slices, so that the features fall on every 2nd, 4th, 8th or 16th pixel
    share: float  # of the learning rate
    options: dict[str, Any]


ENCODERS = {
    "dinov2": Encoder(
        "vit_small_patch14_dinov2.lvd142m",
        14 / 8,
        0.025,
        {"dynamic_img_size": True, "out_indices": (2, 5, 8, 11)},
    ),
    "convnext": Encoder("convnext_tiny.fb_in22k", 2, 0.06, {}),
}
WIDTHS = 32, 64, 96, 192  # from full resolution to an eighth


class Teacher(EccoMamba):
    """A U-Net behind our interface, into whose levels the encoder's features are added."""

    def __init__(self, encoder: Encoder, architecture: Architecture) -> None:
        nn.Module.__init__(self)
        self.architecture, self.multiple, self.kind = architecture, 16, encoder
        self.encoder = timm.create_model(
            encoder.name, pretrained=True, features_only=True, drop_path_rate=0.15, **encoder.options
        ).to(memory_format=torch.channels_last)
        info = self.encoder.feature_info
        self.joins = [min(round(step / encoder.zoom).bit_length() - 1, 3) for step in info.reduction()]
        self.adapters = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, WIDTHS[level]))
            for width, level in zip(info.channels(), self.joins, strict=True)
        )
        finer = (architecture.in_channels, *WIDTHS)
        self.down = nn.ModuleList(ConvBlock(finer[n], WIDTHS[n], stride=2 if n else 1) for n in range(4))
        self.up = nn.ModuleList(Expand(WIDTHS[n + 1], WIDTHS[n], norm=False) for n in range(3))
        self.decode = nn.ModuleList(
            nn.Sequential(*(ConvBlock(width, width) for _ in range(1 + (width > 32)))) for width in WIDTHS
        )
        self.heads = nn.ModuleList(nn.Linear(width, architecture.classes) for width in WIDTHS)

    def parameter_groups(self, weight_decay: float) -> list[dict[str, Any]]:
        lent = set(self.encoder.parameters())
        groups = super().parameter_groups(weight_decay)
        own = [group | {"params": [p for p in group["params"] if p not in lent]} for group in groups]
        return [*own, {"params": list(self.encoder.parameters()), "share": self.kind.share}]

    def _run(self, x: Tensor, deep: bool) -> Outputs:
        zoomed = F.interpolate(2 * x, scale_factor=self.kind.zoom, mode="bilinear").expand(-1, 3, -1, -1)
        features = self.encoder(zoomed.contiguous(memory_format=torch.channels_last))
        x, skips = x.permute(0, 2, 3, 1), []
        for down in self.down:
            skips.append(x := down(x))
        for feature, adapter, level in zip(features, self.adapters, self.joins, strict=True):
            lent = adapter(feature.permute(0, 2, 3, 1))
            if lent.shape != skips[level].shape:
                lent = channels_first(F.interpolate, lent, scale_factor=2.0)
            skips[level] = skips[level] + lent
        x = self.decode[3](skips[3])
        maps = [x]
        for level in (2, 1, 0):
            maps.insert(0, x := self.decode[level](self.up[level](x, skips[level])))
        logits = [head(each).permute(0, 3, 1, 2) for head, each in zip(self.heads, maps, strict=True)]
        return Outputs(logits[0], logits[1:], [])


@torch.no_grad()
def chances(teachers: Sequence[Teacher], inputs: Tensor, zooms: Sequence[float] = (0.87, 1, 1.15)) -> Tensor:
    """The mean of every teacher's answers at several sizes."""
    answers = []
    for zoom in zooms:
        size = [round(side * zoom / 16) * 16 for side in inputs.shape[2:]]
        seen = F.interpolate(inputs, size, mode="bicubic")
        for teacher in teachers:
            with torch.autocast(inputs.device.type, torch.bfloat16):
                answer = teacher(seen).float().softmax(dim=1)
            answers.append(F.interpolate(answer, inputs.shape[2:], mode="bilinear"))
    return torch.stack(answers).mean(dim=0)
