"""Cut randomly placed, turned and warped crops from stored slices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from eccomamba_app.training.recipe import WARP
from eccomamba_app.training.store import FINE, SliceStore

KNOTS = 5  # of a warp, along each side


class Batch(NamedTuple):
    images: torch.Tensor  # (n, channels, side, side), from 0 to 1
    labels: torch.Tensor  # (n, side, side)
    unknown: torch.Tensor  # (n, classes): what the label `unsure` may be


class Sampler:
    def __init__(
        self, sources: Sequence[tuple[SliceStore, float]], side: int, seed: int, warp: float = WARP
    ) -> None:
        """`sources` pairs each store with its share of the crops."""
        self.stores = [store for store, _ in sources]
        self.card = self.stores[0].card
        self.side = side
        self.warp = warp
        self.random = np.random.default_rng(seed)
        self._shares = np.cumsum([share for _, share in sources])
        self._weights = [np.cumsum([entry.weight for entry in store.entries]) for store in self.stores]
        self._steps = np.arange(side, dtype=np.float32) - (side - 1) / 2
        # What each knot adds to each pixel along one axis.
        spread = F.interpolate(
            torch.eye(KNOTS)[None, None], (side, KNOTS), mode="bicubic", align_corners=True
        )
        self._spread = spread[0, 0].numpy()

    def batch(self, size: int) -> Batch:
        black, white = self.card.preprocessing.scale
        images, labels = [], []
        unknown = torch.ones(size, len(self.card.labels) + 1, dtype=torch.bool)
        for place in range(size):
            source = self._draw(self._shares)
            store, index = self.stores[source], self._draw(self._weights[source])
            image, label = store.read(index)
            unknown[place, list(store.entries[index].known)] = False
            grid = self._grid(self._centre(label.numpy(), store.unsure), image.shape[1:])
            image = (image - black) / (white - black)
            # Bilinear sampling alone would train on slices that are blurrier than those at inference.
            mode = "bicubic" if self.random.random() < 0.5 else "bilinear"
            images.append(F.grid_sample(image[None], grid, mode, align_corners=False))
            labels.append(F.grid_sample(label.float()[None, None], grid, "nearest", align_corners=False))
        return Batch(torch.cat(images), torch.cat(labels)[:, 0].long(), unknown)

    def _draw(self, cumulative: np.ndarray) -> int:
        return int(np.searchsorted(cumulative, self.random.random() * cumulative[-1]))

    def _centre(self, labels: np.ndarray, unsure: int) -> np.ndarray:
        """In (x, y) pixels from the slice's middle: mostly near a structure, small ones as often as large."""
        random, size = self.random, np.array(labels.shape[::-1]) / FINE
        room = np.maximum(size - self.side, 0) / 2 + self.side / 8
        coarse = labels[:: 2 * FINE, :: 2 * FINE]
        present = np.flatnonzero(np.bincount(coarse.ravel(), minlength=unsure)[1:unsure]) + 1
        if random.random() < 0.12:
            return random.uniform(-room, room)
        if not len(present):
            return random.uniform(-room, room) / 2
        rows, columns = np.nonzero(coarse == random.choice(present))
        pick = random.integers(len(rows))
        centre = 2 * np.array([columns[pick], rows[pick]]) - size / 2
        return np.clip(centre + random.uniform(-0.15, 0.15, 2) * self.side, -room, room)

    def _grid(self, centre: np.ndarray, shape: Sequence[int]) -> torch.Tensor:
        random, free = self.random, self.card.mirrorable
        angle = random.uniform(-math.pi, math.pi) if free else random.normal(0, math.radians(9))
        zoom = np.exp(random.triangular(-0.33, 0, 0.33) + random.normal(0, 0.05, 2))
        if free and random.random() < 0.5:
            zoom[0] *= -1
        turn = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        across, down = (zoom[:, None] * turn).astype(np.float32)[:, :, None, None]
        middle_row = across * self._steps + centre.astype(np.float32)[:, None, None]
        points = middle_row + down * self._steps[:, None]
        if random.random() < 0.5:
            knots = random.normal(0, random.uniform(1, self.warp), (2, KNOTS, KNOTS)).astype(np.float32)
            points += self._spread @ knots @ self._spread.T
        points *= 2 / np.array(shape[::-1], np.float32)[:, None, None]
        return torch.from_numpy(points).permute(1, 2, 0)[None]
