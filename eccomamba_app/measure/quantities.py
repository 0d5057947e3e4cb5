"""Volumes, mean CT numbers and cardiac function."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from eccomamba_app.image.orientation import slice_axis
from eccomamba_app.image.volume import Volume
from eccomamba_app.registry.card import Legend

MYOCARDIUM_G_PER_ML = 1.05
EDGE_MM2 = 30.0  # less than this in a face of the scan is an organ's tip, not a cut
WHOLE_HEART_MM = 55.0  # a shorter stack cannot reach from base to apex
LEFT_VENTRICLE, RIGHT_VENTRICLE, MYOCARDIUM = "left ventricle", "right ventricle", "myocardium"


@dataclass(frozen=True)
class Structure:
    """One label in one volume."""

    voxels: int
    ml: float
    mean: float | None  # of the scan's values; None where the label is absent
    cut: bool  # it reaches the edge of the field of view, so only a part is measured


@dataclass(frozen=True)
class Measurement:
    structure: str
    quantity: str
    value: float
    unit: str
    phase: int | None = None  # of a cine, from 0
    partial: bool = False


Phase = dict[str, Structure]


def measure_phase(image: Volume, labels: Volume, card: Legend) -> Phase:
    size = len(card.labels) + 1
    counts, sums = np.zeros(size, np.int64), np.zeros(size)
    grey = image.voxels if image.voxels.ndim == 3 else image.voxels.mean(axis=3)
    order = np.argsort(-np.abs(grey.strides))  # plane by plane, as they lie in memory
    for plane, ids in zip(grey.transpose(order), labels.voxels.transpose(order), strict=True):
        inside = ids != 0
        found = ids[inside].astype(np.intp)
        if found.size:
            counts += np.bincount(found, minlength=size)
            sums += np.bincount(found, plane[inside], size)
    cut = _edge_mm2(labels, card) > EDGE_MM2
    return {
        label.name: Structure(
            voxels=int(counts[label.id]),
            ml=float(counts[label.id] * image.grid.voxel_mm3 / 1000),
            mean=float(sums[label.id] / counts[label.id]) if counts[label.id] else None,
            cut=bool(cut[label.id]),
        )
        for label in card.labels
    }


def end_phases(left_ventricle_ml: Sequence[float]) -> tuple[int, int]:
    """End-diastole and end-systole: the fullest and the emptiest of the phases that show the ventricle."""
    volumes = np.asarray(left_ventricle_ml, float)
    return int(volumes.argmax()), int(np.where(volumes > 0, volumes, np.inf).argmin())


def ejection_fraction(diastolic_ml: float, systolic_ml: float) -> float:
    return 100 * (diastolic_ml - systolic_ml) / diastolic_ml


def measurements(
    phases: Sequence[Phase], card: Legend, ends: tuple[int, int] | None = None
) -> list[Measurement]:
    """What to report of a scan, or of a cine whose end-diastole and end-systole are `ends`.

    A structure that was not found has no row: zero would read as a measurement.
    """
    if ends is not None:
        return _function(phases[ends[0]], phases[ends[1]], ends)
    rows = []
    for number, phase in enumerate(phases):
        for name, found in phase.items():
            if found.mean is None:
                continue
            values = [("volume", found.ml, "mL")]
            if card.modality == "photo":
                values = [("area", found.voxels, "pixels")]
            elif card.modality == "CT":
                values.append(("mean attenuation", found.mean, "HU"))
            elif name == MYOCARDIUM:
                values.append(("mass", found.ml * MYOCARDIUM_G_PER_ML, "g"))
            shown = number if len(phases) > 1 else None
            rows += [Measurement(name, *value, shown, found.cut) for value in values]
    return rows


def _function(diastole: Phase, systole: Phase, ends: tuple[int, int]) -> list[Measurement]:
    rows = []
    for name in (LEFT_VENTRICLE, RIGHT_VENTRICLE):
        if name not in diastole or not (diastole[name].voxels and systole[name].voxels):
            continue
        full, empty = diastole[name], systole[name]
        cut = full.cut or empty.cut
        rows += [
            Measurement(name, "end-diastolic volume", full.ml, "mL", ends[0], full.cut),
            Measurement(name, "end-systolic volume", empty.ml, "mL", ends[1], empty.cut),
            Measurement(name, "stroke volume", full.ml - empty.ml, "mL", None, cut),
            Measurement(name, "ejection fraction", ejection_fraction(full.ml, empty.ml), "%", None, cut),
        ]
    if (wall := diastole.get(MYOCARDIUM)) and wall.voxels:
        rows.append(Measurement(MYOCARDIUM, "mass", wall.ml * MYOCARDIUM_G_PER_ML, "g", ends[0], wall.cut))
    return rows


def _edge_mm2(labels: Volume, card: Legend) -> np.ndarray:
    """For each id, its largest area in a face of the volume."""
    grid, areas = labels.grid, np.zeros(len(card.labels) + 1)
    axes = [0, 1, 2]
    # A picture has no third side, and a short-axis stack is planned to end at the heart's base and apex.
    if card.modality == "photo":
        axes.remove(2)
    elif card.anatomy == "heart":
        across = slice_axis(grid, card.plane)
        if grid.shape[across] * grid.spacing[across] >= WHOLE_HEART_MM:
            axes.remove(across)
    for axis in axes:
        for face in np.moveaxis(labels.voxels, axis, 0)[[0, -1]]:
            counts = np.bincount(face.ravel(), minlength=len(areas))
            areas = np.maximum(areas, counts * grid.voxel_mm3 / grid.spacing[axis])
    return areas
