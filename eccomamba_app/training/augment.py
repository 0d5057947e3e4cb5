"""Make crops look as other scanners, protocols and diseases would show them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from eccomamba_app.registry.card import Card
from eccomamba_app.training.sampling import Batch, Crop, Sampler

Random = np.random.Generator


def augmented_batch(sampler: Sampler, size: int) -> Batch:
    """Its images are the network's inputs."""
    crops = [_augmented(sampler.crop(), sampler.card, sampler.random) for _ in range(size)]
    images, labels, unknown = map(torch.stack, zip(*crops, strict=True))
    black, white = sampler.card.preprocessing.scale
    return Batch(images * (white - black) + black, labels, unknown)


def _augmented(crop: Crop, card: Card, random: Random) -> tuple[Tensor, Tensor, Tensor]:
    ct = card.preprocessing.intensity == "window" and card.modality == "CT"
    image = (_ct_contrast if ct else _mr_contrast)(crop.image, crop.labels, card, random)
    image, labels = _acquisition(image, random).clamp_(0, 1), crop.labels[len(crop.labels) // 2]
    if card.preprocessing.channels == "neighbours":
        image = _neighbours(image, card, random)
    if random.random() < 0.1:
        _cut_field_of_view(image, labels, card, random)
    return image, labels, crop.unknown


def _ct_contrast(image: Tensor, labels: Tensor, card: Card, random: Random) -> Tensor:
    low, high = card.preprocessing.limits
    hu = image * (high - low) + low
    structures = (labels > 0) & (labels <= len(card.labels))
    if random.random() < 0.2:
        hu = _with_lesions(hu, labels, structures, low, random)
    if random.random() < 0.27:
        # Less contrast agent, down to none: enhanced tissue sinks towards muscle, and bone stays bright.
        bone = ((_blurred(hu) - 190) / 60).clamp(0, 1) * ~structures
        faded = min(random.uniform(0.3, 1.25), 0.97)
        hu = hu - faded * (hu - random.uniform(30, 50)).relu() * (1 - bone)
        hu = hu + (hu > 0) * faded * random.uniform(2, 12) * torch.randn_like(hu)  # the noise does not fade
    if random.random() < 0.3:  # another phase, or a fatty liver
        hu = hu + _per_structure(labels, 16 * random.standard_t(3, len(card.labels)))
    tissue = ((hu - low) / 15).clamp(0, 1)  # air stays air
    hu = hu + tissue * (random.normal(0, 8) + random.normal(0, 0.12) * (hu - 20))
    if random.random() < 0.05:  # a very low dose
        hu = hu + tissue * random.uniform(25, 70) * torch.randn_like(hu)
    if random.random() < 0.08:  # exports clipped to a display window
        hu = hu.clamp(random.choice([-160, -125, 0]), random.uniform(240, 300))
    return (hu - low) / (high - low)


def _with_lesions(hu: Tensor, labels: Tensor, structures: Tensor, air: float, random: Random) -> Tensor:
    """A tumour or a cyst belongs to its organ, and a mass in the lung to none."""
    middle = len(labels) // 2
    in_lung = random.random() < 0.3
    hosts = (hu <= air + 5) & ~structures if in_lung else structures
    spots = hosts[middle].nonzero()
    if not len(spots):
        return hu
    spot = spots[random.integers(len(spots))]
    if not in_lung:
        hosts = labels == labels[middle, spot[0], spot[1]]
    radius = random.uniform(0.15, 0.45) * min(float(hosts[middle].sum()), 5000) ** 0.5
    depth = 3.0 * (torch.arange(len(labels)) - middle + random.normal())[:, None, None]
    rows, columns = (torch.arange(side) - at for side, at in zip(hu.shape[1:], spot, strict=True))
    distance = (depth**2 + rows[:, None] ** 2 + columns**2).sqrt() * (1 + _field(hu, 12, 0.15, random))
    inside = _blurred(((radius - distance) / random.uniform(0.5, 3)).clamp(0, 1) * hosts)
    filling = random.uniform(0, 90) + _field(hu, 32, random.uniform(0, 25), random) + 9 * torch.randn_like(hu)
    return hu.lerp(filling, inside)


def _mr_contrast(image: Tensor, labels: Tensor, card: Card, random: Random) -> Tensor:
    if random.random() < 0.25:  # blood and muscle differ with the sequence
        image = image * (1 + _per_structure(labels, random.normal(0, 0.17, len(card.labels))))
    wall = card.find_label("myocardium")
    if wall and random.random() < 0.1:  # a scar takes up contrast agent, and is as bright as blood
        scar = (4 * _field(image, 10, 1, random) - 2).clamp(0, 1) * _blurred((labels == wall.id).float())
        image = image + scar * (random.uniform(0.4, 1) - image).relu()
    if random.random() < 0.5:  # the coil's bias field
        image = image * _field(image, 3, random.uniform(0.05, 0.3), random).exp()
    target = labels[len(labels) // 2]
    inside = image[len(image) // 2][(target > 0) & (target <= len(card.labels))]
    if random.random() < 0.25 and inside.numel() > 300:
        # A tight field of view sets the range by the structures.
        low = inside.min() * random.random()
        image = (image - low) / (inside.max() * random.uniform(0.85, 1.2) - low + 1e-3)
    else:
        gains = random.normal(0, 0.22) + random.normal(0, 0.08, len(image)) * (card.modality == "photo")
        image = image * torch.as_tensor(np.exp(gains[:, None, None])).to(image)
    return image.clamp(1e-4, 1) ** float(np.exp(random.normal(0, 0.22)))


def _field(image: Tensor, knots: int, spread: float, random: Random) -> Tensor:
    """Smooth noise of the image's size."""
    values = torch.as_tensor(random.normal(0, spread, (1, 1, knots, knots))).to(image)
    return F.interpolate(values, image.shape[1:], mode="bicubic", align_corners=True)[0]


def _per_structure(labels: Tensor, values: np.ndarray) -> Tensor:
    """A map of one value for each structure, with soft borders."""
    return _blurred(torch.as_tensor(np.pad(values, 1), dtype=torch.float32).take(labels))


def _blurred(image: Tensor) -> Tensor:
    padded = F.pad(image, (1, 1, 1, 1), mode="replicate")
    rows = padded[:, :-2].lerp(padded[:, 2:], 0.5).lerp_(padded[:, 1:-1], 0.5)
    return rows[..., :-2].lerp(rows[..., 2:], 0.5).lerp_(rows[..., 1:-1], 0.5)


def _acquisition(image: Tensor, random: Random) -> Tensor:
    """Resolution, reconstruction kernel and noise."""
    size, choice = image.shape[1:], random.random()
    if choice < 0.12:
        coarse = [round(side / random.uniform(1.2, 2.4)) for side in size]
        small = F.interpolate(image[None], coarse, mode="bilinear", antialias=bool(random.random() < 0.5))
        image = F.interpolate(small, size, mode="bilinear")[0]
    else:  # sharpening by a third undoes the blur of cutting the crop
        image = image.lerp(_blurred(image), random.uniform(-1.4, 1) if choice < 0.35 else -1 / 3)
    if random.random() < 0.3:
        noise = torch.randn_like(image)
        grain = 2.5 * _blurred(noise) if random.random() < 0.3 else noise
        image = image + grain * 0.09 * random.random() ** 2
    return image


def _neighbours(image: Tensor, card: Card, random: Random) -> Tensor:
    """A slice may come alone. Acquired stacks run either way, and slip between breath-holds."""
    middle, choice = len(image) // 2, random.random()
    if choice < 0.06:
        return image[middle].repeat(len(image), 1, 1)
    if card.preprocessing.plane == "axial":
        return image
    if choice < 0.25:
        slipped = random.integers(middle)
        image[slipped] = image[slipped].roll(tuple(random.integers(-5, 6, 2)), (0, 1))
    return image if random.random() < 0.5 else image.flip(0)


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
