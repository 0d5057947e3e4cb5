import json
import os
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from typer.testing import CliRunner

from eccomamba_app import io
from eccomamba_app.cli import app
from eccomamba_app.datasets import load_case, open_dataset
from eccomamba_app.errors import ConflictError, InputError, StorageError
from eccomamba_app.image.volume import Grid, Volume
from eccomamba_app.io import sources
from eccomamba_app.registry import Registry
from eccomamba_app.server import users
from eccomamba_app.studies import LabelVersion, Scan, Studies, cases, files, folder_of, label_files
from eccomamba_app.studies.index import FORMAT
from eccomamba_app.studies.scratch import Scratch

NAMES = ("right ventricle", "myocardium", "left ventricle")
SHAPE = (6, 5, 4)


def scan(path, seed=0, affine=None):
    voxels = np.random.default_rng(seed).integers(0, 900, SHAPE, np.int16)
    io.write_volume(
        Volume(voxels, Grid(SHAPE, np.diag([1.3, 1.3, 8, 1]) if affine is None else affine)), path
    )
    return path


def mask_of(seed):
    return np.random.default_rng(seed).integers(0, 4, SHAPE, np.uint8)


def label(studies, case, seed, labelled=NAMES, model="cardiac"):
    opened = studies.open(case)
    version = LabelVersion(
        case=case, content=opened.content, sender=str(seed), model=model, names=NAMES, labelled=labelled
    )
    version = studies.add_label(opened.image.with_voxels(mask_of(seed)), version)
    label_files.mirror(studies, case, str)
    return version


def senders(studies):
    """Of each case's current label."""
    list(studies.follow_changes(thorough=True))
    return {case: int(version.sender) for case, version in studies.all_current().items()}


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def labelled(tmp_path):
    """The cases `a` and `b`, with the labels 1 and 2."""
    studies = Studies(tmp_path / "studies")
    for seed, case in enumerate("ab", start=1):
        scan(studies.folder / f"{case}.nii.gz", seed)
        label(studies, case, seed)
    return studies


WRITER = """
import itertools, pathlib, sys
from tests.studies.test_studies import Studies, label
studies = Studies(pathlib.Path(sys.argv[1]))
for seed in itertools.count(int(sys.argv[2])):
    print(label(studies, "a", seed).number, seed, flush=True)
"""


def test_concurrent_writers_that_are_killed_lose_no_acknowledged_label(tmp_path, request):
    scan(tmp_path / "a.nii.gz")
    writers = [
        subprocess.Popen(
            [sys.executable, "-c", WRITER, tmp_path, str(first)],
            stdout=subprocess.PIPE,
            cwd=request.config.rootpath,
        )
        for first in (0, 10**6)
    ]
    lines = [writer.stdout.readline() for writer in writers for _ in range(5)]
    for writer in writers:
        with writer:
            writer.kill()
            lines += writer.stdout.readlines()
    history = Studies(tmp_path).history
    versions = history.versions("a")
    assert [version.number for version in versions] == list(range(1, len(versions) + 1))
    for number, seed in (map(int, line.split()) for line in lines):
        assert (history.read(history.version("a", number)).voxels == mask_of(seed)).all()
    assert all((history.read(version).voxels == mask_of(int(version.sender))).all() for version in versions)


def test_of_simultaneous_uploads_under_one_name_one_wins(tmp_path):
    def upload(seed):
        studies, file = Studies(tmp_path / "studies"), scan(tmp_path / f"{seed}.nii.gz", seed)
        image = io.read_volume(file)
        try:
            return studies.add_image("a", file, Scan(None, image, studies.cases.identify(image))).content
        except ConflictError:
            return None

    with ThreadPoolExecutor(4) as pool:
        winners = [content for content in pool.map(upload, range(4)) if content]
    assert winners == [Studies(tmp_path / "studies").content("a")]


def test_a_label_follows_its_voxels_into_another_format_but_not_to_a_mirrored_header(labelled):
    (labelled.folder / "a.nii.gz").unlink()
    scan(labelled.folder / "a.nrrd", 1)
    assert [case.image.name for case in open_dataset(labelled.folder).cases] == ["a.nrrd", "b.nii.gz"]
    scan(labelled.folder / "a.nrrd", 1, affine=np.diag([-1.3, 1.3, 8, 1]))
    assert senders(labelled) == {"b": 2}


