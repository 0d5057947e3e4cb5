"""Train the corrector: first on the errors of briefly trained networks, then on the served models' too."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from eccomamba_app.corrections.network import Corrector, save_corrector
from eccomamba_app.datasets import load_case, open_dataset
from eccomamba_app.devices import has_bfloat16
from eccomamba_app.errors import InputError
from eccomamba_app.inference.segmenter import Segmenter, network_of
from eccomamba_app.network import EccoMamba
from eccomamba_app.registry import Registry
from eccomamba_app.registry.card import Card
from eccomamba_app.training import loop
from eccomamba_app.training.checkpoint import Parts, resume, save
from eccomamba_app.training.corrector_errors import Example, make_examples
from eccomamba_app.training.corrector_hints import Tutor
from eccomamba_app.training.optimizer import Muon, set_learning_rate
from eccomamba_app.training.recipe import Recipe
from eccomamba_app.training.store import VolumeStore

BATCH = 32
LEARNING_RATE = 3e-3
ROUND = 250  # steps between checkpoints
LICENCE = (
    "Non-commercial research only: trained on ACDC (Bernard et al., 2018; CC BY-NC-SA 4.0) and on an "
    "excerpt of BTCV (Landman et al., 2015), whose terms could not be checked."
)

Groups = Sequence[tuple[float, Sequence[Example]]]
Report = Callable[[str, int, int], None]  # the stage, how much of it is done, and its length


@dataclass(frozen=True)
class Source:
    model: str
    folder: str
    suffix: str  # of the cases' ids
    hardships: tuple[float, ...]  # one pass of the network over each case for each
    share: float  # of the lessons
    apprentice: bool = False  # a briefly trained network makes the errors, in place of the served model

    @property
    def name(self) -> str:
        return f"{self.folder}{self.suffix}-{'apprentice' if self.apprentice else 'served'}"


# Only three CTs have neighbouring slices, so they are seen in many variants.
EARLY = (
    Source("cardiac", "acdc", "", (0.1, 0.4), 0.38, apprentice=True),
    Source("abdomen", "btcv", "_dense", (0.1, 0.3, 0.6) * 5, 0.38, apprentice=True),
    Source("abdomen", "btcv", "_sparse", (0.1, 0.3, 0.6), 0.24, apprentice=True),
)
LATE = (
    Source("cardiac", "acdc", "", (0, 0.5), 0.95),
    Source("abdomen", "btcv", "_dense", (0.5, 1) * 2, 0.25),
    Source("abdomen", "btcv", "_sparse", (0.5, 1), 0.15),
)
LATE_FROM = 0.43  # of the steps
APPRENTICE_STEPS = 900


def train_corrector(data: Path, output: Path, work: Path, steps: int, report: Report) -> None:
    """Write the weights to `output`. Run again with the same `work` folder, it goes on where it stopped."""

    @cache
    def examples(source: Source) -> list[Example]:
        return _examples(source, data, work, report)

    def groups(step: int) -> Groups:
        sources = EARLY + LATE if step >= LATE_FROM * steps else EARLY
        return [(source.share, examples(source)) for source in sources]

    network = fit(groups, steps, work / f"checkpoint-{steps}.pt", report)
    training = (
        f"{steps} steps of {BATCH} patches, with simulated clicks, strokes and fixed slices. The errors are "
        "those of the cardiac and abdomen models, and of briefly trained networks like them, in the training "
        "splits of ACDC and the BTCV excerpt."
    )
    save_corrector(network, output, training, LICENCE)


def fit(
    groups: Callable[[int], Groups], steps: int, checkpoint: Path, report: Report, round_steps: int = ROUND
) -> Corrector:
    """`groups` gives the examples to learn from at a step."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = Corrector()
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    kernels = [weight for weight in network.parameters() if weight.ndim == 4 and len(weight) > 3]
    rest = [weight for weight in network.parameters() if weight.ndim < 4 or len(weight) <= 3]
    optimizers = [Muon(kernels, LEARNING_RATE, weight_decay=0.05), torch.optim.AdamW(rest, weight_decay=0)]
    parts: Parts = [network, *optimizers]
    done, _ = resume(checkpoint, parts)
    for start in range(done, steps, round_steps):
        # A round depends only on the checkpoint before it, so an interruption does not change the result.
        tutor = Tutor(groups(start), np.random.default_rng(start))
        stop = min(start + round_steps, steps)
        for step in range(start, stop):
            network.zero_grad()
            _learn(network, tutor)
            set_learning_rate(optimizers, LEARNING_RATE * min((step + 1) / 50, 1, 2 * (1 - step / steps)))
            for optimizer in optimizers:
                optimizer.step()
            report("Training", step + 1, steps)
        save(checkpoint, parts, stop)
    return network.eval()


