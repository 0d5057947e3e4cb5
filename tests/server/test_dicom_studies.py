"""`eccomamba serve --studies` on a folder of DICOM and on a real PACS, through the stock client."""

import runpy
from contextlib import ExitStack

import highdicom as hd
import numpy as np
import pytest
from pydicom import dcmread

from eccomamba_app.batch import jobs, run
from eccomamba_app.batch.request import Request
from eccomamba_app.image.volume import Grid, Volume
from eccomamba_app.io import dicom
from eccomamba_app.registry import Registry
from eccomamba_app.server.dicom import catalogue, cine
from eccomamba_app.storage import shipped
from tests.io import phantoms
from tests.io.dicom_files import cine_series, ct_series, save_all
from tests.io.orthanc import orthanc  # noqa: F401
from tests.server.conftest import running
from tests.server.harness import Slicer, voxels_of, wait_for
from tests.server.helpers import refusal

DIASTOLE, SYSTOLE = 2, 0  # not where the usual timing would put them


@pytest.fixture(scope="module")
def belly(sample_ct):
    voxels = sample_ct.voxels[:, :, 92:98]
    return Volume(voxels, Grid(voxels.shape, sample_ct.grid.affine))


@pytest.fixture(scope="module")
def beat():
    phantom = runpy.run_path(str(shipped("sample-data") / "cardiac_phantom.py"))
    frames = [phantom["frame"](squeeze, 0)[0][40:152, 44:148, :5] for squeeze in (1, 0.5, 0)]
    return [
        Volume(frame.astype(np.int16), phantoms.grid(spacing=phantom["SPACING"], shape=frame.shape))
        for frame in frames
    ]


@pytest.fixture
def pacs(orthanc):  # noqa: F811
    return orthanc


@pytest.fixture
def serve():
    """Each call stops the server of the call before."""
    with ExitStack() as stack:

        def restart(studies):
            stack.close()
            server = stack.enter_context(running(studies))
            return server, Slicer(server.url, "ana")

        yield restart


def cases(slicer):
    return sorted(slicer.client.datastore()["objects"])


def draw(slicer, **boxes):
    for name in slicer.segments:
        slicer.segments[name] = slicer.empty()
    for name, box in boxes.items():
        slicer.segments[name.replace("_", " ")][box] = True


def segments_of(seg, images):
    """By highdicom: each name's mask, indexed [i, j, k]."""
    seg = hd.seg.Segmentation.from_dataset(seg)
    uids = [image.SOPInstanceUID for image in images]
    masks = seg.get_pixels_by_source_instance(uids, assert_missing_frames_are_empty=True).T.astype(bool)
    return {each.SegmentLabel: mask for each, mask in zip(seg.SegmentSequence, masks, strict=True)}


def numbers_in(report):
    found = hd.sr.utils.find_content_items(report, value_type="NUM", recursive=True)
    return {
        each.ConceptNameCodeSequence[0].CodeMeaning: each.MeasuredValueSequence[0].NumericValue
        for each in found
    }


def test_a_label_returns_to_the_pacs_under_its_own_names(pacs, serve, belly, beat):
    images = ct_series(belly, SeriesDescription="../x <b>")
    scout = ct_series(
        phantoms.scan(phantoms.grid(shape=(8, 8, 1))), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]
    )
    pacs.upload(images + scout + cine_series(beat[:1]) + cine_series(beat, SeriesDescription="cine 4ch"))
    _, slicer = serve(pacs.url)
    ct, mr = cases(slicer)
    assert (ct[:3], mr[:3]) == ("CT_", "MR_") and "Phantom" not in str(slicer.client.datastore())

    sample = slicer.next_sample("random", case=ct)
    assert not set(sample["name"] + sample["PatientID"]) & set("/<>")
    np.testing.assert_array_equal(voxels_of(slicer.image), belly.voxels)
    assert "liver" in slicer.filled()
    draw(slicer, left_kidney=np.s_[30:40, 20:25, 1:3], liver=np.s_[70:90, 40:70, :5])  # no gallbladder
    assert "Stored in the PACS" in str(slicer.submit())

    [seg], [report] = pacs.instances("SEG"), pacs.instances("SR")
    stored = {name: mask for name, mask in segments_of(seg, images).items() if mask.any()}
    assert stored.keys() == {"left kidney", "liver"}
    assert all((stored[name] == slicer.segments[name]).all() for name in stored)
    codes = {
        each.SegmentLabel: each.SegmentedPropertyTypeCodeSequence[0].CodeValue for each in seg.SegmentSequence
    }
    assert (codes["left kidney"], codes["liver"]) == ("18639004", "10200004")
    assert {each.SegmentAlgorithmType for each in seg.SegmentSequence} == {"SEMIAUTOMATIC"}
    assert numbers_in(report)["Volume"] == pytest.approx(20 * 30 * 5 * 0.027)
    _, slicer = serve(pacs.url)
    assert slicer.info["datastore"]["completed"] == 1 and cases(slicer) == [ct, mr]


