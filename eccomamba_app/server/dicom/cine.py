"""Which phases of a cine are its end-diastolic and its end-systolic case."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from eccomamba_app.batch import results
from eccomamba_app.batch.request import Request
from eccomamba_app.errors import UnsuitableScanError
from eccomamba_app.image.volume import Volume
from eccomamba_app.inference import choice
from eccomamba_app.io.dicom import Series
from eccomamba_app.measure.quantities import LEFT_VENTRICLE, end_phases
from eccomamba_app.registry.card import Card
from eccomamba_app.storage import write_atomically

USUAL_SYSTOLE = 0.4  # of the beat, counted from the R wave


class _Ends(BaseModel):
    format: Literal[1] = 1
    phases: tuple[int, int]


class Cines:
    """The choice is made once and stored: a better model must not move a case from under its label."""

    def __init__(self, folder: Path, cards: Callable[[], list[Card]]) -> None:
        self._folder, self._cards = folder, cards
        self._choosing = threading.Lock()

    def is_short_axis(self, series: Series) -> bool:
        try:
            choice.check_series(series, Request(Request.of(self._model()).models, forced=False))
        except UnsuitableScanError:
            return False
        return True

    def ends(self, series: Series) -> tuple[int, int]:
        # A cine that was still arriving had another size, and is looked at again.
        path = self._folder / f"{series.id}-{series.grid.shape[2]}x{series.phases}.json"
        if not path.exists():
            with self._choosing:
                if not path.exists():
                    write_atomically(path, _Ends(phases=self._choose(series.read())).model_dump_json())
        return _Ends.model_validate_json(path.read_bytes()).phases

    def _choose(self, phases: list[Volume]) -> tuple[int, int]:
        found = results.find(phases[0])
        if found and found.end_diastole is not None and found.end_systole is not None:
            return found.end_diastole, found.end_systole
        from eccomamba_app.inference.segmenter import Segmenter  # torch takes seconds to import

        segmenter = Segmenter.load(self._model(), "cpu")
        cavity = segmenter.card.find_label(LEFT_VENTRICLE)
        assert cavity
        sizes = [np.count_nonzero(segmenter.segment(phase).labels.voxels == cavity.id) for phase in phases]
        diastole, systole = end_phases(sizes)
        # A heart that the model cannot find is the one that most needs a label.
        return (diastole, systole) if diastole != systole else (0, round(USUAL_SYSTOLE * len(phases)))

    def _model(self) -> str:
        names = [
            card.name for card in self._cards() if card.anatomy == "heart" and card.find_label(LEFT_VENTRICLE)
        ]
        return names[0] if names and "cardiac" not in names else "cardiac"
