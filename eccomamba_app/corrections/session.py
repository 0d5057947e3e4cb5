"""One user's corrections of one scan."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from eccomamba_app.corrections import checks
from eccomamba_app.corrections.draft import Draft, Edit
from eccomamba_app.corrections.network import Corrector, shipped_corrector
from eccomamba_app.corrections.planes import Planes
from eccomamba_app.corrections.repair import Click, Repair
from eccomamba_app.errors import InputError
from eccomamba_app.image import masks
from eccomamba_app.image.volume import Volume
from eccomamba_app.inference.segmenter import Box, Segmenter
from eccomamba_app.inference.slices import SliceStack
from eccomamba_app.inference.suitability import check_suitable
from eccomamba_app.measure.overlap import bounds

DRAWN_SLICES = 5  # a new structure in more slices than this was imported, not drawn

Points = Iterable[Sequence[int]]


@dataclass(frozen=True)
class _Step:
    click: Click | None  # None for a refinement
    edits: list[Edit]


class Session:
    """Repairs a mask from clicks, scribbles and slices fixed by hand. Use it from one thread at a time.

    Masks are uint8 arrays [i, j, k] with the card's label ids. Each call returns a new read-only mask,
    and a call that raises changes nothing. Without `mask`, the session starts by segmenting the image.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        image: Volume,
        mask: np.ndarray | None = None,
        *,
        corrector: Corrector | None = None,
        protected: np.ndarray | None = None,
        proposal: Callable[[], np.ndarray] | None = None,
    ) -> None:
        """`protected` continues an earlier session's. A structure that the mask lacks is taken from the
        `proposal` when it is first clicked.
        """
        self._proposal = proposal
        self.segmenter = segmenter
        self.image = image
        if mask is None:
            mask = segmenter.segment(image).labels.voxels
        else:
            check_suitable(image, segmenter.card)
        self._mask = self._start = checks.mask(mask, image.grid, segmenter.card).copy(order="F")
        self._mask.flags.writeable = False
        self._corrector = corrector or shipped_corrector()
        self._stack = SliceStack(image, segmenter.card.preprocessing)
        self._planes = Planes(segmenter, self._stack, self._stack.axis)
        self._steps: list[_Step] = []
        self._pinned = np.zeros_like(self._mask, bool) if protected is None else protected.copy(order="F")
        # label -> slice fixed by hand -> the slice before that, or None once the fix has been carried on
        self._fixes: dict[int, dict[int, np.ndarray | None]] = {}

    @property
    def mask(self) -> np.ndarray:
        return self._mask

    @property
    def protected(self) -> np.ndarray:
        """The voxels that were edited by hand or scribbled on."""
        return self._pinned

    def clicks(self, points: Mapping[int, Points]) -> np.ndarray:
        """Repair the mask in 3D. `points` holds all current clicks by label id; 0 is the background.

        New clicks are applied. Clicks that are no longer listed are taken back.
        """
        wanted = [
            Click(checks.point(point, self.image.grid), checks.label(label, self.segmenter.card, lowest=0))
            for label, group in points.items()
            for point in group
        ]
        return self._update(wanted, [click for click in self._clicks(self._steps) if not click.flat])

    def slice(self, label: int, k: int | None, foreground: Points, background: Points = ()) -> np.ndarray:
        """Segment one structure in the plane `k`, from all its current clicks there. See `plane_of`."""
        label = checks.label(label, self.segmenter.card)
        inside, outside = (
            [checks.point(at, self.image.grid) for at in group] for group in (foreground, background)
        )
        k = self.plane_of(k, inside, outside)
        listed = [Click(point, label, True, flat=True) for point in inside]
        listed += [Click(point, label, False, flat=True) for point in outside]
        return self._update(
            [click for click in listed if click.point[2] == k],
            [
                old
                for old in self._clicks(self._steps)
                if old.flat and (old.label, old.point[2]) == (label, k)
            ],
        )

    def plane_of(self, k: float | None, foreground: Points, background: Points = ()) -> int:
        """The plane that `slice` works on: `k`, unless clicks are given and none lies on it.

        Then it is the last click's plane, since with an ROI Slicer sends millimetres in place of `k`.
        """
        planes = [checks.point(point, self.image.grid)[2] for point in (*background, *foreground)]
        if planes and k not in planes:
            return planes[-1]
        if k is None or k not in range(self.image.grid.shape[2]):
            raise InputError("There is no click to work from. Click inside the structure.")
        return int(k)

    def grow(self, label: int, points: Points) -> np.ndarray:
        """Like `slice`, but only empty voxels change, and the clicks cannot be taken back."""
        label, draft = checks.label(label, self.segmenter.card), Draft(self._mask)
        repair = Repair(
            self._corrector, self._k_planes, draft, self._pinned | (self._mask > 0), (), alone=True
        )
        for point in points:
            repair.click(Click(checks.point(point, self.image.grid), label, flat=True))
        return self._commit(draft, [*self._steps, _Step(None, draft.take_edits())])

    def refine(
        self,
        edited: np.ndarray,
        label: int,
        foreground: np.ndarray | None = None,
        background: np.ndarray | None = None,
        roi: Sequence[float] = (),
    ) -> np.ndarray:
        """Take over the user's mask, then repair one structure from strokes and from slices fixed by hand.

        What `edited` holds under the strokes is ignored. `roi` is (i1, i2, j1, j2, k1, k2), with inclusive
        bounds in either order; outside it only the hand edits are taken over.
        """
        grid, planes = self.image.grid, self._planes
        label = checks.label(label, self.segmenter.card)
        edited = checks.mask(edited, grid, self.segmenter.card)
        marks = checks.strokes(foreground, background, like=self._mask)
        box = checks.roi(roi, grid)
        draft, pinned = Draft(self._mask), self._pinned.copy(order="K")
        fixes = self._take_over(draft, edited, marks, pinned)

        frozen = np.ones_like(pinned)
        frozen[box] = pinned[box]
        strokes = np.zeros_like(marks)
        strokes[box] = marks[box]
        repair = Repair(self._corrector, planes, draft, frozen, self._clicks(self._steps), alone=True)
        stroked = []
        for index in np.flatnonzero(planes.stack(strokes).any(axis=(1, 2))).tolist():
            plane, pins = planes.stack(strokes)[index], planes.stack(pinned)[index]
            # Slicer sends old strokes again, and those have done their work.
            done = pins & ((planes.stack(draft.mask)[index] == label) == (plane > 0))
            if (fresh := plane * ~done).any():
                stroked.append(repair.strokes(label, index, fresh))
                pins |= fresh != 0
                planes.stack(frozen)[index] |= fresh != 0
        fixed = fixes.setdefault(label, {})
        pending = {index: before for index, before in sorted(fixed.items()) if before is not None}
        hinted = {change.index for change in stroked} | pending.keys()
        for index, before in pending.items():
            if change := repair.hand_fix(label, index, before):
                repair.carry(change, stops=hinted | fixed.keys())
            fixed[index] = None
        for change in stroked:
            if change.index not in pending:  # a hand fix takes its slice's strokes along
                repair.carry(change, stops=hinted)
        self._pinned, self._fixes = pinned, fixes
        return self._commit(draft, [*self._steps, _Step(None, draft.take_edits())])

    def _take_over(
        self, draft: Draft, edited: np.ndarray, marks: np.ndarray, pinned: np.ndarray
    ) -> dict[int, dict[int, np.ndarray | None]]:
        """Copy the user's changes into the draft, pin them, and return `_fixes` with them added."""
        planes = self._planes
        fixes = {label: dict(slices) for label, slices in self._fixes.items()}
        differs = planes.stack((edited != self._mask) & (marks == 0))
        whole: Box = (slice(0, planes.shape[0]), slice(0, planes.shape[1]))
        drawn = planes.stack(hand_edits(self._mask, edited))
        for index in np.flatnonzero(differs.any(axis=(1, 2))).tolist():
            start, old, new = (planes.stack(mask)[index] for mask in (self._start, self._mask, edited))
            draft.write(planes, index, whole, differs[index], new)
            # A client may not have shown that a correction took voxels from another structure.
            by_hand = differs[index] & drawn[index] & ~((new == start) & (new > 0) & (old > 0))
            planes.stack(pinned)[index] |= by_hand
            before = old.copy()
            for label in set(np.union1d(old[by_hand], new[by_hand]).tolist()) - {0}:
                if fixes.setdefault(label, {}).get(index) is None:
                    fixes[label][index] = before
        return fixes

    def _update(self, wanted: list[Click], replaced: list[Click]) -> np.ndarray:
        """Go back to before the first click that is no longer wanted, and apply all that is left after it."""
        checks.consistent(wanted)
        removed = set(replaced) - set(wanted)
        added = [click for click in dict.fromkeys(wanted) if click not in replaced]
        if not removed and not added:
            return self._mask
        kept = next((at for at, step in enumerate(self._steps) if step.click in removed), len(self._steps))
        steps, later = self._steps[:kept], self._steps[kept:]
        draft = Draft(self._mask)
        draft.undo([edit for step in later for edit in step.edits])
        for step in [*later, *(_Step(click, []) for click in added)]:
            if step.click in removed:
                continue
            if click := step.click:
                if (
                    self._proposal
                    and click.label
                    and not click.flat
                    and not (draft.mask == click.label).any()
                ):
                    self._adopt(draft, click, self._proposal() == click.label)
                planes = self._k_planes if click.flat else self._planes
                Repair(self._corrector, planes, draft, self._pinned, self._clicks(steps), click.flat).click(
                    click
                )
            else:
                draft.redo(step.edits)
            steps.append(_Step(step.click, draft.take_edits()))
        return self._commit(draft, steps)

    def _adopt(self, draft: Draft, click: Click, structure: np.ndarray) -> None:
        box, planes = bounds(structure), self._planes
        if box and all(side.start <= index < side.stop for side, index in zip(box, click.point, strict=True)):
            free = planes.stack(structure & (draft.mask == 0) & ~self._pinned)
            whole: Box = (slice(0, planes.shape[0]), slice(0, planes.shape[1]))
            for index in np.flatnonzero(free.any(axis=(1, 2))).tolist():
                draft.write(planes, index, whole, free[index], click.label)

    def _commit(self, draft: Draft, steps: list[_Step]) -> np.ndarray:
        draft.mask.flags.writeable = False
        self._mask, self._steps = draft.mask, steps
        return self._mask

    @cached_property
    def _k_planes(self) -> Planes:
        return self._planes if self._stack.axis == 2 else Planes(self.segmenter, self._stack, 2)

    @staticmethod
    def _clicks(steps: list[_Step]) -> list[Click]:
        return [step.click for step in steps if step.click]


def hand_edits(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Where a user changed a mask. Deleting a whole structure means "start again", not "it is nowhere"."""
    edits, before, after = old != new, set(masks.values_in(old)), set(masks.values_in(new))
    for value in before - after:
        edits &= (old != value) | (new > 0)
    for value in after - before:
        arrived = new == value
        if min(arrived.any(axis=others).sum() for others in ((0, 1), (0, 2), (1, 2))) > DRAWN_SLICES:
            edits &= ~arrived
    return edits
