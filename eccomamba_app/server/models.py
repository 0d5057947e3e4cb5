"""The served models. Each request asks the registry, so a promotion takes effect with no restart."""

import threading
from collections.abc import Sequence
from typing import Literal

import numpy as np

from eccomamba_app.corrections import Session
from eccomamba_app.devices import choose_device
from eccomamba_app.errors import InputError, ModelError, NotFoundError, UnsuitableScanError
from eccomamba_app.image.volume import Grid, Volume
from eccomamba_app.inference.segmenter import Segmentation, Segmenter
from eccomamba_app.inference.suitability import check_suitable
from eccomamba_app.registry import ModelVersion, Registry
from eccomamba_app.registry.card import Card

AUTO = "Auto"  # no model's name has a capital
KINDS = {"segment": "", "slice": "_slice", "clicks": "_clicks", "refine": "_refine"}

# A segmenter runs one call at a time. With one for each use, a click never waits for a whole volume.
Use = Literal["volumes", "corrections", "background"]


class Models:
    def __init__(self, names: Sequence[str], device: str | None) -> None:
        self.registry = Registry()
        self.names = list(dict.fromkeys(names)) or self.registry.names()
        self.device = str(choose_device(device))
        if not self.cards():
            raise ModelError("There is no model to serve. Add one with `eccomamba train` or `models import`.")
        self.offered = {name + ending: (name, kind) for name in self.names for kind, ending in KINDS.items()}
        if len(self.offered) < len(KINDS) * len(self.names):
            raise ModelError(
                "One model is named like another's corrections. Choose between them with --model."
            )
        self._loaded: dict[tuple[str, Use], Segmenter] = {}
        self._loading = threading.Lock()

    def serving(self, name: str) -> ModelVersion:
        if name not in self.names:
            raise NotFoundError(f"There is no model '{name}' here. The models are: {', '.join(self.names)}.")
        return self.registry.serving(name)

    def card(self, name: str) -> Card:
        return self.serving(name).card

    def cards(self) -> list[Card]:
        return [self.card(name) for name in self.names]

    def structures(self) -> list[str]:
        return list(dict.fromkeys(label.name for card in self.cards() for label in card.labels))

    def segmenter(self, name: str, use: Use) -> Segmenter:
        version = self.serving(name).version
        with self._loading:
            if (name, use) not in self._loaded or self._loaded[name, use].version != version:
                self._loaded[name, use] = Segmenter.load(name, self.device, version)
            return self._loaded[name, use]

    def segment(self, name: str, image: Volume, use: Use = "volumes") -> Segmentation:
        self.check(name, image)
        return self.segmenter(name, use).segment(image)

    def check(self, name: str, image: Volume) -> None:
        """Refuse a scan of another kind, and name the model that would take it."""
        if problem := self.problem(name, image):
            others = [other for other in self.names if other != name and not self.problem(other, image)]
            raise UnsuitableScanError(problem + (f" '{others[0]}' fits this scan." if others else ""))

    def problem(self, name: str, image: Volume) -> str | None:
        try:
            check_suitable(image, self.card(name))
        except InputError as error:
            return str(error)
        return None

    def fitting(self, image: Volume) -> str:
        problems = []
        for name in self.names:
            if not (problem := self.problem(name, image)):
                return name
            problems.append(problem)
        raise UnsuitableScanError(" ".join(["No model here fits this scan.", *dict.fromkeys(problems)]))

    def owner(self, structure: str) -> str | None:
        return next((card.name for card in self.cards() if card.find_label(structure)), None)

    def warm_up(self, name: str) -> None:
        """Load the weights and compile the kernels on a made-up scan, before a user has to wait for it."""
        card = self.card(name)
        shape = (48, 48, 1 if card.modality == "photo" else 3)
        ramp = np.linspace(-200 if card.modality == "CT" else 0, 200, int(np.prod(shape)))
        voxels = ramp.astype(np.int16).reshape(shape, order="F")
        if card.preprocessing.channels == "rgb":
            voxels = np.stack([voxels.astype(np.uint8)] * 3, axis=-1)
        image = Volume(voxels, Grid(shape, np.diag([2.0, 2.0, 5.0, 1.0])), modality=card.modality)
        mask = self.segment(name, image).labels.voxels
        Session(self.segmenter(name, "corrections"), image, mask).clicks({1: [(24, 24, 0)]})
