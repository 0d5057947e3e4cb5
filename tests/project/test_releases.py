"""What a release stored opens whole. The release's own code, from the repository's history, writes it."""

import csv
import os
import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import requests

pytest.importorskip("monailabel")

from eccomamba_app import Segmenter
from eccomamba_app.datasets import open_dataset
from eccomamba_app.server import users
from tests.server import scans
from tests.server.harness import Script, Server
from tests.server.helpers import same_segments

RIGHT, WALL, LEFT = scans.HEART
RELEASES = ["cae9364"]


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    """The environment in which Python finds the release, and not this checkout."""
    archive = subprocess.run(
        ["git", "archive", request.param], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip("this checkout lacks the history")
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "release", filter="data")
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": str(tmp_path / "release")}


def command(env, *arguments):
    line = [sys.executable, "-m", "eccomamba_app", *map(str, arguments)]
    return subprocess.run(line, env=os.environ | env, capture_output=True, text=True, check=True).stdout


def measured(out):
    with (out / "measurements.csv").open(encoding="utf-8-sig") as file:
        return [(row["series"], row["value"], row["labels"]) for row in csv.DictReader(file)]


def test_a_studies_folder_a_home_and_a_batch_folder(release, home, tmp_path):
    studies, out, truth = tmp_path / "studies", tmp_path / "out", scans.heart_segments()
    shifted = {name: np.roll(mask, 2, axis=0) for name, mask in truth.items()}
    for seed, case in enumerate("abc"):
        scans.heart(studies / f"{case}.nii.gz", seed)
    for model in ("cardiac", "abdomen"):
        command(release, "models", "export", model, tmp_path / model)
        command(release, "models", "import", tmp_path / model)
        command(release, "models", "promote", model, "v1")
    command(release, "segment", studies, "-o", out)
    with Server(studies, home, env=release) as server:
        ana = Script(server.url, "ana")
        for masks in (shifted, truth):
            ana.submit("a", masks)
        ana.submit("b", {LEFT: truth[LEFT]})
        ana.infer("cardiac", "c")
        ana.infer("cardiac_clicks", "c", **{RIGHT: [(104, 98, 2)]})
        history = {case: ana.history(case) for case in "ab"}
    secret = command(release, "users", "add", "bo").partition("/u/")[2].split()[0]
    rows, report = measured(out), (out / "c" / "c.nii.gz").stat().st_mtime_ns
    assert "corrected" in {row[2] for row in rows}

    assert [case.id for case in open_dataset(studies).cases] == ["a", "b"]
    command({}, "segment", studies, "-o", out)
    assert (measured(out), (out / "c" / "c.nii.gz").stat().st_mtime_ns) == (rows, report)
    ct = Segmenter.load("abdomen").segment(scans.abdomen(tmp_path / "ct.nii.gz"))
    assert (ct.version, len(ct.card.labels)) == ("v1", 8) and (ct.labels.voxels == 5).sum() > 5000
    assert users.identify(secret) == "bo"
    with Server(studies, home) as server:
        ana = Script(server.url, "ana")
        for case, versions in history.items():
            for old, new in zip(versions, ana.history(case), strict=True):
                assert old.items() <= new.items()
        assert same_segments(ana.stored("a", version=1), shifted) and same_segments(ana.stored("a"), truth)
        assert same_segments(ana.stored("b"), {LEFT: truth[LEFT]})
        clicked = ana.infer("cardiac_clicks", "c", **{RIGHT: [(104, 98, 2), (104, 6, 4)]})[RIGHT]
        assert clicked[104, 98, 2] and clicked[104, 6, 4] and clicked[truth[RIGHT]].mean() > 0.5
        assert ana.submit("a", shifted)["version"] == 3
        assert ana.counts()["completed"] == 2 and requests.get(f"{server.url}/status").ok
