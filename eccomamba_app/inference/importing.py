"""Bring in a model from elsewhere: an exported folder, or a checkpoint of the paper's authors."""

from pathlib import Path

from safetensors import SafetensorError

from eccomamba_app.errors import ModelError
from eccomamba_app.inference.segmenter import load_network, network_of, weights_of
from eccomamba_app.network import EccoMamba
from eccomamba_app.registry import CARD, WEIGHTS, ModelVersion, Registry, read_model_folder
from eccomamba_app.registry.architecture import Architecture
from eccomamba_app.registry.card import Card, Label, Preprocessing

_TASKS = {4: "acdc", 9: "synapse", 1: "isic"}  # by the number of classes
_SHIPPED_TWINS = {"acdc": "cardiac", "synapse": "abdomen"}  # the same structures under the same ids
_RESIZED = {"size": 224, "interpolation": "cubic", "scale": (0, 1), "channels": "repeated"}
_PREPROCESSING: dict[str, dict[str, object]] = {
    "acdc": {"plane": "acquired", "intensity": "range", **_RESIZED},
    "synapse": {"plane": "axial", "intensity": "window", "limits": (-125, 275), **_RESIZED},
    "isic": {"plane": "acquired", "intensity": "range", "size": 256, "scale": (0, 255), "channels": "rgb"},
}


def import_model(source: Path, name: str | None = None, task: str | None = None) -> ModelVersion:
    """Store it as a version, which is served only if its name is new."""
    registry = Registry()
    if source.name in (CARD, WEIGHTS):
        source = source.absolute().parent
    if source.is_dir():
        exported = read_model_folder(source)
        card, network = exported.card, _exported_network(exported)
    else:
        network = load_network(source)
        card = _authors_card(network.architecture, task)
    card = card.model_copy(update={"name": name or card.name})
    stored = registry.add(card, weights_of(network), f"Imported from {source.name}.")
    if card.name not in registry.names():
        registry.promote(card.name, stored.version)
    return stored


def _exported_network(exported: ModelVersion) -> EccoMamba:
    try:
        return network_of(exported)
    except (ModelError, RuntimeError, SafetensorError) as error:
        raise ModelError(
            f"{exported.folder / WEIGHTS} is missing, or does not fit its card's checksum and network. "
            "Export or copy the model again."
        ) from error


def _authors_card(architecture: Architecture, task: str | None) -> Card:
    fitting = _TASKS.get(architecture.classes)
    if fitting is None or task not in (None, fitting):
        raise ModelError(
            f"The checkpoint has {architecture.classes} classes, but the authors' have 4 (acdc), "
            "9 (synapse) or 1 (isic), so its structures cannot be named. Check the file and --task, or use "
            "it from Python with load_network."
        )
    twin = Registry().versions(_SHIPPED_TWINS[fitting])[0].card if fitting in _SHIPPED_TWINS else None
    return Card(
        name=f"authors-{fitting}",
        description=f"The EccoMamba authors' {fitting.upper()} checkpoint.",
        modality=twin.modality if twin else "photo",
        anatomy=twin.anatomy if twin else None,
        network=architecture,
        labels=twin.labels if twin else (Label(id=1, name="lesion", color=(60, 200, 120)),),
        preprocessing=Preprocessing.model_validate(_PREPROCESSING[fitting]),
        training="Xu et al., EccoMamba, AAAI 2026.",
        licence="As the authors' download states.",
        limits=(
            "The authors' in-plane orientation and scaling of MR are unconfirmed: set them in this card.",
        ),
    )
