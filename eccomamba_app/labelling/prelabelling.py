"""Pre-labels for many cases, which then open without a wait."""

import threading
from dataclasses import dataclass, field
from typing import Any

from eccomamba_app.errors import BusyError, InputError, UnsuitableScanError, explained
from eccomamba_app.labelling.library import Library
from eccomamba_app.labelling.proposals import Proposals
from eccomamba_app.labelling.queue import Queue

ORIGIN = "batch inference"


@dataclass
class _Job:
    model: str | None
    cases: list[str]
    status: str = "RUNNING"
    results: dict[str, str] = field(default_factory=dict)
    stop: threading.Event = field(default_factory=threading.Event)


class PreLabelling:
    def __init__(self, library: Library, proposals: Proposals, queue: Queue) -> None:
        self._library, self._proposals, self._queue = library, proposals, queue
        self._studies, self._models = library.studies, library.models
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

    def start(self, model: str | None, images: str) -> None:
        """Without a `model`, each case gets the one that fits it."""
        if model:
            self._models.serving(model)
        if images not in ("all", "labeled", "unlabeled"):
            raise InputError("`images` is one of: all, labeled, unlabeled.")
        labelled = self._queue.labelled()
        cases = [
            case
            for case in self._studies.cases.entries()
            if images in ("all", "labeled" if case in labelled else "unlabeled")
        ]
        with self._lock:
            if self.running:
                raise BusyError("A batch is running. Wait for it, or stop it first.")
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
                job.results[case] = f"failed: {explained(error)}"
        job.status = "ERROR" if any(text.startswith("failed") for text in job.results.values()) else "DONE"

    def _label(self, case: str, model: str | None) -> str:
        scan = self._studies.open(case, keep=False)
        model = model or self._models.fitting(scan.image)
        earlier = self._studies.current(scan.case, scan.content, "original")
        if earlier and (earlier.model, earlier.began_from) == (model, self._models.serving(model).version):
            return "done earlier"
        proposal = self._proposals.of_model(model, scan, "background")
        self._library.add(scan, proposal.mask, ORIGIN, [model], tag="original", began_from=proposal.version)
        return "done"
