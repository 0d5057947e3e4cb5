"""Kill the server at random points during submits, uploads and promotions, and check it after each restart.

A start takes seconds of imports, so each server is forked from a process that has done them.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import requests

from eccomamba_app.registry import Registry
from eccomamba_app.server import launch
from tests.server import scans
from tests.server.harness import Script
from tests.server.helpers import same_segments


def serve(studies: Path, pipe: Connection) -> None:
    def promote_for_ever() -> None:
        """As training does at its end. In this process, so that the kill hits it too."""
        registry = Registry()
        pipe.recv()
        while True:
            served = registry.serving("cardiac")
            added = registry.add(served.card, served.read_weights(), "A copy.")
            pipe.send(registry.promote("cardiac", added.version).version)
            time.sleep(0.05)

    threading.Thread(target=promote_for_ever, daemon=True).start()
    launch.serve(str(studies), ["cardiac"], "127.0.0.1", 0, ready=lambda address, _: pipe.send(address))


def label_of(number: int) -> dict[str, np.ndarray]:
    shift = number % 100, number // 100
    return {name: np.roll(mask, shift, axis=(0, 1)) for name, mask in scans.heart_segments().items()}


class Trial:
    """What the server has acknowledged, and must therefore still have."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.numbers = folder, itertools.count(1)
        self.labels: dict[int, int] = {}  # version -> what was drawn
        self.uploads: dict[str, bytes] = {}
        self.promotions: list[str] = []
        self.checked: set[int | str] = set()

    def submit(self, script: Script) -> None:
        number = next(self.numbers)
        self.labels[script.submit("heart", label_of(number))["version"]] = number

    def upload(self, script: Script) -> None:
        number = next(self.numbers)
        file = scans.heart(self.folder / "upload.nii.gz", number)
        script.client.upload_image(str(file), f"upload{number}")
        self.uploads[f"upload{number}"] = file.read_bytes()

    def check(self, script: Script, everything: bool) -> Counter[str]:
        """All must be listed. The voxels are compared after the next restart, and again after the last."""
        faults: Counter[str] = Counter()
        versions, cases = {each["version"] for each in script.history("heart")}, script.cases()
        done = set() if everything else self.checked
        for version, number in self.labels.items():
            whole = version in versions and (
                version in done or same_segments(script.stored("heart", version=version), label_of(number))
            )
            faults["Labels lost or changed"] += not whole
        for case, sent in self.uploads.items():
            address = f"{script.url}/datastore/image?image={case}"
            faults["Uploads lost or changed"] += not (
                case in cases and (case in done or requests.get(address).content == sent)
            )
        self.checked |= {*self.labels, *self.uploads}
        masks = script.infer("cardiac", "heart")  # loading the weights compares their checksum
        stale = self.promotions and int(script.result["version"][1:]) < int(self.promotions[-1][1:])
        faults["Restarts without a whole, current model"] += bool(
            stale or not any(map(np.any, masks.values()))
        )
        return faults


def repeat(action: Callable[[Script], None], script: Script) -> None:
    with suppress(OSError, HTTPException):  # the kill
        while True:
            action(script)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills, faults = parser.parse_args().kills, Counter[str]()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["ECCOMAMBA_HOME"] = str(Path(temporary) / "home")
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["eccomamba_app.server.monai.app", "uvicorn", "tests.server.harness"])
        trial, studies = Trial(Path(temporary)), Path(temporary) / "studies"
        scan = scans.heart(studies / "heart.nii.gz")
        for killed in range(kills + 1):
            pipe, theirs = context.Pipe()
            process = context.Process(target=serve, args=(studies, theirs), daemon=True)
            process.start()
            theirs.close()
            address = pipe.recv()
            submitter, uploader = Script(address).upload(scan, "heart"), Script(address)
            faults.update(trial.check(submitter, everything=killed == kills))
            if killed < kills:
                with ThreadPoolExecutor() as pool:
                    busy = [
                        pool.submit(repeat, trial.submit, submitter),
                        pool.submit(repeat, trial.upload, uploader),
                    ]
                    pipe.send("promote")
                    time.sleep(random.uniform(0.05, 0.6))
                    process.kill()
                for each in busy:
                    each.result()
            process.kill()
            process.join()
            with suppress(EOFError, ConnectionError):
                while True:
                    trial.promotions.append(pipe.recv())
    print(f"| Over {kills} kills | Count |\n|---|---|")
    acknowledged = {"Submits": trial.labels, "Uploads": trial.uploads, "Promotions": trial.promotions}
    for name, items in acknowledged.items():
        print(f"| {name} acknowledged | {len(items)} |")
    for name, count in faults.items():
        print(f"| {name} | {count} |")
    if faults.total():
        raise SystemExit(1)


if __name__ == "__main__":
    main()
