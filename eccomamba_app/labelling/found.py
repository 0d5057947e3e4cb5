"""Label files that MONAI Label, or a person, put in labels/final or labels/original."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from eccomamba_app import io
from eccomamba_app.errors import InputError
from eccomamba_app.image import masks
from eccomamba_app.image.masks import NamedMask
from eccomamba_app.io.sources import stamp_of
from eccomamba_app.labelling.library import Library
from eccomamba_app.storage import checksum
from eccomamba_app.studies import LabelVersion, Scan, label_files
from eccomamba_app.studies.files import Listing, without_suffix
from eccomamba_app.studies.records import Tag

_ADVICE = "Open it in Slicer, name the segments, and submit it."


class FoundLabels:
    def __init__(self, library: Library) -> None:
        self._library, self._studies = library, library.studies
        self._folder = library.studies.folder / "labels" / "final"
        self._listing = Listing(self._folder, scans=False)
        self._seen: dict[str, str] = {}  # by file: its stamp
        self._stems: tuple[object, dict[str, str]] = (None, {})
        self._cases: dict[str, str] = {}  # by file: its stem
        self._lock, self._taking_in = threading.Lock(), threading.Lock()
        self.problems: dict[str, str] = {}  # by case: why its file in labels/final is not used

    def unseen(self, thorough: bool = False) -> dict[str, str]:
        """The files in labels/final that have not been looked at yet, and their cases."""
        entries = self._studies.cases.entries()
        with self._lock:
            stamps = self._listing.renew(thorough)
            if not (files := [file for file, stamp in stamps.items() if self._seen.get(file) != stamp]):
                return {}
            if self._stems[0] is not entries:
                self._stems = entries, {label_files.stem_of(entry): case for case, entry in entries.items()}
            self._cases = {file: self._cases.get(file) or without_suffix(file) for file in files}
            return {file: case for file, stem in self._cases.items() if (case := self._stems[1].get(stem))}

    def take_in_all(self, thorough: bool = False) -> Iterator[None]:
        """It pauses after each file that is not our own copy."""
        for file, case in self.unseen(thorough).items():
            with suppress(FileNotFoundError):
                if self._consider(case, self._folder / file, "final"):
                    yield

    def take_in(self, scan: Scan, tag: Tag = "final") -> None:
        if scan.case:
            stem = label_files.stem_of(self._studies.find(scan.case))
            for path in label_files.files_of(self._studies.folder, stem, tag):
                self._consider(scan.case, path, tag)

    def _consider(self, case: str, path: Path, tag: Tag) -> bool:
        with self._taking_in:
            stamp, sha256, problem = stamp_of(path), checksum(path), None
            if new := label_files.is_new(self._studies, case, sha256):
                try:
                    self._add(self._studies.open(case, keep=False), path, tag)
                    self._studies.tables.mark(case, sha256)
                except InputError as error:
                    problem = f"Its file in labels/final is not used. {error}"
            if tag == "final":
                self._seen[path.relative_to(self._folder).as_posix()] = stamp
                self.problems.pop(case, None)
                self.problems |= {case: problem} if problem else {}
            return new

    def _add(self, scan: Scan, path: Path, tag: Tag) -> None:
        assert scan.case
        structures, versions = self._library.structures, self._studies.history.versions(scan.case)
        current = self._studies.current(scan.case, scan.content)
        stem = label_files.stem_of(self._studies.find(scan.case))
        stated = label_files.stated_names(self._studies.folder, stem, tag)
        mask = io.read_named(path, scan.image, stated or None, _ADVICE)
        mask = (mask if mask.names else self._named(mask.voxels, scan, current)).renamed(structures.canonical)
        if not mask.filled:
            raise InputError("It is empty.")
        earlier = (structures.read(each) for each in versions)
        if any(each.voxels.shape == mask.voxels.shape and not mask.changed_from(each) for each in earlier):
            return  # it was taken in before the index was lost
        beside = tag == "final" and current and not mask.descends_from(structures.read(current))
        fields = {"tag": tag, "beside": current.number if current and beside else None}
        self._library.add(scan, mask, f"labels/{tag}", (), ("batch",), **fields)

    def _named(self, voxels: np.ndarray, scan: Scan, current: LabelVersion | None) -> NamedMask:
        """Nameless values count as the current label's, or the model's, only if that has them there too."""
        models, values = self._library.models, masks.values_in(voxels)
        if current:
            reference = self._studies.history.read(current)
        else:
            result = models.segment(models.fitting(scan.image), scan.image, "background")
            reference = NamedMask(result.labels.voxels, result.card.names)
        votes = {value: np.bincount(reference.voxels[voxels == value])[1:] for value in values}
        likeliest = {value: int(count.argmax()) + 1 for value, count in votes.items() if count.any()}
        if (
            not likeliest
            or max(values) > len(reference.names)
            or any(v != seen for v, seen in likeliest.items())
        ):
            raise InputError(
                f"It does not name its values, and they do not seem to be the model's ids. {_ADVICE}"
            )
        return NamedMask(voxels, reference.names)
