"""The operator's arguments, as every back end receives them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    u: Tensor
    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor
    delta_bias: Tensor
    delta_weight: Tensor | None = None

    @property
    def need_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in self)

    def validate(self) -> None:
        """The kernels work on bare addresses, so nothing misshapen may reach them."""
        u, A, weight = self.u, self.A, self.delta_weight
        if u.ndim != 4 or A.ndim != 3:
            raise ValueError(f"u must be (b, H, W, d) and A (4, d, n); got {(*u.shape,)} and {(*A.shape,)}")
        if not u.is_floating_point():
            raise ValueError(f"u must be a floating-point tensor; got {u.dtype}")
        *image, d = u.shape
        n, rank = A.shape[2], d if weight is None else weight.shape[-1]
        selection = *image, 4, n
        shapes = (*image, d), (*image, 4, rank), (4, d, n), selection, selection, (4, d), (4, d), (4, d, rank)
        for name, x, shape in zip(self._fields, self, shapes, strict=True):
            if x is not None and (x.shape != shape or x.device != u.device or not x.numel()):
                raise ValueError(
                    f"{name} must be {shape}, not empty, and on {u.device}; got {(*x.shape,)} on {x.device}"
                )


def dense(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return x.to(dtype, memory_format=torch.contiguous_format).contiguous()


def rows(x: Tensor, dtype: torch.dtype, last: int = 1) -> Tensor:
    """Merge all but the `last` axes and make the final one dense. A slice of a projection is not copied."""
    x = x.to(dtype).flatten(0, -1 - last)
    return x if x.stride(-1) == 1 else x.contiguous()
