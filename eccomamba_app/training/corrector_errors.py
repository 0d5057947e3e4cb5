"""Masks with realistic errors, for the corrector to learn from.

The main networks make fewer errors on their own training scans than users will see. So most variants of a
scan are made harder: it is warped, its contrast is disturbed, and the network's weights get noise.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch.nn import functional

from eccomamba_app.corrections.patch import to_costs
from eccomamba_app.corrections.planes import NATIVE_RANGE, grey, score_box
from eccomamba_app.datasets import Labelled
from eccomamba_app.inference.cleanup import clean
from eccomamba_app.inference.probabilities import Probabilities
from eccomamba_app.inference.segmenter import Segmenter
from eccomamba_app.inference.slices import NEIGHBOUR_LIMIT_MM, SliceStack
from eccomamba_app.measure.overlap import bounds, pieces_of
from eccomamba_app.network import EccoMamba
from eccomamba_app.storage import replacing

SIDE = 64  # of a training patch
GREY_LEVELS = 127
WEIGHT_NOISE = 0.2  # at most, relative to each weight


@dataclass(frozen=True, eq=False)
class Example:
    """A stack (slice, row, column), cropped to its structures."""

    image: np.ndarray  # int8
    truth: np.ndarray
    mask: np.ndarray
    costs: np.ndarray  # (slice, class, row, column)
    errors: np.ndarray  # see `find_errors`
    spacing: np.ndarray  # mm between slices and between pixels

    @property
    def dense(self) -> bool:
        return bool(self.spacing[0] <= NEIGHBOUR_LIMIT_MM)

    @cached_property
    def sizes(self) -> np.ndarray:
        """In pixels, for each label."""
        return np.bincount(self.truth.ravel(), minlength=256)

    def save(self, path: Path) -> None:
        with replacing(path) as draft:
            np.savez(draft, **{field.name: getattr(self, field.name) for field in fields(self)})

    @classmethod
    def read(cls, path: Path) -> "Example":
        with np.load(path) as stored:
            return cls(**stored)


def find_errors(mask: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """For each connected error of a plane: its deepest pixel's row and column, its area and its depth."""
    kinds = np.where(mask != truth, truth.astype(np.uint16) * 256 + mask, 0)
    pieces = pieces_of(kinds, corners=False)
    inside = np.flatnonzero(pieces)
    if not len(inside):
        return np.empty((0, 4), np.float32)
    depths = distance_transform_edt(np.pad(pieces, 1))[1:-1, 1:-1].ravel()[inside]
    order = np.argsort(-depths, kind="stable")
    _, first, areas = np.unique(pieces.ravel()[inside[order]], return_index=True, return_counts=True)
    rows, columns = np.unravel_index(inside[order[first]], mask.shape)
    return np.column_stack([rows, columns, areas, depths[order[first]]]).astype(np.float32)


