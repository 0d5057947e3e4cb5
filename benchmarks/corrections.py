"""How much error a simulated user removes with clicks, and by fixing one slice.

python -m benchmarks.corrections [--data FOLDER] [--split test] [--corrector FOLDER]
"""

import argparse
import os
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import cc3d
import numpy as np
from scipy.ndimage import distance_transform_edt, find_objects

from eccomamba_app import Segmenter
from eccomamba_app.corrections import Session
from eccomamba_app.corrections.network import Corrector, read_corrector
from eccomamba_app.datasets import Labelled, load_case, open_dataset
from eccomamba_app.image.orientation import slice_axis
from eccomamba_app.measure.overlap import dice

SETS = (("acdc", "cardiac", ""), ("btcv", "abdomen", "_dense"))
SHOWN = (0, 1, 3, 5, 10)
JITTER_MM = 3.0
# Three readings of "the largest error". The first two favour large organs, which weigh no more in the score.
AIMS = ("most voxels", "thickest", "most Dice")


def largest_error(
    mask: np.ndarray, truth: np.ndarray, within: np.ndarray, aim: str
) -> tuple[np.ndarray, np.ndarray] | None:
    """Its voxels and its deepest point, in a stack of slices with pixels of `within` mm.

    An error is a face-connected set of voxels with the same wrong label and the same right one.
    """
    wrong = mask != truth
    if not wrong.any():
        return None
    pieces = cc3d.connected_components(
        np.where(wrong, truth.astype(np.uint16) * 256 + mask, 0), connectivity=6
    )
    numbers, first, sizes = np.unique(pieces[wrong], return_index=True, return_counts=True)
    if aim == "most Dice":
        found, right, both = (
            np.bincount(part[part > 0], minlength=256) for part in (mask, truth, mask * ~wrong)
        )
        total, missed, extra = np.maximum(found + right, 1), truth[wrong][first], mask[wrong][first]
        filled = (missed > 0) * ((both[missed] + sizes) / (total[missed] + sizes) - (both / total)[missed])
        sizes = filled + both[extra] / np.maximum(total[extra] - sizes, 1) - (both / total)[extra]
    boxes, candidates = find_objects(pieces), []
    for number in numbers[np.argsort(-sizes, kind="stable")[: 20 if aim == "thickest" else 1]]:
        box = boxes[number - 1]
        for index, plane in enumerate(np.pad(pieces[box] == number, ((0, 0), (1, 1), (1, 1)))):
            depths = distance_transform_edt(plane, sampling=within)
            deepest = np.argwhere(depths == depths.max())
            middle = deepest[np.argmin(np.abs(deepest - deepest.mean(axis=0)).sum(axis=1))] - 1
            centre = np.array([index, *middle]) + [side.start for side in box]
            candidates.append((depths.max(), plane.sum(), number, centre))
    _, _, number, centre = max(candidates, key=lambda candidate: candidate[:2])
    return pieces == number, centre


def next_click(
    mask: np.ndarray, truth: np.ndarray, spacing: np.ndarray, axis: int, aim: str, rng: np.random.Generator
) -> tuple[int, tuple[int, ...]] | None:
    """The right label and the centre of the largest error, missed by `JITTER_MM` within its slice."""
    mask, truth, within = np.moveaxis(mask, axis, 0), np.moveaxis(truth, axis, 0), np.delete(spacing, axis)
    if not (error := largest_error(mask, truth, within, aim)):
        return None
    centre, angle = error[1], rng.uniform(0, 2 * np.pi)
    hit = np.rint(centre[1:] + JITTER_MM * np.array([np.sin(angle), np.cos(angle)]) / within).astype(int)
    point = np.insert(np.clip(hit, 0, np.array(mask.shape[1:]) - 1), axis, centre[0])
    return int(truth[tuple(centre)]), tuple(point.tolist())


def perfectly_fixed(
    mask: np.ndarray, truth: np.ndarray, spacing: np.ndarray, axis: int, aim: str
) -> np.ndarray:
    """The mask after five clicks that each remove exactly the error that they aim at."""
    mask = mask.copy(order="K")
    stack, right = np.moveaxis(mask, axis, 0), np.moveaxis(truth, axis, 0)
    for _ in range(5):
        if error := largest_error(stack, right, np.delete(spacing, axis), aim):
            stack[error[0]] = right[error[0]]
    return mask


def scores(mask: np.ndarray, truth: np.ndarray, labels: int) -> np.ndarray:
    """Dice for each structure; NaN where the reference lacks it."""
    pairs = ((mask == label, truth == label) for label in range(1, labels + 1))
    return np.array([dice(found, right) if right.any() else np.nan for found, right in pairs])


