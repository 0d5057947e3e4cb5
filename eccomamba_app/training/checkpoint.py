"""What a broken-off run needs in order to go on."""

from collections.abc import Sequence
from pathlib import Path

import torch

from eccomamba_app.storage import replacing

Parts = Sequence[torch.nn.Module | torch.optim.Optimizer]


def save(path: Path, parts: Parts, step: int, seconds: float = 0) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save((step, seconds, [part.state_dict() for part in parts]), file)


def resume(path: Path | None, parts: Parts) -> tuple[int, float]:
    """Restore `parts` if there is a checkpoint, and give the steps and seconds that are done."""
    if path is None or not path.exists():
        return 0, 0.0
    step, seconds, states = torch.load(path, map_location="cpu", weights_only=True)
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    return step, seconds