def make_examples(
    segmenter: Segmenter, network: EccoMamba, case: Labelled, hardship: float, rng: np.random.Generator
) -> Iterator[Example]:
    """Two examples from one pass of the network: its own errors, and those with made-up ones added."""
    card = segmenter.card
    if hardship:
        case = _warp(case, SliceStack(case.image, card.preprocessing), rng)
        noisy = _with_noise(network, hardship * rng.uniform(0, WEIGHT_NOISE), rng)
        segmenter = Segmenter(card, noisy, device=segmenter.device)
    plain = SliceStack(case.image, card.preprocessing)
    seen = SliceStack(case.image.with_voxels(_disturb(plain, hardship, rng)), card.preprocessing)
    truth, slices = plain.view(case.labels.voxels), np.arange(seen.count)
    rows, columns = bounds(truth.any(axis=0)) or (slice(0, 1), slice(0, 1))
    box = score_box(seen, (rows, columns))
    by_views = {
        views: segmenter.probabilities(seen, slices, box, views).contiguous().clamp_(min=1e-9).log_()
        for views in {1, card.views}
    }
    single, logits = by_views[1], by_views[card.views]
    for variant in (logits, _corrupt(logits, seen, rng)):
        chances = variant.softmax(dim=1).permute(0, 2, 3, 1).contiguous().numpy()
        scores = Probabilities.of(chances, slices, (box[0].start, box[1].start), seen.step_mm, seen.pixel_mm)
        clean(scores, card)
        if rng.random() < 0.3:  # a mask from elsewhere has errors that the scores do not share
            variant = logits
        # A session scores a slice anew, from one view of another box, so its scores never match its mask.
        variant = variant + (single - logits)
        wobble = _field((variant.shape[0] * variant.shape[1], *variant.shape[2:]), 25, 12, rng)
        whole = torch.zeros(*variant.shape[:2], *seen.shape)
        whole[:, 0] = 1
        whole[..., box[0], box[1]] = (variant + 0.5 * torch.from_numpy(wobble).view(variant.shape)).softmax(
            dim=1
        )
        shown = seen if rng.random() < 0.5 else plain
        yield _crop(shown, truth, seen.view(scores.to_voxels(seen)), seen.restore(whole).numpy())


def _crop(stack: SliceStack, truth: np.ndarray, mask: np.ndarray, chances: np.ndarray) -> Example:
    pixel_mm = stack.pixel_mm * stack.shape[0] / stack.native_shape[0]
    stride = 1 if pixel_mm > 0.85 * NATIVE_RANGE[0] * stack.pixel_mm else round(stack.pixel_mm / pixel_mm)
    margin = SIDE * stride * 3 // 8
    rows, columns = (
        slice(max(side.start - margin, 0), side.stop + margin, stride)
        for side in bounds((truth | mask).any(axis=0)) or (slice(0, SIDE), slice(0, SIDE))
    )

    def cut(array: np.ndarray) -> np.ndarray:
        array = array[..., rows, columns]
        short = [(0, 0)] * (array.ndim - 2) + [(0, max(SIDE - size, 0)) for size in array.shape[-2:]]
        return np.ascontiguousarray(np.pad(array, short, mode="edge"))

    truth, mask = cut(truth), cut(mask)
    image = np.rint(grey(stack, cut(stack.view(stack.image.voxels)), 3) * GREY_LEVELS).astype(np.int8)
    errors = [
        np.insert(find_errors(mask[index], truth[index]), 0, index, axis=1) for index in range(len(mask))
    ]
    spacing = np.array([stack.step_mm, pixel_mm * stride])
    return Example(image, truth, mask, to_costs(cut(chances)), np.concatenate(errors), spacing)


def _warp(case: Labelled, stack: SliceStack, rng: np.random.Generator) -> Labelled:
    """Turn, stretch and bend all slices alike."""
    image, labels = (
        torch.from_numpy(stack.view(part.voxels).astype(np.float32)) for part in (case.image, case.labels)
    )
    angle = rng.uniform(-0.35, 0.35)
    matrix = np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0]])
    matrix[:, :2] *= rng.uniform(0.85, 1.2) * rng.uniform(0.93, 1.07, 2)
    places = functional.affine_grid(torch.tensor(matrix[None]).float(), [1, 1, *stack.native_shape], False)
    bends = torch.from_numpy(rng.normal(0, 0.025, (1, 2, 6, 6))).float()
    places += functional.interpolate(bends, stack.native_shape, mode="bicubic").permute(0, 2, 3, 1)

    def sample(stack: torch.Tensor, mode: str) -> torch.Tensor:
        return functional.grid_sample(stack[None], places, mode, "border", align_corners=False)[0]

    # Nearest neighbours would give jagged outlines, which no hint explains.
    best, warped = torch.zeros_like(labels), torch.zeros_like(labels, dtype=torch.uint8)
    for label in np.unique(case.labels.voxels).tolist():
        share = sample((labels == label).float(), "bilinear")
        warped.masked_fill_(share > best, label)
        best = torch.maximum(best, share)
    return Labelled(
        case.image.with_voxels(stack.unview(sample(image, "bicubic").numpy())),
        case.labels.with_voxels(stack.unview(warped.numpy())),
        case.known,
    )


