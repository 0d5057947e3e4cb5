"""A scan as a stack of planes, and the way from a part of one to the corrector's pixel size and back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from eccomamba_app.corrections.patch import to_costs
from eccomamba_app.inference.segmenter import MIN_SIDE, Box, Segmenter
from eccomamba_app.inference.slices import SliceStack

CACHED_SCORES = 48
NATIVE_RANGE = (0.7, 1.45)  # pixels this near to the main network's size are used as they are


@dataclass(frozen=True)
class Window:
    """A box of native pixels, which the corrector sees with `shape`."""

    box: Box
    shape: tuple[int, int]

    @property
    def native_shape(self) -> tuple[int, int]:
        rows, columns = self.box
        return rows.stop - rows.start, columns.stop - columns.start

    @property
    def resampled(self) -> bool:
        return self.shape != self.native_shape

    def labels_in(self, crop: np.ndarray) -> np.ndarray:
        return _pick(crop, self.shape)

    def labels_out(self, labels: np.ndarray) -> np.ndarray:
        return _pick(labels, self.native_shape)

    def marks_in(self, crop: np.ndarray) -> np.ndarray:
        """Like `labels_in`, but no mark falls between the pixels."""
        marks = np.zeros(self.shape, crop.dtype)
        found = np.nonzero(crop)
        rows, columns = (
            ((places + 0.5) * new / old).astype(int)
            for places, new, old in zip(found, self.shape, crop.shape, strict=True)
        )
        marks[rows, columns] = crop[found]
        return marks

    def values_in(self, crop: np.ndarray) -> np.ndarray:
        return _blend(crop[None], self.shape)[0]

    def values_out(self, channels: np.ndarray) -> np.ndarray:
        return _blend(channels, self.native_shape)


class Planes:
    """The scan cut across `axis`. Only the slices that the main network cuts have its scores."""

    def __init__(self, segmenter: Segmenter, stack: SliceStack, axis: int) -> None:
        self._segmenter, self._stack, self._axis = segmenter, stack, axis
        self._probabilities: dict[tuple[int, ...], torch.Tensor] = {}
        self.scored = axis == stack.axis
        grid = stack.image.grid
        self.count, *self.shape = self.stack(stack.image.voxels).shape[:3]
        self.step_mm = float(grid.spacing[axis])
        steps = np.abs(np.array([self.index(ijk) for ijk in np.eye(3, dtype=int)]) - self.index((0, 0, 0)))
        scale = (grid.spacing @ steps)[1:] / stack.pixel_mm
        self._scale = np.where((scale > NATIVE_RANGE[0]) & (scale < NATIVE_RANGE[1]), 1, scale)

    def stack(self, array: np.ndarray) -> np.ndarray:
        """A view of an [i, j, k] array as (plane, row, column)."""
        return self._stack.view(array) if self.scored else np.moveaxis(array, self._axis, 0)

    def index(self, ijk: Sequence[int]) -> tuple[int, int, int]:
        if self.scored:
            return self._stack.index(ijk)
        row, column = (int(ijk[axis]) for axis in range(3) if axis != self._axis)
        return int(ijk[self._axis]), row, column

    def window(self, pixels: np.ndarray, margin: int) -> Window:
        """Around these native (row, column) pairs, with `margin` of the corrector's pixels on each side."""
        down, across = (
            slice(max(int(places.min()) - reach, 0), min(int(places.max()) + reach + 1, size))
            for places, reach, size in zip(
                pixels.T, np.ceil(margin / self._scale).astype(int), self.shape, strict=True
            )
        )
        sides = np.array([down.stop - down.start, across.stop - across.start])
        height, width = np.maximum(np.rint(sides * self._scale), 1).astype(int).tolist()
        return Window((down, across), (height, width))

    def image(self, index: int, window: Window) -> np.ndarray:
        return window.values_in(grey(self._stack, self.stack(self._stack.image.voxels)[index][window.box], 2))

    def costs(self, index: int, window: Window) -> np.ndarray:
        """The main network's opinion of the window's pixels; see `to_costs`."""
        box = score_box(self._stack, window.box)
        key = (index, *(end for side in box for end in (side.start, side.stop)))
        # Popping and inserting keeps the most recently used last.
        probabilities = self._probabilities.pop(key, None)
        if probabilities is None:
            # Always one slice a call: in a batch it could round otherwise, and replays must be exact.
            probabilities = self._segmenter.probabilities(self._stack, [index], box)
        self._probabilities[key] = probabilities
        if len(self._probabilities) > CACHED_SCORES:
            del self._probabilities[next(iter(self._probabilities))]
        centres = []
        for axis, (side, scored) in enumerate(zip(window.box, box, strict=True)):
            native = side.start + (torch.arange(window.shape[axis]) + 0.5) * (
                window.native_shape[axis] / window.shape[axis]
            )
            resized = native * (self._stack.shape[axis] / self.shape[axis])
            centres.append((resized - scored.start) * (2 / (scored.stop - scored.start)) - 1)
        rows, columns = centres
        places = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)[None]
        sampled = functional.grid_sample(probabilities, places, padding_mode="border", align_corners=False)
        return to_costs(sampled[0].numpy())


def score_box(stack: SliceStack, native: Box) -> Box:
    """The part of a slice that the main network must see to score the `native` box, in its own pixels."""
    sides = []
    for side, size, native_size in zip(native, stack.shape, stack.native_shape, strict=True):
        start, stop = side.start * size / native_size, side.stop * size / native_size
        # A model that resizes every slice to one square has only ever seen whole slices.
        length = (
            min(max(MIN_SIDE, 16 * int((stop - start) / 16 + 2)), size)
            if stack.preprocessing.spacing_mm
            else size
        )
        # Snapping lets nearby hints share their scores.
        first = min(max(16 * round((start + stop - length) / 32), 0), size - length)
        sides.append(slice(first, first + length))
    return sides[0], sides[1]


def grey(stack: SliceStack, voxels: np.ndarray, dimensions: int) -> np.ndarray:
    """Voxels from -1 to 1, whichever scale the main network takes; colours are averaged."""
    black, white = stack.preprocessing.scale
    values = (stack.normalise(voxels) - black) * (2 / (white - black)) - 1
    return values.mean(axis=-1) if values.ndim > dimensions else values


def _pick(plane: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(shape, plane.shape, strict=True)
    )
    return plane[rows][:, columns]


def _blend(channels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    if channels.shape[1:] == shape:
        return channels
    batch = torch.from_numpy(np.ascontiguousarray(channels))[None]
    return functional.interpolate(batch, shape, mode="bilinear", antialias=True)[0].numpy()
