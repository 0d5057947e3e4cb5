"""Recognise a data set's folder layout and list its cases."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from eccomamba_app import io
from eccomamba_app.datasets import submitted
from eccomamba_app.datasets.cases import Case, Dataset, Split, case_of, described
from eccomamba_app.errors import InputError
from eccomamba_app.studies.description import Description, read_description, read_json
from eccomamba_app.studies.files import MASK_ENDING

ACDC_NAMES = {1: "right ventricle", 2: "myocardium", 3: "left ventricle"}


def open_dataset(folder: Path | str) -> Dataset:
    """List the cases of a data set, or of a folder of data sets. No voxels are read."""
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(f"The data set {folder} is not a folder.")
    left_out: dict[str, str] = {}
    cases = _cases(folder, left_out)
    if not cases and not submitted.is_studies(folder):
        cases = [
            replace(case, id=f"{part.name}/{case.id}", unnamed=False)
            for part in sorted(folder.iterdir())
            if part.is_dir() and not part.name.startswith(".")
            for case in _with_listed_splits(part, _cases(part, left_out))
        ]
    if not cases and left_out:
        raise InputError(
            f"Found no labelled cases in {folder} that can be used. {Dataset(folder, [], left_out).omissions}"
        )
    if not cases:
        raise InputError(
            f"Found no labelled cases in {folder}. It needs one of these layouts: "
            "ACDC (patient*/*_gt.nii.gz), Decathlon or nnU-Net (imagesTr/, labelsTr/, dataset.json), "
            "a MONAI Label datastore (labels/final/), or images/ and masks/."
        )
    return Dataset(folder, _with_listed_splits(folder, cases), left_out)


def _cases(folder: Path, left_out: dict[str, str]) -> list[Case]:
    if (folder / "imagesTr").is_dir():
        return list(_decathlon(folder))
    if (folder / "images").is_dir() and (folder / "masks").is_dir():
        return list(_pairs(folder / "images", folder / "masks", read_description(folder)))
    if submitted.is_studies(folder):
        return submitted.cases_of(folder, left_out)
    return list(_acdc(folder))


def _acdc(folder: Path) -> Iterator[Case]:
    for part in (folder, folder / "training", folder / "testing"):
        for label in sorted(part.glob("patient*/patient*_frame*_gt.nii*")):
            image = label.with_name(label.name.replace("_gt.", "."))
            if not image.is_file():
                raise InputError(f"The label {label} has no image {image.name} beside it.")
            case = case_of(io.stem(image), image, label, ACDC_NAMES)
            yield case if part == folder or part.name == "training" else replace(case, split="test")


def _decathlon(folder: Path) -> Iterator[Case]:
    """nnU-Net's layout differs only in the channel number that ends each image's name."""
    description = read_description(folder)
    if not description.names:
        raise InputError(f'{folder} needs a dataset.json whose "labels" name the voxel values.')
    yield from _pairs(folder / "imagesTr", folder / "labelsTr", description)
    for case in _pairs(folder / "imagesTs", folder / "labelsTs", description):
        yield replace(case, split="test")


def _pairs(image_folder: Path, label_folder: Path, description: Description) -> Iterator[Case]:
    """Each label with the image of the same name. Images without a label are left out."""
    images = _files(image_folder)
    labels: dict[Path, Path] = {}
    for name, label in _files(label_folder).items():
        if name not in images and f"{name}_0000" not in images:
            name = MASK_ENDING.sub("", name)
        image = images.get(name) or images.get(f"{name}_0000")
        if image is None:
            raise InputError(f"The label {label} has no image of the same name in {image_folder}.")
        if labels.setdefault(image, label) != label:
            raise InputError(f"{labels[image]} and {label.name} both label {image.name}. Remove one.")
        if name not in images and f"{name}_0001" in images:
            raise InputError(f"{name} in {image_folder} has several channels. Keep only the one to train on.")
        yield described(name, image, label, description)


def _files(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file() and io.is_volume_file(path) and files.setdefault(io.stem(path), path) != path:
            raise InputError(f"{files[io.stem(path)]} and {path.name} name the same case. Remove one.")
    return files


def _with_listed_splits(folder: Path, cases: list[Case]) -> list[Case]:
    """Apply split.json, which lists patients: whole case names, or their beginnings up to a separator."""
    path = folder / "split.json"
    if not path.is_file():
        return cases
    splits: dict[str, Split] = {}
    for split, patients in read_json(path, dict[Split, list[str]]).items():
        for patient in map(_composed, patients):
            if splits.setdefault(patient, split) != split:
                raise InputError(f"{path} lists {patient} under both {splits[patient]} and {split}.")
    placed, found = [], False
    for case in cases:
        names = [part for name in (case.id, *case.former) for part in (name, *reversed(name.split("/")))]
        beginnings = [
            name[: end.start()] for name in names for end in list(re.finditer(r"[-_ ./]|$", name))[::-1]
        ]
        listed = next((name for name in map(_composed, (*beginnings, case.patient)) if name in splits), None)
        placed.append(case if listed is None else replace(case, patient=listed, split=splits[listed]))
        found |= listed is not None
    if cases and splits and not found:
        raise InputError(f"{path} lists none of the patients here, such as {cases[0].patient}.")
    return placed


def _composed(name: str) -> str:
    """macOS stores an accent in a file name as a character of its own, and editors do not."""
    return unicodedata.normalize("NFC", name)
