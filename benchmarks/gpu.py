"""Every GPU test and benchmark, as one table. It needs pytest, and nothing from the server extra.

python -m benchmarks.gpu

`--device cpu` rehearses the command without a GPU, at small sizes. The exit status is 1 if a test fails or
a benchmark cannot run; a missed target is only shown.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.scans import saved_ct
from eccomamba_app import Segmenter, io
from eccomamba_app.corrections import Session
from eccomamba_app.devices import choose_device, has_bfloat16
from eccomamba_app.network import EccoMamba, for_inference, selective_scan
from eccomamba_app.network.vss import SS2D
from eccomamba_app.registry.architecture import PRESETS

ROOT = Path(__file__).parents[1]
TEST_SECONDS = 300
CT_SHAPE = 512, 512, 119
NONE = "-"

Row = tuple[str, str, str, str, str]  # work, result, peer, ratio, target


def milliseconds(call: Callable[[], object], device: torch.device) -> float:
    """The median wall time of a finished call, over about a third of a second, after warming up."""

    def once() -> float:
        started = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - started

    warm = [once() for _ in range(3 if device.type == "cuda" else 1)]
    return 1000 * statistics.median(once() for _ in range(int(np.clip(0.3 / warm[-1], 3, 100))))


def tests(device: torch.device) -> Iterator[Row]:
    """A GPU test has `cuda` in its name. Only their files are collected, as others import the server."""
    files = [
        path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "cuda.is_available" in path.read_text()
    ]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "cuda", *map(str, files)]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=TEST_SECONDS, check=False
    )
    yield "GPU tests", done.stdout.strip().rpartition("\n")[2], NONE, NONE, "none fails"
    if done.returncode:
        raise RuntimeError(f"pytest ended with status {done.returncode}\n{done.stdout}{done.stderr}")


def blocks(device: torch.device) -> Iterator[Row]:
    """The whole SS2D block in mixed precision; only the scan differs between the two sides."""
    paper, on_gpu = PRESETS["paper"], device.type == "cuda"
    own, peer = ("triton", "mamba-ssm") if on_gpu else ("numba", "chunked")
    status = dict(selective_scan.report(device))[peer]
    half = torch.bfloat16 if has_bfloat16(device) else torch.float16

    def step(name: str, block: SS2D, x: torch.Tensor, backward: bool) -> None:
        with selective_scan.using(name), torch.set_grad_enabled(backward), torch.autocast(device.type, half):
            y = block(x)
        if backward:
            torch.autograd.grad(y, [x, *block.parameters()], y.detach())

    for stage, width in enumerate(paper.widths if on_gpu else paper.widths[:1]):
        side = 56 >> stage if on_gpu else 7
        block = SS2D(width, paper.vss_states, paper.vss_expansion).to(device)
        for batch in (1, 24) if on_gpu else (1,):
            x = torch.randn(batch, side, side, width, device=device, requires_grad=True)
            for backward in (False, True):
                work = (
                    f"SS2D {side}x{side}x{width}, batch {batch}, {'with backward' if backward else 'forward'}"
                )
                ours = milliseconds(partial(step, own, block, x, backward), device)
                if status in ("works", "in use"):
                    theirs = milliseconds(partial(step, peer, block, x, backward), device)
                    yield work, f"{ours:.2f} ms", f"{peer}: {theirs:.2f} ms", f"{theirs / ours:.1f}x", "2x"
                else:
                    yield work, f"{ours:.2f} ms", f"{peer}: {status}", "not measured", "2x"


def graphs(device: torch.device) -> Iterator[Row]:
    side = 224 if device.type == "cuda" else 64
    for preset in ("compact", "paper") if device.type == "cuda" else ("tiny",):
        network = EccoMamba(PRESETS[preset]).to(device).eval()
        x = torch.randn(1, network.architecture.in_channels, side, side, device=device)
        replayed, plain = (
            milliseconds(partial(for_inference(network, graphs=chosen), x), device)
            for chosen in (True, False)
        )
        work = f"`{preset}`, {side}x{side}, as a CUDA graph"
        yield work, f"{replayed:.2f} ms", f"without: {plain:.2f} ms", f"{plain / replayed:.1f}x", NONE


def requests(device: torch.device) -> Iterator[Row]:
    """A request's work without HTTP: read the file, segment, write the labels. Then clicks on the result."""
    shape = CT_SHAPE if device.type == "cuda" else (128, 128, 30)
    size, segmenter = "x".join(map(str, shape)), Segmenter.load("abdomen", device)
    with tempfile.TemporaryDirectory() as folder:
        source, labels = saved_ct(shape, Path(folder, "ct.nii.gz")), Path(folder, "labels.nrrd")
        taken = milliseconds(lambda: segmenter.segment(source).save(labels), device)
        yield f"{size} CT, .nii.gz to .nrrd", f"{taken:.0f} ms", NONE, NONE, "1000 ms"
        image = io.read_volume(source)
    taken = milliseconds(partial(segmenter.segment, image), device)
    yield f"{size} CT, already in memory", f"{taken:.0f} ms", NONE, NONE, NONE

    session = Session(segmenter, image)
    organs = np.argwhere(session.mask)
    points = iter(np.random.default_rng(0).permutation(organs)[:200].tolist())
    # Each call takes the last click back and applies a new one.
    taken = milliseconds(lambda: session.clicks({0: [tuple(next(points))]}), device)
    yield "A click on that CT", f"{taken:.0f} ms", NONE, NONE, "100 ms"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    name = parser.parse_args().device
    if name != "cpu" and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device. `--device cpu` rehearses the command without one.")
    started, device, failed = time.perf_counter(), choose_device(name), False
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else "A rehearsal on the CPU"
    statuses = "; ".join(f"{kernel}: {status}" for kernel, status in selective_scan.report(device))
    print(f"{processor}, PyTorch {torch.__version__}. Scan back ends: {statuses}.\n")
    print("| Work | Result | Peer | Ratio | Target |\n|---|---|---|---|---|")
    for part in (tests, blocks, graphs, requests):
        try:
            for row in part(device):
                print(f"| {' | '.join(row)} |", flush=True)
        except Exception:  # time on a GPU is scarce, so the other parts still run
            traceback.print_exc()
            print(f"| {part.__name__} | FAILED | {NONE} | {NONE} | {NONE} |")
            failed = True
    print(f"\nThe whole run took {time.perf_counter() - started:.0f} s.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
