"""Small scans, cut from the samples."""

import runpy
from functools import cache

import numpy as np

from eccomamba_app import io
from eccomamba_app.image.volume import Grid, Volume
from eccomamba_app.storage import shipped

HEART = ("right ventricle", "myocardium", "left ventricle")
_BOX = np.s_[16:128, 44:148, :6]


@cache
def _phantom():
    phantom = runpy.run_path(str(shipped("sample-data") / "cardiac_phantom.py"))
    voxels, labels = phantom["frame"](0.0, 0)
    return voxels[_BOX].astype(np.int16), labels[_BOX], phantom["affine"]()


def heart(path, seed=0, left_handed=False):
    """Each seed gives other voxels, with the same anatomy."""
    voxels, _, affine = _phantom()
    if (np.linalg.det(affine) < 0) != left_handed:
        affine = affine @ np.diag([1, 1, -1, 1])
    noise = np.random.default_rng(seed).integers(0, 3, voxels.shape, np.int16)
    io.write_volume(Volume(voxels + noise, Grid(voxels.shape, affine)), path)
    return path


def heart_labels():
    return _phantom()[1].astype(np.uint8)


def heart_segments():
    return {name: heart_labels() == value for value, name in enumerate(HEART, start=1)}


def abdomen(path):
    image = io.read_volume(shipped("sample-data") / "example_ct.nii.gz")
    voxels = image.voxels[:, :, 88:100]
    io.write_volume(Volume(voxels, Grid(voxels.shape, image.grid.affine)), path)
    return path


def inside(mask, k):
    """The voxel of slice k that lies deepest in the mask."""
    from scipy.ndimage import distance_transform_edt

    depth = distance_transform_edt(mask[:, :, k])
    return (*map(int, np.unravel_index(depth.argmax(), depth.shape)), k)
