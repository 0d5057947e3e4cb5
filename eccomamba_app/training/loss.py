"""Cross-entropy plus Dice, for labels in which some structures were never drawn."""

import torch
from torch import Tensor

from eccomamba_app.inference.segmenter import with_background
from eccomamba_app.network import Outputs, boundary_loss


def training_loss(outputs: Outputs, labels: Tensor, unknown: Tensor, dice_share: float) -> Tensor:
    """For the first crops of the batch, as many as have labels."""
    count = len(labels)
    loss = partial_loss(outputs.logits[:count], labels, unknown, dice_share)
    for depth, logits in enumerate(outputs.deep):
        stride = labels.shape[1] // logits.shape[2]
        coarse = labels[:, stride // 2 :: stride, stride // 2 :: stride]
        loss = loss + 0.4 / 2**depth * partial_loss(logits[:count], coarse, unknown, dice_share)
    if outputs.boundaries:
        loss = loss + 0.2 * boundary_loss(
            [each[:count] for each in outputs.boundaries], labels.masked_fill(labels == unknown.shape[1], -1)
        )
    return loss


def partial_loss(logits: Tensor, labels: Tensor, unknown: Tensor, dice_share: float) -> Tensor:
    """A pixel whose label is the number of classes may be any class that `unknown` marks for its crop.

    Such a pixel counts only against the other classes, so an unlabelled structure teaches nothing.
    """
    chances = with_background(logits).float().contiguous().flatten(2).softmax(dim=1)
    classes = chances.shape[1]
    labels = labels.flatten(1)
    drawn = labels < classes
    picked = chances.gather(1, labels.clamp(max=classes - 1)[:, None])[:, 0]
    allowed = torch.where(drawn, picked, (unknown[:, None].float() @ chances)[:, 0])
    entropy = -(allowed + 1e-7).log().mean()

    hits, sizes = (
        each.new_zeros(len(labels), classes + 1).scatter_add(1, labels, each).sum(dim=0)[:-1]
        for each in (picked, torch.ones_like(picked))
    )
    sure, unsure = (chances @ torch.stack([drawn, ~drawn], dim=2).float()).unbind(2)
    found = (sure + unsure * ~unknown).sum(dim=0)
    dice = (2 * hits + 1) / (found + sizes + 1)
    present = (sizes > 0)[1:]
    missed = ((1 - dice[1:]) * present).sum() / present.sum().clamp(min=1)
    return 2 * ((1 - dice_share) * entropy + dice_share * missed)
