"""CT and MR series as cases, SEGs as their pre-labels, and submitted labels back as SEG and report."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydicom import Dataset

from eccomamba_app.errors import InputError, NotFoundError
from eccomamba_app.image.volume import Volume
from eccomamba_app.io import dicom
from eccomamba_app.measure.quantities import Measurement, measure_phase, measurements
from eccomamba_app.registry.card import Card
from eccomamba_app.server.dicom.catalogue import Catalogue
from eccomamba_app.server.dicom.cine import Cines
from eccomamba_app.studies.source import Entry, LabelVersion, PreLabel, Source

ENDS = {"ED": "end-diastole", "ES": "end-systole"}
WRITTEN = Path("labels", "dicom")  # in the studies folder


class DicomSource(Source):
    def __init__(self, studies: str, state: Path, cards: Callable[[], list[Card]]) -> None:
        self.remote = dicom.is_address(studies)
        self._studies = studies if self.remote else Path(studies).expanduser().absolute()
        self._cards = cards
        self._cines = Cines(state / "cine", cards)
        self._catalogue = Catalogue(self._studies, state / "headers", self._cases_of)

    def find(self, case: str) -> Entry | None:
        found = self._catalogue.cases().get(case)
        return found[0] if found else None

    def read(self, entry: Entry) -> Volume:
        series, phase = self._locate(entry)
        return series.read([phase])[0]

    def prelabel(self, entry: Entry, image: Volume) -> PreLabel | None:
        """No SEG is ground truth, whoever made it, until someone has submitted it here."""
        series, phase = self._locate(entry)
        cards = [card for card in self._cards() if card.modality == series.modality]
        if not (found := self._best_seg(series, phase, cards)):
            return None
        origin = "an automatic DICOM SEG" if found.automatic else "an edited DICOM SEG"
        return PreLabel(image.with_voxels(found.labels.voxels), found.names, origin)

    def submitted(
        self, entry: Entry, image: Volume, labels: Volume, card: Card, version: LabelVersion
    ) -> str | None:
        series, phase = self._locate(entry)
        if series.unreferenced:
            return f"No DICOM SEG was written for this series: {series.unreferenced}."
        model = version.began_from or "none"
        judged = (*version.labelled, *version.absent)
        seg = dicom.build_seg(series, labels, card, model, version.uid, phase, version.sender, judged)
        rows = self._measure(series, phase, image, labels, card)
        report = dicom.build_report(series, {phase: seg}, rows, card, model, version.uid)
        if isinstance(self._studies, str):
            dicom.Pacs(self._studies).store([seg, report])
            return "Stored in the PACS as a DICOM SEG, with its measurements."
        name = f"{entry.id}.{card.name}"
        dicom.save(seg, self._studies / WRITTEN / f"{name}.seg.dcm")
        dicom.save(report, self._studies / WRITTEN / f"{name}.sr.dcm")
        return f"Written to {WRITTEN / name}.seg.dcm, with its measurements."

    def _cases_of(self, series: dicom.Series) -> list[Entry]:
        if series.reason:
            return []
        case = _case_of(series)
        # Slicer makes a file name of the title.
        words = re.findall(r"[\w.+-]+", f"{series.modality} {series.description}")
        title = f"{' '.join(words)[:48]} {series.id[:8]}"
        whole = Entry(case, series.stamp, series.patient, title, series.modality)
        if series.phases == 1:
            return [whole]
        ends = ENDS if self._cines.is_short_axis(series) else {}
        return [replace(whole, id=f"{case}_{end}", title=f"{title} {name}") for end, name in ends.items()]

    def _locate(self, entry: Entry) -> tuple[dicom.Series, int]:
        if not (found := self._catalogue.cases().get(entry.id)):
            raise NotFoundError(f"The series of '{entry.id}' is no longer among the studies.")
        series = found[1]
        return series, self._cines.ends(series)[entry.id.endswith("ES")] if series.phases > 1 else 0

    def _measure(
        self, series: dicom.Series, phase: int, image: Volume, labels: Volume, card: Card
    ) -> list[Measurement]:
        """Of a cine, function as well, once the other end of the beat has a SEG."""
        measured = measure_phase(image, labels, card)
        if series.phases == 1:
            return measurements([measured], card)
        ends = self._cines.ends(series)
        other = ends[phase == ends[0]]
        if not (found := self._best_seg(series, other, [card])):
            return [replace(row, phase=phase) for row in measurements([measured], card)]
        phases = [measured] * series.phases  # only the two ends are looked at, and no grey values
        phases[other] = measure_phase(found.labels, found.labels, card)
        return measurements(phases, card, ends)

    def _best_seg(self, series: dicom.Series, phase: int, cards: list[Card]) -> dicom.Imported | None:
        """One that a person has worked on before an automatic one, and then the latest."""

        def readable() -> Iterator[dicom.Imported]:
            for seg in self._segs(series):
                for card in cards:
                    with suppress(InputError):
                        if (found := dicom.read_seg(seg, series, card, phase)) and found.labels.voxels.any():
                            yield found

        return max(
            readable(), key=lambda found: (not found.automatic, found.made, len(found.names)), default=None
        )

    def _segs(self, series: dicom.Series) -> Iterator[Dataset | Path]:
        if isinstance(self._studies, Path):  # the catalogue may not have seen these yet
            yield from (self._studies / WRITTEN).glob(f"{_case_of(series)}*.seg.dcm")
        with suppress(dicom.PacsError):  # a case that was downloaded before opens without the PACS
            yield from dicom.segmentations_of(series, self._catalogue.series)

    def list(self) -> Sequence[Entry]:
        return [entry for entry, _ in self._catalogue.cases().values()]


def _case_of(series: dicom.Series) -> str:
    return f"{series.modality}_{series.id}"
