"""Fill in the structures that a label leaves out, where a network is sure of them."""

import numpy as np
import torch
from torch.nn import functional as F

from eccomamba_app.inference.segmenter import Segmenter
from eccomamba_app.training.store import WHITE, VolumeStore


def fill_unlabelled(store: VolumeStore, teacher: Segmenter) -> None:
    preprocessing = store.card.preprocessing
    black, white = preprocessing.scale
    for stored in store.volumes:
        if len(stored.known) == store.unsure - 1:
            continue
        image, labels = store.read(stored)
        for index, plane in enumerate(labels):
            seen = image.take(np.add(index, preprocessing.offsets(stored.step_mm)), axis=0, mode="clip")
            grey = torch.from_numpy(seen / WHITE).float().flatten(0, 1) * (white - black) + black
            chances = teacher.predict(grey.expand(1, preprocessing.channel_count, -1, -1).to(teacher.device))
            chances[:, list(stored.known)] = 0
            chances /= chances.sum(dim=1, keepdim=True) + 1e-6
            sureness, guess = F.interpolate(chances, plane.shape, mode="bilinear")[0].cpu().max(dim=0)
            guess[sureness < torch.where(guess == 0, 0.9, 0.7)] = store.unsure
            np.copyto(plane, guess.byte().numpy(), where=~np.isin(plane, list(stored.known)))
