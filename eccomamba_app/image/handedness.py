"""Current Slicer reverses the slices of a scan whose axes are left-handed as it loads it; older ones do not.

Clicks are bare indices, so the two cannot be told apart. Next Sample therefore hands out such a scan
already reversed, which every Slicer leaves alone, and that user's requests are translated.
"""

from dataclasses import replace

import numpy as np

from eccomamba_app.image.orientation import slice_axis
from eccomamba_app.image.volume import Grid, Volume
from eccomamba_app.registry.card import Card


def is_left_handed(grid: Grid) -> bool:
    return bool(np.linalg.det(grid.affine[:3, :3]) < 0)


def reversed_grid(grid: Grid) -> Grid:
    reversal = np.diag([1.0, 1, -1, 1])
    reversal[2, 3] = grid.shape[2] - 1
    return Grid(grid.shape, grid.affine @ reversal)


def reversed_volume(volume: Volume) -> Volume:
    """The same voxels in the same places, with k counted from the other end."""
    voxels = np.asfortranarray(volume.voxels[:, :, ::-1])
    return replace(volume, voxels=voxels, grid=reversed_grid(volume.grid), nifti_header=None)


def reversed_slices(slices: list[int], grid: Grid, card: Card) -> list[int]:
    """The numbers that a model's slices have in the reversed scan."""
    along_k = slice_axis(grid, card.preprocessing.plane) == 2
    return [grid.shape[2] - 1 - index for index in slices] if along_k else slices
