"""Changes to a mask that can be taken back exactly."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from eccomamba_app.corrections.planes import Planes
from eccomamba_app.inference.segmenter import Box
from eccomamba_app.measure.overlap import bounds


@dataclass(frozen=True, eq=False)
class Edit:
    """The pixels `where`, in a box of one plane, went from `old` to `new`."""

    planes: Planes
    index: int
    box: Box
    where: np.ndarray
    old: np.ndarray
    new: np.ndarray


class Draft:
    """A private copy of the mask, so that a request that fails half-way changes nothing."""

    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask.copy(order="K")
        self._edits: list[Edit] = []

    def write(
        self, planes: Planes, index: int, box: Box, where: np.ndarray, values: np.ndarray | int
    ) -> None:
        """Set the pixels `where` to `values`; both cover `box`."""
        if (tight := bounds(where)) is None:
            return
        rows, columns = (
            slice(outer.start + inner.start, outer.start + inner.stop)
            for outer, inner in zip(box, tight, strict=True)
        )
        new = np.broadcast_to(values, where.shape)[where].astype(np.uint8)
        self._set(planes, index, (rows, columns), where[tight].copy(), new)

    def redo(self, edits: Iterable[Edit]) -> None:
        for edit in edits:
            self._set(edit.planes, edit.index, edit.box, edit.where, edit.new)

    def undo(self, edits: list[Edit]) -> None:
        for edit in reversed(edits):
            edit.planes.stack(self.mask)[edit.index][edit.box][edit.where] = edit.old

    def take_edits(self) -> list[Edit]:
        """Those made since the last call."""
        edits, self._edits = self._edits, []
        return edits

    def _set(self, planes: Planes, index: int, box: Box, where: np.ndarray, new: np.ndarray) -> None:
        crop = planes.stack(self.mask)[index][box]
        self._edits.append(Edit(planes, index, box, where, crop[where], new))
        crop[where] = new
