"""Dice against the number of labelled cases, for Next Sample's ranking and for random order.

Both orders of a seed begin with the same two cases. Each point trains a small network from scratch.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from eccomamba_app import Segmenter
from eccomamba_app.datasets import Labelled, load_case, open_dataset
from eccomamba_app.devices import choose_device
from eccomamba_app.inference.evaluation import Evaluation, score_case
from eccomamba_app.labelling import ranking as selection
from eccomamba_app.network import EccoMamba
from eccomamba_app.registry import Registry
from eccomamba_app.registry.card import Card
from eccomamba_app.training import Recipe
from eccomamba_app.training.loop import fit
from eccomamba_app.training.store import VolumeStore

SIZES = (2, 4, 6, 8)


def small_card() -> Card:
    card = Registry().serving("cardiac").card
    network = card.network.changed(widths="32,48,64", fine_widths="8,16")
    preprocessing = card.preprocessing.model_copy(update={"spacing_mm": 2.0})
    return card.model_copy(update={"network": network, "preprocessing": preprocessing, "views": 1})


def trained(card: Card, cases: list[Labelled], steps: int, seed: int) -> Segmenter:
    torch.manual_seed(seed)
    network = EccoMamba(card.network)
    with closing(VolumeStore(card)) as store:
        for case in cases:
            store.add_case(case)
        fit(
            network,
            [(store, 1)],
            Recipe(steps=steps, crop=80, learning_rate=8e-3, seed=seed),
            choose_device(),
        )
    return Segmenter(card, network)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds acdc")
    parser.add_argument("--split", default="test")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=500)
    arguments = parser.parse_args()
    card, acdc = small_card(), open_dataset(arguments.data / "acdc")
    names = {label.id: label.name for label in card.labels}
    pool = {case.id: load_case(case, card) for case in acdc.split("train")}
    judged = [(case, load_case(case, card)) for case in acdc.split(arguments.split)]

    def mean_dice(model: Segmenter) -> float:
        scores = []
        for case, labelled in judged:
            found = model.segment(labelled.image).labels.voxels
            scores += score_case(case, found, labelled.labels, names, distances=False)
        return Evaluation(scores).mean()

    print(
        "| Order | Seed | "
        + " | ".join(f"{size} cases" for size in SIZES)
        + " |\n"
        + "|---" * (len(SIZES) + 2)
        + "|"
    )
    curves = {"ranked": [], "random": []}
    for seed in range(arguments.seeds):
        shuffled = np.random.default_rng(seed).permutation(list(pool)).tolist()
        first = trained(card, [pool[case] for case in shuffled[: SIZES[0]]], arguments.steps, seed)
        start = mean_dice(first)
        for order, rows in curves.items():
            chosen, model, curve = shuffled[: SIZES[0]], first, [start]
            for size in SIZES[1:]:
                if order == "ranked":
                    scores = {case: selection.score(model, labelled.image) for case, labelled in pool.items()}
                    labelled = [scores.pop(case) for case in chosen]
                    chosen += [
                        each.id for each in selection.rank(scores, labelled, seed)[: size - len(chosen)]
                    ]
                else:
                    chosen = shuffled[:size]
                model = trained(card, [pool[case] for case in chosen], arguments.steps, seed)
                curve.append(mean_dice(model))
            rows.append(curve)
            print(f"| {order} | {seed} | " + " | ".join(f"{value:.1f}" for value in curve) + " |", flush=True)
    means = {order: np.mean(rows, axis=0) for order, rows in curves.items()}
    for order, curve in means.items():
        print(f"| **{order}** | mean | " + " | ".join(f"{value:.1f}" for value in curve) + " |")
    goal, best = means["random"][-1], np.maximum.accumulate(means["ranked"])
    needed = f"{np.interp(goal, best, SIZES):.1f}" if best[-1] >= goal else f"more than {SIZES[-1]}"
    print(f"\nThe ranking needs {needed} cases for the Dice that random order has with {SIZES[-1]}.")


if __name__ == "__main__":
    main()
