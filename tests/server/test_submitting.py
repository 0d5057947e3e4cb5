import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import requests
import SimpleITK as sitk

from eccomamba_app import io
from eccomamba_app.datasets import open_dataset
from eccomamba_app.errors import InputError
from eccomamba_app.image.volume import Grid, Volume
from eccomamba_app.registry import Registry
from eccomamba_app.studies import Entry, PreLabel, Source
from tests.server import scans
from tests.server.harness import Slicer, voxels_of
from tests.server.helpers import refusal, same_segments
from tests.server.scans import HEART, heart_labels, heart_segments

RIGHT, WALL, LEFT = HEART


@pytest.mark.parametrize(
    "scene",
    [
        ["background", RIGHT, WALL, LEFT],
        [LEFT, "background", RIGHT, WALL],
        ["liver", "spleen", WALL, "Segment_1", LEFT, "foreground_scribbles", RIGHT],
        ["Left Ventricle", "MYOCARDIUM", "right_ventricle"],
    ],
)
def test_segments_are_stored_under_the_models_ids_by_name(slicer, scene):
    truth = heart_segments()
    slicer.segments = {name: truth.get(name.lower().replace("_", " "), slicer.empty()) for name in scene}
    reply = slicer.submit()
    assert (slicer.stored() == heart_labels()).all()
    assert (reply["model"], reply["sender"], reply["labelled"]) == ("cardiac", "ana", list(HEART))


def test_no_later_structure_takes_the_name_of_a_missing_one(slicer):
    slicer.segments = {name: heart_segments()[name] for name in (RIGHT, LEFT)}
    slicer.submit()
    sent = slicer.filled()
    assert np.unique(slicer.stored()).tolist() == [0, 1, 3]
    slicer.next_sample("review", auto_run=False)
    assert same_segments(slicer.filled(), sent)
    slicer.click("cardiac_clicks", LEFT, scans.inside(sent[LEFT], 2))
    assert slicer.filled().keys() == {RIGHT, LEFT}
    slicer.segments[LEFT] = slicer.empty()
    slicer.click("cardiac_clicks", LEFT, freeze=True)
    assert slicer.segments[LEFT][scans.inside(sent[LEFT], 2)]


def test_a_layered_segmentation_gives_the_organs_alone(slicer):
    strokes = slicer.empty()
    strokes[20:90, 50:53] = True
    layers = np.stack([np.choose(heart_labels(), [0, 7, 2, 5]), strokes * 1], axis=-1).astype(np.uint8)
    file = sitk.GetImageFromArray(layers.transpose(2, 1, 0, 3), isVector=True)
    file.CopyInformation(slicer.image)
    for number, fields in enumerate(
        [(LEFT, 0, 5), (RIGHT, 0, 7), (WALL, 0, 2), ("foreground_scribbles", 1, 1)]
    ):
        for key, value in zip(("Name", "Layer", "LabelValue"), fields, strict=True):
            file.SetMetaData(f"Segment{number}_{key}", str(value))
    path = str(slicer.folder / "scene.seg.nrrd")
    sitk.WriteImage(file, path)
    slicer.client.save_label("heart", path, params={"label_info": [{"name": RIGHT, "idx": 1}]})
    assert (slicer.stored() == heart_labels()).all()


@pytest.mark.parametrize("factor", [1, 2, 3])
def test_a_cropped_or_subdivided_segmentation_is_placed_on_the_scan(slicer, tmp_path, factor):
    grid, labels = io.read_grid(tmp_path / "heart.nii.gz"), Registry().serving("cardiac").card.labels
    voxels = np.kron(heart_labels()[3:, 5:-2], np.ones((factor,) * 3, np.uint8))
    path = tmp_path / "scene.seg.nrrd"

    def send(corner):
        placing = np.diag([1 / factor] * 3 + [1])
        placing[:3, 3] = np.add(corner, 0.5 / factor - 0.5)
        io.write_labels(Volume(voxels, Grid(voxels.shape, grid.affine @ placing)), path, labels)
        slicer.client.save_label("heart", str(path))

    send((3, 5, 0))
    assert (slicer.stored() == heart_labels()).all()
    assert "another grid" in refusal(send, (3.2, 5, 0))
    assert "another grid" in refusal(send, (3, 5, 2))


@pytest.mark.parametrize("stranger", ["tumour", "liver"])
def test_a_filled_segment_of_unknown_name_is_refused_and_nothing_is_lost(drawn, stranger):
    drawn.segments[stranger] = drawn.empty()
    drawn.segments[stranger][:4, :4] = True
    text = refusal(drawn.submit)
    assert f"'{stranger}'" in text
    assert "Rename or delete" in text
    assert len(drawn.history()) == 1
    assert (drawn.stored() == heart_labels()).all()


