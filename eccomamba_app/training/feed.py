"""An endless supply of augmented batches. One core cannot keep a GPU busy, so there workers make them."""

import os
import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from eccomamba_app.training.augment import augmented_batch
from eccomamba_app.training.recipe import WARP
from eccomamba_app.training.rehearsal import Rehearsal
from eccomamba_app.training.sampling import Batch, Sampler
from eccomamba_app.training.store import VolumeStore

MOST_WORKERS = 15


@dataclass
class Feed(IterableDataset[Batch]):
    """A batch's images are the network's inputs. Rehearsed crops come last, and have no labels."""

    sources: Sequence[tuple[VolumeStore, float]]
    size: int
    side: int
    seed: int
    rehearsal: Rehearsal | None = None
    warp: float = WARP

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        seed = hash((self.seed, worker.id if worker else 0)) % 2**32
        torch.manual_seed(seed)
        sampler, rehearsal = Sampler(self.sources, self.side, seed, self.warp), self.rehearsal
        remembered = rehearsal.sampler(self.side, seed + 1) if rehearsal else None
        while True:
            old = [rehearsal.inputs(remembered, self.size)] if rehearsal and remembered else []
            batch = augmented_batch(sampler, self.size - sum(map(len, old)))
            yield Batch(torch.cat([batch.images, *old]), batch.labels.byte(), batch.unknown)

    def batches(self, device: torch.device, workers: int | None = None) -> Generator[Batch, None, None]:
        """Close the result to stop the workers."""
        workers = _workers(device) if workers is None else workers
        # The stores' files have no names, so only a fork can read them.
        options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
        for batch in DataLoader(self, batch_size=None, pin_memory=device.type == "cuda", **options):  # type: ignore[arg-type]
            inputs, labels, unknown = (part.to(device, non_blocking=True) for part in batch)
            yield Batch(inputs, labels.long(), unknown)


def _workers(device: torch.device) -> int:
    if device.type != "cuda" or sys.platform != "linux":
        return 0
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(0, min(cores - 1, MOST_WORKERS))
