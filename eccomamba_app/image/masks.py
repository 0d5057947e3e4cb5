"""Operations on whole masks, a slice at a time. NumPy's own would widen every voxel to eight bytes."""

from collections.abc import Mapping

import numpy as np


def to_bytes(mask: np.ndarray) -> bytes:
    return mask.astype(np.uint8, copy=False).tobytes(order="F")


def from_bytes(raw: bytes, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(raw, np.uint8).reshape(shape, order="F")


def values_in(mask: np.ndarray) -> list[int]:
    """The values other than zero, in rising order."""
    found: set[int] = set()
    for k in range(mask.shape[2]):
        if top := int(mask[:, :, k].max()):
            raw = to_bytes(mask[:, :, k])
            found.update(value for value in range(1, top + 1) if value in found or value in raw)
    return sorted(found)


def renumbered(mask: np.ndarray, values: Mapping[int, int]) -> np.ndarray:
    """Zero stays zero, and values that are not listed become zero."""
    table = bytes([0, *(values.get(value, 0) for value in range(1, 256))])
    result = np.zeros(mask.shape, np.uint8, order="F")
    for k in range(mask.shape[2]):
        if mask[:, :, k].any():
            result[:, :, k] = from_bytes(to_bytes(mask[:, :, k]).translate(table), mask.shape[:2])
    return result


def difference(first: np.ndarray, second: np.ndarray) -> float:
    """1 - Dice over all structures together."""
    sizes = np.count_nonzero(first) + np.count_nonzero(second)
    shared = sum(np.count_nonzero((a == b) & (a > 0)) for a, b in zip(first.T, second.T, strict=True))
    return 1 - 2 * shared / sizes if sizes else 0.0
