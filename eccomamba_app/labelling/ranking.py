"""Which unlabelled case would teach the model most.

Structures take turns to pick their most doubtful case. Noise that fades as labels accumulate, after
ClaSP PE (arXiv:2601.13677), and a bonus for unfamiliar scans keep the picks from being all alike.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel

from eccomamba_app.image.volume import Volume

if TYPE_CHECKING:
    from eccomamba_app.inference.segmenter import Segmentation

NOISE = 0.25  # on the logarithm of uncertainty, with no labels yet
NOISE_HALVED_AT = 8  # labelled cases
REMEMBERED = 128  # labelled cases that a candidate is compared with
SPREAD_OUT = 100  # places that keep away from those before them; the queue is renewed long before their end
NOVELTY = 0.5  # the power of the distance to the nearest case that is labelled or ranked higher


class CaseScore(BaseModel):
    version: str
    uncertainty: dict[str, float]
    doubtful_slices: list[int]
    features: list[float]  # what the scan and its structures look like

    @cached_property
    def numbers(self) -> np.ndarray:
        return np.array([*self.uncertainty.values(), *self.features], np.float32)


@dataclass(frozen=True)
class Ranked:
    id: str
    score: CaseScore
    structure: str  # whose turn it was
    unfamiliar: bool

    @property
    def reason(self) -> str:
        parts = [f"{self.structure}: uncertainty {self.score.uncertainty[self.structure]:.0%}"]
        parts += ["unlike the labelled cases"] * self.unfamiliar
        if self.score.doubtful_slices:
            parts.append("check slices " + ", ".join(map(str, self.score.doubtful_slices[:3])))
        return "; ".join(parts)


def score(result: "Segmentation", image: Volume) -> CaseScore:
    stride = max(1, round((image.voxels.size / 3e5) ** 0.5))
    labels, voxels = (each.voxels[::stride, ::stride] for each in (result.labels, image))
    grey = voxels.reshape(labels.size, -1).mean(axis=1)
    grey = (grey - grey.mean()) / (grey.std() + 1e-6)
    classes = len(result.card.labels) + 1
    counts = np.bincount(labels.ravel(), minlength=classes)[1:]
    brightness = np.bincount(labels.ravel(), grey, classes)[1:] / np.maximum(counts, 1)
    sizes = np.log1p(counts * stride**2 * image.grid.voxel_mm3 / 1000)
    return CaseScore(
        version=result.version,
        uncertainty=result.uncertainty,
        doubtful_slices=result.doubtful_slices,
        features=[*sizes, *brightness, np.median(grey), np.log(image.grid.spacing.max())],
    )


def rank(
    candidates: Mapping[str, CaseScore], labelled: Sequence[CaseScore], seed: int = 0
) -> Iterator[Ranked]:
    """Every candidate, the most useful first. All scores must have the same structures."""
    if not (ids := sorted(candidates)):
        return
    structures = list(candidates[ids[0]].uncertainty)
    numbers = np.array(
        [each.numbers for each in (*map(candidates.__getitem__, ids), *labelled[-REMEMBERED:])]
    )
    doubt, features = numbers[: len(ids), : len(structures)], numbers[:, len(structures) :]
    features = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6) / features.shape[1] ** 0.5
    columns = np.ascontiguousarray(features[: len(ids)].T)

    def distance_to(other: np.ndarray) -> np.ndarray:
        apart = columns - other[:, None]  # a matrix product would wake every thread of BLAS
        return np.sqrt(np.einsum("fn,fn->n", apart, apart))

    nearest = reduce(
        np.minimum, map(distance_to, features[len(ids) :]), np.full(len(ids), np.inf, np.float32)
    )
    noise = np.random.default_rng(seed).gumbel(size=doubt.shape)
    merit = np.log(doubt + 0.01) + noise * NOISE / (1 + len(labelled) / NOISE_HALVED_AT)
    turns = np.argsort(-doubt.mean(axis=0), kind="stable")

    def ranked(index: int, structure: int) -> Ranked:
        return Ranked(
            ids[index], candidates[ids[index]], structures[structure], bool(labelled and nearest[index] > 1)
        )

    for place in range(min(len(ids), SPREAD_OUT)):
        structure = turns[(len(labelled) + place) % len(turns)]
        index = int((merit[:, structure] + NOVELTY * np.log(nearest.clip(0.01, 2))).argmax())
        yield ranked(index, structure)
        merit[index] = -np.inf
        nearest = np.minimum(nearest, distance_to(features[index]))
    for index in np.argsort(-merit.max(axis=1) - NOVELTY * np.log(nearest.clip(0.01, 2)))[:-SPREAD_OUT]:
        yield ranked(index, merit[index].argmax())
