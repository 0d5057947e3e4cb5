"""Turn `single_organ_ct` into a data set of whole CT slices with all eight organs.

The one organ that was drawn stays as it is. The other seven are model-labelled, by two teachers.
"""

import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from eccomamba_app.card import Card
from eccomamba_app.datasets import Case, load_case, open_dataset
from eccomamba_app.slicing import Slicer
from eccomamba_app.training import Recipe
from eccomamba_app.training.loop import fit
from eccomamba_app.training.store import PICTURE_SPAN_MM, SliceStore
from recipes import unclip
from recipes.teachers import ENCODERS, Teacher, chances

TEACHING = Recipe(steps=3000, batch=16, crop=208, learning_rate=3e-3)
PICTURE = {"spacing_mm": PICTURE_SPAN_MM / 256, "hu_range": (unclip.LOW, unclip.HIGH)}


def write(data: Path, folder: Path, card: Card, device: torch.device) -> None:
    whole = open_dataset(data / "btcv").split("train")
    with TemporaryDirectory() as unclipped:
        write_unclipped(data / "single_organ_ct", Path(unclipped), unclip.learn(whole, card, device))
        partial = open_dataset(Path(unclipped)).cases
        teachers = [teach(name, whole, partial, card, device) for name in ENCODERS]
        write_completed(partial, folder, teachers, card, device)


def write_unclipped(source: Path, folder: Path, restore: Callable[[np.ndarray], np.ndarray]) -> None:
    for organ in ("liver", "pancreas"):
        (images := folder / organ / "images").mkdir(parents=True)
        (folder / organ / "masks").symlink_to((source / organ / "masks").absolute())
        for path in sorted((source / organ / "images").glob("*.png")):
            grey = np.interp(
                restore(np.array(Image.open(path).convert("L"))), PICTURE["hu_range"], (0.5, 255.5)
            )
            Image.fromarray(grey.astype(np.uint8)).save(images / path.name)
        (folder / organ / "dataset.json").write_text(json.dumps({"labels": {"1": organ}, **PICTURE}))


def teach(
    encoder: str, whole: Sequence[Case], partial: Sequence[Case], card: Card, device: torch.device
) -> Teacher:
    torch.manual_seed(TEACHING.seed)
    teacher = Teacher(ENCODERS[encoder], card.network)
    with closing(SliceStore(card)) as first, closing(SliceStore(card)) as second:
        for store, cases in ((first, whole), (second, partial)):
            for case in cases:
                store.add_case(load_case(case, card))
        fit(teacher, [(first, 0.6), (second, 0.4)], TEACHING, device)
    return teacher


def write_completed(
    partial: Sequence[Case], folder: Path, teachers: Sequence[Teacher], card: Card, device: torch.device
) -> None:
    for part in ("images", "masks"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for start in range(0, len(partial), 16):
        cases = partial[start : start + 16]
        drawn = [load_case(case, card) for case in cases]
        slicers = [Slicer(each.image, card.preprocessing) for each in drawn]
        answers = chances(teachers, torch.cat([slicer.inputs([0], device) for slicer in slicers]))
        for case, each, slicer, answer in zip(cases, drawn, slicers, answers, strict=True):
            answer[list(each.known)] = 0
            guess = slicer.unstack(slicer.restore(answer[None]).argmax(dim=1).byte().cpu().numpy())
            labels = np.where(each.labels.voxels > 0, each.labels.voxels, guess)
            Image.fromarray(labels[..., 0].T).save(folder / "masks" / case.image.name)
            shutil.copyfile(case.image, folder / "images" / case.image.name)
    names = {label.id: label.name for label in card.labels}
    (folder / "dataset.json").write_text(json.dumps({"labels": names, **PICTURE}))
