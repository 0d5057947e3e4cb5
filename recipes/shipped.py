"""Train a shipped model from scratch, and replace it in models/ if the new one is better on validation."""

import argparse
import subprocess
import sys
from pathlib import Path

from eccomamba_app import Segmenter
from eccomamba_app.datasets import open_dataset
from eccomamba_app.devices import choose_device
from eccomamba_app.inference.evaluation import Evaluation, evaluate
from eccomamba_app.registry import CARD, WEIGHTS, ModelVersion, Registry
from eccomamba_app.registry.card import Card
from eccomamba_app.storage import home, shipped, write_atomically
from recipes import no_organs

DATA = {"cardiac": "acdc", "abdomen": "btcv"}
OPTIONS = {
    "cardiac": "--steps 10000 --set batch=12 --set weight_decay=0.1",
    "abdomen": "--steps 12000 --set batch=32 --set crop=176 --set warp=6 --set learning_rate=0.003 "
    "--set weight_decay=0.1 --set extra_share=0.6",
}


def train(name: str, data: Path) -> ModelVersion:
    options, card = OPTIONS[name].split(), shipped("models") / name / CARD
    if name == "abdomen":
        from recipes import model_labelled  # only this model needs timm

        labelled, empty = (home() / "cache" / folder for folder in ("model-labelled", "no-organs"))
        if not (labelled / "dataset.json").exists():
            model_labelled.write(data, labelled, Card.read(card), choose_device())
        if not (empty / "dataset.json").exists():
            no_organs.write(empty)
        options += ["--extra", labelled, "--extra", empty]
    command = ["train", data / DATA[name], "--card", card, "--name", f"{name}-rebuilt", *options]
    subprocess.run([sys.executable, "-m", "eccomamba_app", *command], check=True)
    return Registry().versions(f"{name}-rebuilt")[-1]


def figures(result: Evaluation) -> dict[str, float]:
    each = {f"Dice {structure}": value for structure, value in result.by_structure().items()}
    means = {"Dice": result.mean(), "HD95 mm": result.mean("hd95"), **each}
    return {key: round(value, 2) for key, value in means.items() if value is not None}


def install(name: str, new: ModelVersion, data: Path) -> None:
    folder, dataset, model = shipped("models") / name, open_dataset(data / DATA[name]), Segmenter.of(new)
    card, key = Card.read(folder / CARD), f"{DATA[name]} validation"
    scores = {key: figures(evaluate(model, dataset.split("validation")))}
    now, before = scores[key]["Dice"], card.scores.get(key, {}).get("Dice", 0)
    if now <= before:
        print(f"Validation Dice is {now}, against {before} for the shipped weights, which stay.")
        return
    scores[f"{DATA[name]} test"] = figures(evaluate(model, dataset.split("test")))
    card = card.model_copy(update={"weights_sha256": new.card.weights_sha256, "scores": scores})
    write_atomically(folder / WEIGHTS, new.read_weights())
    write_atomically(folder / CARD, card.model_dump_json(indent=2) + "\n")
    print(f"Replaced {folder}: {scores}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=DATA)
    parser.add_argument("data", type=Path, help="the folder that holds acdc, btcv and single_organ_ct")
    arguments = parser.parse_args()
    install(arguments.model, train(arguments.model, arguments.data), arguments.data)
