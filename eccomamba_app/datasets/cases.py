"""Cases and the patients they belong to."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from eccomamba_app.errors import InputError
from eccomamba_app.registry.card import name_key

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)

_VARIANTS = re.compile(r"(?<=\d)(?:[_ ](?:[a-z]+|(?:frame|phase|slice|ses)[-_]?\d+))+$", re.IGNORECASE)
_SLICE_NUMBER = re.compile(r"(?<=\d)_\d+$")


@dataclass(frozen=True)
class Case:
    id: str
    patient: str
    image: Path
    label: Path
    names: dict[int, str]  # voxel value -> structure
    known: frozenset[str] | None = None  # what was labelled, present or absent; None: all of `names`
    split: Split | None = None  # None unless the data set declares it
    unnamed: bool = False  # a binary mask, which `names` calls after its folder
    spacing_mm: float | None = None  # of a picture's pixels
    hu_range: tuple[float, float] | None = None  # what a picture's black and white stand for


@dataclass(frozen=True)
class Dataset:
    folder: Path
    cases: list[Case]

    @property
    def label_names(self) -> tuple[str, ...]:
        """Every structure once, in the order of the voxel values."""
        names: dict[tuple[str, ...], str] = {}
        for case in self.cases:
            for name in (*(case.names[value] for value in sorted(case.names)), *sorted(case.known or ())):
                names.setdefault(name_key(name), name)
        return tuple(names.values())

    def split(self, name: str) -> list[Case]:
        if name not in SPLITS:
            raise InputError(f"There is no split called {name!r}. Choose from {', '.join(SPLITS)}.")
        return [case for case in self.cases if case.split == name]


def patient_of(name: str, picture: bool = False) -> str:
    """The case's name without the frame, slice or variant that follows the patient's number.

    It depends on no other case, so that adding cases moves no patient to another split.
    """
    patient = _VARIANTS.sub("", name)
    return _SLICE_NUMBER.sub("", patient) if picture else patient
