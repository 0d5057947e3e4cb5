"""DICOM: series from folders, zips and DICOMweb; SEG, RTSTRUCT and measurement reports back."""

from eccomamba_app.io.dicom.discovery import Finder, discover
from eccomamba_app.io.dicom.objects import save
from eccomamba_app.io.dicom.report import build_report
from eccomamba_app.io.dicom.rtstruct import build_rtstruct
from eccomamba_app.io.dicom.seg import build_seg
from eccomamba_app.io.dicom.seg_import import Imported, read_seg, segmentations_of
from eccomamba_app.io.dicom.series import Series
from eccomamba_app.io.dicom.web import Pacs, PacsError, display, root_of
from eccomamba_app.io.sources import is_address

__all__ = [
    "Finder",
    "Imported",
    "Pacs",
    "PacsError",
    "Series",
    "build_report",
    "build_rtstruct",
    "build_seg",
    "discover",
    "display",
    "is_address",
    "read_seg",
    "root_of",
    "save",
    "segmentations_of",
]
