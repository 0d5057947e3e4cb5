"""Preprocessed training slices, kept on disk so that memory does not grow with the data."""

import mmap
import tempfile
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional as F

from eccomamba_app.card import Card
from eccomamba_app.datasets import Labelled
from eccomamba_app.slicing import Slicer
from eccomamba_app.storage import home
from eccomamba_app.suitability import check_suitable
from eccomamba_app.volume import Grid

PICTURE_SPAN_MM = 400.0  # of a CT or MR slice saved without its pixel size
FINE = 2  # labels are kept this much finer than the image, so that warping does not fray them


@dataclass(frozen=True, slots=True)
class Entry:
    offset: int
    shape: tuple[int, ...]  # channels, height, width
    known: frozenset[int]
    weight: float


class SliceStore:
    """Images as `Slicer.inputs` gives them. The label `unsure` is background or an unlabelled structure."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.unsure = len(card.labels) + 1
        self.entries: list[Entry] = []
        # Nameless, so that not even a kill leaves patient data behind; not in /tmp, which may be memory.
        home().mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=home())  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def add_case(self, labelled: Labelled) -> None:
        image = labelled.image
        if not labelled.picture:
            check_suitable(image, self.card)
        elif self.card.preprocessing.spacing_mm:
            step = PICTURE_SPAN_MM / max(image.grid.shape)
            image = replace(image, grid=Grid(image.grid.shape, np.diag([-step, -step, 100, 1])))
        slicer = Slicer(image, self.card.preprocessing)
        slices, stack = slicer.slabs, slicer.stack(labelled.labels.voxels)
        filled = np.array([stack[index].any() for index in slices])
        # Empty slices get at most a third of a case, and a long case counts by the root of its length.
        weights = np.where(filled, 1, min(1, max(filled.sum(), 1) / 2 / max((~filled).sum(), 1)))
        weights = weights / np.sqrt(max(filled.sum(), 1))
        for index, weight in zip(slices, weights, strict=True):
            labels = _resampled(stack[index], slicer.shape)
            if len(labelled.known) < len(self.card.labels):
                labels[labels == 0] = self.unsure
            self.add(slicer.inputs([index])[0], labels, labelled.known, float(weight))

    def add(
        self, image: torch.Tensor, labels: torch.Tensor, known: frozenset[int], weight: float = 1
    ) -> None:
        self.entries.append(Entry(self._file.seek(0, 2), tuple(image.shape), known, weight))
        self._file.write(image.half().numpy().tobytes() + labels.numpy().tobytes())
        self._file.flush()

    def read(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        entry = self.entries[index]
        channels, height, width = entry.shape
        middle = entry.offset + 2 * channels * height * width
        # Forked workers share the file's position, so they must not seek.
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as stored:
            image = bytearray(stored[entry.offset : middle])
            labels = bytearray(stored[middle : middle + FINE**2 * height * width])
        return (
            torch.frombuffer(image, dtype=torch.float16).view(entry.shape).float(),
            torch.frombuffer(labels, dtype=torch.uint8).view(FINE * height, FINE * width),
        )

    def relabel(self, index: int, labels: torch.Tensor) -> None:
        entry = self.entries[index]
        self._file.seek(entry.offset + 2 * int(np.prod(entry.shape)))
        self._file.write(labels.numpy().tobytes())
        self._file.flush()


def _resampled(labels: np.ndarray, shape: tuple[int, int]) -> torch.Tensor:
    plane = torch.from_numpy(labels.copy())
    size = (FINE * shape[0], FINE * shape[1])
    present = torch.from_numpy(np.flatnonzero(np.bincount(labels.ravel())).astype(np.uint8))
    if len(present) == 1 or size[0] < 1.2 * len(plane):
        return F.interpolate(plane[None, None], size, mode="nearest-exact")[0, 0]
    shares = F.interpolate(
        (plane[..., None] == present).float()[None].permute(0, 3, 1, 2), size, mode="bilinear"
    )
    return present[shares[0].permute(1, 2, 0).argmax(dim=2)]
