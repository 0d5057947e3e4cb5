import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

from eccomamba_app import io
from eccomamba_app.cli import app
from eccomamba_app.datasets import load_case, open_dataset
from eccomamba_app.errors import ConflictError, StorageError
from eccomamba_app.image.volume import Grid, Volume
from eccomamba_app.registry import Registry
from eccomamba_app.server import users
from eccomamba_app.studies import Datastore, LabelVersion, labelled_cases
from eccomamba_app.studies.location import folder_of
from eccomamba_app.studies.memory import Memory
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


def label(store, case, seed, labelled=NAMES):
    opened = store.open(case)
    version = LabelVersion(
        case=case, content=opened.content, sender=str(seed), model="cardiac", names=NAMES, labelled=labelled
    )
    return store.add_label(opened, mask_of(seed), Registry().serving("cardiac").card, version)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


WRITER = """
import itertools, pathlib, sys
from tests.datastore.test_datastore import Datastore, label
store = Datastore(pathlib.Path(sys.argv[1]))
for seed in itertools.count(int(sys.argv[2])):
    print(label(store, "a", seed).number, seed, flush=True)
    store.mirror("a")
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
    store = Datastore(tmp_path)
    history = store.history("a")
    assert [version.number for version in history] == list(range(1, len(history) + 1))
    for number, seed in (map(int, line.split()) for line in lines):
        assert (store.read_label(store.version("a", number)) == mask_of(seed)).all()
    assert all((store.read_label(version) == mask_of(int(version.sender))).all() for version in history)


def test_of_simultaneous_uploads_under_one_name_one_wins(tmp_path):
    def upload(seed):
        file = scan(tmp_path / f"{seed}.nii.gz", seed)
        try:
            return Datastore(tmp_path / "studies").add_image("a", file, io.read_volume(file)).content
        except ConflictError:
            return None

    with ThreadPoolExecutor(4) as pool:
        assert [content for content in pool.map(upload, range(4)) if content] == [
            Datastore(tmp_path / "studies").content("a")
        ]


def test_a_label_follows_its_voxels_into_another_format_but_not_to_a_mirrored_header(tmp_path):
    store = Datastore(tmp_path)
    scan(tmp_path / "a.nii.gz")
    label(store, "a", 1)
    (tmp_path / "a.nii.gz").unlink()
    scan(tmp_path / "a.nrrd")
    assert [case.image.name for case in labelled_cases(tmp_path)] == ["a.nrrd"]
    scan(tmp_path / "a.nrrd", affine=np.diag([-1.3, 1.3, 8, 1]))
    assert labelled_cases(tmp_path) == []


def test_the_copy_of_a_replaced_scans_label_goes_whatever_its_format(tmp_path):
    store, tilted = Datastore(tmp_path), np.diag([1.3, 1.3, 8, 1])
    tilted[1, 2] = 2
    for affine in (None, tilted):
        scan(tmp_path / "a.nrrd", affine=affine)
        with mock.patch.object(store, "mirror", side_effect=OSError):  # as on a full disk
            label(store, "a", 1)
        store.mirror("a")
    assert [path.name for path in (tmp_path / "labels" / "final").iterdir()] == ["a.nrrd"]


def test_one_scan_under_two_names_is_trained_on_once(tmp_path):
    store = Datastore(tmp_path)
    for case in ("b", "a"):
        scan(tmp_path / f"{case}.nii.gz")
        label(store, case, 1)
    assert [case.id for case in labelled_cases(tmp_path)] == ["b"]


def test_files_that_share_a_stem_are_two_cases(tmp_path):
    scan(tmp_path / "a.nii.gz")
    scan(tmp_path / "a.nrrd", seed=1)
    assert set(Datastore(tmp_path).entries()) == {"a.nii.gz", "a.nrrd"}


def test_a_pacs_keeps_its_labels_when_the_login_or_the_query_changes():
    first = folder_of("https://ana:one@pacs.example/dicom-web/")
    assert first == folder_of("https://ana:two@pacs.example/dicom-web?Modality=CT")
    assert first != folder_of("https://other.example/dicom-web")


def test_an_index_from_a_newer_release_is_left_alone(tmp_path):
    with closing(sqlite3.connect(Datastore(tmp_path).index.path)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(StorageError, match="newer EccoMamba"):
        Datastore(tmp_path)


def test_scratch_folders_are_cleared_once_their_process_is_gone(tmp_path):
    (tmp_path / "process-dead").mkdir()
    (tmp_path / "process-dead" / "scan.nii").touch()
    first, second = Scratch(tmp_path), Scratch(tmp_path)
    assert set(tmp_path.glob("process-*")) == {first.path, second.path}


def test_memory_keeps_to_its_budget_but_never_drops_the_newest():
    memory = Memory(budget=10)
    for key in "abc":
        memory.put(key, key, 4)
        memory.get("a")
    assert [memory.get(key) for key in "abc"] == ["a", None, "c"]
    memory.put("d", "d", 99)
    assert [memory.get(key) for key in "acd"] == [None, None, "d"]


def test_the_labels_command_lists_and_restores(tmp_path):
    store = Datastore(tmp_path)
    scan(tmp_path / "[b]a.nii.gz")
    label(store, "[b]a", 1)
    label(store, "[b]a", 2)
    assert command("labels", "restore", "[b]a", 1, "--studies", tmp_path).exit_code == 0
    lines = command("labels", "list", "--studies", tmp_path).output.splitlines()
    assert [line.split()[:2] for line in lines[1:]] == [["[b]a", "1"], ["[b]a", "2"], ["[b]a", "3"]]
    assert (io.read_labels(tmp_path / "labels" / "final" / "[b]a.nii.gz").voxels == mask_of(1)).all()
    assert "1 to 3" in str(command("labels", "restore", "[b]a", 9, "--studies", tmp_path).exception)


@pytest.mark.parametrize(("layout", "ending"), [("decathlon", ""), ("nnunet", "_0000")])
def test_an_export_reads_back_as_a_data_set_without_partly_labelled_cases(tmp_path, layout, ending):
    store, out = Datastore(tmp_path / "studies"), tmp_path / "out"
    for seed, (case, labelled) in enumerate({"case 1": NAMES, "partly": NAMES[:1]}.items()):
        scan(store.folder / f"{case}.nrrd", seed)
        label(store, case, seed, labelled)
    arguments = ("labels", "export", out, "--studies", store.folder, "--format", layout)
    assert "Left out 1" in command(*arguments).output
    [case] = open_dataset(out).cases
    assert case.image.name == f"case_1{ending}.nii.gz"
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
