"""From a hint to changes: first in its own slice, then slice by slice for as long as the change goes on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt

from eccomamba_app.corrections.draft import Draft
from eccomamba_app.corrections.network import Corrector
from eccomamba_app.corrections.patch import (
    THINNEST_MM,
    Neighbour,
    Patch,
    Trail,
    grow,
    lean,
    nearest_label,
    propose,
)
from eccomamba_app.corrections.planes import Planes, Window
from eccomamba_app.devices import sharing_cores
from eccomamba_app.errors import stop_if_abandoned
from eccomamba_app.inference.slices import NEIGHBOUR_LIMIT_MM
from eccomamba_app.measure.overlap import pieces_of

REACH = 36  # of the corrector's pixels from the hint, within a slice
MARGIN = REACH + 4
REACH_MM = 40.0  # across slices
REACH_SLICES = 8  # bounds the time of a click on thin slices
MIRRORS = ((), (1,), (2,), (1, 2))  # views of a patch whose answers are averaged

Point = tuple[int, int, int]


@dataclass(frozen=True)
class Click:
    """The voxel `point` is `label`, or with `inside` false it is not. Label 0 is the background."""

    point: Point
    label: int
    inside: bool = True
    flat: bool = False  # changes its k plane only

    def answer(self, present: int) -> int:
        """The voxel's label after the click."""
        return self.label if self.inside else present * (present != self.label)


@dataclass(frozen=True)
class Change:
    """What happened in a window of one slice, at the corrector's pixel size."""

    index: int
    label: int
    window: Window
    reach: np.ndarray  # where this hint may change anything
    corrected: Neighbour


