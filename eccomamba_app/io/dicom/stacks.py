"""Frames into evenly spaced slices, and a cine's slices into phases. File order never counts."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np

from eccomamba_app.image.volume import Grid
from eccomamba_app.io.dicom.instances import Frame, Plane
from eccomamba_app.io.voxels import LPS

SAME_MM = 0.02
LONGEST_BEAT_MS = 3000  # dynamic contrast series keep their minutes in the trigger time too
SHORTEST_PHASE_MS = 5
MAX_GAP = 3  # slices in a row that may be missing,
MAX_MISSING = 0.2  # and their share of the stack

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


class NoStack(Exception):
    """The frames have no true geometry as one volume. The message is for the user."""


@dataclass(frozen=True)
class Stack:
    grid: Grid
    slices: tuple[tuple[Frame, ...], ...]  # [k][phase]; a missing slice has no frames

    @property
    def phases(self) -> int:
        return len(self.slices[0])

    @property
    def frames(self) -> list[Frame]:
        return [frame for phases in self.slices for frame in phases]


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def by_plane(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Frames that are parallel and of one size, the largest group first."""
    groups: dict[Plane, list[Frame]] = {}
    for plane, members in grouped(frames, lambda frame: frame.plane).items():
        groups.setdefault(next((known for known in groups if known.like(plane)), plane), []).extend(members)
    return sorted(groups.values(), key=len, reverse=True)


def separate(frames: Sequence[Frame]) -> dict[str, Stack]:
    """Parallel frames as one stack, or else as several, by what tells them apart."""
    acquisitions = grouped(frames, lambda frame: frame.acquisition)
    overlapping = _overlap(list(acquisitions.values()))
    try:
        # Two CT passes that happen to interleave are two breath-holds, not one finer stack.
        if overlapping and frames[0].file.header.modality == "CT":
            raise NoStack("it holds acquisitions that overlap, and not all of them are whole stacks")
        return {"": arrange(frames)}
    except NoStack:
        splits: list[Iterable[list[Frame]]] = [grouped(frames, lambda frame: frame.kind).values()]
        if overlapping or len(acquisitions) == 2:  # a step-and-shoot CT numbers every few slices anew
            splits.append(acquisitions.values())
            splits.append(grouped(frames, lambda frame: (frame.kind, frame.acquisition)).values())
        for parts in splits:
            try:
                stacks = {f"{part[0].kind} {part[0].acquisition}": arrange(part) for part in parts}
            except NoStack:
                continue
            if len(stacks) > 1 and all(len(stack.slices) > 1 for stack in stacks.values()):
                return stacks
        raise


def arrange(frames: Sequence[Frame]) -> Stack:
    plane = frames[0].plane
    axes = plane.axes()
    slices = [_in_time(group) for group in _by_position(frames)]
    counts = sorted({len(phases) for phases in slices})
    if len(counts) > 1:
        raise NoStack(
            f"some of its slices have {counts[0]} phases and others {counts[-1]}, so images are missing"
        )
    positions = np.array([phases[0].position for phases in slices])
    numbers = _slice_numbers(positions @ axes[:, 2])
    if len(slices) > 1:
        axes[:, 2] = _step(positions, numbers, axes)
    for phases, first in zip(slices, positions, strict=True):
        if (
            len(phases) > 1
            and np.abs([frame.position for frame in phases] - first).max() > min(plane.spacing) / 2
        ):
            raise NoStack("the phases of one slice lie in different places")
    affine = np.eye(4)
    affine[:3] = np.column_stack([axes, positions[0]])
    present = dict(zip(numbers.tolist(), slices, strict=True))
    count = int(numbers[-1]) + 1
    return Stack(
        Grid((plane.columns, plane.rows, count), LPS @ affine),
        tuple(present.get(k, ()) for k in range(count)),
    )


def heights(frames: Sequence[Frame], plane: Plane) -> np.ndarray:
    return np.array([frame.position for frame in frames]) @ plane.axes()[:, 2]


def _overlap(parts: Sequence[Sequence[Frame]]) -> bool:
    if len(parts) < 2:
        return False
    spans = sorted((min(along), max(along)) for along in (heights(part, parts[0][0].plane) for part in parts))
    return any(later[0] < earlier[1] + SAME_MM for earlier, later in pairwise(spans))


def _by_position(frames: Sequence[Frame]) -> list[list[Frame]]:
    along = heights(frames, frames[0].plane)
    order = np.argsort(along, kind="stable")
    starts = np.flatnonzero(np.diff(along[order]) > SAME_MM) + 1
    return [[frames[index] for index in group] for group in np.split(order, starts)]


def _in_time(frames: list[Frame]) -> tuple[Frame, ...]:
    """The frames at one position, which must be the phases of one heartbeat if there are several."""
    if len(frames) == 1:
        return (frames[0],)
    header = frames[0].file.header
    if header.modality == "MR" and len({frame.kind for frame in frames}) == 1:
        times = sorted(frame.trigger_ms or 0 for frame in frames)
        if times[-1] < LONGEST_BEAT_MS and min(np.diff(times)) >= SHORTEST_PHASE_MS:
            return tuple(sorted(frames, key=lambda frame: frame.trigger_ms or 0))
        numbered = len({frame.order for frame in frames}) == len(frames)
        if not any(times) and numbered and (header.says_cine or frames[0].index is not None):
            return tuple(sorted(frames, key=lambda frame: frame.order))
    raise NoStack(
        f"{len(frames)} of its images lie at one position and are not the phases of a cine: "
        "a duplicate slice, or repeated scans. Export one acquisition alone"
    )


def _slice_numbers(along: np.ndarray) -> np.ndarray:
    """Each slice's k, leaving room for a few missing ones."""
    if len(along) == 1:
        return np.zeros(1, int)
    gaps = np.diff(along)
    usual = np.sort(gaps)[(len(gaps) - 1) // 2]
    steps = np.maximum(np.rint(gaps / usual), 1).astype(int)
    numbers = np.concatenate([[0], np.cumsum(steps)])
    step = (along[-1] - along[0]) / numbers[-1]
    tolerance = max(0.05 * step, min(0.11, step / 4))  # some scanners round positions to 0.1 mm
    if np.abs(along - along[0] - numbers * step).max() > tolerance:
        raise NoStack(
            f"its slices are unevenly spaced, {gaps.min():.3g} to {gaps.max():.3g} mm apart. "
            "Export a reconstruction with one slice spacing"
        )
    missing = numbers[-1] + 1 - len(along)
    if steps.max() - 1 > MAX_GAP or missing > MAX_MISSING * (numbers[-1] + 1):
        raise NoStack(
            f"{missing} of its slices are missing, with a gap of {gaps.max():.3g} mm. Export it again"
        )
    return numbers


def _step(positions: np.ndarray, numbers: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """From one slice to the next: along the normal, unless the gantry was tilted."""
    step = (positions[-1] - positions[0]) / numbers[-1]
    for candidate in (axes[:, 2] * (step @ axes[:, 2]), step):
        misfit = positions - positions[0] - np.outer(numbers, candidate)
        if np.abs(np.linalg.solve(axes, misfit.T)[:2]).max() < 0.3:  # in pixels
            return candidate
    raise NoStack("its slices are shifted against each other within their plane")