@pytest.mark.parametrize("restart", [False, True])
def test_an_id_stays_when_other_files_appear(labelled, restart):
    for name in (
        "a.seg.nrrd",
        "a_mask.nii.gz",
        "b.nrrd",
        "labelsTr/c.nii.gz",
        "p1/ct.mha",
        "x.nii",
        "x.nrrd",
    ):
        scan(labelled.folder / name, 7)
    studies = Studies(labelled.folder) if restart else labelled
    assert set(studies.cases.entries()) == {"a", "b", "b.nrrd", "p1/ct", "x.nii", "x.nrrd"}
    assert senders(studies) == {"a": 1, "b": 2}
    (labelled.folder / "x.nii").unlink()
    assert "x.nrrd" in Studies(labelled.folder).cases.entries()


@pytest.mark.parametrize("restart", [False, True])
def test_labels_follow_a_move_and_an_exchange_of_names(labelled, restart):
    folder = labelled.folder

    def final():
        for case in studies.tables.undelivered("final"):
            label_files.mirror(studies, case, str)
        paths = (folder / "labels" / "final").rglob("*.nii.gz")
        return {
            io.stem(path): [seed for seed in (1, 2) if (io.read_labels(path).voxels == mask_of(seed)).all()]
            for path in paths
        }

    (folder / "a.nii.gz").rename(folder / "x")
    (folder / "b.nii.gz").rename(folder / "a.nii.gz")
    (folder / "x").rename(folder / "b.nii.gz")
    studies = Studies(folder) if restart else labelled
    assert senders(studies) == {"a": 2, "b": 1} and final() == {"a": [2], "b": [1]}
    (folder / "site").mkdir()
    (folder / "a.nii.gz").rename(folder / "site" / "c.nii.gz")
    studies = Studies(folder) if restart else labelled
    assert senders(studies) == {"site/c": 2, "b": 1} and final() == {"c": [2], "b": [1]}
    assert studies.find("a").id == "site/c"
    assert {case.id: case.patient for case in open_dataset(folder).cases} == {"b": "a", "site/c": "b"}