def _disturb(stack: SliceStack, hardship: float, rng: np.random.Generator) -> np.ndarray:
    """The voxels with patches of other contrast, and noise."""
    voxels = stack.view(stack.image.voxels).astype(np.float32)
    low, high = np.percentile(voxels[:, ::4, ::4], (1, 99))
    if stack.preprocessing.intensity == "window":
        low, high = stack.preprocessing.limits
    values = (voxels - low) / (high - low)
    gain = _field(voxels.shape, stack.step_mm, voxels.shape[1] / 10, rng)
    changed = values * (1 + hardship * rng.uniform(0.05, 0.25) * gain)
    changed += hardship * rng.uniform(0, 0.04) * rng.standard_normal(voxels.shape, np.float32)
    return stack.unview((low + changed * (high - low)).astype(np.float32))


def _field(shape: tuple[int, ...], step_mm: float, pixels: float, rng: np.random.Generator) -> np.ndarray:
    """Smooth noise that changes over `pixels` within a slice, and over 25 mm across slices."""
    knots = [2 + int(size / span) for size, span in zip(shape, (25 / step_mm, pixels, pixels), strict=True)]
    coarse = torch.from_numpy(rng.standard_normal((1, 1, *knots), np.float32))
    return functional.interpolate(coarse, shape, mode="trilinear", align_corners=True)[0, 0].numpy()


def _with_noise(network: EccoMamba, strength: float, rng: np.random.Generator) -> EccoMamba:
    noisy = copy.deepcopy(network).requires_grad_(False)
    for layer in noisy.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.weight *= 1 + strength * torch.from_numpy(
                rng.standard_normal(layer.weight.shape, np.float32)
            )
    return noisy


def _corrupt(logits: torch.Tensor, stack: SliceStack, rng: np.random.Generator) -> torch.Tensor:
    """Drop and add blobs and slices. The scores change with the mask, or they would give the answer away."""
    logits = logits.clone()
    labels = logits.argmax(dim=1).numpy()
    present = np.unique(labels)[1:]
    for label in rng.choice(present, 1 + stack.count // 6) if len(present) else ():
        places = np.argwhere(labels == label)
        whole_slice = stack.dense and rng.random() < 0.4
        if whole_slice:  # where a structure ends, networks go one slice too far or stop one short
            places = places[places[:, 0] == rng.choice(places[[0, -1], 0])]
        centre = places[rng.integers(len(places))]
        radii = np.array(
            [rng.uniform(5, 18) / stack.step_mm, *rng.uniform(5, 16, 2) * (1 + 1.5 * whole_slice)]
        )
        box = tuple(
            slice(max(int(middle - 1.5 * radius), 0), min(int(middle + 1.5 * radius) + 1, size))
            for middle, radius, size in zip(centre, radii, labels.shape, strict=True)
        )
        distance: Any = sum(
            ((axis - at) / radius) ** 2 for axis, at, radius in zip(np.ogrid[box], centre, radii, strict=True)
        )
        distance = distance * np.exp(0.5 * _field(distance.shape, stack.step_mm, 8, rng))
        share = torch.from_numpy(np.exp(-(distance**2))).float()[:, None]
        part = logits[box[0], :, box[1], box[2]]
        if whole_slice:
            beside = np.clip(np.arange(box[0].start, box[0].stop) + rng.choice((-1, 1)), 0, stack.count - 1)
            part.lerp_(logits[:, :, box[1], box[2]][beside], share * rng.uniform(0.6, 1))
        else:
            part.lerp_(functional.avg_pool2d(part, 7, 1, 3, count_include_pad=False), share)
            part[:, label] += share[:, 0] * rng.uniform(3, 11) * rng.choice((-1, -1, 1))
    return logits
