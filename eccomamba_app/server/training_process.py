"""The child process that trains. It reads its task from standard input and reports in lines of JSON."""

import json
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any, TextIO

from eccomamba_app.datasets import Case, patient_of
from eccomamba_app.server.failures import describe
from eccomamba_app.studies import Datastore
from eccomamba_app.studies.labelled import submitted_cases
from eccomamba_app.training import Progress, retrain

REPORT_SECONDS = 1.0
NICENESS = 5  # users' clicks go first


def _train(task: dict[str, Any], reports: TextIO) -> dict[str, Any]:
    last = 0.0

    def report(progress: Progress) -> None:
        nonlocal last
        if time.monotonic() - last >= REPORT_SECONDS and math.isfinite(progress.loss):
            last = time.monotonic()
            event = {"fraction": progress.fraction, "step": progress.step, "loss": progress.loss}
            reports.write(json.dumps(event) + "\n")

    cases = [
        Case(case.id, case.patient or patient_of(case.id), case.image, case.label, case.names, case.known)
        for case in submitted_cases(Datastore(Path(task["studies"])), task["model"])
    ]
    outcome = retrain(task["model"], cases, task["minutes"], report, task["device"])
    message = f"It made version {outcome.version}. {outcome.reason}"
    return {
        "status": "DONE",
        "message": message,
        **{key: getattr(outcome, key) for key in ("version", "promoted", "dice")},
    }


def _end_with_server() -> None:
    # Not through sys.stdin, whose lock the interpreter needs when it shuts down.
    os.read(0, 1)
    signal.raise_signal(signal.SIGTERM)


def main() -> None:
    reports = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints stays out of the reports
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which stops this process
    if os.name == "posix":
        os.nice(NICENESS)
    task = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_server, daemon=True).start()
    try:
        ending = _train(task, reports)
    except Exception as error:
        ending = {"status": "ERROR", "message": f"Training failed. {describe(error)[1]}"}
    reports.write(json.dumps(ending) + "\n")


if __name__ == "__main__":
    main()
