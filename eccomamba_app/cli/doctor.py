"""`eccomamba doctor`."""

import platform
import tempfile
from importlib import metadata
from importlib.util import find_spec

import typer

from eccomamba_app.cli.shared import Device, print_table
from eccomamba_app.errors import EccoMambaError


def doctor(device: Device = None) -> None:
    """Check the installation, the scan kernels and each model. The exit status is 1 after a fault."""
    import torch

    from eccomamba_app.devices import choose_device, has_bfloat16
    from eccomamba_app.inference.segmenter import Segmenter
    from eccomamba_app.network import selective_scan
    from eccomamba_app.registry import Registry
    from eccomamba_app.server import launch
    from eccomamba_app.storage import home

    chosen, faults = choose_device(device), []
    processor = (
        torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else f"{torch.get_num_threads()} threads"
    )
    rows = [
        ("EccoMamba", f"{metadata.version('eccomamba')} on Python {platform.python_version()}"),
        ("PyTorch", str(torch.__version__)),
        ("Device", f"{chosen}, {processor}, {'bfloat16' if has_bfloat16(chosen) else 'float32'}"),
        ("Scan kernel in use", selective_scan.kernel_name(chosen)),
        *((f"Scan kernel {name}", status) for name, status in selective_scan.report(chosen)),
        *((f"Extra {extra}", _installed(extra, package)) for extra, package in _EXTRAS.items()),
    ]
    try:
        home().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=home()).close()
        rows.append(("Data folder", str(home())))
    except OSError as error:
        faults.append(
            ("Data folder", f"{home()}: {error.strerror}. Set ECCOMAMBA_HOME to a writable folder.")
        )
    if find_spec("monailabel"):
        try:
            launch.load()
            rows.append(("Server", "loads"))
        except EccoMambaError as error:
            faults.append(("Server", str(error)))
    for name in Registry().names():
        try:
            segmenter = Segmenter.load(name, chosen)
            blank = torch.zeros(1, segmenter.card.network.in_channels, 64, 64, device=chosen)
            if segmenter.predict(blank).isfinite().all():
                rows.append((f"Model {name}", f"{segmenter.version} runs"))
            else:
                faults.append((f"Model {name}", f"{segmenter.version} gives NaN. Roll it back."))
        except EccoMambaError as error:
            faults.append((f"Model {name}", str(error)))
    print_table(["Check", "Result"], rows + [(check, f"FAULT: {text}") for check, text in faults])
    if faults:
        raise typer.Exit(1)


_EXTRAS = {"server": "monailabel", "ray": "ray"}


def _installed(extra: str, package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f'not installed; to add it, run pip install ".[{extra}]" in the source folder'
