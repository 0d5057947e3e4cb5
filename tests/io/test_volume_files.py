"""NIfTI, NRRD, MetaImage and pictures, against SimpleITK (which is Slicer's reader) and nibabel."""

import gzip
import os
import subprocess
import sys
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from eccomamba_app import io
from eccomamba_app.errors import InputError
from eccomamba_app.image.volume import Grid, Volume
from eccomamba_app.io.voxels import check_size, rescale
from tests.io import phantoms
from tests.io.phantoms import itk_view, labels_for

FORMATS = [".nii", ".nii.gz", ".nrrd", ".mha"]


@pytest.fixture
def image():
    return phantoms.scan(phantoms.grid(phantoms.OBLIQUE))


def by_itk(volume, path, compressed=False):
    image = sitk.GetImageFromArray(volume.voxels.T)
    lps = np.diag([-1, -1, 1, 1]) @ volume.grid.affine
    image.SetSpacing(volume.grid.spacing)
    image.SetOrigin(lps[:3, 3])
    image.SetDirection((lps[:3, :3] / volume.grid.spacing).ravel())
    sitk.WriteImage(image, path, useCompression=compressed)
    return path


def assert_same(volume, voxels, affine):
    np.testing.assert_array_equal(volume.voxels, voxels)
    np.testing.assert_allclose(volume.grid.affine, affine, atol=1e-3)


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_axis_order_and_flip_is_read_and_written_as_itk_does(suffix, tmp_path):
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        image = phantoms.scan(phantoms.grid(phantoms.OBLIQUE[:, order] * signs, shape=(5, 4, 3)))
        theirs = by_itk(image, tmp_path / f"theirs{suffix}")
        assert_same(io.read_volume(theirs), image.voxels, image.grid.affine)
        assert io.read_grid(theirs).matches(image.grid)
        io.write_volume(image, tmp_path / f"ours{suffix}")
        assert_same(image, *itk_view(tmp_path / f"ours{suffix}"))


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha", ".mhd", ".nhdr"])
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.float64])
def test_number_types_and_compression(suffix, compressed, dtype, image, tmp_path):
    image = image.with_voxels((image.voxels % 200).astype(dtype))
    read = io.read_volume(by_itk(image, tmp_path / f"scan{suffix}", compressed))
    assert_same(read, image.voxels, image.grid.affine)
    assert read.voxels.flags.f_contiguous and read.voxels.flags.writeable
    assert io.content_hash(read) == io.content_hash(image.with_voxels(image.voxels.astype(np.int16)))


def _sheared(affine):
    return affine @ [[1, 0.004, 0, 0], [0, 1, 0.003, 0], [0, 0, 1, 0], [0, 0, 0, 1]]


ODD_HEADERS = {
    "unit sform, as in ACDC": lambda affine: (np.diag([-1.0, -1, 1, 1]), 2, None, 0),
    "sform and qform apart": lambda affine: (affine, 2, np.diag([0.8, 1.25, 3, 1]), 1),
    "scanner sform and qform apart": lambda affine: (affine, 1, np.diag([0.8, 1.25, 3, 1]), 1),
    "sheared sform and a qform": lambda affine: (_sheared(affine), 1, affine, 1),
    "sheared sform alone": lambda affine: (_sheared(affine), 2, None, 0),
    "qform alone": lambda affine: (None, 0, affine, 1),
    "neither": lambda affine: (None, 0, None, 0),
}


@pytest.mark.parametrize("kind", ODD_HEADERS)
def test_a_mask_overlays_an_odd_nifti_in_slicer_and_in_nibabel(kind, image, organs, tmp_path):
    sform, sform_code, qform, qform_code = ODD_HEADERS[kind](image.grid.affine)
    source = nib.Nifti1Image(image.voxels, None)
    source.header.set_sform(sform, sform_code)
    source.header.set_qform(qform, qform_code)
    source.header.set_zooms((0.8, 1.25, 3))
    source.header["descrip"] = "Doe^Jane"
    source.to_filename(path := tmp_path / "scan.nii.gz")

    read = io.read_volume(path)
    np.testing.assert_allclose(read.grid.spacing, (0.8, 1.25, 3), rtol=1e-4)
    assert_same(read, *itk_view(path))
    for name in ("mask.nii", "mask.seg.nrrd"):
        io.write_labels(labels_for(read), tmp_path / name, organs.labels)
        assert_same(labels_for(read), *itk_view(tmp_path / name))
    np.testing.assert_array_equal(nib.load(tmp_path / "mask.nii").affine, nib.load(path).affine)
    assert b"Doe" not in (tmp_path / "mask.nii").read_bytes()


