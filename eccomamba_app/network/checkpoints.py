"""Reads the checkpoints of EccoMamba's authors, without running any code that they hold."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eccomamba_app.errors import ModelError
from eccomamba_app.network.unet import EccoMamba
from eccomamba_app.network.vss import DIRECTIONS
from eccomamba_app.registry.architecture import PRESETS

_PREFIX = re.compile(r"^(module\.)?(EccoMamba\.|EccoNet\.)?")
# The finest SCO and each block's second norm are never run; the totals are left by a FLOP counter.
_UNUSED = re.compile(r"asc\.0\..*|layers(_up)?\.\d\.blocks\.\d\.norm2\..*|(.*\.)?total_(ops|params)")

# From our names to theirs. Every rule that matches is applied, in order.
_HAE = {
    "paper": {
        "hae.detail.0": "msc.conv1",
        "hae.detail.1": "msc.proj1",
        "hae.context.project": "msc.proj2",
        "hae.attention.channels": "ca.channels",
        "hae.attention.pixels": "sa.conv1",
    },
    "nov2025": {
        "hae.detail.0": "msc.dwconv_conv",
        "hae.detail.1": "msc.dwconv_proj",
        "hae.attended.0": "msc.attention_conv",
        "hae.attended.1": "msc.attention_proj",
        "hae.context.project": "msc.proj_maxpool",
        "hae.attention.channels": "msc.channel_attention.channels",
        "hae.attention.pixels": "msc.spatial_attention.conv1",
    },
}
_COMMON = {
    "levels.0.down.0": "patch_embed.proj",
    "levels.0.down.1": "patch_embed.norm",
    **{f"levels.{i}.down": f"layers.{i - 1}.downsample" for i in range(1, 4)},
    **{f"levels.{i}.encode": f"layers.{i}" for i in range(4)},
    **{f"levels.{i}.sco": f"asc.{i}" for i in range(4)},
    **{f"levels.{i}.up": f"layers_up.{3 - i}.upsample" for i in range(4)},
    **{f"levels.{i}.decode": f"layers_up.{3 - i}" for i in range(4)},
    "head.0": "final_up",
    "head.1": "final_conv",
    "downsample.project": "downsample.reduction",
    "upsample.project": "upsample.expand",
    "final_up.project": "final_up.expand",
    "channels.0": "fc1",
    "channels.2": "fc2",
    "hae.fuse.conv": "msc.conv_fuse",
    "hae.fuse.project": "msc.proj",
    **{f"blocks.{n}.norm": f"blocks.{n}.norm1" for n in range(2)},
    **{f"units.{n}": f"axial_shift_{n + 1}" for n in range(2)},
    **{f"vss{n}.norm": f"blocks.{n}.ln_1" for n in range(2)},
    **{f"vss{n}.mixer": f"blocks.{n}.self_attention" for n in range(2)},
    "self_attention.project_in": "self_attention.in_proj",
    "self_attention.project_out": "self_attention.out_proj",
    "self_attention.conv": "self_attention.conv2d",
    "self_attention.norm": "self_attention.out_norm",
    "select.weight": "x_proj_weight",
    "delta_weight": "dt_projs_weight",
    "delta_bias": "dt_projs_bias",
    "log_decay": "A_logs",
    "direct": "Ds",
    "project_in": "conv1",
    "norm_in": "norm1",
    "mixers.0": "conv2_1",
    "mixers.1": "conv2_2",
    "norm_out": "norm2",
    "project_out": "conv3",
    "mlp.0": "norm2",
    "mlp.1": "mlp.fc1",
    "mlp.3": "mlp.fc2",
}


def read_authors_checkpoint(path: Path | str) -> EccoMamba:
    """The `paper` network with a file's weights, in evaluation mode on the CPU."""
    theirs = _read_tensors(Path(path))
    head = theirs.get("final_conv.weight")
    if head is None or head.ndim != 4 or not 1 <= len(head) <= 256:
        raise ModelError(
            f"{path} has no usable final_conv.weight, so it is not a trained EccoMamba. Give one of the "
            "authors' segmentation checkpoints, not the VMamba weights that they start from."
        )
    layout = "nov2025" if any(".msc.proj_maxpool." in key for key in theirs) else "paper"
    network = EccoMamba(PRESETS["paper"].changed(classes=len(head), hae_kind=layout))

    advice = "Download the checkpoint again; only the authors' published network can be imported."
    for name, target in network.state_dict().items():
        key = _their_key(name, layout)
        tensor, shape = theirs.pop(key, None), _their_shape(key, tuple(target.shape))
        if tensor is None:
            raise ModelError(f"{path} lacks the tensor {key}. {advice}")
        if tensor.shape != shape:
            raise ModelError(f"In {path}, {key} has the shape {tuple(tensor.shape)}, not {shape}. {advice}")
        if tensor.layout != torch.strided or not tensor.is_floating_point() or not tensor.isfinite().all():
            raise ModelError(f"In {path}, {key} does not hold finite real numbers. {advice}")
        target.copy_(tensor.reshape_as(target))
    # Dropping, say, a third block would give wrong masks without a word.
    if unknown := [key for key in theirs if not _UNUSED.fullmatch(key)]:
        raise ModelError(f"{path} holds {unknown[0]}, which the published network does not have. {advice}")
    return network.eval()


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with torch.serialization.safe_globals(_numpy_numbers()):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise ModelError(f"Cannot read the checkpoint {path}: {error.strerror}.") from error
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is not a PyTorch file of plain tensors. Other pickled objects can run code, so it was "
            "not opened. Save only the network's state_dict() and import that."
        ) from error
    except Exception as error:  # torch raises many kinds for a damaged file
        raise ModelError(f"{path} is damaged or is not a PyTorch checkpoint. Download it again.") from error
    if isinstance(content, dict):
        content = content.get("model_state_dict", content)
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds a {type(content).__name__}. Give a file that holds a state dict.")
    return {_PREFIX.sub("", str(key)): value for key, value in content.items() if isinstance(value, Tensor)}


def _numpy_numbers() -> list[Any]:
    """Training scripts store their best loss beside the weights, as a NumPy number."""
    scalar = np.float64().__reduce__()[0]
    kinds: list[Any] = [np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType]
    return [np.dtype, *kinds, *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core"))]


def _their_key(name: str, layout: str) -> str:
    key = f".{name}."
    for ours, theirs in (_HAE[layout] | _COMMON).items():
        key = key.replace(f".{ours}.", f".{theirs}.")
    return key.strip(".")


def _their_shape(key: str, ours: tuple[int, ...]) -> tuple[int, ...]:
    if key.endswith(".x_proj_weight"):
        return DIRECTIONS, ours[0] // DIRECTIONS, ours[1]
    if key.endswith((".A_logs", ".Ds")):
        return ours[0] * ours[1], *ours[2:]
    if len(ours) == 2 and re.search(r"^asc\.|\.msc\.|\.ca\.|^final_conv\.", key):
        return *ours, 1, 1  # a 1x1 convolution
    return ours
