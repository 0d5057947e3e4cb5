"""What a datastore needs from a place where scans are kept, and what it tells that place."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from eccomamba_app.image.volume import Volume
from eccomamba_app.registry.card import Card

Tag = Literal["final", "original"]  # MONAI Label's words for a submitted label and a pre-label


@dataclass(frozen=True)
class Entry:
    """A case as its source lists it, without reading voxels."""

    id: str
    stamp: str  # changes whenever the voxels may have
    patient: str | None = None  # None: the id tells
    title: str = ""  # what Slicer calls the volume, if not the id
    modality: str | None = None


@dataclass(frozen=True)
class PreLabel:
    """A mask to start from. It never counts as ground truth."""

    labels: Volume
    names: dict[int, str]  # voxel value -> structure; empty if the file does not say
    origin: str


class LabelVersion(BaseModel):
    model_config = ConfigDict(frozen=True)

    uid: str = Field(default_factory=lambda: secrets.token_hex(16))
    case: str
    content: str  # the hash of the voxels that it was drawn on
    tag: Tag = "final"
    number: int = 0  # counts a case's submissions from 1
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    sender: str
    model: str
    names: tuple[str, ...]  # of the voxel values 1, 2, 3, ...
    labelled: tuple[str, ...]
    absent: tuple[str, ...] = ()
    began_from: str | None = None  # the model version whose proposal was corrected
    changed: float | None = None  # 1 - Dice between that proposal and this label
    restored_from: int | None = None
    unsuitable: str | None = None  # why the model cannot be trained on this scan
    suffix: Literal[".nii.gz", ".nrrd"] = ".nii.gz"
    sha256: str = ""  # of the label file

    @property
    def unlabelled(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name not in (*self.labelled, *self.absent))


class Source(ABC):
    remote = False  # whether reading a case is a download

    @abstractmethod
    def list(self) -> Sequence[Entry]:
        """Asked on every request, so a slow source answers from memory."""

    @abstractmethod
    def read(self, entry: Entry) -> Volume: ...

    def find(self, case: str) -> Entry | None:
        return next((entry for entry in self.list() if entry.id == case), None)

    def prelabel(self, entry: Entry, image: Volume) -> PreLabel | None:
        return None

    def submitted(
        self, entry: Entry, image: Volume, labels: Volume, card: Card, version: LabelVersion
    ) -> str | None:
        """Pass on a label that is safe in the index, and say how. After an error it is tried again."""
        return None
