"""Label files from Slicer. Their voxel values follow the scene's segment list, so only names count."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from eccomamba_app import io
from eccomamba_app.errors import InputError
from eccomamba_app.image import masks
from eccomamba_app.image.handedness import is_left_handed, reversed_volume
from eccomamba_app.image.volume import Grid, Volume
from eccomamba_app.registry.card import Card
from eccomamba_app.studies.found import NOT_STRUCTURES
from eccomamba_app.studies.store import is_sheared


@dataclass(frozen=True)
class Segments:
    voxels: np.ndarray  # uint8, on the image's grid
    present: list[int]
    names: dict[int, str]  # voxel value -> segment, empty ones too

    @classmethod
    def of(cls, labels: Volume, image: Volume, names: dict[int, str]) -> "Segments":
        if is_left_handed(labels.grid) != is_left_handed(image.grid):
            labels = reversed_volume(labels)
        if not _same_grid(labels.grid, image.grid):
            raise _off_grid(labels.grid, image)
        if labels.voxels.max() > 255:
            raise InputError(
                "The label has values above 255, so it holds no list of segments. Is it the scan?"
            )
        voxels = labels.voxels.astype(np.uint8, copy=False)
        return cls(voxels, masks.values_in(voxels), names)

    @classmethod
    def read(cls, path: Path, image: Volume, names: dict[int, str]) -> "Segments":
        """A .seg.nrrd names its segments itself. `names` are for plain label maps."""
        if (layered := io.read_segments(path)) is None:
            if (grid := io.read_grid(path)).shape != image.grid.shape:  # before any voxel is unpacked
                raise _off_grid(grid, image)
            return cls.of(io.read_labels(path), image, names)
        grid, layers = layered
        names = dict(enumerate((name for name in layers if name not in NOT_STRUCTURES), start=1))
        if len(names) > 255:
            raise InputError("The label has more than 255 segments. Delete those that no model knows.")
        voxels = np.zeros(image.grid.shape, np.uint8, order="F")
        for value, name in names.items():  # where two overlap the later one wins, as in Slicer's own export
            if (mask := layers[name]).any():
                box, sampled = _sampled(mask, grid, image)
                np.copyto(voxels[box], value, where=sampled)
        return cls(voxels, masks.values_in(voxels), names)

    def structures(self) -> list[str]:
        """The names of the segments that are not empty, strokes and background aside."""
        if nameless := [value for value in self.present if value not in self.names]:
            raise InputError(
                f"The label holds values that belong to no segment ({', '.join(map(str, nameless[:8]))}). "
                "Send `label_info` with one name for each value, as Slicer does."
            )
        return [name for value in self.present if (name := self.names[value]) not in NOT_STRUCTURES]

    def to_ids(self, card: Card) -> np.ndarray:
        """Segments that the card does not know become background."""
        found = {value: card.find_label(name) for value, name in self.names.items()}
        return masks.renumbered(self.voxels, {value: label.id for value, label in found.items() if label})

    def mask_of(self, name: str) -> np.ndarray | None:
        value = next((value for value in self.present if self.names.get(value) == name), None)
        return None if value is None else self.voxels == value


def _same_grid(label: Grid, image: Grid) -> bool:
    """Slicer sends labels as NIfTI, where ITK squares up the axes of a tilted scan and keeps the rest."""
    if image.matches(label):
        return True
    affine = label.affine.copy()
    affine[:3, :3] = image.directions * label.spacing
    turned = (label.directions * image.directions).sum(axis=0).min() < 0.9
    return (
        is_sheared(image)
        and not is_sheared(label)
        and not turned
        and image.matches(Grid(label.shape, affine))
    )


def _sampled(mask: np.ndarray, grid: Grid, image: Volume) -> tuple[tuple[slice, ...], np.ndarray]:
    """A box of the image, and the mask at its voxels' centres.

    Slicer saves a segmentation on the image's lattice, but may crop, pad, reverse or subdivide it.
    """
    to_label = np.linalg.solve(grid.affine, image.grid.affine)
    steps = np.rint(np.diag(to_label)[:3])
    middle = (np.abs(steps) - 1) / 2
    ideal = np.diag([*steps, 1])
    ideal[:3, 3] = np.rint(to_label[:3, 3] - middle) + middle
    if not steps.all() or not image.grid.matches(Grid(image.grid.shape, grid.affine @ ideal)):
        raise _off_grid(grid, image)
    box, picks, covered = [], [], []
    for step, start, size, limit in zip(
        steps.astype(int), ideal[:3, 3], image.grid.shape, grid.shape, strict=True
    ):
        centres = start + step * np.arange(size)
        inside = np.flatnonzero((centres >= 0) & (centres < limit))
        if not inside.size:
            raise _off_grid(grid, image)
        box.append(slice(inside[0], inside[-1] + 1))
        picks.append(slice(int(centres[inside[0]]), None, step))
        reach = (abs(step) - 1) / 2
        covered.append(slice(max(int(centres.min() - reach), 0), int(centres.max() + reach) + 1))
    if np.count_nonzero(mask[tuple(covered)]) < np.count_nonzero(mask):  # it reaches beyond the scan
        raise _off_grid(grid, image)
    return tuple(box), mask[tuple(picks)][tuple(slice(part.stop - part.start) for part in box)]


def _off_grid(grid: Grid, image: Volume) -> InputError:
    return InputError(
        f"The label is on another grid ({grid}) than {image.name} ({image.grid}). Nothing was changed. "
        "Check that it is the right scan, and that the segmentation has it as its source geometry."
    )
