"""The entry point for MONAI Label's own launcher. `eccomamba serve` needs none."""

from eccomamba_app.server.monai.app import EccoMambaApp

__all__ = ["EccoMambaApp"]
