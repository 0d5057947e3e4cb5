"""Submitted labels as a Medical Segmentation Decathlon or nnU-Net data set."""

import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from eccomamba_app import io
from eccomamba_app.errors import InputError
from eccomamba_app.registry.card import Card
from eccomamba_app.studies.labelled import LabelledCase

Layout = Literal["decathlon", "nnunet"]


def is_complete(case: LabelledCase) -> bool:
    """Neither layout can say that a structure is unlabelled: it would be learnt as background."""
    return case.known is None or case.known >= set(case.names.values())


def export(cases: Sequence[LabelledCase], card: Card, out: Path, layout: Layout) -> None:
    """The folder appears whole or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use. Name a new or empty folder.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=out.parent) as temporary:
        draft = Path(temporary) / "data"
        names = _plain_names(cases)
        for name, case in names.items():
            image = draft / "imagesTr" / f"{name}{'_0000' if layout == 'nnunet' else ''}.nii.gz"
            # Both files are written anew, so that their headers agree for every reader.
            scan = io.read_volume(case.image)
            io.write_volume(scan, image)
            labels = scan.with_voxels(io.read_labels(case.label).voxels)
            io.write_labels(labels, draft / "labelsTr" / f"{name}.nii.gz", card.labels)
        description = _description(list(names), card, layout)
        description["source_cases"] = {name: case.id for name, case in names.items()}
        (draft / "dataset.json").write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
        if out.exists():
            out.rmdir()
        shutil.move(draft, out)


def _plain_names(cases: Sequence[LabelledCase]) -> dict[str, LabelledCase]:
    names: dict[str, LabelledCase] = {}
    for case in cases:
        name = re.sub(r"[^A-Za-z0-9-]+", "_", case.id).strip("_-") or "case"
        while name.casefold() in map(str.casefold, names):
            name += "_again"
        names[name] = case
    return names


def _description(names: list[str], card: Card, layout: Layout) -> dict[str, Any]:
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
