"""Compares a back end with the reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eccomamba_app.network.selective_scan import reference
from eccomamba_app.network.selective_scan.inputs import Inputs

Scan = Callable[[Inputs], Tensor]

TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}  # any other type: 1e-4


class Variant(NamedTuple):
    """What decides which compiled kernels a call runs."""

    states: int = 4
    dtype: torch.dtype = torch.float32
    gradients: bool = False


def example(
    batch: int,
    height: int,
    width: int,
    d: int,
    n: int,
    rank: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> Inputs:
    """Arguments as the network gives them, with long and short memories. The global generator is not used."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    u = noise(batch, height, width, d).to(dtype)
    delta, B, C = noise(batch, height, width, 4, (rank or d) + 2 * n).to(dtype).split([rank or d, n, n], -1)
    weight = noise(4, d, rank) / rank**0.5 if rank else None
    return Inputs(u, delta, -noise(4, d, n).exp(), B, C, noise(4, d), 2 * noise(4, d) - 3, weight)


def differences(scan: Scan, inputs: Inputs, gradients: bool) -> dict[str, float]:
    """For y and each gradient, the largest difference from the reference over the largest value."""
    exact: list[Any] = [x if x is None else x.float().cpu() for x in inputs]
    found, expected = _run(scan, inputs, gradients), _run(reference.scan, Inputs(*exact), gradients)
    return {
        name: float((found[name].float().cpu() - value).abs().max() / value.abs().max().clamp_min(1e-30))
        for name, value in expected.items()
    }


def compare(scan: Scan, inputs: Inputs, gradients: bool) -> None:
    """Raise ArithmeticError if the back end is further from the reference than its type explains."""
    for name, difference in differences(scan, inputs, gradients).items():
        if not difference < TOLERANCES.get(inputs.u.dtype, 1e-4):
            raise ArithmeticError(f"{name} differs from the reference by {difference:.2g} of its range")


def verify(scan: Scan, device: torch.device, variant: Variant) -> None:
    """The check at first use: an odd image that takes several chunks, the last of them short."""
    x = example(2, 5, 7, 48, variant.states, 3, variant.dtype, device)
    assert x.delta_weight is not None
    # A user's setting may round PyTorch's matrix products to TF32 or bfloat16, which is no fault of the
    # kernel. So the factors are rounded already, and their gradients are left out.
    x = x._replace(delta=x.delta.bfloat16().to(variant.dtype), delta_weight=x.delta_weight.bfloat16().float())
    if variant.gradients:
        delta = reference.full_rank(x.delta, x.delta_weight).to(variant.dtype)  # autocast may change its type
        x = x._replace(delta=delta, delta_weight=None)
    compare(scan, x, variant.gradients)


def _run(scan: Scan, inputs: Inputs, gradients: bool) -> dict[str, Tensor]:
    leaves = {
        name: x.detach().requires_grad_(gradients) for name, x in inputs._asdict().items() if x is not None
    }
    with torch.autocast(inputs.u.device.type, enabled=False), torch.set_grad_enabled(gradients):
        y = scan(Inputs(**leaves))
    results = {"y": y.detach()}
    if gradients:
        slopes = torch.autograd.grad(y, list(leaves.values()), inputs.u.detach().flip(-1))
        results |= {f"the gradient of {name}": slope for name, slope in zip(leaves, slopes, strict=True)}
    return results