@dataclass
class Clicking:
    dice: list[np.ndarray] = field(default_factory=list)  # for each case: (clicks, structure)
    perfect: list[np.ndarray] = field(default_factory=list)  # for each case, after five perfect clicks
    wrong: list[list[int]] = field(default_factory=list)  # voxels, for each case after each click
    seconds: list[float] = field(default_factory=list)

    def run(self, session: Session, case: Labelled, aim: str, rng: np.random.Generator, count: int) -> None:
        card, grid, truth = session.segmenter.card, case.image.grid, case.labels.voxels
        axis = slice_axis(grid, card.preprocessing.plane)
        history = [scores(session.mask, truth, len(card.labels))]
        wrong = [np.count_nonzero(session.mask != truth)]
        perfect = perfectly_fixed(session.mask, truth, grid.spacing, axis, aim)
        self.perfect.append(scores(perfect, truth, len(card.labels)))
        clicks: dict[tuple[int, ...], int] = {}
        for _ in range(count):
            if click := next_click(session.mask, truth, grid.spacing, axis, aim, rng):
                clicks[click[1]] = click[0]
                points = {label: [at for at in clicks if clicks[at] == label] for label in clicks.values()}
                start = time.perf_counter()
                session.clicks(points)
                self.seconds.append(time.perf_counter() - start)
            history.append(scores(session.mask, truth, len(card.labels)))
            wrong.append(np.count_nonzero(session.mask != truth))
        self.dice.append(np.array(history))
        self.wrong.append(wrong)

    def curve(self) -> np.ndarray:
        """Mean Dice after each click: over cases first, then over structures."""
        return 100 * np.nanmean(np.nanmean(self.dice, axis=0), axis=1)

    def removed(self, clicks: int) -> float:
        curve = self.curve()
        return float((curve[clicks] - curve[0]) / (100 - curve[0]))

    def removable(self) -> float:
        start = self.curve()[0]
        return float((100 * np.nanmean(np.nanmean(self.perfect, axis=0)) - start) / (100 - start))

    def voxels_removed(self, clicks: int) -> float:
        wrong = np.sum(self.wrong, axis=0)
        return float(1 - wrong[clicks] / wrong[0])

    def worse(self, points: float = 0.0) -> float:
        """The share of clicks that lower their case's mean Dice by more than `points`."""
        return float((100 * np.diff(np.nanmean(self.dice, axis=2)) < -points).mean())


def fix_slice(session: Session, case: Labelled, rank: int = 0) -> tuple[int, int, int]:
    """Fix the worst slice, and count the wrong voxels in the two slices on each side, before and after.

    The third count is of those that repeat an error of the fixed slice, in place and in both labels.
    """
    axis = slice_axis(case.image.grid, session.segmenter.card.preprocessing.plane)
    truth = np.moveaxis(case.labels.voxels, axis, 0)
    start = np.moveaxis(session.mask, axis, 0)
    before = np.count_nonzero(start != truth, axis=(1, 2))
    worst = int(np.argsort(-before, kind="stable")[rank])
    edited = session.mask.copy()
    np.moveaxis(edited, axis, 0)[worst] = truth[worst]
    for label in session.segmenter.card.labels:
        edited = session.refine(edited, label.id)
    after = np.count_nonzero(np.moveaxis(edited, axis, 0) != truth, axis=(1, 2))
    near = [index for index in range(len(truth)) if 0 < abs(index - worst) <= 2]
    repeated = (start[near] == start[worst]) & (truth[near] == truth[worst]) & (start[worst] != truth[worst])
    return int(before[near].sum()), int(after[near].sum()), np.count_nonzero(repeated)


def segmented(
    segmenter: Segmenter, folder: Path, split: str, suffix: str
) -> Iterator[tuple[str, Labelled, np.ndarray]]:
    for case in open_dataset(folder).split(split):  # type: ignore[arg-type]
        if case.id.endswith(suffix):
            labelled = load_case(case, segmenter.card)
            yield case.id, labelled, segmenter.segment(labelled.image).labels.voxels


def report(data: Path, split: str, corrector: Corrector | None) -> Iterator[str]:
    yield (
        f"| Data ({split}) | Cases | Largest error | {' | '.join(f'Dice at {count}' for count in SHOWN)} "
        "| Error removed by 5 | by 5 perfect clicks | Wrong voxels removed by 5 "
        "| Clicks that lower Dice | by over 0.1 | Median click |"
    )
    yield "|---" * (9 + len(SHOWN)) + "|"
    fixes = {}
    for folder, model, suffix in SETS:
        segmenter = Segmenter.load(model)
        runs = {aim: Clicking() for aim in AIMS}
        for name, case, mask in segmented(segmenter, data / folder, split, suffix):
            for aim, run in runs.items():
                rng = np.random.default_rng(zlib.crc32(name.encode()))
                run.run(Session(segmenter, case.image, mask, corrector=corrector), case, aim, rng, SHOWN[-1])
            if suffix:
                fixes[name] = fix_slice(Session(segmenter, case.image, mask, corrector=corrector), case)
        for aim, run in runs.items():
            curve = " | ".join(f"{value:.2f}" for value in run.curve()[list(SHOWN)])
            yield (
                f"| {folder}{suffix} | {len(run.dice)} | {aim} | {curve} | {run.removed(5):.1%} "
                f"| {run.removable():.1%} | {run.voxels_removed(5):.1%} "
                f"| {run.worse():.1%} | {run.worse(0.1):.1%} | {1000 * np.median(run.seconds):.0f} ms |"
            )
    yield "\n| Worst slice fixed | Wrong voxels within two slices | After | Error removed | Repeated |"
    yield "|---" * 5 + "|"
    fixes["all"] = tuple(np.sum(list(fixes.values()), axis=0))
    for name, (before, after, repeated) in fixes.items():
        yield f"| {name} | {before} | {after} | {1 - after / before:.1%} | {repeated / before:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    data = os.environ.get("ECCOMAMBA_TEST_DATA")
    parser.add_argument("--data", type=Path, default=data, required=not data, help="holds acdc/ and btcv/")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument(
        "--corrector", type=Path, help="a folder from train-corrector, in place of the shipped one"
    )
    options = parser.parse_args()
    for line in report(options.data, options.split, options.corrector and read_corrector(options.corrector)):
        print(line, flush=True)


if __name__ == "__main__":
    main()
