import threading
from pathlib import Path

import numpy as np
import pytest
import requests

from eccomamba_app import Segmenter, io
from eccomamba_app.errors import InputError
from eccomamba_app.image.volume import Grid, Volume
from eccomamba_app.registry import Registry
from tests.server import scans
from tests.server.harness import Slicer, voxels_of
from tests.server.helpers import add_version, refusal, same_segments


def test_info_offers_each_panel_of_the_extension(slicer):
    models = slicer.info["models"]
    for name in ("abdomen", "cardiac"):
        kinds = [
            (models[name + end]["type"], models[name + end]["dimension"])
            for end in ("", "_slice", "_clicks", "_refine")
        ]
        assert kinds == [("segmentation", 3), ("deepgrow", 2), ("deepedit", 3), ("scribbles", 3)]
        assert f"{name}_refine" in models[f"{name}_clicks"]["description"]
        assert isinstance(slicer.info["trainers"][name]["config"]["minutes"], float)
    assert models["cardiac"]["labels"] == {"right ventricle": 1, "myocardium": 2, "left ventricle": 3}
    assert "background" in slicer.info["labels"]
    assert not slicer.client.train_status(check_if_running=True)
    assert slicer.client.train_stop() is None


@pytest.mark.parametrize(("model", "make"), [("cardiac", scans.heart), ("abdomen", scans.abdomen)])
def test_the_model_that_slicer_auto_runs_names_the_structures_of_either_modality(
    server, studies, model, make
):
    expected = Segmenter.load(model, "cpu").segment(make(studies / "é 1.nii.gz"))
    slicer = Slicer(server.url)
    slicer.next_sample("uncertainty")
    masks = {label.name: expected.labels.voxels == label.id for label in expected.card.labels}
    assert slicer.filled()
    assert same_segments(slicer.filled(), {name: mask for name, mask in masks.items() if mask.any()})


def test_a_model_of_the_other_modality_is_refused_by_name(slicer):
    text = refusal(slicer.run, "abdomen")
    assert "Hounsfield" in text
    assert "'cardiac' fits" in text
    assert "cardiac_slice" in refusal(slicer.click_slice, "abdomen_slice", "myocardium", (9, 9, 1))


def test_errors_are_readable(slicer, studies):
    assert "cardiac_refine" in refusal(slicer.run, "spleen")
    assert "no scan called 'other'" in refusal(slicer.client.infer, "cardiac", "other", {})
    (studies / "half.nii.gz").write_bytes((studies / "heart.nii.gz").read_bytes()[:20_000])
    assert "half.nii.gz" in refusal(slicer.client.infer, "cardiac", "half", {})


def test_a_promotion_and_a_rollback_need_no_restart(slicer):
    slicer.run("cardiac")
    shipped = slicer.result["version"]
    Registry().promote("cardiac", add_version("cardiac"))
    slicer.run("cardiac")
    assert slicer.result["version"] == "v1"
    assert "Version v1." in slicer.client.info()["models"]["cardiac"]["description"]
    Registry().rollback("cardiac")
    slicer.run("cardiac")
    assert slicer.result["version"] == shipped


def test_a_session_is_never_confused_with_a_stored_scan_of_its_name(server, slicer, tmp_path):
    other = Slicer(server.url).load(scans.abdomen(tmp_path / "ct.nii.gz"), "heart")
    other.run("Auto")
    assert other.result["model"] == "abdomen"
    first = other.session
    other.client.remove_session(first)
    assert "no longer holds" in refusal(other.client.infer, "Auto", "heart", {}, session_id=first)
    other.run("Auto")  # the extension notices, and sends the volume again
    assert other.session != first
    assert other.client.info()["datastore"]["total"] == 1


def test_info_and_clicks_are_answered_while_a_volume_is_segmented(server, drawn, monkeypatch):
    entered, release, segment = threading.Event(), threading.Event(), Segmenter.segment

    def held(self, image):
        entered.set()
        assert release.wait(120)
        return segment(self, image)

    monkeypatch.setattr(Segmenter, "segment", held)
    thread = threading.Thread(target=Slicer(server.url, "bo").client.infer, args=("cardiac", "heart", {}))
    thread.start()
    try:
        assert entered.wait(120)
        assert drawn.client.info()["datastore"]["total"] == 1
        drawn.click("cardiac_clicks", "myocardium", (5, 5, 2))
        assert thread.is_alive()
    finally:
        release.set()
        thread.join()


def test_the_request_after_one_that_ran_out_of_memory_works(slicer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Segmenter, "predict", lambda *_: np.empty(1 << 60, np.uint8))
        assert "ran out of memory" in refusal(slicer.run, "cardiac")
    slicer.run("cardiac")
    assert slicer.filled()


def test_a_sheared_scan_keeps_its_grid_there_and_back(server, studies, tmp_path):
    image = io.read_volume(scans.abdomen(tmp_path / "ct.nii.gz"))
    affine = image.grid.affine.copy()
    affine[1, 2] = 1.0
    io.write_volume(Volume(image.voxels, Grid(image.grid.shape, affine)), studies / "tilted.nrrd")
    slicer = Slicer(server.url)
    slicer.next_sample("random")
    slicer.submit()
    assert ((slicer.stored() == 5) == slicer.segments["liver"]).all()


def test_the_batch_endpoint_makes_prelabels_and_goes_on_after_a_bad_case(server, studies):
    scans.abdomen(studies / "ct.nii.gz")
    (studies / "damaged.nii.gz").write_bytes(b"not a scan")
    scans.heart(studies / "heart.nii.gz")

    def run():
        return requests.post(f"{server.url}/batch/infer/cardiac?images=unlabeled&run_sync=true").json()

    report = run()
    assert [text.split(":")[0] for text in report["result"].values()] == ["skipped", "failed", "done"]
    assert report["status"] == requests.get(f"{server.url}/batch/infer").json()["status"] == "ERROR"
    assert run()["result"]["heart"] == "done earlier"
    slicer = Slicer(server.url)
    slicer.next_sample("review", auto_run=False, case="heart")
    assert slicer.filled()
    assert slicer.client.info()["datastore"]["completed"] == 0


def test_the_app_works_through_monai_labels_python_interface(server, tmp_path):
    app, store = server.app, server.app.datastore()
    scan = scans.heart(tmp_path / "heart.nii.gz")
    store.add_image("heart", str(scan), {})
    assert app.next_sample({"strategy": "random"})["path"] == store.get_image_uri("heart")
    file = Path(app.infer({"model": "cardiac", "image": "heart"})["file"])
    store.save_label("heart", str(file), "final", {})
    assert (voxels_of(store.get_label_uri("heart", "final")) == voxels_of(file)).all()
    file.unlink()
    assert (store.get_labeled_images(), store.get_unlabeled_images(), len(store.datalist())) == (
        ["heart"],
        [],
        1,
    )
    with pytest.raises(InputError, match="no scan called"):
        app.infer({"model": "cardiac", "image": str(scan)})
    with pytest.raises(InputError, match="only adds"):
        store.remove_image("heart")
