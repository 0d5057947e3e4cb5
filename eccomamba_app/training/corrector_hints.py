"""Simulated hints. The corrector's own answers become the next hints, as they do in a session."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from eccomamba_app.corrections.patch import (
    Neighbour,
    Patch,
    Trail,
    grow,
    nearest_label,
    propose,
    roles,
)
from eccomamba_app.measure.overlap import pieces_of
from eccomamba_app.training.corrector_errors import GREY_LEVELS, SIDE, Example, find_errors

JITTER_MM = 4.5  # at most


@dataclass(frozen=True)
class View:
    """One square of an example in all its slices, with one augmentation."""

    example: Example
    top: int
    left: int
    turn: int  # one of the square's eight symmetries
    greys: np.ndarray  # what each stored grey level becomes

    def cut(self, stack: np.ndarray, index: int) -> np.ndarray:
        crop = stack[index][..., self.top : self.top + SIDE, self.left : self.left + SIDE]
        crop = crop[..., :: -1 if self.turn & 1 else 1, :: -1 if self.turn & 2 else 1]
        return np.ascontiguousarray(crop.swapaxes(-1, -2) if self.turn & 4 else crop)

    def place(self, row: int, column: int) -> tuple[int, int]:
        """Where a pixel of the example is in a cut."""
        row, column = row - self.top, column - self.left
        row, column = (
            (SIDE - 1 - row if self.turn & 1 else row),
            (SIDE - 1 - column if self.turn & 2 else column),
        )
        return (column, row) if self.turn & 4 else (row, column)

    def patch(self, index: int, label: int, direction: int) -> Patch:
        image = self.greys[self.cut(self.example.image, index).view(np.uint8)]
        costs = self.cut(self.example.costs, index)
        masks = self.example.mask
        near = (index - direction, index + direction) if self.example.dense else ()
        beside = tuple(self.cut(masks, at) if 0 <= at < len(masks) else None for at in near)
        return Patch(image, self.cut(masks, index), label, costs, beside=beside)


@dataclass(frozen=True)
class Lesson:
    view: View
    index: int
    patch: Patch
    direction: int = 0  # in which the change is being carried

    @property
    def truth(self) -> np.ndarray:
        return self.view.cut(self.view.example.truth, self.index)

    @property
    def target(self) -> np.ndarray:
        return roles(self.truth, self.patch.label)


class Tutor:
    """Draws lessons from groups of examples; each group gets its share, however few examples it has."""

    def __init__(self, groups: Sequence[tuple[float, Sequence[Example]]], rng: np.random.Generator) -> None:
        self._rng = rng
        self._examples = [example for _, group in groups for example in group]
        self._odds = np.cumsum([share / len(group) for share, group in groups for _ in group])
        self._error_odds = [np.cumsum(_importance(example)) for example in self._examples]
        self._waiting: deque[Lesson] = deque(maxlen=64)

    def lessons(self, count: int) -> list[Lesson]:
        lessons = [self._waiting.pop() for _ in range(min(len(self._waiting), count * 2 // 5))]
        while len(lessons) < count:
            if lesson := self._fresh():
                lessons.append(lesson)
        return lessons

    def follow_up(self, lesson: Lesson, chances: np.ndarray) -> None:
        """Given the corrector's answer, queue the next slice or a second click."""
        patch, rng = lesson.patch, self._rng
        again = patch.marks is not None and rng.random() < 0.2
        if not again and not lesson.view.example.dense:
            return
        proposal = propose(patch.mask, patch.label, chances, patch.rivals() if rng.random() < 0.7 else None)
        after = np.where(patch.connected(proposal != patch.mask), proposal, patch.mask)
        if again:
            errors = find_errors(after, lesson.truth)
            if len(errors):
                row, column = errors[np.argmax(errors[:, 2] * errors[:, 3]), :2].astype(int)
                following = self._click(replace(lesson, patch=replace(patch, mask=after)), row, column)
            else:
                following = None
        else:
            following = self._next_slice(lesson, after)
        if following:
            self._waiting.append(following)

    def _fresh(self) -> Lesson | None:
        rng = self._rng
        chosen = self._draw(self._odds)
        example = self._examples[chosen]
        index, row, column = example.errors[self._draw(self._error_odds[chosen]), :3].astype(int).tolist()
        kind = rng.random()
        if kind < 0.05:  # a click where nothing is wrong
            right = np.argwhere(
                grow(example.truth[index] > 0, 4) & (example.truth[index] == example.mask[index])
            )
            if len(right):
                row, column = right[rng.integers(len(right))].tolist()
        top, left = (
            min(max(middle - SIDE // 2 + int(rng.integers(-12, 13)), 0), size - SIDE)
            for middle, size in zip((row, column), example.mask.shape[1:], strict=True)
        )
        view = View(example, top, left, int(rng.integers(8)), self._greys())
        row, column = view.place(row, column)
        lesson = Lesson(view, index, view.patch(index, 0, int(rng.choice((-1, 1)))))
        if kind > 0.72 and example.dense:
            return self._hand_fix(lesson, row, column)
        if rng.random() < 0.07:  # a click in a plane that the main network does not cut
            lesson = replace(lesson, patch=replace(lesson.patch, costs=None))
        return self._click(lesson, row, column, stroke=0.05 < kind < 0.17)

    def _click(self, lesson: Lesson, row: int, column: int, stroke: bool = False) -> Lesson | None:
        """Aimed at this pixel, and landing a little off."""
        patch, truth, rng = lesson.patch, lesson.truth, self._rng
        right, present = int(truth[row, column]), int(patch.mask[row, column])
        angle, miss = rng.uniform(0, 2 * np.pi), rng.uniform(0, JITTER_MM) / lesson.view.example.spacing[1]
        way = np.array([np.sin(angle), np.cos(angle)])
        hit = np.clip(np.rint((row, column) + miss * way), 0, SIDE - 1).astype(int)
        if not right:
            label = present if stroke else nearest_label(patch.mask, *hit)
        else:  # one structure taken for another can be put right from either side
            label = present if present and rng.random() < 0.25 else right
        if not label:
            return None
        marks = np.zeros((SIDE, SIDE), np.int8)
        if stroke:
            drawn = self._stroke(row, column)
            drawn &= (truth == label) == (right == label)
            marks[drawn] = 1 if right == label else -1
            if rng.random() < 0.4:  # and one of the other kind nearby
                drawn = self._stroke(*np.clip(hit + rng.integers(-14, 15, 2), 0, SIDE - 1))
                marks[drawn & ((truth == label) != (right == label))] = -1 if right == label else 1
        else:
            marks[hit[0], hit[1]] = 1 if right == label else -1
        earlier = None
        if patch.marks is not None:
            earlier = (patch.marks != 0) * np.where(truth == label, 1, -1).astype(np.int8)
            if label == patch.label:
                earlier = patch.marks
        return replace(lesson, patch=replace(patch, label=label, marks=marks, earlier_marks=earlier))

    def _stroke(self, row: int, column: int) -> np.ndarray:
        rng = self._rng
        length = int(rng.integers(3, 30))
        angles = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.25, length))
        path = np.cumsum([np.sin(angles), np.cos(angles)], axis=1)
        path += np.array([[row], [column]]) - path[:, [length // 2]]
        drawn = np.zeros((SIDE, SIDE), bool)
        drawn[tuple(np.clip(np.rint(path), 0, SIDE - 1).astype(int))] = True
        return grow(drawn, int(rng.integers(2)))

    def _hand_fix(self, lesson: Lesson, row: int, column: int) -> Lesson | None:
        """The user fixes the whole slice, one structure in it, or just this error."""
        mask, truth, rng = lesson.patch.mask, lesson.truth, self._rng
        label = int(rng.choice([label for label in (mask[row, column], truth[row, column]) if label]))
        fixed = mask != truth
        extent = rng.random()
        if extent < 0.45:
            fixed &= (mask == label) | (truth == label)
        if extent < 0.2:
            pieces = pieces_of(fixed, corners=False)
            fixed = pieces == pieces[row, column]
        lesson = replace(lesson, patch=replace(lesson.patch, label=label))
        return self._next_slice(lesson, np.where(fixed, truth, mask), by_hand=True)

    def _next_slice(self, lesson: Lesson, after: np.ndarray, by_hand: bool = False) -> Lesson | None:
        patch, example, rng = lesson.patch, lesson.view.example, self._rng
        corrected = Neighbour(patch.image, patch.mask, after, by_hand)
        trail = (
            patch.trail.through(corrected) if patch.trail else Trail(corrected, corrected, example.spacing[0])
        )
        direction = lesson.direction or int(rng.choice((-1, 1)))
        index = lesson.index + direction
        if trail.faded or not 0 <= index < len(example.mask):
            return None
        following = lesson.view.patch(index, patch.label, direction)
        following = replace(following, trail=trail, beside=(after, following.beside[1]))
        return Lesson(lesson.view, index, following, direction)

    def _greys(self) -> np.ndarray:
        rng = self._rng
        levels = np.clip(np.arange(256, dtype=np.uint8).view(np.int8) / GREY_LEVELS, -1, 1) / 2 + 0.5
        greys = (2 * levels ** np.exp(rng.normal(0, 0.2)) - 1) * rng.uniform(0.8, 1.2) + rng.normal(0, 0.08)
        # Users' own models may label dark structures on a bright ground.
        return (greys * (-1 if rng.random() < 0.05 else 1)).astype(np.float32)

    def _draw(self, cumulative: np.ndarray) -> int:
        return min(int(np.searchsorted(cumulative, self._rng.random() * cumulative[-1])), len(cumulative) - 1)


def _importance(example: Example) -> np.ndarray:
    """Users click the errors that they notice: thick ones, and those that are large for their structure."""
    centres = tuple(example.errors[:, :3].astype(int).T)
    truth, mask = example.truth[centres], example.mask[centres]
    return (
        example.errors[:, 3]
        * example.errors[:, 4]
        / np.sqrt(100 + np.minimum(example.sizes[truth], example.sizes[mask]))
    )
