"""Give CT pictures that were clipped to [0, 255] HU their fat and air back.

In such a picture everything below water is one grey, so a network trained on it learns a second kind of scan.
A small network learns from whole CTs what the clipping hides.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from io import BytesIO

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from eccomamba_app.architecture import PRESETS
from eccomamba_app.card import Card
from eccomamba_app.datasets import Case, load_case
from eccomamba_app.devices import has_bfloat16
from eccomamba_app.network import EccoMamba
from eccomamba_app.training.optimizer import optimizers, set_learning_rate
from eccomamba_app.training.sampling import Sampler
from eccomamba_app.training.store import SliceStore

CLIP = 0, 255
TRUSTED = 15, 45  # darker greys may be the ringing of JPEG, brighter ones are tissue
LOW, HIGH = -200, 300  # the window of the result


def learn(
    cases: Sequence[Case], card: Card, device: torch.device, steps: int = 1500
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from a clipped slice to a whole one, both (row, column) in HU."""
    view = card.preprocessing.model_copy(update={"limits": (LOW, HIGH)})
    torch.manual_seed(0)
    network = EccoMamba(PRESETS["compact"].changed(classes=1, deep_supervision=False)).to(device)
    solvers = optimizers(network, "muon", 4e-3, 0.05)

    def guess(hu: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
            return 100 * network((hu + 8).sqrt() / 8 - 1).float() - 100

    with closing(SliceStore(card.model_copy(update={"preprocessing": view}))) as store:
        for case in cases:
            if (labelled := load_case(case, card)).image.voxels.min() <= LOW:
                store.add_case(labelled)
        sampler = Sampler([(store, 1)], 160, seed=0)
        for step in range(steps):
            hu = sampler.batch(6).images.clamp(0, 1) * (HIGH - LOW) + LOW
            clipped = torch.stack([_as_picture(crop, sampler.random) for crop in hu]).to(device)
            errors = (guess(clipped) - hu.to(device)).abs() * (clipped < TRUSTED[1])
            (errors.mean() / 100).backward()
            set_learning_rate(solvers, 4e-3 * min((step + 1) / 30, 1 - step / steps))
            for solver in solvers:
                solver.step()
                solver.zero_grad()
    network.eval()

    @torch.no_grad()
    def unclip(clipped: np.ndarray) -> np.ndarray:
        hu = torch.as_tensor(clipped, dtype=torch.float32, device=device)[None, None]
        hidden = guess(hu)
        hidden += (hidden > -150) * 7 * torch.randn_like(hu)  # the guess is smoother than any scan
        trust = ((hu - TRUSTED[0]) / (TRUSTED[1] - TRUSTED[0])).clamp(0, 1)
        return hidden.lerp(hu, trust)[0, 0].cpu().numpy()

    return unclip


def _as_picture(hu: Tensor, random: np.random.Generator) -> Tensor:
    """As the pictures seem to have been made: clipped at twice the size, shrunk, and saved as JPEG."""
    fine = F.interpolate(hu[None], scale_factor=2, mode="bilinear")
    fine += (fine > -150) * random.uniform(3, 30) * torch.randn_like(fine)
    fine = fine.clamp(*CLIP)
    small = F.avg_pool2d(fine, 2) if random.random() < 0.5 else fine[..., ::2, ::2]
    file = BytesIO()
    Image.fromarray(small[0, 0].byte().numpy()).save(file, "JPEG", quality=int(random.integers(70, 98)))
    return torch.from_numpy(np.array(Image.open(file), np.float32))[None]
