"""Which patients train a model and which judge it. A patient's first place is their place for good."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel

from eccomamba_app.datasets import Case
from eccomamba_app.registry import Registry
from eccomamba_app.storage import write_atomically

HELD_OUT = 3  # the fewest patients that a comparison of two models needs


class _Ledger(BaseModel):
    format: Literal[1] = 1
    patients: dict[str, Literal["train", "validation"]] = {}  # by a hash of the patient's id


def assign(model: str, cases: Sequence[Case]) -> list[Case]:
    """Give each case without a declared split its patient's place, and record new patients."""
    if all(case.split for case in cases):
        return list(cases)
    path = _path(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        ledger = _read(model)
        # Only patients of this data count towards the share, since only they can be compared on.
        present = dict.fromkeys(_key(case) for case in cases if not case.split)
        places = [ledger.patients[key] for key in present if key in ledger.patients]
        for key in present:
            if key not in ledger.patients:
                wanted = max(min(HELD_OUT, len(places) // 2), (len(places) + 1) // 5)
                ledger.patients[key] = "validation" if places.count("validation") < wanted else "train"
                places.append(ledger.patients[key])
        write_atomically(path, ledger.model_dump_json())
    return recall(model, cases)


def recall(model: str, cases: Sequence[Case]) -> list[Case]:
    """Like `assign`, but patients that the model has never met keep no split."""
    places = _read(model).patients
    return [replace(case, split=case.split or places.get(_key(case))) for case in cases]


def _path(model: str) -> Path:
    return Registry().folder(model) / "patients.json"


def _read(model: str) -> _Ledger:
    path = _path(model)
    return _Ledger.model_validate_json(path.read_bytes()) if path.exists() else _Ledger()


def _key(case: Case) -> str:
    return hashlib.sha256(case.patient.encode()).hexdigest()[:24]
