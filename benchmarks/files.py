"""Reading and writing a large CT and its labels, against the libraries that a script would use."""

import argparse
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import highdicom as hd
import nibabel
import numpy as np
import SimpleITK as sitk
from pydicom import dcmread

from benchmarks.scans import ct
from benchmarks.timing import best
from eccomamba_app import io
from eccomamba_app.image.volume import Volume
from eccomamba_app.io import dicom
from eccomamba_app.io.dicom.objects import code_of
from eccomamba_app.io.dicom.seg import ANATOMY
from eccomamba_app.registry import Registry
from tests.io.dicom_files import ct_series, save_all


def phantom(slices: int) -> tuple[Volume, Volume]:
    """A CT at 512x512, and eight ellipsoids that span a third of it each."""
    image = ct((512, 512, slices))
    labels = np.zeros(image.grid.shape, np.uint8, order="F")
    x, y, z = np.ogrid[-1:1:100j, -1:1:140j, -1 : 1 : slices // 3 * 1j]
    for number in range(8):
        left, top, first = 50 + number % 4 * 100, 100 + number // 4 * 150, number * slices // 12
        box = labels[left : left + 100, top : top + 140, first : first + slices // 3]
        box[x**2 + y**2 + z**2 < 1] = number + 1
    return image, image.with_voxels(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, default=119, help="of the volume files")
    parser.add_argument("--dicom-slices", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    card = Registry().serving("abdomen").card

    def row(task: str, ours: Callable[[], object], name: str, peer: Callable[[], object]) -> None:
        mine, theirs = best(ours, options.repeats), best(peer, options.repeats)
        print(f"| {task} | {mine:.3f} | {name} | {theirs:.3f} | {theirs / mine:.1f} |", flush=True)

    print("| Task | Ours (s) | Peer | Peer (s) | Times faster |\n|---|---|---|---|---|")
    with TemporaryDirectory() as name:
        folder = Path(name)
        image, labels = phantom(options.slices)
        scan, other = folder / "scan.nii.gz", folder / "other.nii.gz"
        size = f"512x512x{options.slices}"
        nifti, mask = (nibabel.Nifti1Image(each.voxels, each.grid.affine) for each in (image, labels))
        row(
            f"Write a {size} CT as .nii.gz",
            lambda: io.write_volume(image, other),
            "nibabel",
            lambda: nifti.to_filename(scan),
        )
        row(
            "Read it", lambda: io.read_volume(scan), "nibabel", lambda: np.asarray(nibabel.load(scan).dataobj)
        )
        row("Read it", lambda: io.read_volume(scan), "SimpleITK", lambda: sitk.ReadImage(scan))
        row(
            "Write its labels",
            lambda: io.write_labels(labels, other, card.labels),
            "nibabel",
            lambda: mask.to_filename(other),
        )

        image, labels = phantom(options.dicom_slices)
        export = save_all(ct_series(image), folder / "export")
        [series] = dicom.discover([export])
        sources = [dcmread(path, stop_before_pixels=True) for path in sorted(export.iterdir())]
        described = [
            hd.seg.SegmentDescription(label.id, label.name, ANATOMY, code_of(label), "MANUAL")
            for label in card.labels
        ]

        def by_highdicom() -> None:
            makers = ("a", "b", "c", "d")
            hd.seg.Segmentation(
                sources, labels.voxels.T, "BINARY", described, hd.UID(), 1, hd.UID(), 1, *makers
            ).save_as(folder / "theirs.dcm")

        row(
            f"Find and read a DICOM CT of {options.dicom_slices} slices",
            lambda: dicom.discover([export])[0].read(),
            "SimpleITK",
            lambda: sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(export))),
        )
        row(
            "Write its SEG",
            lambda: dicom.save(dicom.build_seg(series, labels, card, "v1", ""), folder / "ours.dcm"),
            "highdicom",
            by_highdicom,
        )
        row(
            "Read that SEG",
            lambda: dicom.read_seg(folder / "ours.dcm", series, card),
            "highdicom",
            lambda: hd.seg.segread(folder / "ours.dcm").get_volume(combine_segments=True),
        )
        outlines = best(lambda: dicom.build_rtstruct(series, labels, card, "v1", ""), options.repeats)
        print(f"| Make its RTSTRUCT | {outlines:.3f} | | | |")


if __name__ == "__main__":
    main()
