"""Submitted labels as a Medical Segmentation Decathlon or nnU-Net data set."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, Literal

from eccomamba_app import io
from eccomamba_app.datasets.cases import Case, Dataset
from eccomamba_app.datasets.loading import load_case
from eccomamba_app.errors import InputError
from eccomamba_app.registry.card import Legend, numbered_labels

Layout = Literal["decathlon", "nnunet"]


def export(dataset: Dataset, out: Path, layout: Layout, model: str | None, partial: bool) -> Dataset:
    """Return what was written, and what was left out. The folder appears whole or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use. Name a new or empty folder.")
    dataset = dataset.without(lambda case: "its file in labels/final names no structures" * case.unnamed)
    if model is None and len(models := sorted({case.model for case in dataset.cases if case.model})) > 1:
        raise InputError(f"There are labels for {' and '.join(models)}. Choose one with --model.")
    dataset = dataset.without(
        lambda case: f"the label is not for '{model}'" * (model not in (None, case.model))
    )
    names = dataset.label_names
    if not partial:  # neither layout can say that a structure is unlabelled: it would be learnt as background
        reason = "some structures are unlabelled; --partial includes them"
        dataset = dataset.without(
            lambda case: reason * (len(case.known or set(case.names.values())) < len(names))
        )
    if not dataset.cases:
        raise InputError(f"There is no label to export. {dataset.omissions}".strip())
    first = dataset.cases[0]
    modality = first.modality or ("CT" if io.read_volume(first.image).voxels.min() < -100 else "MR")
    legend = Legend.model_validate(
        {"name": first.model or out.name, "modality": modality, "labels": numbered_labels(names)}
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=out.parent) as temporary:
        draft, cases = Path(temporary) / "data", _plain_names(dataset.cases)
        for name, case in cases.items():
            # Both files are written anew, so that their headers agree for every reader.
            labelled = load_case(case, legend)
            io.write_volume(
                labelled.image, draft / "imagesTr" / f"{name}{'_0000' * (layout == 'nnunet')}.nii.gz"
            )
            io.write_labels(labelled.labels, draft / "labelsTr" / f"{name}.nii.gz", legend.labels)
        description = _description(list(cases), legend, layout)
        description["source_cases"] = {name: case.id for name, case in cases.items()}
        (draft / "dataset.json").write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
        if splits := {
            case.split: [n for n, c in cases.items() if c.split == case.split]
            for case in cases.values()
            if case.split
        }:
            (draft / "split.json").write_text(json.dumps(splits, indent=2) + "\n", encoding="utf-8")
        if out.exists():
            out.rmdir()
        shutil.move(draft, out)
    return dataset


def _plain_names(cases: list[Case]) -> dict[str, Case]:
    names: dict[str, Case] = {}
    for case in cases:
        name = re.sub(r"[^A-Za-z0-9-]+", "_", case.id).strip("_-") or "case"
        while name.casefold() in map(str.casefold, names):
            name += "_again"
        names[name] = case
    return names


def _description(names: list[str], card: Legend, layout: Layout) -> dict[str, Any]:
    structures = ["background", *(label.name for label in card.labels)]
    modality = {"0": "MRI" if card.modality == "MR" else card.modality}
    common = {"name": card.name, "description": "Labels submitted to EccoMamba", "numTraining": len(names)}
    if layout == "nnunet":
        labels = {name: value for value, name in enumerate(structures)}
        return common | {"channel_names": modality, "labels": labels, "file_ending": ".nii.gz"}
    return common | {
        "tensorImageSize": "3D",
        "modality": modality,
        "labels": dict(enumerate(structures)),
        "numTest": 0,
        "training": [{"image": f"./imagesTr/{n}.nii.gz", "label": f"./labelsTr/{n}.nii.gz"} for n in names],
        "test": [],
    }
