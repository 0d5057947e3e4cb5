"""A series' labels in the output folder's state."""

import hashlib
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import numpy as np

from eccomamba_app.image.masks import from_runs, to_runs
from eccomamba_app.image.volume import Grid, Volume


def pack(phases: Sequence[Volume]) -> tuple[bytes, str]:
    """The file's content, and a hash of the labels."""
    arrays = {"shape": np.array(phases[0].grid.shape), "affine": phases[0].grid.affine}
    for phase, labels in enumerate(phases):
        arrays[f"values{phase}"], arrays[f"lengths{phase}"] = to_runs(labels.voxels)
    packed = BytesIO()
    np.savez(packed, **arrays)  # type: ignore[arg-type]
    return packed.getvalue(), hashlib.sha256(
        b"".join(array.tobytes() for array in arrays.values())
    ).hexdigest()


def grid_of(packed: Path | BytesIO) -> Grid:
    with np.load(packed) as arrays:
        return Grid(tuple(arrays["shape"]), arrays["affine"])


def unpack(path: Path, phase: int) -> Volume:
    grid = grid_of(path)
    with np.load(path) as arrays:
        return Volume(from_runs(arrays[f"values{phase}"], arrays[f"lengths{phase}"], grid.shape), grid)
