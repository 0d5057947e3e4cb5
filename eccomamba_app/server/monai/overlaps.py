"""Voxels that lie in two of Slicer's segments at once.

Slicer takes a scribble's result into one segment, and leaves the same voxels in the segment that had them.
With Freeze it does the same to a click's. When it then sends the scene, the later segment hides the other.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
from pydantic import Field

from eccomamba_app.image.masks import NamedMask
from eccomamba_app.labelling.service import Service
from eccomamba_app.studies import Scan
from eccomamba_app.studies.scenes import Packed, SceneFiles


class Overlap(Packed):
    winner: str
    loser: str  # no name: whichever segment lay under a stroke
    voxels: bytes  # their indices, with i fastest
    sure: bool = True  # a click's is there only if Freeze was ticked, which no request tells

    @property
    def indices(self) -> np.ndarray:
        return np.frombuffer(self.voxels, "<u4")

    def keep(self, where: np.ndarray) -> None:
        self.voxels = self.indices[where].tobytes()


class Quirks(Packed):
    overlaps: list[Overlap] = Field(default_factory=list)
    scribbled: bool = False  # which lets segments overlap from then on
    local: bool = False  # the scene began with a volume of the user's own, which is not uploaded yet


class Overlaps:
    def __init__(self, service: Service) -> None:
        self._workspace = service.workspace
        self.files = SceneFiles(service.studies.state, "slicer", Quirks)

    @contextmanager
    def editing(self, user: str, scan: Scan) -> Iterator[Quirks]:
        with self._workspace.turn(user, scan):
            quirks = self.files.get(user, scan.content)
            before = quirks.model_copy(deep=True)
            yield quirks
            quirks.overlaps = [each for each in quirks.overlaps if each.voxels]
            if quirks != before:
                self.files.put(user, scan.content, quirks, only_copy=False)

    def clear(self, user: str, scan: Scan, local: bool = False) -> None:
        with self.editing(user, scan) as quirks:
            quirks.overlaps, quirks.scribbled, quirks.local = [], False, local
            self._workspace.clear(user, scan)

    def uploaded(self, user: str, scan: Scan) -> None:
        """The extension uploads a volume just before it submits, so its scene goes on."""
        with self.editing(user, scan) as quirks:
            local, quirks.local = quirks.local, False
        if local:
            self._workspace.doubt(user, scan)
        else:
            self.clear(user, scan)


def note(quirks: Quirks, before: NamedMask, after: NamedMask, winner: str, sure: bool) -> None:
    """`winner` has taken voxels, and the segments that had them may not have been told."""
    gained = np.flatnonzero(_flat(after.where(winner) & ~before.where(winner) & (before.voxels > 0)))
    losers = _flat(before.voxels)[gained]
    for value in np.unique(losers):
        voxels = gained[losers == value].astype("<u4").tobytes()
        quirks.overlaps.append(
            Overlap(winner=winner, loser=before.names[value - 1], voxels=voxels, sure=sure)
        )


def note_strokes(quirks: Quirks, strokes: np.ndarray, winner: str) -> None:
    voxels = np.flatnonzero(_flat(strokes)).astype("<u4").tobytes()
    quirks.overlaps.append(Overlap(winner=winner, loser="", voxels=voxels))


def replaced(quirks: Quirks, names: Collection[str]) -> None:
    """Slicer has been sent these segments anew."""
    quirks.overlaps = [each for each in quirks.overlaps if not (each.sure and each.loser in names)]


def bared(quirks: Quirks, mask: NamedMask) -> list[Overlap]:
    """Where a winner has given voxels up again, so that the loser's segment shows."""
    return [
        each.model_copy(update={"voxels": each.indices[empty].tobytes()})
        for each in quirks.overlaps
        if each.sure and each.loser in mask.names and (empty := _flat(mask.voxels)[each.indices] == 0).any()
    ]


def painted(mask: NamedMask, patches: list[tuple[str, np.ndarray]]) -> NamedMask:
    voxels = mask.voxels.copy(order="F") if patches else mask.voxels
    for name, indices in patches:
        _flat(voxels)[indices] = mask.names.index(name) + 1
    return NamedMask(voxels, mask.names)


def resolved(quirks: Quirks, sent: NamedMask, scene: NamedMask, covers: Collection[str]) -> NamedMask:
    """A label map from Slicer, with the voxels that a loser hides given back. `covers` hide everything."""
    names, own = np.array(["", *sent.names]), np.array(["", *scene.names])
    patches = []
    for each in quirks.overlaps:
        each.keep(own[_flat(scene.voxels)[each.indices]] == each.winner)
        # An empty winner was deleted, unless all of it is hidden.
        if each.winner not in sent.filled and (
            each.winner not in sent.names or scene.where(each.winner).sum() > len(each.indices)
        ):
            each.voxels = b""
            continue
        values, winner = _flat(sent.voxels)[each.indices], sent.names.index(each.winner) + 1
        covered = np.isin(names[values], list(covers))
        hidden = (values > winner) & ~covered & ((names[values] == each.loser) | (not each.loser))
        if not each.sure and not ((hidden | covered).all() and _untouched(each, sent, scene)):
            each.voxels = b""  # the user painted there, so the loser is meant
            continue
        patches.append((each.winner, each.indices[hidden]))
        if each.loser not in sent.names[: winner - 1]:  # it would show if it were still there
            each.keep(hidden | covered)
    return painted(sent, [(name, indices) for name, indices in patches if len(indices)])


def _untouched(overlap: Overlap, sent: NamedMask, scene: NamedMask) -> bool:
    """Whether the loser has no other voxel of the winner's in those slices. A brush would have spilled."""
    spilled = sent.where(overlap.loser) & scene.where(overlap.winner)
    return bool(
        np.count_nonzero(spilled[:, :, np.unique(overlap.indices // spilled[..., 0].size)])
        <= len(overlap.indices)
    )


def _flat(voxels: np.ndarray) -> np.ndarray:
    return voxels.ravel(order="F")
