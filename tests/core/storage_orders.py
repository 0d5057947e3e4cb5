"""One volume in each of the 48 ways to store it."""

from itertools import permutations, product

import numpy as np

from eccomamba_app.image.volume import Grid, Volume

ORDERS = list(product(permutations(range(3)), product((False, True), repeat=3)))


def stored_as(volume, order):
    axes, flips = order
    voxels, affine = volume.voxels.transpose(axes), volume.grid.affine[:, [*axes, 3]].copy()
    for axis in np.flatnonzero(flips):
        voxels = np.flip(voxels, axis)
        affine[:, 3] += affine[:, axis] * (voxels.shape[axis] - 1)
        affine[:, axis] *= -1
    return Volume(np.asfortranarray(voxels), Grid(voxels.shape, affine))
