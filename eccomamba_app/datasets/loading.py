"""Read a case, with its labels renumbered to a model's ids by name."""

from dataclasses import dataclass, replace

import numpy as np

from eccomamba_app import io
from eccomamba_app.datasets.cases import Case
from eccomamba_app.errors import InputError
from eccomamba_app.image.volume import Grid, Volume
from eccomamba_app.registry.card import Label, Legend


@dataclass(frozen=True)
class Labelled:
    image: Volume
    labels: Volume  # uint8, with the card's ids
    known: frozenset[int]  # the card's ids that were labelled; the others may hide in the background
    picture: bool = False  # from a PNG or JPEG whose pixel size or HU are not stated


def load_case(case: Case, card: Legend) -> Labelled:
    image = io.read_volume(case.image)
    advice = 'Name each in dataset.json, as in {"labels": {"1": "liver", "2": "spleen"}}.'
    try:
        mask = io.read_named(case.label, image, case.names, advice)
    except InputError as error:
        raise InputError(f"{case.label}: {error}") from error
    matched = _match(case, card, set(mask.names) - {""})
    labels = mask.renamed(lambda name: matched[name].name if name in matched else "").numbered(card.names)
    picture = io.is_picture(case.image)
    if picture:
        image = _as_scan(case, card, image)
    known = frozenset(matched[name].id for name in matched if case.known is None or name in case.known)
    stated = case.spacing_mm is not None and case.hu_range is not None
    return Labelled(image, image.with_voxels(labels), known, picture and not stated)


def _match(case: Case, card: Legend, stored: set[str]) -> dict[str, Label]:
    """The card's label for each of the case's names that has one."""
    names = stored | (case.known or set())
    matched = {name: label for name in names if (label := card.find_label(name))}
    if not matched and case.unnamed and len(card.labels) == 1:
        matched = dict.fromkeys(names, card.labels[0])
    if not matched:
        raise InputError(
            f"None of the labels of {case.label} ({', '.join(sorted(names))}) is one of model {card.name}'s "
            f"({', '.join(label.name for label in card.labels)}). Name them so in dataset.json, "
            "or train a new model with --preset and --name."
        )
    return matched


def _as_scan(case: Case, card: Legend, image: Volume) -> Volume:
    """A picture as radiologists view an axial slice: anterior at the top, the patient's left on the right."""
    voxels = image.voxels
    if card.modality != "photo" and voxels.ndim == 4:
        voxels = voxels.mean(axis=3).round().astype(voxels.dtype)
    if case.hu_range is not None:
        black, white = case.hu_range
        voxels = black + voxels.astype(np.float32) * ((white - black) / np.iinfo(voxels.dtype).max)
    step = case.spacing_mm or 1.0
    return replace(image, voxels=voxels, grid=Grid(image.grid.shape, np.diag([-step, -step, 1, 1])))