@dataclass(frozen=True)
class Repair:
    """Applies hints to `draft`."""

    corrector: Corrector
    planes: Planes
    draft: Draft
    frozen: np.ndarray  # [i, j, k]; never changed
    earlier: Sequence[Click]  # their voxels never change either
    alone: bool  # whether only the hinted structure may grow and shrink

    def click(self, click: Click) -> None:
        index, row, column = self.planes.index(click.point)
        window = self.planes.window(np.array([[row, column]]), MARGIN)
        spot = np.zeros(window.native_shape, bool)
        spot[row - window.box[0].start, column - window.box[1].start] = True
        label = click.label
        if not label:
            [place] = np.argwhere(window.marks_in(spot))
            label = nearest_label(window.labels_in(self._crop(self.draft.mask, index, window)), *place)
        if click.flat and click.inside and self.planes.scored:
            self._adopt(label, index, row, column)
        answer = click.answer(self.draft.mask[click.point])
        if label:
            marks = spot * np.int8(1 if click.inside and click.label else -1)
            change = self._correct(index, label, window, window.marks_in(marks))
            if not click.flat:
                self.carry(change)
        if click.inside or self.draft.mask[click.point] == label:
            self.draft.write(self.planes, index, window.box, spot, answer)

    def strokes(self, label: int, index: int, marks: np.ndarray) -> Change:
        """`marks` covers the slice: 1 on strokes inside the structure, -1 on strokes outside."""
        window = self.planes.window(np.argwhere(marks), MARGIN)
        marks = marks[window.box]
        change = self._correct(index, label, window, window.marks_in(marks))
        crop = self._crop(self.draft.mask, index, window)
        values = np.where(marks > 0, label, crop * (crop != label))
        self.draft.write(self.planes, index, window.box, marks != 0, values)
        return change

    def hand_fix(self, label: int, index: int, before: np.ndarray) -> Change | None:
        """How the user changed the structure in a slice that was `before`."""
        after = self.planes.stack(self.draft.mask)[index]
        changed = (before == label) != (after == label)
        if not changed.any():
            return None
        window = self.planes.window(np.argwhere(changed), MARGIN)
        reach = _within_reach(window.marks_in(changed[window.box]))
        old, new = (window.labels_in(plane[window.box]) for plane in (before, after))
        return Change(
            index, label, window, reach, Neighbour(self.planes.image(index, window), old, new, True)
        )

    def carry(self, change: Change, stops: Collection[int] = ()) -> None:
        """Pass a change on in both directions, until it fades or meets one of the slices `stops`."""
        step_mm = self.planes.step_mm
        if step_mm > NEIGHBOUR_LIMIT_MM:
            return
        for direction in (-1, 1):
            trail = Trail(change.corrected, change.corrected, step_mm)
            for steps in range(1, min(int(REACH_MM / step_mm + 0.1), REACH_SLICES) + 1):
                index = change.index + direction * steps
                if trail.faded or index in stops or not 0 <= index < self.planes.count:
                    break
                patch = self._patch(index, change.label, change.window, direction)
                trail = trail.through(
                    self._apply(replace(patch, trail=trail), index, change.window, change.reach)
                )

    def _correct(self, index: int, label: int, window: Window, marks: np.ndarray) -> Change:
        earlier = window.marks_in(self._earlier_marks(label, index, window))
        patch = replace(self._patch(index, label, window), marks=marks, earlier_marks=earlier)
        reach = _within_reach(marks)
        return Change(index, label, window, reach, self._apply(patch, index, window, reach))

    def _patch(self, index: int, label: int, window: Window, direction: int = 1) -> Patch:
        """Still without its hint."""
        planes = self.planes

        def mask(at: int) -> np.ndarray:
            return window.labels_in(self._crop(self.draft.mask, at, window))

        offset = direction * max(1, round(THINNEST_MM / planes.step_mm))
        near = (index - offset, index + offset) if planes.step_mm <= NEIGHBOUR_LIMIT_MM else ()
        beside = tuple(mask(at) if 0 <= at < planes.count else None for at in near)
        costs = planes.costs(index, window) if planes.scored else None
        return Patch(planes.image(index, window), mask(index), label, costs, beside=beside)

    def _apply(self, patch: Patch, index: int, window: Window, reach: np.ndarray) -> Neighbour:
        stop_if_abandoned()
        crop, label = self._crop(self.draft.mask, index, window), patch.label
        encoded = patch.encode()
        with torch.inference_mode(), sharing_cores():
            views = self.corrector(torch.stack([torch.from_numpy(encoded).flip(axes) for axes in MIRRORS]))
            logits = torch.stack([view.flip(axes) for view, axes in zip(views, MIRRORS, strict=True)]).mean(0)
            logits[1] += torch.from_numpy(lean(encoded))
            chances = logits.softmax(dim=0).numpy()
        rivals = None if self.alone else patch.rivals()
        frozen = self._frozen(index, window)
        proposal = propose(patch.mask, label, chances, rivals)
        accepted = patch.connected((proposal != patch.mask) & reach)
        after = np.where(accepted & ~window.labels_in(frozen), proposal, patch.mask)
        if window.resampled:
            # The edge is drawn anew between the native pixels, but only where the corrector moved it.
            accepted = window.labels_out(grow(accepted, 1))
            rivals = None if rivals is None else window.labels_out(rivals)
            proposal = propose(crop, label, window.values_out(chances), rivals)
        self.draft.write(self.planes, index, window.box, accepted & ~frozen & (proposal != crop), proposal)
        return Neighbour(patch.image, patch.mask, after)

    def _adopt(self, label: int, index: int, row: int, column: int) -> None:
        """Where the mask lacks a whole piece that the main network sees under the click, start from that."""
        window = self.planes.window(np.array([(0, 0), self.planes.shape]), 0)
        costs = self.planes.costs(index, window).astype(np.float32)
        lead = np.delete(costs, label, axis=0).min(axis=0) - costs[label]
        pieces = pieces_of(window.values_out(lead[None])[0] > 0, corners=False)
        piece = pieces == pieces[row, column]
        plane = self._crop(self.draft.mask, index, window)
        if pieces[row, column] and not (plane[piece] == label).any():
            self.draft.write(self.planes, index, window.box, piece & ~self._frozen(index, window), label)

    def _frozen(self, index: int, window: Window) -> np.ndarray:
        return self._crop(self.frozen, index, window) | (self._earlier_marks(0, index, window) != 0)

    def _earlier_marks(self, label: int, index: int, window: Window) -> np.ndarray:
        marks = np.zeros(self.planes.shape, np.int8)
        for click in self.earlier:
            at, row, column = self.planes.index(click.point)
            if at == index:
                marks[row, column] = 1 if self.draft.mask[click.point] == label else -1
        return marks[window.box]

    def _crop(self, volume: np.ndarray, index: int, window: Window) -> np.ndarray:
        return self.planes.stack(volume)[index][window.box]


def _within_reach(marks: np.ndarray) -> np.ndarray:
    return distance_transform_edt(marks == 0) <= REACH
