"""Small volumes with no symmetry, so that any flip, swap or shift shows."""

import numpy as np
from scipy.spatial.transform import Rotation

from eccomamba_app.image.volume import Grid, Volume

SHAPE = (21, 17, 10)  # a slice has an odd number of pixels
AXIAL = np.diag([-1.0, -1.0, 1.0])
OBLIQUE = Rotation.from_euler("xyz", [25, -40, 70], degrees=True).as_matrix()


def grid(directions=AXIAL, spacing=(0.8, 1.25, 3.0), shape=SHAPE):
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = directions * spacing, (31.5, -12.25, 140)
    return Grid(shape, affine)


def scan(on=None, seed=0, low=-1000):
    on = on or grid()
    return Volume(np.random.default_rng(seed).integers(low, 1500, on.shape, np.int16), on)


def cine(phases=4, on=None):
    return [scan(on or grid(OBLIQUE, (1.4, 1.4, 8)), seed, low=0) for seed in range(phases)]


def labels_for(image, ids=(1, 3, 5)):
    """Three structures, the last with a hole, and none in the first slice."""
    voxels = np.zeros(image.grid.shape, np.uint8)
    voxels[1:4, 2:7, 1:4] = ids[0]
    voxels[15:, :3, 2:] = ids[1]
    voxels[6:14, 6:15, 3:8] = ids[2]
    voxels[8:11, 9:11, 4:7] = 0
    return image.with_voxels(voxels)


def assert_same_places(ours, theirs):
    """Both are (voxels, RAS affine), and may be stored in different axis orders and extents."""
    voxels, affine = ours
    indices = np.argwhere(theirs[0])
    to_ours = np.linalg.solve(affine, theirs[1])
    exact = indices @ to_ours[:3, :3].T + to_ours[:3, 3]
    nearest = np.rint(exact).astype(int)
    assert len(indices) == np.count_nonzero(voxels) > 0
    assert np.abs(exact - nearest).max() < 0.02 and nearest.min() >= 0
    np.testing.assert_array_equal(voxels[tuple(nearest.T)], theirs[0][tuple(indices.T)])


def itk_view(path):
    """(voxels, RAS affine) as Slicer has them."""
    import SimpleITK as sitk

    image = sitk.ReadImage(str(path))
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    return sitk.GetArrayFromImage(image).T, np.diag([-1, -1, 1, 1]) @ affine
