"""A CT data set without organs: drawn legs, necks and heads, which the labelled scans do not reach."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from eccomamba_app import io
from eccomamba_app.image.volume import Grid, Volume

SIDE, PIXEL_MM = 192, 2.0


def drawn_slice(part: str, random: np.random.Generator) -> np.ndarray:
    places = (np.indices((SIDE, SIDE)) - SIDE / 2) * PIXEL_MM
    places += 120 * gaussian_filter(random.normal(size=places.shape), (0, 10, 10))
    hu = np.full((SIDE, SIDE), -1000.0)

    def paint(centre: np.ndarray, radii: np.ndarray | float, value: float | np.ndarray) -> None:
        inside = (((places.T - centre) / radii) ** 2).sum(axis=2).T < 1
        hu[inside] = np.broadcast_to(value, hu.shape)[inside]

    septa = np.abs(gaussian_filter(random.normal(size=hu.shape), random.uniform(4, 9))) < 0.003
    muscle = np.where(septa, -60, random.uniform(40, 70))
    if part == "head":
        radii, centre = random.uniform(0.6, 1.05) * np.array([78, 98]), random.normal(0, 10, 2)
        paint(centre, radii + 5, -20)
        paint(centre, radii, 1000)
        paint(centre, radii - random.uniform(4, 10), np.where(septa, 8, random.uniform(28, 45)))
    else:
        radii = random.uniform(50, 92) * random.uniform(0.9, 1.1, 2)
        for side in (-1, 1) if part == "legs" else (0,):
            centre = np.array([side * (radii[0] + random.uniform(0, 15)), random.normal(0, 8)])
            paint(centre, radii, -105)
            paint(centre, radii - random.uniform(4, 22), muscle)
            for _ in range(4):  # vessels
                paint(
                    centre + random.normal(0, 0.3, 2) * radii, random.uniform(2, 6), random.uniform(50, 280)
                )
            bone, size = centre + random.normal(0, 8, 2), random.uniform(12, 24)
            paint(bone, size, 900)
            paint(bone, size * random.uniform(0.5, 0.85), random.uniform(-50, 250))
            if part == "neck":
                paint(bone + np.array([0, 35]), random.uniform(7, 13), -1000)
    return gaussian_filter(hu + random.normal(0, random.uniform(8, 30), hu.shape), 0.6)


def write(folder: Path, organs: Sequence[str]) -> None:
    random = np.random.default_rng(0)
    for part in ("legs", "neck", "head"):
        voxels = np.stack([drawn_slice(part, random) for _ in range(12)], axis=2).astype(np.int16)
        image = Volume(voxels, Grid(voxels.shape, np.diag([PIXEL_MM, PIXEL_MM, 50, 1])))
        io.write_volume(image, folder / "images" / f"{part}.nii.gz")
        io.write_volume(
            image.with_voxels(np.zeros_like(voxels, np.uint8)), folder / "masks" / f"{part}.nii.gz"
        )
    (folder / "dataset.json").write_text(json.dumps({"labels": dict(enumerate(organs, start=1))}))
