"""Model cards, the versions of each model, and which of them is served."""

from eccomamba_app.registry.versions import CARD, WEIGHTS, ModelVersion, Registry, read_model_folder

__all__ = ["CARD", "WEIGHTS", "ModelVersion", "Registry", "read_model_folder"]
