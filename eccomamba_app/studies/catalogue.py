"""The DICOM series in a folder or on a PACS, answered from memory and renewed in the background."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from eccomamba_app.errors import EccoMambaError, log
from eccomamba_app.io import dicom
from eccomamba_app.studies.files import Listing

START_SECONDS = 30.0  # a larger archive is listed while the server already runs
FOLDER_SECONDS = 3.0
PACS_SECONDS = 20.0
IDLE_RATIO = 400  # of the time between two looks for changes, to the processor's time for one


class Catalogue:
    def __init__(
        self,
        studies: str | Path,
        listing: Listing,
        cache: Path,
        changed: Callable[[list[dicom.Series]], None],
    ) -> None:
        self.series: list[dicom.Series] | None = None
        self._studies, self._listing, self._changed = studies, listing, changed
        self._finder = dicom.Finder(cache)
        self._busy = threading.Lock()
        self._soonest = self._latest = 0.0
        self._changes = listing.changes
        self._failing = True  # the first failure is raised, not logged

    def start(self, patient: bool) -> None:
        self.renew_if_due(first := Future[None]())
        try:
            first.result(
                None if patient else START_SECONDS
            )  # a wrong address stops the server, with the reason
        except TimeoutError:
            self._failing = False
            log.warning("The DICOM series are still being listed. They appear in Slicer once that is done.")

    def renew_if_due(self, outcome: Future[None] | None = None) -> None:
        due = self._latest if self._changes == self._listing.changes else self._soonest
        if time.monotonic() >= due and self._busy.acquire(blocking=False):
            self._changes = self._listing.changes
            threading.Thread(target=self._renew, args=(outcome or Future(),), daemon=True).start()

    def _renew(self, outcome: Future[None]) -> None:
        remote, began, cost = isinstance(self._studies, str), time.monotonic(), 0.0
        try:
            series = self._finder.find([self._studies]) if remote or self._listing.others else []
            if series == self.series:
                cost = time.thread_time()
            else:
                self._changed(series)
                self.series = series
            self._failing = False
            outcome.set_result(None)
        except Exception as error:  # the last list stays
            if not self._failing:
                cause = error if isinstance(error, EccoMambaError) else type(error).__name__
                log.warning("The list of DICOM series could not be renewed. %s", cause)
            self._failing = True
            outcome.set_exception(error)
        finally:
            now = time.monotonic()
            self._soonest = now + max(
                PACS_SECONDS if remote else FOLDER_SECONDS, 20 * (now - began) * bool(cost)
            )
            self._latest = max(self._soonest, now + IDLE_RATIO * cost)
            self._busy.release()
