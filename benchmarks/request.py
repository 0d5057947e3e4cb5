"""Time and memory of requests for a 512x512x119 CT, over HTTP, through the stock client."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import SimpleITK as sitk

from benchmarks.scans import saved_ct
from tests.server.harness import Script, Server, voxels_of

CLICKS = 8
WHOLE, MEMORY = "Auto Segmentation, reading the scan included", "The server's peak memory (GB)"


def peak_gb(pid: int | str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def ours(scan: Path, folder: Path, checkout: Path) -> dict[str, float]:
    """Seconds from sending each request to having its reply on disk, and the server's peak memory."""
    (studies := folder / "studies").mkdir(parents=True)
    times: dict[str, list[float]] = {}
    with Server(studies, folder / "home", env={"PYTHONSAFEPATH": "1", "PYTHONPATH": str(checkout)}) as server:
        script = Script(server.url).upload(saved_ct((96, 96, 24), folder / "small.nii.gz", 1), "small")
        own = list(script.infer("abdomen", "small"))  # waits for the server's own warm-up
        script.infer("abdomen_clicks", "small", liver=[(48, 48, 12)])

        def timed(name: str, model: str, params: dict[str, object], label: str | None = None) -> str:
            began = time.perf_counter()
            file = script.request(model, "ct", params, label)
            times.setdefault(name, []).append(time.perf_counter() - began)
            return file

        scan.rename(studies / "ct.nii.gz")  # the server has neither read nor scored it yet
        mask = voxels_of(timed(WHOLE, "abdomen", {}))
        outside = np.argwhere((mask[:-6] == 0) & (mask[6:] == 5))
        points = np.random.default_rng(0).choice(outside, 2 * CLICKS + 1).tolist()
        for count in range(1, CLICKS + 1):
            name = "First click" if count == 1 else "Later clicks (median)"
            timed(name, "abdomen_clicks", {"liver": points[:count], "label": "liver"})
        for point in points[CLICKS:-1]:
            params = {"label": "liver", "foreground": [point], "background": [], "slice": point[2]}
            timed("Click on one slice (median)", "abdomen_slice", params)

        i, j, k = points[-1]
        mask[i : i + 6, j, k] = len(own) + 1
        label = sitk.GetImageFromArray(mask.T.astype(np.int16))
        label.CopyInformation(sitk.ReadImage(studies / "ct.nii.gz"))
        sitk.WriteImage(label, file := str(folder / "label.nii.gz"))
        names = [*own, "foreground_scribbles"]
        listed = [{"name": name, "id": value} for value, name in enumerate(names, start=1)]
        timed("Scribble", "abdomen_refine", {"label_info": listed, "selected_label_name": "liver"}, file)
        began = time.perf_counter()
        names[-1] = "liver"
        script.client.save_label("ct", file, params={"label_info": [{"name": name} for name in names]})
        times["Submit"] = [time.perf_counter() - began]
        memory = peak_gb(server.process.pid)
    (studies / "ct.nii.gz").rename(scan)
    return {name: median(values) for name, values in times.items()} | {MEMORY: memory}


# MONAI Label's radiology app as its wheel ships it. Its weights are a download, and do not change its speed.
PEER = """
import sys, time
from unittest import mock
sys.path.insert(0, f"{sys.prefix}/monailabel/sample-apps/radiology")
import monai
# Only a debugging transform uses torchvision, whose build on PyPI does not load beside a CPU torch.
sys.modules["torchvision"] = sys.modules["torchvision.utils"] = mock.Mock()
import lib.infers
from monailabel.utils.others.generic import remove_file
labels = {f"structure {value}": value for value in range(1, 25)}
network = monai.networks.nets.SegResNet(
    out_channels=25, init_filters=32, blocks_down=(1, 2, 2, 4), blocks_up=(1, 1, 1), dropout_prob=0.2
)
task = lib.infers.Segmentation(None, network, (1.5, 1.5, 1.5), labels=labels, roi_size=(96, 96, 96))
began = time.perf_counter()
remove_file(task({"image": sys.argv[1], "device": "cpu", "result_extension": ".nrrd"})[0])
print(time.perf_counter() - began, open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def peer(scan: Path) -> tuple[float, float]:
    output = subprocess.run(
        [sys.executable, "-c", PEER, scan], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    seconds, kilobytes = output.split()[-2:]
    return float(seconds), int(kilobytes) * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=3, default=(512, 512, 119))
    parser.add_argument(
        "--peer",
        action="store_true",
        help="Also run MONAI Label's radiology app, without HTTP. It takes minutes and about 13 GB, "
        "and needs scikit-image, shapely, tqdm and expiring_dict.",
    )
    parser.add_argument(
        "--against", type=Path, metavar="CHECKOUT", help="Also time another version's server."
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scan = saved_ct(tuple(arguments.size), Path(temporary) / "ct.nii.gz", 0)
        checkouts = [Path.cwd(), *filter(None, [arguments.against])]
        rounds = [
            [ours(scan, Path(temporary, f"{turn}-{n}"), each) for n, each in enumerate(checkouts)]
            for turn in range(arguments.rounds)
        ]
        columns = [
            {name: median(run[name] for run in runs) for name in runs[0]}
            for runs in zip(*rounds, strict=True)
        ]
        print(f"| {'x'.join(map(str, arguments.size))} CT |", " | ".join(map(str, checkouts)), "|")
        print("|---" * (len(columns) + 1), "|", sep="")
        for name in columns[0]:
            print(f"| {name} |", " | ".join(f"{column[name]:.2f}" for column in columns), "|", flush=True)
        if arguments.peer:
            seconds, memory = peer(scan)
            slower, larger = seconds / columns[0][WHOLE], memory / columns[0][MEMORY]
            print(f"\nThe radiology app: {seconds:.0f} s ({slower:.0f}x), {memory:.1f} GB ({larger:.0f}x)")


if __name__ == "__main__":
    main()