def test_a_kept_header_is_dropped_once_the_grid_has_changed(image, tmp_path):
    read = io.read_volume(by_itk(image, tmp_path / "scan.nii"))
    moved = Volume(read.voxels, phantoms.grid(), nifti_header=read.nifti_header)
    io.write_volume(moved, tmp_path / "moved.nii")
    np.testing.assert_allclose(nib.load(tmp_path / "moved.nii").affine, moved.grid.affine, atol=1e-4)


def test_acdc_is_read_as_slicer_reads_it(data):
    path = data / "acdc" / "patient001" / "patient001_frame01.nii.gz"
    assert_same(read := io.read_volume(path), *itk_view(path))
    assert read.grid.spacing.tolist() == [1.5625, 1.5625, 10]
    frames = io.read_frames(path := data / "acdc" / "patient090" / "patient090_4d.nii.gz")
    np.testing.assert_array_equal(
        np.stack([frame.voxels for frame in frames], -1), nib.load(path).get_fdata()
    )


@pytest.mark.parametrize("name", ["SCAN.NII.GZ", "scan.Nii.gz", "é ü 1.2.NRRD", "心臓 (2).MHA"])
def test_letter_case_spaces_and_accents(name, image, tmp_path):
    io.write_volume(image, path := tmp_path / "dossier à trier" / name)
    assert_same(io.read_volume(path), image.voxels, image.grid.affine)
    assert io.is_volume_file(path) and io.stem(path) + name[-len(io.suffix(path)) :] == name
    assert [each.name for each in path.parent.iterdir()] == [name]


def test_a_packed_nifti_is_not_confused_with_its_unpacked_namesake(image, tmp_path):
    io.write_volume(phantoms.scan(seed=1), tmp_path / "scan.nii")
    io.write_volume(image, tmp_path / "scan.nii.gz")
    np.testing.assert_array_equal(io.read_volume(tmp_path / "scan.nii.gz").voxels, image.voxels)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid such names")
def test_a_name_that_is_not_utf8_is_refused_without_a_crash(image, tmp_path):
    path = by_itk(image, tmp_path / "scan.nrrd").rename(tmp_path / os.fsdecode(b"caf\xe9.nrrd"))
    with pytest.raises(InputError, match="Rename"):
        io.read_volume(path)


@pytest.mark.parametrize("kind", ["trailing axis", "two trailing axes", "scaled", "big-endian", "NIfTI-2"])
def test_other_forms_of_nifti_give_the_plain_voxels(kind, image, tmp_path):
    voxels, affine = image.voxels, image.grid.affine
    forms = {
        "trailing axis": nib.Nifti1Image(voxels[..., None], affine),
        "two trailing axes": nib.Nifti1Image(voxels[..., None, None], affine),
        "scaled": nib.Nifti1Image(((voxels + 1024) * 2).astype(np.uint16), affine),
        "big-endian": nib.Nifti1Image(voxels, affine, nib.Nifti1Header(endianness=">")),
        "NIfTI-2": nib.Nifti2Image(voxels, affine),
    }
    forms["scaled"].header.set_slope_inter(0.5, -1024)
    forms[kind].to_filename(tmp_path / "scan.nii.gz")
    assert_same(read := io.read_volume(tmp_path / "scan.nii.gz"), voxels, affine)
    assert read.voxels.dtype.isnative


def test_rescaling_never_wraps_around():
    stored = np.array([0, 40_000], np.uint16)
    assert rescale(stored, 1, -1024).tolist() == [-1024, 38_976]
    assert rescale(stored, 1, -20_000).tolist() == [-20_000, 20_000]
    assert rescale(stored, 1, -20_000).dtype == np.int16


@pytest.mark.parametrize("suffix", FORMATS)
def test_nan_reaches_the_caller(suffix, image, tmp_path):
    voxels = image.voxels.astype(np.float32)
    voxels[3, 4, 5] = np.nan
    read = io.read_volume(by_itk(image.with_voxels(voxels), tmp_path / f"scan{suffix}"))
    assert np.argwhere(np.isnan(read.voxels)).tolist() == [[3, 4, 5]]
    assert io.content_hash(read) != io.content_hash(read.with_voxels(np.nan_to_num(read.voxels)))


