"""Eight clients ask, click and submit while a model trains. Is /info still quick, and memory level?"""

import argparse
import itertools
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from monailabel.client import MONAILabelClient

from tests.server import scans
from tests.server.harness import Script, Server, wait_for

CLIENTS = 8
CASES = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--requests", type=int, default=500, help="Counting Next Sample, inference and submits."
    )
    total = parser.parse_args().requests
    with tempfile.TemporaryDirectory() as temporary:
        (studies := Path(temporary) / "studies").mkdir()
        for seed in range(CASES):
            scans.heart(studies / f"patient{seed:03}.nii.gz", seed)
        with Server(studies, Path(temporary) / "home") as server:
            report(server, total)


def report(server: Server, total: int) -> None:
    first = Script(server.url)
    first.submit(first.next_sample("random")["id"], scans.heart_segments())
    first.train("cardiac", 60.0)
    wait_for(lambda: first.client.train_status()["fraction"] or not first.client.train_status(True))

    process, counter, done = psutil.Process(server.process.pid), itertools.count(), threading.Event()
    memory, failures, waits = [], [], []

    def work(number: int) -> None:
        script, generator = Script(server.url, f"user{number}"), np.random.default_rng(number)
        case, scene = "", {}

        def next_sample() -> None:
            nonlocal case
            case = (script.next_sample() or script.next_sample("review"))["id"]

        def click() -> None:
            point = generator.choice(np.argwhere(scans.heart_labels() == 1)).tolist()
            scene.update(script.infer("cardiac_clicks", case, **{"right ventricle": [point]}))

        def scribble() -> None:
            names, file = [{"name": name} for name in scene], script.label_file(case, scene)
            scene.update(
                script.infer("cardiac_refine", case, file, label_info=names, selected_label_name="myocardium")
            )

        steps = (
            next_sample,
            lambda: scene.update(script.infer("cardiac", case)),
            click,
            lambda: script.request(
                "cardiac_slice", case, {"label": "right ventricle", "foreground": [(3, 3, 2)]}
            ),
            scribble,
            lambda: script.submit(case, scene),
        )
        for step in itertools.cycle(steps):
            if next(counter) >= total:
                return
            try:
                step()
            except Exception as error:
                failures.append(getattr(error, "msg", repr(error)))
            memory.append(process.memory_info().rss / 1e6)

    def ask_info() -> None:
        client = MONAILabelClient(server.url)
        while not done.wait(0.1):
            began = time.perf_counter()
            client.info()
            waits.append(time.perf_counter() - began)

    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS + 1) as pool:
        asking = pool.submit(ask_info)
        try:
            list(pool.map(work, range(CLIENTS)))
        finally:
            done.set()
        asking.result()
    fifths = ", ".join(f"{np.median(part):.0f}" for part in np.array_split(memory, 5))
    print("| Measure | Result |\n|---|---|")
    print(f"| Requests from {CLIENTS} clients | {len(memory)} in {time.perf_counter() - began:.0f} s |")
    print(f"| Failed | {len(failures)} |")
    print(f"| Still training at the end | {'yes' if first.client.train_status(True) else 'no'} |")
    print(f"| /info: median, 95th percentile | {np.median(waits):.3f} s, {np.quantile(waits, 0.95):.3f} s |")
    print(f"| The server's memory in each fifth of the run (MB) | {fifths} |")
    if failures:
        raise SystemExit("\n".join(set(failures)))


if __name__ == "__main__":
    main()
