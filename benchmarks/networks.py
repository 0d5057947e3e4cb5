"""The networks on the CPU, against the plain scan and nnU-Net's 2D shape.

python -m benchmarks.networks [--repeats N]
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial

import torch
from monai.networks.nets import DynUNet

from eccomamba_app import process
from eccomamba_app.network import EccoMamba, for_inference, selective_scan
from eccomamba_app.registry import Registry
from eccomamba_app.registry.architecture import PRESETS


def dynunet(in_channels: int, classes: int, **options: object) -> DynUNet:
    return DynUNet(
        spatial_dims=2,
        in_channels=in_channels,
        out_channels=classes,
        kernel_size=[3] * 6,
        strides=[1] + [2] * 5,
        upsample_kernel_size=[2] * 5,
        filters=[32, 64, 128, 256, 512, 512],
        **options,
    )


@torch.no_grad()
def milliseconds(calls: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """The best time of each call. They take turns, so that a busy spell slows them alike."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(repeats):
        for name, call in calls.items():
            for _ in range(2):  # the second finds its weights in the cache, as the slices of a volume do
                started = time.perf_counter()
                call()
                best[name] = min(best[name], 1000 * (time.perf_counter() - started))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=8)
    repeats = parser.parse_args().repeats
    process.configure()

    rows = []
    cardiac = Registry().serving("cardiac").card.network
    for name, architecture, height in (("paper", PRESETS["paper"], 224), ("cardiac", cardiac, 256)):
        network = EccoMamba(architecture).eval()  # untrained weights time the same
        x = torch.randn(1, architecture.in_channels, height, 224)
        exact, default = for_inference(network, "float32"), for_inference(network)
        peer = dynunet(1, architecture.classes).eval()
        calls = {
            "float32": partial(exact, x),
            "default": partial(default, x),
            "peer": partial(peer, x[:, :1]),
        }
        times = milliseconds(calls, repeats)
        peers = {"`DynUNet`, float32": times["peer"]}
        if name == "paper":
            with selective_scan.using("reference"):
                peers = milliseconds({"itself on the reference scan": partial(exact, x)}, 1) | peers
        for label, slow in peers.items():
            ours = " | ".join(
                f"{times[key]:.1f} ms, {slow / times[key]:.1f}x" for key in ("float32", "default")
            )
            rows.append(f"| `{name}`, {height}x224 | {label} | {slow:.0f} ms | {ours} |")

    precision = str(default.dtype).removeprefix("torch.")
    print(f"Threads: {torch.get_num_threads()}. Scan: {selective_scan.kernel_name('cpu')}.\n")
    print(f"| One slice | Peer | Peer's time | float32 | Default ({precision}) |\n|---|---|---|---|---|")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
