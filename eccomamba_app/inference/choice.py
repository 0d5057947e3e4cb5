"""Which model fits a scan. Each refusal is an UnsuitableScanError that gives the reason."""

import re
from typing import TYPE_CHECKING

import numpy as np

from eccomamba_app.batch.jobs import sentence
from eccomamba_app.batch.request import Request
from eccomamba_app.errors import InputError, UnsuitableScanError
from eccomamba_app.image.orientation import slice_axis
from eccomamba_app.image.volume import Grid, Volume
from eccomamba_app.inference.suitability import looks_like_ct
from eccomamba_app.measure.quantities import LEFT_VENTRICLE
from eccomamba_app.registry.card import Card

if TYPE_CHECKING:
    from eccomamba_app.io.dicom import Series

HEAD_CM2 = 300.0  # an adult's head is smaller in every axial section, and an adult's trunk larger
HEAD_LENGTH_MM = 300.0  # a longer "head" series is a trauma scan that kept its first protocol's name
APEX = np.array([-0.66, 0.6, -0.45])  # where a typical left ventricle points, in RAS
ROUND = 1.6  # the most that a short-axis cavity is longer than wide


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])", re.IGNORECASE)


_HEAD = _words("head|brain|skull|sinus(?:es)?|orbits?")
_SHORT_AXIS = _words("sax?|short.?axis")
_LONG_AXIS = _words("[234].?ch(?:amber|v)?|(?:two|three|four).?chamber|lax|[hv]la|[lr]vot|long.?axis")
_CINE = _words("cine|b?ssfp|fiesta|trufi|b.?[tf]fe")
_OTHER_CONTRAST = _words("lge|psir|mde|perf(?:usion)?|(?:sh)?molli|t[12].?map|tag(?:ging|ged)?|flow")
_FORCE = "Name a model with --model to label it anyway."


def check_series(series: "Series", request: Request) -> Card:
    """The model that the headers call for. What they rule out is refused before any pixels are read."""
    short = series.reason is not None or series.grid.shape[2] * series.grid.spacing[2] < HEAD_LENGTH_MM
    headed = series.modality == "CT" and _HEAD.search(series.body_part or series.description) and short
    if headed and not request.forced:
        raise UnsuitableScanError(
            f"It is a head CT, and no model is for the head. {sentence(series.reason)}".strip()
        )
    if series.reason:
        raise (InputError if series.damaged else UnsuitableScanError)(sentence(series.reason))
    card = _card_for(series.modality, request)
    if card.modality != series.modality:
        raise UnsuitableScanError(
            f"It is {series.modality}, and the model '{card.name}' is for {card.modality}."
        )
    if card.anatomy == "heart":
        _check_view(series, card, request)
    return card


def choose(image: Volume, is_picture: bool, request: Request) -> Card:
    if request.forced:
        return request.cards[0]
    if is_picture:
        return _card_for("photo", request)
    if image.modality is None and _is_label_map(image):
        raise UnsuitableScanError("It is a label map or a blank volume, not a scan.")
    card = _card_for(image.modality or ("CT" if looks_like_ct(image) else "MR"), request)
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


def _check_view(series: "Series", card: Card, request: Request) -> None:
    called_short = _SHORT_AXIS.search(series.description)
    if not called_short and _LONG_AXIS.search(series.description):
        raise UnsuitableScanError(
            f"It is a long-axis view, and the model '{card.name}' needs short-axis slices."
        )
    if request.forced:
        return
    if _OTHER_CONTRAST.search(series.description):
        raise UnsuitableScanError(f"Its description names another sequence than a plain cine. {_FORCE}")
    if series.phases == 1 and not (called_short or _CINE.search(series.description)):
        raise UnsuitableScanError(f"It is MR, but not a cardiac cine. {_FORCE}")
    if not called_short and _along_the_heart(series.grid):
        raise UnsuitableScanError(f"Its slices lie along the heart, as in a long-axis view. {_FORCE}")


def _card_for(modality: str, request: Request) -> Card:
    if request.forced:
        return request.cards[0]
    cards = [card for card in request.cards if card.modality == modality]
    # A model that the user trained for other structures has no anatomy, and must be asked for.
    cards = [card for card in cards if card.anatomy or modality == "photo"]
    cards = [card for card in cards if card.name in ("abdomen", "cardiac")] or cards
    if len(cards) != 1:
        kind = "pictures" if modality == "photo" else modality
        raise UnsuitableScanError(f"{'More than one' if cards else 'No'} model is meant for {kind}. {_FORCE}")
    return cards[0]


def _taken_for_mr(image: Volume) -> str:
    if image.modality or looks_like_ct(image):
        return ""
    low, high = image.voxels.min(), image.voxels.max()
    return f"Its values, from {low:.4g} to {high:.4g}, are not Hounsfield units, so it was taken for MR. "


def _along_the_heart(grid: Grid) -> bool:
    """Planes on the scanner's own axes say nothing: converters write those when they know no better."""
    normal = np.cross(*grid.directions.T[:2])
    return bool(np.abs(normal).max() < 0.999 and abs(normal @ APEX) < 0.5)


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
