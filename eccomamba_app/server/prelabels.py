"""The mask that a case opens with, and labels that were in the studies folder before the server."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np

from eccomamba_app.batch import results
from eccomamba_app.errors import InputError
from eccomamba_app.image import masks
from eccomamba_app.image.volume import Volume
from eccomamba_app.registry.card import Card
from eccomamba_app.server.models import Models
from eccomamba_app.server.segments import Segments
from eccomamba_app.studies import Datastore, LabelVersion, Scan
from eccomamba_app.studies.folder import checksum, scan_files, stamps_of
from eccomamba_app.studies.found import FoundLabel, found_labels, is_new, mark_taken
from eccomamba_app.studies.source import Tag


def version_of(scan: Scan, mask: np.ndarray, card: Card, sender: str, **fields: object) -> LabelVersion:
    names = tuple(label.name for label in card.labels)
    labelled = tuple(names[value - 1] for value in masks.values_in(mask))
    known = {"case": scan.case, "content": scan.content, "model": card.name, "names": names}
    return LabelVersion.model_validate(known | {"sender": sender, "labelled": labelled} | fields)


class PreLabels:
    def __init__(self, store: Datastore, models: Models) -> None:
        self._store, self._models = store, models
        self._seen: dict[str, str] = {}  # by case: the stamp of its file in labels/final
        self._taking_in = threading.Lock()
        self.problems: dict[str, str] = {}  # by case: why that file is not used

    def labelled_ids(self) -> set[str]:
        """A file in labels/final counts until it has been looked at, unless it can be our own copy."""
        labelled = self._store.labelled()
        return {case for case, fits in (dict.fromkeys(self._unseen(), True) | labelled).items() if fits}

    def opening(self, scan: Scan, model: str | None = None, renew: bool = False) -> LabelVersion | None:
        """The latest submission, or else a pre-label. With `renew`, look for a newer pre-label too."""
        if scan.case is None:
            return None
        if not self._store.latest(scan):
            list(self.take_in_labels(scan.case))
        if not (version := self._store.latest(scan, "final", model)):
            if renew or not self._store.latest(scan, "original"):
                self._fetch(scan, scan.case)
            version = self._store.latest(scan, "original", model)
        return version if version and version.model in self._models.names else None

    def add(self, scan: Scan, mask: np.ndarray, card: Card, origin: str, made_by: str | None) -> None:
        version = version_of(scan, mask, card, origin, tag="original", began_from=made_by)
        self._store.add_label(scan, mask, card, version)

    def _fetch(self, scan: Scan, case: str) -> None:
        """Each pre-label is taken once, and the last wins. One that does not fit is passed over."""

        def offer(labels: Volume, names: dict[int, str], origin: str, made_by: str | None = None) -> None:
            sha256 = hashlib.sha256(scan.content.encode() + masks.to_bytes(labels.voxels)).hexdigest()
            if is_new(self._store, case, sha256):
                self.add(
                    scan, *self._recognise(Segments.of(labels, scan.image, names), scan), origin, made_by
                )
                mark_taken(self._store, case, sha256)

        with suppress(InputError):
            if batch := results.find(scan.image, digest=scan.digest):
                offer(batch.labels, batch.names, "eccomamba segment", batch.version)
        with suppress(InputError):
            if found := found_labels(self._store.folder, "original").get(case):
                self._take_in(found, "original")
        with suppress(InputError):
            source, entry = self._store.find(case)
            if prelabel := source.prelabel(entry, scan.image):
                offer(prelabel.labels, prelabel.names, prelabel.origin)

    def take_in_labels(self, only: str | None = None) -> Iterator[None]:
        """Copy each new file in labels/final into the history, pausing after each."""
        found = cache(lambda: found_labels(self._store.folder, "final"))
        for case, stamp in self._unseen().items():
            if only not in (None, case):
                continue
            try:
                if case in found():
                    self._take_in(found()[case], "final")
                self.problems.pop(case, None)
            except InputError as error:
                self.problems[case] = f"Its file in labels/final is not used. {error}"
            self._seen[case] = stamp
            yield

    def _unseen(self) -> dict[str, str]:
        cases = self._store.entries()
        stamps = stamps_of(scan_files(self._store.folder / "labels" / "final"))
        return {
            case: stamp for case, stamp in stamps.items() if case in cases and self._seen.get(case) != stamp
        }

    def _take_in(self, found: FoundLabel, tag: Tag) -> None:
        with self._taking_in:
            if not is_new(self._store, found.case, sha256 := checksum(found.path)):
                return
            scan = self._store.open(found.case, keep=False)
            mask, card = self._recognise(Segments.read(found.path, scan.image, found.names), scan)
            unsuitable = self._models.problem(card.name, scan.image)
            version = version_of(scan, mask, card, f"labels/{tag}", tag=tag, unsuitable=unsuitable)
            self._store.add_label(scan, mask, card, version, deliver=False)
            mark_taken(self._store, found.case, sha256)

    def _recognise(self, segments: Segments, scan: Scan) -> tuple[np.ndarray, Card]:
        if not segments.names:
            segments = self._named_by_model(segments, scan)
        names = segments.structures()
        card = max(self._models.cards(), key=lambda card: sum(bool(card.find_label(name)) for name in names))
        if not any(map(card.find_label, names)):
            raise InputError(
                f"No model here has one of its structures ({', '.join(names) or 'it is empty'})."
            )
        return segments.to_ids(card), card

    def _named_by_model(self, segments: Segments, scan: Scan) -> Segments:
        """Nameless values count as the model's ids only if the model finds the same structures there."""
        result = self._models.segment(self._models.fitting(scan.image), scan.image, "background")
        names = {label.id: label.name for label in result.card.labels}
        votes = {
            value: np.bincount(result.labels.voxels[segments.voxels == value])[1:]
            for value in segments.present
        }
        likeliest = {value: int(count.argmax()) + 1 for value, count in votes.items() if count.any()}
        if (
            not likeliest
            or set(votes) - set(names)
            or any(value != seen for value, seen in likeliest.items())
        ):
            raise InputError(
                f"It does not name its values, and they do not seem to be the ids of '{result.card.name}'. "
                "Open it in Slicer, name the segments, and submit it."
            )
        return replace(segments, names=names)
