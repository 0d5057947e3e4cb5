"""Which way a volume is cut into slices, whatever order its voxels are stored in."""

import numpy as np

from eccomamba_app.image.volume import Grid
from eccomamba_app.registry.card import Preprocessing

# Slices run to the head, rows to the back and columns to the patient's left. The slight tilts
# break ties, so that every storage order of an oblique or coronal stack gives the same slices.
_SLICE_WAY = np.array([0.011, 0.023, 1.0])
_ROW_WAY = np.array([0.013, -1.0, -0.037])
_COLUMN_WAY = np.array([-1.0, -0.017, 0.007])


def slice_axis(grid: Grid, plane: str) -> int:
    """The index axis across which a model cuts."""
    axial = np.abs(_SLICE_WAY @ grid.directions)
    if plane == "axial":
        return int(axial.argmax())
    thick = grid.spacing > grid.spacing.max() / 1.2
    return min(map(int, np.flatnonzero(thick)), key=lambda axis: (grid.shape[axis], -axial[axis]))


def layout(grid: Grid, axis: int, preprocessing: Preprocessing) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The index axes that serve as slices, rows and columns, and which of the three run backwards."""
    ways = grid.directions.T
    columns, rows = sorted({0, 1, 2} - {axis}, key=lambda other: abs(ways[other] @ _ROW_WAY))
    backwards = {
        axis: ways[axis] @ _SLICE_WAY < 0,
        rows: (ways[rows] @ _ROW_WAY < 0) != preprocessing.flip_rows,
        columns: (ways[columns] @ _COLUMN_WAY < 0) != preprocessing.flip_columns,
    }
    order = (axis, columns, rows) if preprocessing.transpose else (axis, rows, columns)
    return order, tuple(place for place, source in enumerate(order) if backwards[source])
