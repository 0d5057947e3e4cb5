"""Reasons to look at a result before trusting its numbers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from eccomamba_app import io
from eccomamba_app.batch.records import Flag, Record
from eccomamba_app.image.volume import Volume
from eccomamba_app.measure.quantities import LEFT_VENTRICLE, MYOCARDIUM, measurements
from eccomamba_app.registry.card import Legend

if TYPE_CHECKING:
    from eccomamba_app.io.dicom import Series

WIDE_STEP_MM = 15.0
UNCERTAIN = 0.2  # 1 minus the Dice that the network expects of itself
CURVE_JUMP = 0.3  # of the end-diastolic volume, beyond what a phase's neighbours suggest
WALL_CHANGE = 0.3  # muscle keeps its volume as it contracts

# What a flag adds to a series' doubt. Most scans cut some organ, so that says little.
_WEIGHTS = {
    "view": 1.0,
    "size": 0.5,
    "curve": 0.5,
    "gaps": 0.4,
    "missing": 0.3,
    "uncertain": 0.2,
    "partial": 0.02,
}


def scan_flags(image: Volume, axis: int, series: "Series | None", card: Legend) -> list[Flag]:
    """What no correction of the labels changes."""
    grid, texts = image.grid, []
    if series and series.missing:
        numbers = ", ".join(str(index + 1) for index in series.missing)
        texts.append(
            f"Slices are missing from the series ({numbers}); volumes assume their neighbours' shape."
        )
    if grid.shape[axis] > 1 and grid.spacing[axis] > WIDE_STEP_MM:
        texts.append(f"The slices are {grid.spacing[axis]:.0f} mm apart, so volumes are rough.")
    flags = [Flag(kind="gaps", text=text) for text in texts]
    if card.plane == "axial" and not io.states_directions(image):
        text = (
            "The header does not say where left, front and head are. "
            "If the overlay is mirrored or turned, the names are wrong."
        )
        flags.append(Flag(kind="view", text=text))
    return flags


def assess(record: Record, card: Legend) -> None:
    """Renew the measurements and the flags that follow from the record's phases."""
    record.measurements = measurements(record.phases, card, record.ends)
    kept = [flag for flag in record.flags if flag.kind in ("view", "gaps")]
    flags = [*kept, *_structure_flags(record, card), *_curve_flags(record)]
    record.flags = sorted(flags, key=lambda flag: -_WEIGHTS[flag.kind])


def uncertainty(record: Record) -> dict[str, float]:
    """For each structure found, the worst of the reported phases that nobody has corrected."""
    worst: dict[str, float] = {}
    for phase in record.key_phases if record.uncertainty else ():
        for name, value in record.uncertainty[phase].items():
            if not record.is_corrected(phase, name) and record.phases[phase][name].voxels:
                worst[name] = max(value, worst.get(name, 0))
    return worst


def doubt(record: Record) -> float:
    """Orders the report. A result that a person has corrected comes last."""
    if all(phase in record.corrected and not record.automatic.get(phase) for phase in record.key_phases):
        return 0.0
    values = list(uncertainty(record).values())
    return sum(_WEIGHTS[flag.kind] for flag in record.flags) + (float(np.mean(values)) if values else 0.0)


def _structure_flags(record: Record, card: Legend) -> Iterator[Flag]:
    phases = [record.phases[phase] for phase in record.key_phases]
    if missing := [
        label.name for label in card.labels if not all(phase[label.name].voxels for phase in phases)
    ]:
        yield Flag(kind="missing", text=f"Not found: {', '.join(missing)}.")
    if cut := [label.name for label in card.labels if any(phase[label.name].cut for phase in phases)]:
        yield Flag(
            kind="partial", text=f"Cut off by the field of view, so measured in part: {', '.join(cut)}."
        )
    for label in card.labels:
        found = phases[0][label.name]
        if label.typical_ml and found.voxels:
            low, high = label.typical_ml
            if found.ml > high or (found.ml < low and not found.cut):
                text = f"Implausible size: {label.name} {found.ml:.1f} mL; adults have {low:g} to {high:g}."
                yield Flag(kind="size", text=text)
    liver, spleen = map(card.find_label, ("liver", "spleen"))
    if liver and spleen and 0 < phases[0][liver.name].ml < phases[0][spleen.name].ml:
        # The network names the two by their side, and is sure of it in a mirror image too.
        text = (
            "The spleen is larger than the liver. "
            "After a mirrored header, or in situs inversus, their names are exchanged."
        )
        yield Flag(kind="size", text=text)
    if unsure := [name for name, value in uncertainty(record).items() if value > UNCERTAIN]:
        yield Flag(kind="uncertain", text=f"High uncertainty: {', '.join(unsure)}.")


def _curve_flags(record: Record) -> Iterator[Flag]:
    if record.ends is None:
        return
    volumes = np.array([phase[LEFT_VENTRICLE].ml for phase in record.phases])
    jumps = np.abs(volumes - (np.roll(volumes, 1) + np.roll(volumes, -1)) / 2)
    if len(volumes) >= 8 and jumps.max() > CURVE_JUMP * volumes.max():
        yield Flag(kind="curve", text=f"The left ventricle's volume jumps at phase {jumps.argmax() + 1}.")
    if volumes[record.ends[1]] > 0.95 * volumes[record.ends[0]]:
        yield Flag(
            kind="curve", text="The left ventricle hardly contracts: the frames may not span a heartbeat."
        )
    if MYOCARDIUM in record.phases[0]:
        relaxed, contracted = (record.phases[phase][MYOCARDIUM].ml for phase in record.ends)
        if abs(relaxed - contracted) > WALL_CHANGE * max(relaxed, contracted):
            text = f"The myocardium changes from {relaxed:.0f} to {contracted:.0f} mL as it contracts."
            yield Flag(kind="curve", text=text)
