"""Scans whose axes are left-handed, and their right-handed copies."""

from dataclasses import replace

import numpy as np

from eccomamba_app.image.volume import Grid, Volume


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