def test_a_failed_store_keeps_the_label_and_is_made_good_once(pacs, serve, belly):
    pacs.upload(ct_series(belly))
    server, slicer = serve(pacs.url)
    slicer.next_sample("random", auto_run=False)
    draw(slicer, spleen=np.s_[20:30, 20:30, 2:4])
    pacs.refuse_stores(True)
    message = refusal(slicer.submit)
    assert "safe on this server" in message and "HTTP 403" in message
    assert (slicer.stored() == 7).sum() == 200 and not pacs.instances("SEG")
    pacs.refuse_stores(False)
    for _ in range(2):
        server.service.submissions.deliver_waiting()
    assert len(pacs.instances("SEG")) == 1


def test_segs_open_as_pre_labels_and_never_count_as_truth(pacs, serve, belly):
    pacs.upload(ct_series(belly))
    [series] = dicom.discover([pacs.url])
    card, image = Registry().serving("abdomen").card, series.read()[0]
    automatic, edited = phantoms.labels_for(image, (1, 3, 5)), phantoms.labels_for(image, (2, 4, 7))
    dicom.Pacs(pacs.url).store([dicom.build_seg(series, automatic, card, "v1", "a")])
    _, slicer = serve(f"{pacs.url}?Modality=CT")
    slicer.next_sample("random")
    assert slicer.filled().keys() == {"aorta", "left kidney", "liver"}
    np.testing.assert_array_equal(slicer.segments["liver"], automatic.voxels == 5)

    by_hand = dicom.build_seg(series, edited, card, "v1", "b", corrected_by="bo")
    dicom.Pacs(pacs.url).store([by_hand, dicom.build_seg(series, automatic, card, "v2", "c")])
    slicer.next_sample("random")
    assert slicer.filled().keys() == {"gallbladder", "right kidney", "spleen"}
    assert slicer.client.info()["datastore"]["completed"] == 0


def test_a_cine_is_two_cases_that_keep_their_phases(studies, serve, beat, monkeypatch):
    images = cine_series(beat, per_slice=True)
    _, slicer = serve(save_all(images, studies / "export").parent)
    diastole, systole = cases(slicer)
    assert (diastole[-3:], systole[-3:]) == ("_ED", "_ES")
    for case, phase, width in (diastole, DIASTOLE, 20), (systole, SYSTOLE, 8):
        slicer.next_sample("random", auto_run=False, case=case)
        np.testing.assert_array_equal(voxels_of(slicer.image), beat[phase].voxels)
        assert not slicer.filled()
        draw(slicer, left_ventricle=np.s_[30 : 30 + width, 40:60, :])
        slicer.submit()
        seg = dcmread(studies / "labels" / "dicom" / f"{case}.cardiac.seg.dcm")
        stored = segments_of(seg, images[phase::3])["left ventricle"]
        np.testing.assert_array_equal(stored, slicer.segments["left ventricle"])
    report = dcmread(studies / "labels" / "dicom" / f"{systole}.cardiac.sr.dcm")
    assert numbers_in(report)["Left ventricular ejection fraction by MR"] == pytest.approx(60)

    monkeypatch.setattr(cine.Cines, "_choose", lambda *_: (1, 2))  # as a new model might
    for path in (studies / "export").iterdir():
        path.touch()
    _, slicer = serve(studies)
    slicer.next_sample("review", auto_run=False, case=diastole)
    np.testing.assert_array_equal(voxels_of(slicer.image), beat[DIASTOLE].voxels)
    assert cases(slicer) == [diastole, systole] and slicer.client.info()["datastore"]["completed"] == 2


def test_a_batch_result_opens_and_its_correction_renews_the_measurements(studies, serve, belly, tmp_path):
    save_all(ct_series(belly), studies)
    run.label_all(jobs.find_jobs([studies]), out := tmp_path / "out", Request.of(device="cpu"))
    [seg] = [each for path in out.rglob("*.dcm") if (each := dcmread(path)).Modality == "SEG"]
    expected = segments_of(seg, [dcmread(path) for path in sorted(studies.glob("IM*"))])
    _, slicer = serve(studies)
    slicer.next_sample("random", auto_run=False)
    assert expected["liver"].any() and (slicer.segments["liver"] == expected["liver"]).all()
    assert slicer.info["datastore"]["completed"] == 0
    draw(slicer, liver=np.s_[70:90, 40:70, :5])
    assert "Renewed the measurements" in str(slicer.submit())
    [row] = [line for line in (out / "measurements.csv").read_text().splitlines() if ",volume," in line]
    assert "liver" in row and ",81" in row


def test_new_series_appear_and_blank_uids_keep_the_label_here(studies, serve, belly, monkeypatch):
    monkeypatch.setattr(catalogue, "FOLDER_SECONDS", 0)
    _, slicer = serve(studies)
    assert cases(slicer) == []
    save_all(ct_series(belly, SeriesInstanceUID=""), studies.parent / "new").rename(studies / "new")
    wait_for(lambda: cases(slicer))
    slicer.next_sample("random", auto_run=False)
    draw(slicer, spleen=np.s_[20:30, 20:30, 2:4])
    assert "UIDs are blank" in str(slicer.submit())
    assert slicer.stored().any() and not (studies / "labels" / "dicom").exists()


def test_a_wrong_address_stops_the_server_with_the_reason(pacs, serve):
    with pytest.raises(dicom.PacsError, match="HTTP 404"):
        serve(f"{pacs.root}/dicomweb")
