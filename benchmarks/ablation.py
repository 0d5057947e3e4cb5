"""What each part of the network earns: short runs on ACDC's train split, scored on its validation split.

python -m benchmarks.ablation ACDC [--minutes M | --steps N] [--only ROW]...

Each row is stored as it ends, so the same command resumes, and several processes can share the rows.
"""

import argparse
import hashlib
import json
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from benchmarks.networks import dynunet, milliseconds
from eccomamba_app.datasets import Case, load_case, open_dataset
from eccomamba_app.devices import choose_device
from eccomamba_app.inference.evaluation import evaluate
from eccomamba_app.inference.segmenter import Segmenter
from eccomamba_app.network import EccoMamba, Outputs, for_inference
from eccomamba_app.registry import Registry
from eccomamba_app.registry.architecture import PRESETS, Architecture
from eccomamba_app.registry.card import Card
from eccomamba_app.storage import home, write_atomically
from eccomamba_app.training import Recipe
from eccomamba_app.training.loop import fit
from eccomamba_app.training.store import VolumeStore

SEEDS = {"compact": 0, "compact-seed-1": 1, "compact-seed-2": 2}
PEER = "dynunet"
# Each row's difference from `compact`.
ROWS: dict[str, dict[str, object]] = {
    **{name: {} for name in SEEDS},
    "no-hae-or-sco": {"hae": "none", "sco": False},
    "hae-alone": {"sco": False},
    "sco-alone": {"hae": "none"},
    "no-vss": {"vss_depths": (0, 0, 0)},
    "shape-prior": {"shape_prior": True},
    "boundary-aware": {"boundary_aware": True},
    "dynamic-hae": {"hae_kind": "dynamic"},
    "diagonal-shifts": {"shift_diagonals": True},
    "multi-distance-shifts": {"shift_distances": (1, 2, 4)},
    "deformable-shifts": {"shift_deformable": True},
    "no-stronger-decoder": {"fine_widths": (), "deep_supervision": False},
    PEER: {"widths": (8,) * 4, **dict.fromkeys(("vss_depths", "vss_decoder_depths", "sco_depths"), (0,) * 4)},
}


class Peer(EccoMamba):
    """`DynUNet` behind our interface. Its architecture gives only the channels and the multiple of 32."""

    def __init__(self, architecture: Architecture) -> None:
        nn.Module.__init__(self)
        self.architecture, self.multiple = architecture, architecture.multiple
        self.unet = dynunet(
            architecture.in_channels, architecture.classes, deep_supervision=True, deep_supr_num=2
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.unet(x)

    def forward_training(self, x: Tensor) -> Outputs:
        logits, *deep = self.unet(x).unbind(1)
        self.unet.heads[:] = [head.detach() for head in self.unet.heads]  # or it cannot be copied
        return Outputs(logits, deep, [])


def build(row: str, card: Card) -> EccoMamba:
    channels = {"in_channels": card.network.in_channels, "classes": card.network.classes}
    return (Peer if row == PEER else EccoMamba)(PRESETS["compact"].changed(**channels, **ROWS[row]))


def run(
    row: str, card: Card, store: VolumeStore, held_out: list[Case], recipe: Recipe, device: torch.device
) -> dict[str, float | None]:
    recipe = recipe.model_copy(update={"seed": SEEDS.get(row, 0)})
    torch.manual_seed(recipe.seed)
    network = build(row, card)
    started = time.monotonic()
    steps = fit(network, [(store, 1.0)], recipe, device)
    seconds = time.monotonic() - started
    segmenter = Segmenter(card.model_copy(update={"network": network.architecture}), network, device=device)
    scores = evaluate(segmenter, held_out)
    return {"steps": steps, "seconds": seconds, "dice": scores.mean(), "hd95": scores.mean("hd95")}


def print_table(results: dict[str, dict[str, float]], card: Card) -> None:
    networks = {row: build(row, card) for row in results}
    x = torch.randn(1, card.network.in_channels, 256, 224)
    times = milliseconds({row: partial(for_inference(each), x) for row, each in networks.items()}, 5)
    print("| Network | Parameters (M) | Steps | Training (s) | Dice | HD95 (mm) | CPU, 256x224 (ms) |")
    print("|---|---|---|---|---|---|---|")
    for row, result in results.items():
        size = sum(each.numel() for each in networks[row].parameters()) / 1e6
        dice, hd95 = ("none" if result[key] is None else f"{result[key]:.2f}" for key in ("dice", "hd95"))
        budget = f"{result['steps']} | {result['seconds']:.0f}"
        print(f"| {row} | {size:.2f} | {budget} | {dice} | {hd95} | {times[row]:.1f} |")
    if len(repeats := [results[row]["dice"] for row in SEEDS if row in results]) > 1:
        print(f"\n`compact` over {len(repeats)} seeds: Dice {fmean(repeats):.2f}, sd {stdev(repeats):.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the ACDC folder")
    parser.add_argument("--minutes", type=float, default=2, help="the budget of each row")
    parser.add_argument("--steps", type=int, help="a budget in steps, which a busy machine does not shorten")
    parser.add_argument("--only", action="append", choices=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--cases", type=int, help="use only this many cases of each split")
    parser.add_argument("--card", type=Path, help="labels and preprocessing; by default those of `cardiac`")
    parser.add_argument("--out", type=Path, default=home() / "ablation")
    parser.add_argument("--device")
    options = parser.parse_args()

    card = Card.read(options.card) if options.card else Registry().serving("cardiac").card
    card = card.model_copy(update={"views": 1})
    recipe, device = Recipe(minutes=options.minutes, steps=options.steps), choose_device(options.device)
    dataset = open_dataset(options.data)
    learned, held_out = (dataset.split(name)[: options.cases] for name in ("train", "validation"))
    # Rows that were run on other terms never share a table.
    terms = (
        recipe,
        card.preprocessing,
        device.type,
        torch.get_num_threads(),
        [c.id for c in learned + held_out],
    )
    folder = options.out / hashlib.sha256(repr(terms).encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    paths = {row: folder / f"{row}.json" for row in ROWS}

    with closing(VolumeStore(card)) as store:
        for row in options.only or ROWS:
            try:
                with FileLock(folder / f"{row}.lock", blocking=False):
                    if paths[row].exists():
                        continue
                    for case in [] if store.volumes else learned:
                        store.add_case(load_case(case, card))
                    write_atomically(paths[row], json.dumps(run(row, card, store, held_out, recipe, device)))
            except Timeout:
                continue  # another process has this row
    print_table({row: json.loads(path.read_text()) for row, path in paths.items() if path.exists()}, card)


if __name__ == "__main__":
    main()