def test_float_and_scaled_labels_become_integers_and_other_values_are_refused(image, tmp_path):
    labels = labels_for(image).voxels
    path = tmp_path / "labels.nii.gz"
    for dtype in (np.float32, np.int16):  # as int16, nibabel spreads the values and stores a slope
        nib.Nifti1Image(labels.astype(np.float32), image.grid.affine, dtype=dtype).to_filename(path)
        assert io.read_labels(path).voxels.dtype == np.uint8
        np.testing.assert_array_equal(io.read_labels(path).voxels, labels)
    for voxels, cause in (labels / 2, "fractions"), (labels * np.nan, "NaN"), (image.voxels, "negative"):
        nib.Nifti1Image(voxels, image.grid.affine).to_filename(path)
        with pytest.raises(InputError, match=f"labels.nii.gz holds.*{cause}"):
            io.read_labels(path)


@pytest.mark.parametrize("suffix", FORMATS)
def test_frames_round_trip_and_are_not_taken_for_one_volume(suffix, tmp_path):
    frames = phantoms.cine(3)
    io.write_frames(frames, path := tmp_path / f"cine{suffix}")
    for read, frame in zip(io.read_frames(path), frames, strict=True):
        assert_same(read, frame.voxels, frame.grid.affine)
    with pytest.raises(InputError, match="3 frames"):
        io.read_volume(path)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_a_fourth_axis_by_itk_gives_frames(suffix, tmp_path):
    frames = phantoms.cine(3)
    images = [sitk.ReadImage(by_itk(frame, tmp_path / "frame.mha")) for frame in frames]
    sitk.WriteImage(sitk.JoinSeries(images), tmp_path / f"cine{suffix}")
    for read, frame in zip(io.read_frames(tmp_path / f"cine{suffix}"), frames, strict=True):
        assert_same(read, frame.voxels, frame.grid.affine)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_half_copied_file_is_refused_by_name(suffix, compressed, kept, image, tmp_path):
    path = by_itk(image, tmp_path / f"case 7{suffix}", compressed)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(InputError, match=f"case 7{suffix}"):
        io.read_volume(path)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_a_packed_file_with_a_wrong_byte_is_refused(suffix, image, tmp_path):
    path = by_itk(image, tmp_path / f"case{suffix}", compressed=True)
    content = bytearray(path.read_bytes())
    content[-900] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"case{suffix}"):
        io.read_volume(path)


def test_companions_strangers_and_absent_files_are_refused(tmp_path):
    (tmp_path / "._case.nii.gz").write_bytes(b"\0\5\x16\7" + bytes(4092))
    (tmp_path / "notes.txt").write_text("x")
    assert not io.is_volume_file(tmp_path / "._case.nii.gz")
    for name, cause in ("._case.nii.gz", "macOS"), ("notes.txt", "no known file type"), ("a.nii", "no file"):
        with pytest.raises(InputError, match=cause):
            io.read_volume(tmp_path / name)


