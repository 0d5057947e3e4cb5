"""What the corrector sees of one slice, and which of its answers count. Training and sessions share it."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import distance_transform_edt, uniform_filter

from eccomamba_app.measure.overlap import pieces_of

CHANNELS = 24
COST_UNIT = 12  # a cost is -log(probability) in twelfths, which fits a byte
CONFIDENCE = 0.6  # that a pixel is wrong, before it changes
LEAN = 1.7  # chosen on the validation splits
TOUCH = 3  # pixels within which a change counts as connected to its hint; clicks land a little off
THINNEST_MM = 5.0  # no training scan has thinner slices
MIN_CARRIED = 6  # pixels; a smaller change is not passed to the next slice


@dataclass(frozen=True)
class Neighbour:
    """The same part of another slice, which has been corrected."""

    image: np.ndarray
    before: np.ndarray
    after: np.ndarray
    by_hand: bool = False

    @property
    def changed(self) -> np.ndarray:
        return self.before != self.after


@dataclass(frozen=True)
class Trail:
    """How a change came to a slice: from the user's own slice `first`, by way of the adjacent one `last`."""

    first: Neighbour
    last: Neighbour
    step_mm: float
    steps: int = 1

    @property
    def faded(self) -> bool:
        return np.count_nonzero(self.last.changed) < MIN_CARRIED

    def through(self, corrected: Neighbour) -> "Trail":
        return Trail(self.first, corrected, self.step_mm, self.steps + 1)


@dataclass(frozen=True)
class Patch:
    """Part of a slice, at about the main network's pixel size, with a hint about the structure `label`."""

    image: np.ndarray  # -1 to 1
    mask: np.ndarray
    label: int
    costs: np.ndarray | None = None  # the main network's, for the background and each label
    marks: np.ndarray | None = None  # the new hint: 1 inside the structure, -1 outside
    earlier_marks: np.ndarray | None = None
    trail: Trail | None = None  # in place of marks
    beside: tuple[np.ndarray | None, ...] = ()  # the mask one slice back along the trail, and one on

    def encode(self) -> np.ndarray:
        """The network's input, (CHANNELS, rows, columns). What is not known stays 0."""
        planes = np.zeros((CHANNELS, *self.mask.shape), np.float32)
        planes[0], planes[1] = self._roles(self.mask)
        planes[2] = self.image
        if self.costs is not None:
            background, own = (self.costs[index].astype(np.float32) for index in (0, self.label))
            rival = np.delete(self.costs, (0, self.label), axis=0).min(axis=0, initial=255)
            lead = (np.minimum(background, rival) - own) / COST_UNIT
            planes[3] = lead / 8
            planes[4] = np.tanh(lead / 2)
            planes[5] = np.tanh((np.minimum(background, own) - rival) / (4 * COST_UNIT))
            planes[6] = 1
        for marks in (self.earlier_marks, self.marks):
            if marks is not None:
                planes[7] += grow(marks > 0, 1)
                planes[7] -= grow(marks < 0, 1)
        if self.marks is not None:
            for channel, marked in ((8, self.marks > 0), (9, self.marks < 0)):
                if marked.any():
                    planes[channel] = 2 * np.exp(distance_transform_edt(~marked) / -14)
        if trail := self.trail:
            for start, neighbour in ((10, trail.last), (14, trail.first)):
                planes[start : start + 2] = self._roles(neighbour.after)
                planes[start + 2 : start + 4] = 2 * (
                    planes[start : start + 2] - self._roles(neighbour.before)
                )
            step_mm = max(trail.step_mm, THINNEST_MM)
            planes[18] = trail.last.image - self.image
            planes[19], planes[20], planes[21] = step_mm / 10, 1 / trail.steps, trail.first.by_hand
        for channel, mask in enumerate(self.beside, start=22):
            if mask is not None:
                planes[channel] = (mask == self.label) - np.float32(0.5)
        return planes

    def _roles(self, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = mask == self.label
        return own, (mask > 0) & ~own

    def rivals(self) -> np.ndarray:
        """For each pixel, which structure "another structure" means; 0 where nothing tells."""
        if self.costs is not None and len(self.costs) > 2:
            others = np.delete(np.arange(len(self.costs), dtype=np.uint8), (0, self.label))
            return others[self.costs[others].argmin(axis=0)]
        return np.zeros_like(self.mask)

    def connected(self, changed: np.ndarray) -> np.ndarray:
        """The pieces of `changed` that touch the hint."""
        if self.trail:
            seeds = grow(self.trail.last.changed | (self.trail.first.changed & (self.trail.steps == 2)), 1)
        else:
            assert self.marks is not None
            seeds = grow(self.marks != 0, TOUCH)
        pieces = pieces_of(changed)
        touched = np.zeros(int(pieces.max()) + 1, bool)
        touched[pieces[seeds]] = True
        return touched[pieces] & changed


def lean(encoded: np.ndarray) -> np.ndarray:
    """What a session adds to the structure's logit, towards the hint and most strongly at it.

    Errors on new scans reach further than those that the corrector was trained on.
    """
    return LEAN / 2 * (encoded[8] - encoded[9] + uniform_filter(encoded[12], 5, mode="constant"))


def roles(mask: np.ndarray, label: int) -> np.ndarray:
    """The corrector's classes: 0 background, 1 the structure, 2 any other structure."""
    return 2 * (mask > 0).astype(np.uint8) - (mask == label)


def propose(mask: np.ndarray, label: int, chances: np.ndarray, rivals: np.ndarray | None) -> np.ndarray:
    """`mask`, changed wherever the corrector is confident. Without `rivals`, only `label` changes."""
    own = mask == label
    if rivals is None:
        kept = np.where(own & (chances[1] < 1 - CONFIDENCE), 0, mask)
        return np.where(chances[1] > CONFIDENCE, label, kept).astype(np.uint8)
    present = np.where(own, chances[1], np.where(mask > 0, chances[2], chances[0]))
    other = np.where(own | (mask == 0), rivals, mask)
    best = np.where(
        chances[0] >= np.maximum(chances[1], chances[2]), 0, np.where(chances[1] >= chances[2], label, other)
    )
    return np.where(present < 1 - CONFIDENCE, best, mask).astype(np.uint8)


def nearest_label(mask: np.ndarray, row: int, column: int) -> int:
    """The structure that a background click is aimed at; 0 if none is near."""
    top, left = max(row - 2 * TOUCH, 0), max(column - 2 * TOUCH, 0)
    near = mask[top : row + 2 * TOUCH + 1, left : column + 2 * TOUCH + 1]
    rows, columns = np.nonzero(near)
    if not len(rows):
        return 0
    best = np.argmin((rows + top - row) ** 2 + (columns + left - column) ** 2)
    return int(near[rows[best], columns[best]])


def to_costs(probabilities: np.ndarray) -> np.ndarray:
    return np.minimum(-COST_UNIT * np.log(np.maximum(probabilities, 1e-12)) + 0.5, 255).astype(np.uint8)


def grow(region: np.ndarray, pixels: int) -> np.ndarray:
    """Dilation by a square. On patches this is several times faster than SciPy's."""
    grown = region.copy()
    for _ in range(pixels):
        for view in (grown, grown.T):
            view[1:] |= view[:-1]
            view[:-1] |= view[1:]
    return grown
