"""Make crops look as other scanners and protocols would show them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from eccomamba_app.card import Card
from eccomamba_app.training.sampling import Batch

Random = np.random.Generator


def augment(batch: Batch, card: Card, random: Random) -> Tensor:
    """The network's inputs. Labels outside a cut field of view are cleared in place."""
    contrast = (
        _ct_contrast if card.preprocessing.intensity == "window" and card.modality == "CT" else _mr_contrast
    )
    crops = []
    for image, labels in zip(batch.images, batch.labels, strict=True):
        image = contrast(image.clamp(0, 1), labels, card, random)
        image = _acquisition(image, random).clamp_(0, 1)
        if card.preprocessing.channels == "neighbours":
            image = _neighbours(image, random)
        if random.random() < 0.15:
            _cut_field_of_view(image, labels, card, random)
        crops.append(image)
    black, white = card.preprocessing.scale
    return torch.stack(crops) * (white - black) + black


def _ct_contrast(image: Tensor, labels: Tensor, card: Card, random: Random) -> Tensor:
    low, high = card.preprocessing.limits
    hu = image * (high - low) + low
    structures = (labels > 0) & (labels <= len(card.labels))
    if random.random() < 0.3:
        # Less contrast agent, down to none: enhanced tissue sinks towards muscle, and bone stays bright.
        bone = ((hu - 200) / 60).clamp(0, 1) * ~structures
        hu = hu - random.uniform(0.2, 0.92) * (hu - random.uniform(30, 50)).relu() * (1 - bone)
    if random.random() < 0.25:  # another phase, or a fatty liver
        hu = hu + _per_structure(labels, card, 18 * random.standard_t(4, len(card.labels)))
    tissue = ((hu - low) / 60).clamp(0, 1)  # air stays air
    hu = hu + tissue * (random.normal(0, 10) + random.normal(0, 0.12) * (hu - 20))
    if random.random() < 0.12:  # a very low dose
        hu = hu + tissue * random.uniform(35, 95) * torch.randn_like(hu)
    if random.random() < 0.3:  # exports clipped to a display window
        hu = hu.clamp(random.choice([-160, -125, -125, 0]), random.uniform(240, 300))
    return (hu - low) / (high - low)


def _mr_contrast(image: Tensor, labels: Tensor, card: Card, random: Random) -> Tensor:
    if random.random() < 0.2:  # blood and muscle differ with the sequence
        image = image * (1 + _per_structure(labels, card, random.normal(0, 0.15, len(card.labels))))
    if random.random() < 0.5:  # the coil's bias field
        knots = torch.as_tensor(random.normal(0, random.uniform(0.05, 0.3), (1, 1, 3, 3))).to(image)
        image = image * F.interpolate(knots, image.shape[1:], mode="bicubic", align_corners=True)[0].exp()
    inside = image[len(image) // 2][(labels > 0) & (labels <= len(card.labels))]
    if (
        random.random() < 0.25 and inside.numel() > 300
    ):  # a tight field of view sets the range by the structures
        low = inside.min() * random.random()
        image = (image - low) / (inside.max() * random.uniform(0.85, 1.2) - low + 1e-3)
    else:
        gains = random.normal(0, 0.22) + random.normal(0, 0.08, 3) * (card.preprocessing.channels == "rgb")
        image = image * torch.as_tensor(np.exp(gains[: len(image), None, None])).to(image)
    return image.clamp(1e-4, 1) ** float(np.exp(random.normal(0, 0.22)))


def _per_structure(labels: Tensor, card: Card, values: np.ndarray) -> Tensor:
    """A map of one value for each structure, with soft borders."""
    table = torch.as_tensor(np.pad(values, 1), dtype=torch.float32)
    return _blurred(table[labels][None])


def _blurred(image: Tensor) -> Tensor:
    padded = F.pad(image, (1, 1, 1, 1), mode="replicate")
    rows = padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]
    return (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16


def _acquisition(image: Tensor, random: Random) -> Tensor:
    """Resolution, reconstruction kernel and noise."""
    size, choice = image.shape[1:], random.random()
    if choice < 0.15:
        coarse = [round(side / random.uniform(1.2, 2.4)) for side in size]
        small = F.interpolate(image[None], coarse, mode="bilinear", antialias=bool(random.random() < 0.5))
        image = F.interpolate(small, size, mode="bilinear")[0]
    elif choice < 0.35:
        image = image.lerp(_blurred(image), random.uniform(-1, 1))
    if random.random() < 0.35:
        noise = torch.randn_like(image)
        grain = 2.5 * _blurred(noise) if random.random() < 0.3 else noise
        image = image + grain * 0.11 * random.random() ** 1.5
    return image


def _neighbours(image: Tensor, random: Random) -> Tensor:
    """Stacks run either way, may end anywhere, and slip between breath-holds."""
    before, middle, after = image if random.random() < 0.5 else image.flip(0)
    choice = random.random()
    if choice < 0.12:
        before = after = middle
    elif choice < 0.25:
        before = before.roll(tuple(random.integers(-5, 6, 2)), (0, 1))
    return torch.stack([before, middle, after])


def _cut_field_of_view(image: Tensor, labels: Tensor, card: Card, random: Random) -> None:
    """Black out the crop's margins, half the time right up to the structures."""
    structures = (labels > 0) & (labels <= len(card.labels))
    tight = random.random() < 0.5 and bool(structures.any())
    for axis in (0, 1):
        side = labels.shape[axis]
        start, stop = (random.random(2) * side / 4).astype(int) * [1, -1] + [0, side]
        if tight:
            filled = structures.any(dim=1 - axis).nonzero()
            start = max(int(filled[0]) - random.integers(2, 16), 0)
            stop = min(int(filled[-1]) + random.integers(3, 17), side)
        for first, length in ((0, start), (stop, side - stop)):
            image.narrow(axis + 1, first, length).zero_()
            labels.narrow(axis, first, length).zero_()
