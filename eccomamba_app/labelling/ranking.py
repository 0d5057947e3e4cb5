"""Which unlabelled case would teach the model most.

Structures take turns to pick their most doubtful case. Noise that fades as labels accumulate, after
ClaSP PE (arXiv:2601.13677), and a bonus for unfamiliar scans keep the picks from being all alike.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel

from eccomamba_app.image.volume import Volume

if TYPE_CHECKING:
    from eccomamba_app.inference.segmenter import Segmenter

NOISE = 0.25  # on the logarithm of uncertainty, with no labels yet
NOISE_HALVED_AT = 8  # labelled cases
NOVELTY = 0.5  # the power of the distance to the nearest case that is labelled or ranked higher


class CaseScore(BaseModel):
    version: str
    uncertainty: dict[str, float]
    doubtful_slices: list[int]
    features: list[float]  # what the scan and its structures look like


@dataclass(frozen=True)
class Ranked:
    id: str
    reason: str


def score(segmenter: "Segmenter", image: Volume) -> CaseScore:
    result = segmenter.segment(image)
    stride = max(1, round((image.voxels.size / 3e5) ** 0.5))
    labels, voxels = (each.voxels[::stride, ::stride] for each in (result.labels, image))
    grey = voxels.reshape(labels.size, -1).mean(axis=1)
    grey = (grey - grey.mean()) / (grey.std() + 1e-6)
    classes = len(segmenter.card.labels) + 1
    counts = np.bincount(labels.ravel(), minlength=classes)[1:]
    brightness = np.bincount(labels.ravel(), grey, classes)[1:] / np.maximum(counts, 1)
    sizes = np.log1p(counts * stride**2 * image.grid.voxel_mm3 / 1000)
    return CaseScore(
        version=result.version,
        uncertainty=result.uncertainty,
        doubtful_slices=result.doubtful_slices,
        features=[*sizes, *brightness, np.median(grey), np.log(image.grid.spacing.max())],
    )


def rank(candidates: Mapping[str, CaseScore], labelled: Sequence[CaseScore], seed: int = 0) -> list[Ranked]:
    """Every candidate, the most useful first. All scores must come from versions of one model."""
    ids = sorted(candidates)
    if not ids:
        return []
    scores = [candidates[case] for case in ids]
    structures = list(scores[0].uncertainty)
    doubt = np.array([[each.uncertainty[name] for name in structures] for each in scores])
    features = np.array([each.features for each in (*scores, *labelled)])
    features = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6)
    nearest = np.full(len(ids), np.inf)

    def take_note_of(index: int) -> None:
        distances = np.sqrt(((features[: len(ids)] - features[index]) ** 2).mean(axis=1))
        np.minimum(nearest, distances, out=nearest)

    for index in range(len(ids), len(features)):
        take_note_of(index)
    noise = np.random.default_rng(seed).gumbel(size=doubt.shape)
    merit = np.log(doubt + 0.01) + noise * NOISE / (1 + len(labelled) / NOISE_HALVED_AT)
    turns = np.argsort(-doubt.mean(axis=0), kind="stable")
    ranked = []
    for place in range(len(ids)):
        structure = turns[(len(labelled) + place) % len(turns)]
        index = int((merit[:, structure] + NOVELTY * np.log(nearest.clip(0.01, 2))).argmax())
        unfamiliar = bool(labelled) and nearest[index] > 1
        ranked.append(Ranked(ids[index], _reason(scores[index], structures[structure], unfamiliar)))
        merit[index] = -np.inf
        take_note_of(index)
    return ranked


def _reason(case: CaseScore, structure: str, unfamiliar: bool) -> str:
    parts = [f"{structure}: uncertainty {case.uncertainty[structure]:.0%}"]
    if unfamiliar:
        parts.append("unlike the labelled cases")
    if case.doubtful_slices:
        parts.append("check slices " + ", ".join(map(str, case.doubtful_slices[:3])))
    return "; ".join(parts)