@pytest.mark.parametrize(("side", "cause"), [(30_000, "limit"), (900, "ends before")])
def test_a_huge_claim_is_refused_from_the_header(side, cause, tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((side,) * 3)
    header.set_data_dtype(np.int16)
    sizes = f"{side} {side} {side}"
    nrrd = f"NRRD0004\ntype: short\ndimension: 3\nsizes: {sizes}\nendian: little\nencoding: gz\n\n"
    meta = f"NDims = 3\nDimSize = {sizes}\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    files = {
        "a.nii.gz": gzip.compress(header.binaryblock + bytes(100)),
        "a.nrrd": nrrd.encode() + bytes(100),
        "a.mha": meta.encode() + bytes(100),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        for read in io.read_grid, io.read_volume:
            with pytest.raises(InputError, match=f"{name}.*{cause}"):
                read(tmp_path / name)


def test_the_limit_leaves_room_for_the_longest_ct():
    check_size("scan", (512, 512, 2000), itemsize=8)
    with pytest.raises(InputError, match="limit"):
        check_size("scan", (512, 512, 4097), itemsize=1)


@pytest.mark.parametrize(("detached", "whole"), [(".nhdr", ".nrrd"), (".mhd", ".mha")])
def test_a_header_reaches_only_its_own_folder_and_only_under_its_own_suffix(detached, whole, image, tmp_path):
    header = by_itk(image, tmp_path / f"scan{detached}")
    text = header.read_text()
    assert not io.is_self_contained(header) and io.is_self_contained(f"scan{whole}")
    (tmp_path / f"upload{whole}").write_text(text)
    with pytest.raises(InputError, match="points to another file"):
        io.read_volume(tmp_path / f"upload{whole}")
    (tmp_path / "inner").mkdir()
    for target in ("../scan.raw", str(tmp_path / "scan.raw"), "LIST", "scan%d.raw 1 2 1"):
        (path := tmp_path / "inner" / header.name).write_text(text.replace("scan.raw", target))
        with pytest.raises(InputError, match="same folder"):
            io.read_volume(path)


def test_a_seg_nrrd_keeps_names_and_colours(image, organs, tmp_path):
    labels = labels_for(image)
    io.write_labels(labels, path := tmp_path / "a.seg.nrrd", organs.labels)
    grid, segments = io.read_segments(path)
    assert grid.matches(image.grid) and list(segments) == [label.name for label in organs.labels]
    np.testing.assert_array_equal(segments["liver"], labels.voxels == 5)
    colour = np.array(sitk.ReadImage(path).GetMetaData("Segment4_Color").split(), float)
    assert tuple((colour * 255).round()) == organs.labels[4].color
    io.write_labels(labels, tmp_path / "a.nrrd", organs.labels)
    assert io.read_segments(tmp_path / "a.nrrd") is None


def test_layered_segments_may_overlap_and_share_values(tmp_path):
    layers = np.zeros((2, 4, 3, 2), np.uint8)
    layers[0, :2], layers[0, 3], layers[1, 1:3] = 1, 2, 1
    fields = "".join(
        f"Segment{number}_Name:={name}\nSegment{number}_Layer:={layer}\nSegment{number}_LabelValue:={value}\n"
        for number, (name, layer, value) in enumerate([("foie à part", 0, 1), ("b", 1, 1), ("b", 0, 2)])
    )
    header = (
        "NRRD0004\ntype: unsigned char\ndimension: 4\nspace: left-posterior-superior\nsizes: 2 4 3 2\n"
        "space directions: none (1,0,0) (0,2,0) (0,0,3)\nkinds: list domain domain domain\nencoding: raw\n"
        f"space origin: (5,6,7)\n{fields}\n"
    )
    (path := tmp_path / "a.nrrd").write_bytes(header.encode() + layers.tobytes("F"))
    grid, segments = io.read_segments(path)
    assert grid.matches(Grid((4, 3, 2), [[-1, 0, 0, -5], [0, -2, 0, -6], [0, 0, 3, 7], [0, 0, 0, 1]]))
    assert {name: mask[:, 0, 0].tolist() for name, mask in segments.items()} == {
        "foie à part": [1, 1, 0, 0],
        "b": [0, 1, 1, 1],
    }


def test_pictures_are_one_slice_and_masks_keep_their_ids(organs, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (6, 9, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photo.PNG")
    photo = io.read_volume(tmp_path / "photo.PNG")
    assert photo.voxels.shape == (9, 6, 1, 3) and (photo.voxels[7, 2, 0] == pixels[2, 7]).all()
    for name in ("copy.nrrd", "copy.nii.gz", "copy.mha"):  # as Slicer would upload it
        io.write_volume(photo, tmp_path / name)
        assert_same(io.read_volume(tmp_path / name), photo.voxels, photo.grid.affine)
    with pytest.raises(InputError, match="colour"):
        io.read_labels(tmp_path / "photo.PNG")
    mask = photo.with_voxels(photo.voxels[..., 0] % 9)
    io.write_labels(mask, tmp_path / "mask.png", organs.labels)
    np.testing.assert_array_equal(io.read_labels(tmp_path / "mask.png").voxels, mask.voxels)
    with pytest.raises(InputError, match="one slice"):
        io.write_labels(labels_for(phantoms.scan()), tmp_path / "volume.png", organs.labels)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the size of files")
def test_a_full_disk_is_an_error_and_keeps_the_earlier_file(tmp_path):
    script = """if True:
        import resource, signal, sys
        from pathlib import Path
        from eccomamba_app import io
        from tests.io import phantoms
        assert not {"pydicom", "highdicom", "nibabel", "SimpleITK", "torch"} & set(sys.modules)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
        for suffix in sys.argv[2:]:
            path = Path(sys.argv[1], "a" + suffix)
            path.write_text("earlier")
            try:
                io.write_volume(phantoms.scan(), path)
            except OSError:
                assert path.read_text() == "earlier"
            else:
                sys.exit(f"{suffix} was written in part")
    """
    subprocess.run([sys.executable, "-B", "-c", script, tmp_path, *FORMATS], check=True)
    assert len(list(tmp_path.iterdir())) == len(FORMATS)
