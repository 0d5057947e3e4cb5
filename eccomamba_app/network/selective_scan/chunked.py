"""The scan in plain PyTorch for devices without a kernel of their own, such as CUDA without Triton.

The sequence is cut into chunks that run side by side, so that it takes about 3 * sqrt(H * W) rounds of
operators where the reference takes H * W.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from eccomamba_app.network.selective_scan.inputs import Inputs
from eccomamba_app.network.selective_scan.reference import finish, recur, terms


def scan(x: Inputs) -> Tensor:
    batch, height, width, _ = x.u.shape
    length = height * width
    steps = math.isqrt(length)
    chunks = math.ceil(length / steps)
    padding = 0, 0, 0, 0, 0, chunks * steps - length
    pieces = [F.pad(term, padding).unflatten(1, (chunks, steps)).flatten(0, 1) for term in terms(x)]

    # What each chunk adds to the state, and how much of the state survives it, give the chunks' starts.
    _, added = recur(x.A.new_zeros(batch * chunks, *x.A.shape), x.A, *pieces)
    surviving = torch.exp(pieces[0].sum(1)[..., None] * x.A)
    starts = [added.new_zeros(batch, *x.A.shape)]
    for share, gain in zip(
        *(v.unflatten(0, (batch, chunks)).unbind(1) for v in (surviving, added)), strict=True
    ):
        starts.append(share * starts[-1] + gain)

    outputs, _ = recur(torch.stack(starts[:-1], 1).flatten(0, 1), x.A, *pieces)
    return finish(x, outputs.unflatten(0, (batch, chunks)).flatten(1, 2)[:, :length])
