"""Recognise a data set's folder layout and list its cases."""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, PositiveFloat, TypeAdapter, ValidationError, field_validator

from eccomamba_app import io
from eccomamba_app import studies as datastore
from eccomamba_app.datasets.cases import Case, Dataset, Split, patient_of
from eccomamba_app.errors import InputError
from eccomamba_app.registry.card import explain

T = TypeVar("T")

ACDC_NAMES = {1: "right ventricle", 2: "myocardium", 3: "left ventricle"}
_MASK_ENDING = re.compile(r"[_-](segmentation|mask|lesion|label|seg|gt)$", re.IGNORECASE)


class _Description(BaseModel):
    """The parts of dataset.json that matter here."""

    names: dict[Annotated[int, Field(le=65535)], str] = Field(default={}, validation_alias="labels")
    spacing_mm: PositiveFloat | None = None
    hu_range: tuple[float, float] | None = None
    folder_name: str = ""

    @field_validator("names", mode="before")
    @classmethod
    def _by_value(cls, labels: object) -> dict[int, str]:
        """The Decathlon maps values to names, and nnU-Net names to values."""
        if not isinstance(labels, dict):
            raise ValueError('name each value, as in {"1": "liver"}')
        names = {}
        for key, entry in labels.items():
            other = str(entry[0] if isinstance(entry, list) and len(entry) == 1 else entry)
            value, name = (key, other) if key.isdecimal() else (other, key)
            if not value.isdecimal():
                raise ValueError(f"{key!r} needs one voxel value of its own, not {entry}")
            if name == "ignore":
                raise ValueError("an ignore label would be learnt as background")
            if int(value):
                names[int(value)] = name
        return names


def open_dataset(folder: Path | str) -> Dataset:
    """List the cases of a data set, or of a folder of data sets. No voxels are read."""
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(f"The data set {folder} is not a folder.")
    cases = _cases(folder)
    if not cases:
        cases = [
            replace(case, id=f"{part.name}/{case.id}", unnamed=False)
            for part in sorted(folder.iterdir())
            if part.is_dir() and not part.name.startswith(".")
            for case in _with_listed_splits(part, _cases(part))
        ]
    if not cases:
        raise InputError(
            f"Found no labelled cases in {folder}. It needs one of these layouts: "
            "ACDC (patient*/*_gt.nii.gz), Decathlon or nnU-Net (imagesTr/, labelsTr/, dataset.json), "
            "a MONAI Label datastore (labels/final/), or images/ and masks/."
        )
    return Dataset(folder, _with_listed_splits(folder, cases))


def _cases(folder: Path) -> list[Case]:
    if (folder / "imagesTr").is_dir():
        return list(_decathlon(folder))
    if (folder / "images").is_dir() and (folder / "masks").is_dir():
        return list(_pairs(folder / "images", folder / "masks", _description(folder)))
    if datastore.is_datastore(folder):
        return list(_datastore(folder))
    return list(_acdc(folder))


def _acdc(folder: Path) -> Iterator[Case]:
    for part in (folder, folder / "training", folder / "testing"):
        for label in sorted(part.glob("patient*/patient*_frame*_gt.nii*")):
            image = label.with_name(label.name.replace("_gt.", "."))
            if not image.is_file():
                raise InputError(f"The label {label} has no image {image.name} beside it.")
            case = _case(io.stem(image), image, label, ACDC_NAMES)
            yield case if part == folder or part.name == "training" else replace(case, split="test")


def _decathlon(folder: Path) -> Iterator[Case]:
    """nnU-Net's layout differs only in the channel number that ends each image's name."""
    description = _description(folder)
    if not description.names:
        raise InputError(f'{folder} needs a dataset.json whose "labels" name the voxel values.')
    yield from _pairs(folder / "imagesTr", folder / "labelsTr", description)
    for case in _pairs(folder / "imagesTs", folder / "labelsTs", description):
        yield replace(case, split="test")


def _datastore(folder: Path) -> Iterator[Case]:
    description = _description(folder)
    for found in datastore.labelled_cases(folder):
        if found.names:
            case = replace(_case(found.id, found.image, found.label, found.names), known=found.known)
        else:
            case = _described(found.id, found.image, found.label, description)
        yield replace(case, patient=found.patient or case.patient)


def _pairs(image_folder: Path, label_folder: Path, description: _Description) -> Iterator[Case]:
    """Each label with the image of the same name. Images without a label are left out."""
    images = _files(image_folder)
    labels: dict[Path, Path] = {}
    for name, label in _files(label_folder).items():
        if name not in images and f"{name}_0000" not in images:
            name = _MASK_ENDING.sub("", name)
        image = images.get(name) or images.get(f"{name}_0000")
        if image is None:
            raise InputError(f"The label {label} has no image of the same name in {image_folder}.")
        if labels.setdefault(image, label) != label:
            raise InputError(f"{labels[image]} and {label.name} both label {image.name}. Remove one.")
        if name not in images and f"{name}_0001" in images:
            raise InputError(f"{name} in {image_folder} has several channels. Keep only the one to train on.")
        yield _described(name, image, label, description)


def _described(name: str, image: Path, label: Path, description: _Description) -> Case:
    names = description.names or {1: description.folder_name}
    if list(names) == [1]:
        names = dict.fromkeys((1, 255), names[1])
    return replace(
        _case(name, image, label, names),
        unnamed=not description.names,
        spacing_mm=description.spacing_mm,
        hu_range=description.hu_range,
    )


def _case(name: str, image: Path, label: Path, names: dict[int, str]) -> Case:
    return Case(name, patient_of(name, io.is_picture(image)), image, label, names)


def _files(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file() and io.is_volume_file(path) and files.setdefault(io.stem(path), path) != path:
            raise InputError(f"{files[io.stem(path)]} and {path.name} name the same case. Remove one.")
    return files


def _description(folder: Path) -> _Description:
    path = folder / "dataset.json"
    description = _read(path, _Description) if path.is_file() else _Description()
    return description.model_copy(update={"folder_name": folder.resolve().name})


def _with_listed_splits(folder: Path, cases: list[Case]) -> list[Case]:
    """Apply split.json, which lists patients: whole case names, or their beginnings up to a separator."""
    path = folder / "split.json"
    if not path.is_file():
        return cases
    splits: dict[str, Split] = {}
    for split, patients in _read(path, dict[Split, list[str]]).items():
        for patient in map(_composed, patients):
            if splits.setdefault(patient, split) != split:
                raise InputError(f"{path} lists {patient} under both {splits[patient]} and {split}.")
    placed, found = [], False
    for case in cases:
        name = _composed(case.id.rpartition("/")[2])
        beginnings = [name[: separator.start()] for separator in re.finditer(r"[-_ .]|$", name)]
        listed = next(
            (patient for patient in (*reversed(beginnings), _composed(case.patient)) if patient in splits),
            None,
        )
        placed.append(case if listed is None else replace(case, patient=listed, split=splits[listed]))
        found |= listed is not None
    if cases and splits and not found:
        raise InputError(f"{path} lists none of the patients here, such as {cases[0].patient}.")
    return placed


def _composed(name: str) -> str:
    """macOS stores an accent in a file name as a character of its own, and editors do not."""
    return unicodedata.normalize("NFC", name)


def _read(path: Path, shape: type[T]) -> T:
    try:
        return TypeAdapter(shape).validate_python(json.loads(path.read_bytes()))
    except ValidationError as error:
        raise InputError(f"Correct {path}: {explain(error)}.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as JSON: {error}.") from error