def test_a_label_on_another_grid_or_with_stray_values_is_refused(drawn, tmp_path):
    grid, path = io.read_grid(tmp_path / "heart.nii.gz"), tmp_path / "label.nii.gz"
    params = {"label_info": [{"name": name} for name in HEART]}
    for voxels, affine, advice in [
        (heart_labels()[:-2], grid.affine, "another grid"),
        (heart_labels(), grid.affine @ np.diag([1, -1, 1, 1]), "another grid"),
        (np.full(grid.shape, 77, np.uint8), grid.affine, "no segment (77)"),
    ]:
        io.write_volume(Volume(voxels, Grid(voxels.shape, affine)), path)
        assert advice in refusal(drawn.client.save_label, "heart", str(path), params=dict(params))
    assert (drawn.stored() == heart_labels()).all()


def test_an_earlier_version_can_be_listed_and_restored(drawn, studies):
    drawn.segments[LEFT][:, :, 3] = False
    assert drawn.submit()["version"] == 2
    second = drawn.stored()
    assert (second != heart_labels()).any()
    restored = requests.post(f"{drawn.url}/datastore/label/restore?image=heart&version=1").json()
    assert (restored["version"], restored["restored_from"]) == (3, 1)
    assert [each["version"] for each in drawn.history()] == [1, 2, 3]
    assert (drawn.stored() == heart_labels()).all()
    assert (drawn.stored(version=2) == second).all()
    assert (voxels_of(studies / "labels" / "final" / "heart.nii.gz") == heart_labels()).all()


def test_an_empty_segment_is_absent_only_if_the_user_erased_our_proposal(start, slicer):
    slicer.segments[LEFT] = heart_segments()[LEFT]
    reply = slicer.submit()
    assert (reply["absent"], reply["unlabelled"], reply["began_from"]) == ([], [RIGHT, WALL], None)

    slicer.run("cardiac")
    assert WALL in slicer.filled()
    slicer.client.set_server_url(start().url)  # what was proposed outlives a restart
    del slicer.segments[WALL]
    reply = slicer.submit()
    assert reply["absent"] == [WALL]
    assert reply["began_from"] == Registry().serving("cardiac").version
    assert 0 < reply["changed"] < 1


def test_review_opens_the_latest_label_and_the_auto_run_keeps_it(server, drawn):
    drawn.segments[RIGHT] = drawn.empty()
    drawn.submit()
    reviewer = Slicer(server.url, "bo")
    assert reviewer.next_sample("uncertainty") is None
    assert reviewer.next_sample("review")["id"] == "heart"
    assert same_segments(reviewer.filled(), drawn.filled())
    reviewer.segments[WALL] = reviewer.empty()
    reply = reviewer.submit()
    assert (reply["sender"], reply["absent"], reply["unlabelled"]) == ("bo", [WALL], [RIGHT])


def test_other_voxels_never_take_a_name(server, drawn, tmp_path):
    other = Slicer(server.url).load(scans.heart(tmp_path / "other.nii.gz", seed=1), "heart")
    assert "Rename your volume" in refusal(other.upload)
    other.case = "HEART"
    assert "Rename your volume" in refusal(other.upload)
    drawn.client.upload_image(str(scans.heart(tmp_path / "same.nrrd")), "heart")
    assert drawn.client.info()["datastore"] == {"total": 1, "completed": 1}
    assert (drawn.stored() == heart_labels()).all()


def test_no_label_follows_a_name_to_a_replaced_file(server, drawn, studies, tmp_path):
    scans.heart(studies / "heart.nii.gz", seed=1)
    assert requests.get(f"{server.url}/datastore/label?label=heart&tag=final").status_code == 404
    assert "was replaced" in refusal(drawn.submit)
    assert "other voxels" in requests.post(f"{server.url}/datastore/label/restore?image=heart&version=1").text
    other = Slicer(server.url, "bo")
    other.next_sample("random", auto_run=False)
    assert (other.case, other.filled()) == ("heart", {})
    with pytest.raises(InputError, match="no labelled cases"):
        open_dataset(studies)
    shutil.copy(tmp_path / "heart.nii.gz", studies)
    assert (drawn.stored() == heart_labels()).all()


@pytest.mark.parametrize("name", ["2: Abdomen w/o 5.0", "../up", ".hidden", "50% =1+1 <b>ü", "x.nii", "NUL"])
def test_any_node_name_stays_text_and_stays_in_the_folder(start, server, studies, tmp_path, name):
    slicer = Slicer(server.url).load(scans.heart(tmp_path / "a.nii.gz"), name)
    slicer.segments |= heart_segments()
    slicer.submit()
    assert {path.name for path in tmp_path.iterdir()} == {"a.nii.gz", "studies"}
    assert Slicer(start().url).next_sample("review", auto_run=False)["id"] == name


