"""The batch endpoint: pre-labels for many cases, which then open without a wait."""

import threading
from dataclasses import dataclass, field
from typing import Any

from eccomamba_app.errors import InputError, UnsuitableScanError
from eccomamba_app.server.failures import RefusalError, describe
from eccomamba_app.server.models import AUTO, Models
from eccomamba_app.server.prelabels import PreLabels
from eccomamba_app.studies import Datastore

ORIGIN = "batch inference"


@dataclass
class _Job:
    model: str
    cases: list[str]
    status: str = "RUNNING"
    results: dict[str, str] = field(default_factory=dict)
    stop: threading.Event = field(default_factory=threading.Event)


class Batch:
    def __init__(self, store: Datastore, models: Models, prelabels: PreLabels) -> None:
        self._store, self._models, self._prelabels = store, models, prelabels
        self._lock = threading.Lock()
        self._job: _Job | None = None
        self._thread: threading.Thread | None = None

    @property
    def running(self) -> bool:
        return self._job is not None and self._job.status == "RUNNING"

    def report(self) -> dict[str, Any] | None:
        if (job := self._job) is None:
            return None
        status, results = job.status, job.results.copy()
        details = [f"{len(results)} of {len(job.cases)} cases"]
        return {"status": status, "model": job.model, "details": details, "result": results}

    def start(self, model: str, images: str) -> None:
        if model != AUTO:
            self._models.serving(model)
        if images not in ("all", "labeled", "unlabeled"):
            raise InputError("`images` is one of: all, labeled, unlabeled.")
        labelled = self._prelabels.labelled_ids()
        cases = [
            case
            for case in self._store.entries()
            if images in ("all", "labeled" if case in labelled else "unlabeled")
        ]
        with self._lock:
            if self.running:
                raise RefusalError(429, "A batch is running. Wait for it, or stop it first.")
            self._job = _Job(model, cases)
            self._thread = threading.Thread(target=self._run, args=(self._job,), daemon=True)
            self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def stop(self) -> None:
        """After the case in hand."""
        if self._job:
            self._job.stop.set()
        self.wait()

    def _run(self, job: _Job) -> None:
        for case in job.cases:
            if job.stop.is_set():
                job.status = "STOPPED"
                return
            try:
                job.results[case] = self._label(case, job.model)
            except UnsuitableScanError as error:
                job.results[case] = f"skipped: {error}"
            except Exception as error:  # one bad case never stops the rest
                job.results[case] = f"failed: {describe(error)[1]}"
        job.status = "ERROR" if any(text.startswith("failed") for text in job.results.values()) else "DONE"

    def _label(self, case: str, model: str) -> str:
        scan = self._store.open(case, keep=False)
        model = self._models.fitting(scan.image) if model == AUTO else model
        earlier = self._store.latest(scan, "original", model)
        if earlier and earlier.began_from == self._models.serving(model).version:
            return "done earlier"
        result = self._models.segment(model, scan.image, "background")
        self._prelabels.add(scan, result.labels.voxels, result.card, ORIGIN, result.version)
        return "done"
