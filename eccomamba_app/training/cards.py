"""The card of a new model, drawn up from its training data."""

import numpy as np

from eccomamba_app import io
from eccomamba_app.datasets import Dataset
from eccomamba_app.errors import InputError
from eccomamba_app.image.orientation import slice_axis
from eccomamba_app.inference.suitability import looks_like_ct
from eccomamba_app.registry.architecture import Architecture
from eccomamba_app.registry.card import Card, Preprocessing, numbered_labels

WIDEST_SLICE = 256  # pixels; a coarser grid keeps a CPU run short


def new_card(name: str, dataset: Dataset, architecture: Architecture, base: Card | None = None) -> Card:
    """For the data set's own structures. A `base` model lends its preprocessing and what it knows of them."""
    labels = numbered_labels(dataset.label_names, [base] if base else [])
    if not labels:
        raise InputError(f"{dataset.folder} names no structures. List them in its dataset.json.")
    modality, preprocessing = (base.modality, base.preprocessing) if base else _survey(dataset)
    return Card.model_validate(
        {
            "name": name,
            "description": f"Segments {', '.join(label.name for label in labels)}.",
            "modality": modality,
            "network": architecture.changed(in_channels=preprocessing.channel_count, classes=len(labels) + 1),
            "labels": labels,
            "preprocessing": preprocessing,
            "licence": base.licence if base else "",
        }
    )


def _survey(dataset: Dataset) -> tuple[str, Preprocessing]:
    first = dataset.cases[0].image
    if io.is_picture(first):
        return "photo", Preprocessing(
            plane="acquired", size=256, intensity="window", limits=(0, 255), channels="rgb"
        )
    ct = looks_like_ct(io.read_volume(first))
    pixels = []
    for case in dataset.cases[:50]:
        grid = io.read_grid(case.image)
        within = np.arange(3) != slice_axis(grid, "axial" if ct else "acquired")
        pixels.append(
            max(grid.spacing[within].min(), (grid.spacing * grid.shape)[within].max() / WIDEST_SLICE)
        )
    spacing = round(float(np.median(pixels)), 2)
    if ct:
        return "CT", Preprocessing(plane="axial", spacing_mm=spacing, intensity="window", limits=(-200, 300))
    return "MR", Preprocessing(
        plane="acquired", spacing_mm=spacing, intensity="percentile", limits=(0.5, 99.5)
    )
