"""Train in Slicer: one child process at a time, and a record of how each run ended."""

import json
import os
import secrets
import subprocess
import sys
import threading
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from eccomamba_app.errors import StorageError
from eccomamba_app.server.failures import RefusalError, log
from eccomamba_app.server.models import Models
from eccomamba_app.studies import Datastore

CURVE_POINTS = 400
LONGEST_TMPDIR = 70  # bytes; a GPU's workers put sockets below it, whose paths may have 103 at most


class Run(BaseModel):
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    model: str
    user: str
    minutes: float
    started: datetime = Field(default_factory=lambda: datetime.now(UTC))
    status: Literal["RUNNING", "DONE", "ERROR", "STOPPED"] = "RUNNING"
    message: str = "Training is running."
    fraction: float = 0
    curve: list[tuple[int, float]] = []  # step, loss
    version: str | None = None
    promoted: bool = False
    dice: float | None = None

    def report(self) -> dict[str, Any]:
        """In the form of MONAI Label's task status."""
        return {**self.model_dump(mode="json", exclude={"curve"}), "details": [self.message]}


class Trainer:
    def __init__(self, store: Datastore, models: Models) -> None:
        self._store, self._models = store, models
        self._lock = threading.Lock()
        self._child: subprocess.Popen[str] | None = None
        self._follower: threading.Thread | None = None
        self._stopping = False
        rows = store.index.read("SELECT record FROM runs ORDER BY rowid")
        self.runs = [Run.model_validate_json(record) for (record,) in rows]
        for run in self.runs:
            if run.status == "RUNNING":
                run.status, run.message = "ERROR", "Training broke off when the server stopped."

    @property
    def running(self) -> bool:
        return bool(self.runs) and self.runs[-1].status == "RUNNING"

    def last(self, model: str) -> Run | None:
        return next((run for run in reversed(self.runs) if run.model == model), None)

    def order(self) -> list[str]:
        """Slicer's bars follow the first trainer only, so the one that ran last comes first."""
        recent = [run.model for run in reversed(self.runs) if run.model in self._models.names]
        return list(dict.fromkeys([*recent, *self._models.names]))

    def news(self, model: str) -> str:
        """Slicer's bar fills whatever happens, so this goes in the model's tooltip and a submit's reply."""
        run = self.last(model)
        return f"Last training ({run.started:%Y-%m-%d %H:%M} UTC): {run.message}" if run else ""

    def stats(self, model: str) -> dict[str, Any]:
        """Slicer reads progress as `epoch / total_epochs`, and accuracy as `best_metric`."""
        scores = next(iter(self._models.card(model).scores.values()), {})
        stats: dict[str, Any] = {"best_metric": scores.get("Dice", 0) / 100}
        if run := self.last(model):
            percent = min(99, int(100 * run.fraction)) if run.status == "RUNNING" else 100
            stats |= {"epoch": percent, "total_epochs": 100, "status": run.status, "message": run.message}
        return stats

    def start(self, model: str, user: str, minutes: float) -> None:
        with self._lock:
            if self.running:
                raise RefusalError(
                    429, f"'{self.runs[-1].model}' is training. Wait for it, or stop it first."
                )
            run = Run(model=model, user=user, minutes=minutes)
            scratch = str(self._store.scratch.path)
            temporary = {"TMPDIR": scratch} if len(os.fsencode(scratch)) <= LONGEST_TMPDIR else {}
            self._save(run)
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "eccomamba_app.server.training_process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | temporary,
            )
            self._stopping = False
            self.runs.append(run)
            self._follower = threading.Thread(target=self._follow, args=(run, self._child), daemon=True)
            self._follower.start()

    def stop(self) -> Run | None:
        """Returns once the child is gone: Slicer's Auto-Update starts the next run straight away."""
        with self._lock:
            if not self.running or self._child is None:
                return None
            self._stopping = True
            self._child.kill()  # all that it writes is atomic
            self.wait()
            return self.runs[-1]

    def wait(self) -> None:
        if self._follower:
            self._follower.join()

    def _follow(self, run: Run, child: "subprocess.Popen[str]") -> None:
        ending: dict[str, Any] = {}
        task = {"studies": str(self._store.folder), "device": self._models.device}
        try:
            with child:
                assert child.stdin and child.stdout
                child.stdin.write(json.dumps(task | {"model": run.model, "minutes": run.minutes}) + "\n")
                child.stdin.flush()
                for line in child.stdout:
                    if "status" in (event := json.loads(line)):
                        ending = event
                    else:
                        run.fraction = event["fraction"]
                        curve = run.curve if len(run.curve) < CURVE_POINTS else run.curve[::2]
                        run.curve = [*curve, (event["step"], event["loss"])]
        except (OSError, ValueError):  # it died before it read its task, or within a line
            child.wait()
        if not ending and self._stopping:
            ending = {"status": "STOPPED", "message": "Training was stopped."}
        elif not ending:
            cause = f"Training crashed with exit status {child.returncode}, perhaps for want of memory."
            ending = {"status": "ERROR", "message": cause}
        try:
            ending["message"] += f" Version {self._models.serving(run.model).version} is served."
            self._save(run.model_copy(update=ending))
        except StorageError:
            log.warning("The end of a training run could not be recorded.")
        finally:
            self.runs[-1] = run.model_copy(update=ending)

    def _save(self, run: Run) -> None:
        self._store.index.write("INSERT OR REPLACE INTO runs VALUES (?, ?)", run.id, run.model_dump_json())
