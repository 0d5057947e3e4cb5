"""Read a case, with its labels renumbered to a model's ids by name."""

from dataclasses import dataclass, replace

import numpy as np

from eccomamba_app import io
from eccomamba_app.datasets.cases import Case
from eccomamba_app.errors import InputError
from eccomamba_app.image.volume import Grid, Volume
from eccomamba_app.registry.card import Card


@dataclass(frozen=True)
class Labelled:
    image: Volume
    labels: Volume  # uint8, with the card's ids
    known: frozenset[int]  # the card's ids that were labelled; the others may hide in the background
    picture: bool = False  # from a PNG or JPEG whose pixel size or HU are not stated


def load_case(case: Case, card: Card) -> Labelled:
    image = io.read_volume(case.image)
    segments = io.read_segments(case.label)
    if segments is None:
        stored = io.read_labels(case.label)
        grid = stored.grid
        ids = _match(case, card, set(case.names.values()))
        labels = _renumber(case, stored.voxels, ids)
    else:
        grid, masks = segments
        ids = _match(case, card, set(masks))
        labels = np.zeros(grid.shape, np.uint8, order="F")
        for name in filter(ids.__contains__, masks):
            labels[masks[name]] = ids[name]
    if not grid.matches(image.grid):
        placed = _placed(labels, grid, image.grid, may_be_cropped=segments is not None)
        if placed is None:
            raise InputError(
                f"The label {case.label} ({grid}) is not on the grid of {case.image} ({image.grid}). "
                "Export the label with the image as its reference volume."
            )
        labels = placed
    picture = io.is_picture(case.image)
    if picture:
        image = _as_scan(case, card, image)
    known = frozenset(ids[name] for name in ids if case.known is None or name in case.known)
    stated = case.spacing_mm is not None and case.hu_range is not None
    return Labelled(image, image.with_voxels(labels), known, picture and not stated)


def _placed(labels: np.ndarray, grid: Grid, target: Grid, may_be_cropped: bool) -> np.ndarray | None:
    """The labels in the target's storage order, if they lie on its voxels.

    Slicer reverses the slices of a left-handed scan, and may crop a .seg.nrrd to its segments.
    """
    to_target = np.rint(np.linalg.solve(target.affine, grid.affine)).astype(int)
    turn = to_target[:3, :3]
    if not np.array_equal(turn @ turn.T, np.eye(3)) or not grid.matches(
        Grid(grid.shape, target.affine @ to_target)
    ):
        return None
    backwards = turn.sum(axis=1) < 0
    labels = np.flip(labels.transpose(np.abs(turn).argmax(axis=1)), tuple(np.flatnonzero(backwards)))
    before = to_target[:3, 3] - backwards * (np.array(labels.shape) - 1)
    margins = np.column_stack([before, target.shape - before - labels.shape])
    if margins.min() < 0 or (margins.any() and not may_be_cropped):
        return None
    return np.asfortranarray(np.pad(labels, margins))


def _match(case: Case, card: Card, stored: set[str]) -> dict[str, int]:
    """The card's id for each of the case's names that has one."""
    names = stored | (case.known or set())
    ids = {name: label.id for name in names if (label := card.find_label(name))}
    if not ids and case.unnamed and len(card.labels) == 1:
        ids = dict.fromkeys(names, 1)
    if not ids:
        raise InputError(
            f"None of the labels of {case.label} ({', '.join(sorted(names))}) is one of model {card.name}'s "
            f"({', '.join(label.name for label in card.labels)}). Name them so in dataset.json, "
            "or train a new model with --preset and --name."
        )
    return ids


def _renumber(case: Case, voxels: np.ndarray, ids: dict[str, int]) -> np.ndarray:
    black_and_white = io.is_picture(case.label) and 255 in case.names and len(set(case.names.values())) == 1
    if black_and_white and voxels.max() > 250:  # JPEG and resizing leave grey along the outline
        voxels = np.where(voxels > 127, 255, 0)
    top = max(case.names, default=0)
    unnamed = 256
    table = np.full(top + 3, unnamed, np.uint16)  # the two spare entries catch values out of range
    table[0] = 0
    for value, name in case.names.items():
        table[value] = ids.get(name, 0)
    in_range = voxels.min() >= 0 and voxels.max() <= top
    labels = table[voxels if in_range else np.clip(voxels.astype(np.int64), -1, top + 1)]
    if labels.max() == unnamed:
        values = ", ".join(map(str, np.unique(voxels[labels == unnamed])[:8]))
        raise InputError(
            f"{case.label} holds values that have no name ({values}). "
            'Name each in dataset.json, as in {"labels": {"1": "liver", "2": "spleen"}}.'
        )
    return labels.astype(np.uint8)


def _as_scan(case: Case, card: Card, image: Volume) -> Volume:
    """A picture as radiologists view an axial slice: anterior at the top, the patient's left on the right."""
    voxels = image.voxels
    if card.modality != "photo" and voxels.ndim == 4:
        voxels = voxels.mean(axis=3).round().astype(voxels.dtype)
    if case.hu_range is not None:
        black, white = case.hu_range
        voxels = black + voxels.astype(np.float32) * ((white - black) / np.iinfo(voxels.dtype).max)
    step = case.spacing_mm or 1.0
    return replace(image, voxels=voxels, grid=Grid(image.grid.shape, np.diag([-step, -step, 1, 1])))
