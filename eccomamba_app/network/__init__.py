"""The network, built from an `Architecture`."""

from eccomamba_app.network.boundary import boundary_loss
from eccomamba_app.network.inference import for_inference
from eccomamba_app.network.unet import EccoMamba, Outputs
from eccomamba_app.registry.architecture import PRESETS

__all__ = ["PRESETS", "EccoMamba", "Outputs", "boundary_loss", "for_inference"]