def test_a_change_is_noticed_in_a_data_file_and_without_a_new_stamp(tmp_path, monkeypatch):
    header = "NRRD0004\ntype: uint8\ndimension: 3\nsizes: 6 5 4\nencoding: raw\ndata file: a.raw\n\n"
    (tmp_path / "a.nhdr").write_text(header)
    (raw := tmp_path / "a.raw").write_bytes(bytes(120))
    studies, times = Studies(tmp_path), raw.stat()
    label(studies, "a", 1)
    raw.write_bytes(bytes(119) + b"\1")
    os.utime(raw, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert senders(studies) == {}
    label(studies, "a", 2)
    stamp = sources.stamp_of(tmp_path / "a.nhdr")
    for module in (cases, files):  # as on a file system that keeps no change time
        monkeypatch.setattr(module, "stamp_of", lambda path: stamp)
    raw.write_bytes(bytes(120))
    assert studies.current("a", studies.content("a", verify=True)).sender == "1"


def test_a_large_folder_shows_new_files_at_once_and_rewritten_ones_when_looked_at(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHEAP_FILES", 0)
    monkeypatch.setattr(files, "SETTLED_NS", 0)
    listing = files.Listing(tmp_path)
    path = scan(tmp_path / "p1" / "a.nii")
    first = listing.renew()
    path.write_bytes(path.read_bytes() + b" ")
    assert listing.renew() is first and listing.renew(thorough=True) != first
    scan(tmp_path / "p1" / "b.nii")
    assert list(listing.renew()) == ["p1/a.nii", "p1/b.nii"]


@pytest.mark.parametrize("loss", ["deleted", "emptied", "cut short", "an older backup", "deleted in use"])
def test_a_lost_index_is_rebuilt_with_the_history(labelled, loss):
    backup = labelled.index.path.read_bytes()
    label(labelled, "a", 3, NAMES[:2])
    labelled.restore("a", 1, "4")
    scan(labelled.folder / "a.nrrd", 9)
    before, whole = labelled.history.versions("a"), labelled.index.path.read_bytes()
    labelled.index.path.unlink()
    if (
        left := {"emptied": b"", "cut short": whole[: len(whole) // 2], "an older backup": backup}.get(loss)
    ) is not None:
        labelled.index.path.write_bytes(left)
    studies = labelled if loss == "deleted in use" else Studies(labelled.folder)
    assert studies.history.versions("a") == before
    assert senders(studies) == {"a": 4, "b": 2}
    assert label(studies, "a", 5).number == 4


def test_one_scan_under_two_names_is_trained_on_once(labelled):
    shutil.copy(labelled.folder / "b.nii.gz", labelled.folder / "a copy.nii.gz")
    label(labelled, "a copy", 2)
    dataset = open_dataset(labelled.folder)
    assert [case.id for case in dataset.cases] == ["a", "b"] and "another name" in dataset.left_out["a copy"]


def test_a_pacs_keeps_its_labels_when_the_login_or_the_query_changes():
    first = folder_of("https://ana:one@pacs.example/dicom-web/")
    assert first == folder_of("https://ana:two@pacs.example/dicom-web?Modality=CT")
    assert first != folder_of("https://other.example/dicom-web")
    assert first.parent.stat().st_mode & 0o077 == 0


def test_an_index_from_a_newer_release_is_left_alone(tmp_path):
    with closing(sqlite3.connect(Studies(tmp_path).index.path)) as database:
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    with pytest.raises(StorageError, match="newer EccoMamba"):
        Studies(tmp_path)


def test_scratch_folders_are_cleared_once_their_process_is_gone(tmp_path):
    (tmp_path / "process-dead").mkdir()
    (tmp_path / "process-dead" / "scan.nii").touch()
    first, second = Scratch(tmp_path), Scratch(tmp_path)
    assert set(tmp_path.glob("process-*")) == {first.path, second.path}


def test_the_labels_command_lists_and_restores(tmp_path):
    studies = Studies(tmp_path)
    scan(tmp_path / "[b]a.nii.gz")
    label(studies, "[b]a", 1)
    label(studies, "[b]a", 2)
    assert command("labels", "restore", "[b]a", 1, "--studies", tmp_path).exit_code == 0
    lines = command("labels", "list", "--studies", tmp_path).output.splitlines()
    assert [line.split()[:2] for line in lines[2:]] == [["[b]a", "1"], ["[b]a", "2"], ["[b]a", "3"]]
    assert (io.read_labels(tmp_path / "labels" / "final" / "[b]a.nii.gz").voxels == mask_of(1)).all()
    assert "1 to 3" in str(command("labels", "restore", "[b]a", 9, "--studies", tmp_path).exception)


def test_a_removed_patient_is_gone_from_exports_and_then_from_all_that_is_held(labelled, tmp_path):
    folder = labelled.folder
    scan(folder / "Doe_Jane.nii.gz", 3)
    digest = label(labelled, "Doe_Jane", 3).content[:64]
    labelled.image_file("Doe_Jane", reverse=True)
    (folder / "Doe_Jane.nii.gz").unlink()
    output = command("labels", "export", tmp_path / "out", "--studies", folder).output
    assert "Wrote 2 of 3" in output and "(Doe_Jane): the scan is no longer among the studies" in output
    assert "Deleted 1 label versions" in command("labels", "remove", "Doe_Jane", "--studies", folder).output
    for path in (path for path in folder.rglob("*") if path.is_file()):
        assert not any(word.encode() in bytes(path) + path.read_bytes() for word in ("Doe_Jane", digest)), (
            path
        )
    assert senders(Studies(folder)) == {"a": 1, "b": 2}
    assert isinstance(command("labels", "remove", "Doe_Jane", "--studies", folder).exception, InputError)


@pytest.mark.parametrize(("layout", "ending"), [("decathlon", ""), ("nnunet", "_0000")])
def test_an_export_needs_no_model_and_leaves_out_partly_labelled_cases(tmp_path, layout, ending):
    studies, out = Studies(tmp_path / "studies"), tmp_path / "out"
    for seed, (case, known) in enumerate({"case 1": NAMES, "partly": NAMES[:1]}.items()):
        scan(studies.folder / f"{case}.nrrd", seed)
        label(studies, case, seed, known, model="lost")
    (studies.folder / "split.json").write_text('{"test": ["case 1"]}')
    arguments = ("labels", "export", out, "--studies", studies.folder, "--format", layout)
    assert "Left out 1 (partly)" in command(*arguments).output
    [case] = open_dataset(out).cases
    assert (case.image.name, case.split) == (f"case_1{ending}.nii.gz", "test")
    assert (load_case(case, Registry().serving("cardiac").card).labels.voxels == mask_of(0)).all()
    assert json.loads((out / "dataset.json").read_text())["numTraining"] == 1
    assert "in use" in str(command(*arguments).exception)


def test_the_users_command(home):
    address = command("users", "add", "ana", "--server", "https://server.example/").stdout.strip()
    secret = address.removeprefix("https://server.example/u/")
    assert users.identify(secret) == "ana"
    assert (home / "users.json").stat().st_mode & 0o077 == 0
    assert "exists" in str(command("users", "add", "Ana").exception)
    assert command("users", "list").output.startswith("ana\t")
    command("users", "remove", "ana")
    assert users.identify(secret) is None
