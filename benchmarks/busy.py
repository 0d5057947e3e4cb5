"""Segmenting and training with other programs on every core, and with none, against fixed threads."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from unittest import mock

import torch

from benchmarks.scans import ct
from benchmarks.timing import seconds
from eccomamba_app import Segmenter, devices, io, process, training
from eccomamba_app.datasets import open_dataset
from eccomamba_app.registry import Registry

ROUNDS = 3


@contextmanager
def others(count: int) -> Iterator[None]:
    programs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for program in programs:
            program.kill()
            program.wait()


def with_threads(count: int, work: Callable[[], object]) -> float:
    default = torch.get_num_threads()
    torch.set_num_threads(count)
    with mock.patch.object(devices._cores, "free", return_value=count):
        took = seconds(work)
    torch.set_num_threads(default)
    return took


def main() -> None:
    process.configure()
    cores, model, image = torch.get_num_threads(), Segmenter.load("abdomen", "cpu"), ct((512, 512, 119))
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["ECCOMAMBA_HOME"] = temporary
        small, data = ct((128, 128, 60)), Path(temporary, "data")
        io.write_volume(small, data / "images" / "a.nii")
        model.segment(small).save(data / "masks" / "a.seg.nrrd")
        cases, base = open_dataset(data).cases, Registry().serving("abdomen")
        jobs = {
            "Segmenting a CT": lambda: model.segment(image),
            "Training, 10 steps": lambda: training.train(
                base.card, cases, training.Recipe(steps=10), base=base
            ),
        }
        print(
            "| Job | Other programs | Peer's threads | Peer (s) | Default (s) | Ratio |\n" + "|---" * 6 + "|"
        )
        for name, job in jobs.items():
            job()
            for count, threads in ((0, cores), (os.cpu_count() or 1, 1)):
                with others(count):
                    rounds = [(with_threads(threads, job), seconds(job)) for _ in range(ROUNDS)]
                peer, ours = map(median, zip(*rounds, strict=True))
                print(
                    f"| {name} | {count} | {threads} | {peer:.2f} | {ours:.2f} | {ours / peer:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
