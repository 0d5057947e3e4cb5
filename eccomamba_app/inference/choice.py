"""Which model fits a scan. Each refusal is an UnsuitableScanError that gives the reason."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from eccomamba_app.errors import InputError, UnsuitableScanError, sentence
from eccomamba_app.image.orientation import slice_axis
from eccomamba_app.image.volume import Volume
from eccomamba_app.inference.suitability import check_suitable, looks_like_ct
from eccomamba_app.measure.quantities import LEFT_VENTRICLE
from eccomamba_app.registry.card import Card

if TYPE_CHECKING:
    from eccomamba_app.io.dicom import Series

HEAD_CM2 = 300.0  # an adult's head is smaller in every axial section, and an adult's trunk larger
HEAD_LENGTH_MM = 300.0  # a longer "head" series is a trauma scan that kept its first protocol's name
ROUND = 1.6  # the most that a short-axis cavity is longer than wide


_HEAD = "head|brain|skull|sinus(?:es)?|orbits?"
_FORCE = "Name a model with --model to label it anyway."


def fitting(image: Volume, cards: Sequence[Card], preferred: str | None = None) -> Card:
    """The first model that takes the scan. The registry lists the shipped ones first."""
    problems = []
    for card in sorted(cards, key=lambda card: card.name != preferred):
        if not (problem := problem_with(image, card)):
            return card
        problems.append(problem)
    raise UnsuitableScanError(" ".join(["No model here fits this scan.", *dict.fromkeys(problems)]))


def problem_with(image: Volume, card: Card) -> str | None:
    try:
        check_suitable(image, card)
    except InputError as error:
        return str(error)
    return None


def check_series(series: "Series", cards: Sequence[Card], forced: bool) -> Card:
    """The model that the headers call for. What they rule out is refused before any pixels are read."""
    from eccomamba_app.io.dicom import views  # slow to import

    short = series.reason is not None or series.grid.shape[2] * series.grid.spacing[2] < HEAD_LENGTH_MM
    headed = (
        series.modality == "CT"
        and views.words(_HEAD).search(series.body_part or series.description)
        and short
    )
    if headed and not forced:
        raise UnsuitableScanError(
            f"It is a head CT, and no model is for the head. {sentence(series.reason)}".strip()
        )
    if series.reason:
        raise (InputError if series.damaged else UnsuitableScanError)(sentence(series.reason))
    card = cards[0] if forced else _card_for(series.modality, cards)
    if card.modality != series.modality:
        raise UnsuitableScanError(
            f"It is {series.modality}, and the model '{card.name}' is for {card.modality}."
        )
    if card.anatomy == "heart" and views.is_long_axis(series):
        raise UnsuitableScanError(
            f"It is a long-axis view, and the model '{card.name}' needs short-axis slices."
        )
    if card.anatomy == "heart" and not forced and (doubt := views.doubt_of_short_axis(series)):
        raise UnsuitableScanError(f"{doubt} {_FORCE}")
    return card


def choose(image: Volume, is_picture: bool, cards: Sequence[Card], forced: bool) -> Card:
    """For a run without a user: a scan that seems not to show the model's anatomy is passed over."""
    if forced:
        return cards[0]
    if is_picture:
        return _card_for("photo", cards)
    if image.modality is None and _is_label_map(image):
        raise UnsuitableScanError("It is a label map or a blank volume, not a scan.")
    card = _card_for(image.modality or ("CT" if looks_like_ct(image) else "MR"), cards)
    if card.anatomy == "abdomen" and _is_slender(image):
        raise UnsuitableScanError(
            f"It is a CT of a head, neck or limb: too slender for an adult trunk. {_FORCE}"
        )
    if card.anatomy == "heart":
        axis = slice_axis(image.grid, "acquired")
        step, count = image.grid.spacing[axis], image.grid.shape[axis]
        if step < 4 or step * count > 250:
            raise UnsuitableScanError(
                f"{_taken_for_mr(image)}Its {count} slices, {step:.3g} mm apart, are not a "
                f"cardiac short-axis stack. {_FORCE}"
            )
    return card


def doubt_about(image: Volume, labels: Volume, card: Card) -> str | None:
    """Why the first result suggests that the scan does not show what the model is for."""
    if card.anatomy and not labels.voxels.any():
        return f"{_taken_for_mr(image)}The model '{card.name}' found no {card.anatomy} in it."
    cavity = card.find_label(LEFT_VENTRICLE)
    if card.anatomy == "heart" and cavity and _elongation(labels, cavity.id) > ROUND:
        return "The left ventricle is not round in its slices, so it does not look like a short-axis view."
    return None


def _card_for(modality: str, cards: Sequence[Card]) -> Card:
    """With nobody to look at the result, a model for the user's own structures must be asked for."""
    for card in cards:
        if card.modality == modality and (card.anatomy or modality == "photo"):
            return card
    raise UnsuitableScanError(
        f"No model is meant for {'pictures' if modality == 'photo' else modality}. {_FORCE}"
    )


def _taken_for_mr(image: Volume) -> str:
    if image.modality or looks_like_ct(image):
        return ""
    low, high = image.voxels.min(), image.voxels.max()
    return f"Its values, from {low:.4g} to {high:.4g}, are not Hounsfield units, so it was taken for MR. "


def _is_label_map(image: Volume) -> bool:
    sample = image.voxels[:, :: 1 + image.grid.shape[1] // 128, :: 1 + image.grid.shape[2] // 32]
    repeats = (sample[1:] == sample[:-1])[sample[1:] != 0]
    if sample.min() < 0 or repeats.sum() < 0.7 * repeats.size:
        return False
    return len(np.unique(sample)) < 128 and np.array_equal(sample, sample.round())


def _is_slender(image: Volume) -> bool:
    axis = slice_axis(image.grid, "axial")
    stack = np.moveaxis(image.voxels, axis, 0)
    body = stack[:: 1 + len(stack) // 24, ::2, ::2] > -300
    cropped = (body[:, [0, -1]].mean() + body[:, :, [0, -1]].mean()) / 2 > 0.15
    cm2 = body.sum(axis=(1, 2)).max() * 4 * image.grid.voxel_mm3 / image.grid.spacing[axis] / 100
    return bool(not cropped and 0 < cm2 < HEAD_CM2)


def _elongation(labels: Volume, label: int) -> float:
    """Length over width of a structure, in the typical slice among its larger ones."""
    axis = slice_axis(labels.grid, "acquired")
    pixel_mm = np.delete(labels.grid.spacing, axis)
    sections = [np.argwhere(plane == label) * pixel_mm for plane in np.moveaxis(labels.voxels, axis, 0)]
    least = max(20, max(map(len, sections)) / 2)
    spreads = [np.linalg.eigvalsh(np.cov(points.T)) for points in sections if len(points) >= least]
    return float(np.median([np.sqrt(long / max(short, 1e-9)) for short, long in spreads])) if spreads else 1.0
