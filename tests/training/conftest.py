import json

import numpy as np
import pytest

from eccomamba_app import io
from eccomamba_app.image.volume import Grid, Volume


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Eight patients with a bright ball and a dim box."""
    folder, random = tmp_path_factory.mktemp("shapes"), np.random.default_rng(0)
    grid = Grid((48, 48, 3), np.diag([1, 1, 5, 1]))
    i, j, _ = np.indices(grid.shape)
    for patient in range(8):
        x, y = random.integers(10, 18, 2)
        labels = (np.hypot(i - x, j - y) < 8) + 2 * ((abs(i - x - 20) < 7) & (abs(j - y - 18) < 7))
        image = np.array([100, 900, 450])[labels] + random.normal(0, 15, grid.shape)
        io.write_volume(Volume(image.astype(np.int16), grid), folder / "images" / f"p{patient}.nii.gz")
        io.write_volume(Volume(labels.astype(np.uint8), grid), folder / "masks" / f"p{patient}.nii.gz")
    (folder / "dataset.json").write_text(json.dumps({"labels": {"1": "ball", "2": "box"}}))
    return folder