def _learn(network: Corrector, tutor: Tutor) -> None:
    """Leave the gradients of one batch in the network, and its answers with the tutor."""
    lessons = tutor.lessons(BATCH)
    inputs = torch.from_numpy(np.stack([lesson.patch.encode() for lesson in lessons]))
    targets = torch.from_numpy(np.stack([lesson.target for lesson in lessons])).long()
    with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(inputs.device)):
        logits = network(inputs.contiguous(memory_format=torch.channels_last)).contiguous()
    # Only changes at the hint are accepted, so those pixels matter most. The weights must not depend on
    # the truth, or the corrector's confidence would mean nothing.
    carried = functional.avg_pool2d(inputs[:, [12, 13, 16, 17]].abs().amax(dim=1, keepdim=True), 4)
    carried = functional.interpolate(functional.avg_pool2d(carried, 3, 1, 1), scale_factor=4)[:, 0]
    weights = 0.25 + inputs[:, 8] + inputs[:, 9] + (3 * carried).clamp(max=1.5)
    loss = (functional.cross_entropy(logits, targets, reduction="none") * weights).mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
    for lesson, chances in zip(lessons, logits.detach().softmax(dim=1).numpy(), strict=True):
        tutor.follow_up(lesson, chances)


def _examples(source: Source, data: Path, work: Path, report: Report) -> list[Example]:
    cases = [
        case for case in open_dataset(data / source.folder).split("train") if case.id.endswith(source.suffix)
    ]
    if not cases:
        raise InputError(f"{data / source.folder} has no training case whose name ends in '{source.suffix}'.")
    stored = Registry().serving(source.model)
    card, network = stored.card, network_of(stored)
    if source.apprentice:
        card, network = (
            card.model_copy(update={"views": 1}),
            _apprentice(card, data / source.folder, work, report),
        )
    segmenter = Segmenter(card, network, device="cpu")
    examples = []
    for done, case in enumerate(cases, 1):
        for number, hardship in enumerate(source.hardships):
            name = f"{source.name}/{case.id}-{number}"
            paths = [work / f"{name}-{kind}.npz" for kind in ("own", "made-up")]
            if not all(path.exists() for path in paths):
                rng = np.random.default_rng(zlib.crc32(name.encode()))
                made = make_examples(segmenter, network, load_case(case, segmenter.card), hardship, rng)
                for example, path in zip(made, paths, strict=True):
                    example.save(path)
            own, made_up = map(Example.read, paths)
            examples += [own, own, made_up]
        report(f"Errors on {source.name}", done, len(cases))
    return [example for example in examples if len(example.errors)]


def _apprentice(card: Card, folder: Path, work: Path, report: Report) -> EccoMamba:
    """It never sees the patients with dense CTs, so its errors there are those of a new scan."""
    cases = open_dataset(folder).split("train")
    unseen = {case.patient for case in cases if case.id.endswith("_dense")}
    torch.manual_seed(0)
    network = EccoMamba(card.network)
    with closing(VolumeStore(card)) as store:
        for case in cases:
            if case.patient not in unseen:
                store.add_case(load_case(case, card))
        loop.fit(
            network,
            [(store, 1.0)],
            Recipe(steps=APPRENTICE_STEPS),
            torch.device("cpu"),
            checkpoint=work / f"apprentice-{card.name}.pt",
            progress=lambda done: report(f"Apprentice for {card.name}", done.step, APPRENTICE_STEPS),
        )
    return network
