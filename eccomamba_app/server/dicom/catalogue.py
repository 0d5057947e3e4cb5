"""The series in a folder or on a PACS, answered from memory and renewed in the background."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from eccomamba_app.errors import EccoMambaError
from eccomamba_app.io import dicom
from eccomamba_app.server.failures import log
from eccomamba_app.studies.source import Entry

START_SECONDS = 30.0  # a larger archive is listed while the server already runs
FOLDER_SECONDS = 3.0
PACS_SECONDS = 20.0
IDLE_RATIO = 20  # looking for changes takes at most a twentieth of the time


class Catalogue:
    def __init__(
        self, studies: str | Path, cache: Path, cases_of: Callable[[dicom.Series], list[Entry]]
    ) -> None:
        self.series: list[dicom.Series] = []
        self._cases: dict[str, tuple[Entry, dicom.Series]] = {}
        self._studies, self._cases_of = studies, cases_of
        self._finder = dicom.Finder(cache)
        self._busy = threading.Lock()
        self._due = 0.0
        self._failing = True  # the first failure is raised, not logged
        first: Future[None] = Future()
        self._renew_if_due(first)
        try:
            first.result(START_SECONDS)  # a wrong address stops the server, with the reason
        except TimeoutError:
            self._failing = False
            log.warning("The DICOM series are still being listed. They appear in Slicer once that is done.")

    def cases(self) -> dict[str, tuple[Entry, dicom.Series]]:
        self._renew_if_due(Future())
        return self._cases

    def _renew_if_due(self, outcome: Future[None]) -> None:
        if time.monotonic() >= self._due and self._busy.acquire(blocking=False):
            threading.Thread(target=self._renew, args=(outcome,), daemon=True).start()

    def _renew(self, outcome: Future[None]) -> None:
        pause = PACS_SECONDS if dicom.is_address(self._studies) else FOLDER_SECONDS
        began = time.monotonic()
        try:
            series = self._finder.find([self._studies])
            if series == self.series:
                pause = max(pause, IDLE_RATIO * (time.monotonic() - began))
            else:
                self._cases = {entry.id: (entry, each) for each in series for entry in self._cases_of(each)}
                self.series = series
                listed = len({each.id for _, each in self._cases.values()})
                log.info(
                    "DICOM: %d of %d series are cases. `eccomamba segment` gives reasons.",
                    listed,
                    len(series),
                )
            self._failing = False
            outcome.set_result(None)
        except Exception as error:  # the last list stays
            if not self._failing:
                cause = error if isinstance(error, EccoMambaError) else type(error).__name__
                log.warning("The list of DICOM series could not be renewed. %s", cause)
            self._failing = True
            outcome.set_exception(error)
        finally:
            self._due = time.monotonic() + pause
            self._busy.release()