def test_a_stock_datastores_labels_are_taken_in_by_name_and_its_files_kept(start, studies):
    image = io.read_volume(scans.heart(studies / "old.nii.gz"))
    theirs = studies / "labels" / "final" / "old.nii.gz"
    io.write_volume(image.with_voxels(np.choose(heart_labels(), [0, 3, 2, 1]).astype(np.int16)), theirs)
    listed = [{"name": name, "idx": place + 2} for place, name in enumerate(reversed(HEART))]
    index = json.dumps({"objects": {"old": {"labels": {"final": {"info": {"label_info": listed}}}}}})
    (studies / "datastore_v2.json").write_text(index)
    before = theirs.read_bytes()

    slicer = Slicer(start().url)
    assert slicer.info["datastore"]["completed"] == 1
    slicer.next_sample("review", case="old")
    assert same_segments(slicer.filled(), heart_segments())
    assert slicer.submit()["version"] == 2
    assert [path.read_bytes() for path in (studies / "labels" / "replaced").rglob("old.nii.gz")] == [before]
    assert (studies / "datastore_v2.json").read_text() == index


def test_the_stock_index_does_not_name_a_file_that_took_its_labels_place(server, studies):
    image = io.read_volume(scans.heart(studies / "old.nii.gz"))
    path = studies / "labels" / "final" / "old.nii.gz"
    io.write_volume(image.with_voxels(np.choose(heart_labels(), [0, 3, 2, 1]).astype(np.int16)), path)
    info = {"label_info": [{"name": name} for name in reversed(HEART)], "ts": 1_700_000_000}
    index = {"objects": {"old": {"labels": {"final": {"info": info}}}}}
    (studies / "datastore_v2.json").write_text(json.dumps(index))
    slicer = Slicer(server.url)
    slicer.next_sample("review", case="old")
    slicer.submit()

    edited = voxels_of(path)  # our copy, with the model's ids, touched up in another program
    edited[:, :, 0] = 0
    io.write_volume(image.with_voxels(edited), path)
    list(server.service.prelabels.take_in_labels())
    assert (slicer.stored(version=3) == edited).all()


def test_a_label_file_that_was_there_first_comes_before_a_submit(slicer, studies, tmp_path):
    older = io.read_volume(tmp_path / "heart.nii.gz").with_voxels(heart_labels())
    labels = Registry().serving("cardiac").card.labels
    io.write_labels(older, studies / "labels" / "final" / "heart.seg.nrrd", labels)
    slicer.segments[LEFT] = heart_segments()[LEFT]
    slicer.submit()
    assert [each["sender"] for each in slicer.history()] == ["labels/final", "ana"]


def test_nameless_label_files_count_only_where_the_model_agrees_with_their_values(server, studies):
    for seed, (case, values) in enumerate({"right": [0, 1, 2, 3], "swapped": [0, 3, 2, 1]}.items()):
        image = io.read_volume(scans.heart(studies / f"{case}.nii.gz", seed))
        mask = np.choose(heart_labels(), values).astype(np.uint8)
        io.write_volume(image.with_voxels(mask), studies / "labels" / "final" / f"{case}.nii.gz")
    list(server.service.prelabels.take_in_labels())
    assert server.service.prelabels.labelled_ids() == {"right"}
    assert "does not name its values" in requests.get(server.url).text


class Archive(Source):
    def __init__(self, path: Path):
        self.image, self.stored, self.down = io.read_volume(path), [], True

    def list(self):
        return [Entry("1.2.3", "first", patient="p1", title="Cine ED")]

    def read(self, entry):
        return self.image

    def prelabel(self, entry, image):
        return PreLabel(
            image.with_voxels((heart_labels() == 3).astype(np.uint8)), {1: "Left Ventricle"}, "a SEG"
        )

    def submitted(self, entry, image, labels, card, version):
        if self.down:
            raise InputError("The archive refused it.")
        self.stored.append(labels.voxels)
        return "Stored."


def test_a_label_that_its_source_refuses_is_kept_and_sent_later(server, tmp_path):
    archive = Archive(scans.heart(tmp_path / "a.nii.gz"))
    server.service.store.sources.append(archive)
    slicer = Slicer(server.url)
    assert slicer.next_sample("random")["PatientID"] == "Cine ED"
    assert slicer.filled().keys() == {LEFT}
    text = refusal(slicer.submit)
    assert "safe on this server as version 1" in text
    assert "The archive refused it." in text
    archive.down = False
    for _ in range(2):
        server.service.submissions.deliver_waiting()
    assert len(archive.stored) == 1
    assert ((archive.stored[0] == 3) == slicer.segments[LEFT]).all()
    assert [case.patient for case in open_dataset(server.studies).cases] == ["p1"]
