"""All that the server does, with no knowledge of HTTP or of MONAI Label's classes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from eccomamba_app import io
from eccomamba_app.errors import EccoMambaError, InputError, StorageError
from eccomamba_app.process import return_freed_memory
from eccomamba_app.server import options
from eccomamba_app.server.background import Background, Chore
from eccomamba_app.server.batch import Batch
from eccomamba_app.server.dicom import open_sources
from eccomamba_app.server.exchanges import Exchanges
from eccomamba_app.server.inference import Inference
from eccomamba_app.server.models import Models
from eccomamba_app.server.prelabels import PreLabels
from eccomamba_app.server.sessions import Sessions
from eccomamba_app.server.submissions import Submissions
from eccomamba_app.server.trainer import Trainer
from eccomamba_app.server.worklist import Worklist
from eccomamba_app.studies import Datastore, Scan
from eccomamba_app.studies.leases import Leases
from eccomamba_app.studies.location import folder_of

RETRY_SECONDS = 60


class Service:
    def __init__(self, studies: str, models: Sequence[str] = (), device: str | None = None) -> None:
        self.models = Models(models, device)
        self.store = store = Datastore(folder_of(studies))
        store.sources += open_sources(studies, store.state / "dicom", self.models.cards)
        self.leases, self.exchanges = Leases(store.index), Exchanges(store.index)
        self.prelabels = PreLabels(store, self.models)
        self.inference = Inference(store, self.models, self.exchanges, self.leases, self.prelabels)
        self.submissions = Submissions(store, self.models, self.exchanges, self.leases)
        self.worklist = Worklist(store, self.models, self.exchanges, self.leases, self.prelabels)
        self.sessions = Sessions(store)
        self.trainer = Trainer(store, self.models)
        self.batch = Batch(store, self.models, self.prelabels)
        self.background = Background()
        self._cold = list(self.models.names)

    def start(self) -> None:
        with suppress(OSError):  # on a full disk, the first request that needs it tries again
            self.store.scratch  # noqa: B018 (making it clears what a killed server left)
        self.background.repeat([self._warm_up, self._score])
        self.background.repeat([self.store.check_changed, self.prelabels.take_in_labels])
        retries: list[Chore] = [self.submissions.deliver_waiting, self.exchanges.save_waiting]
        self.background.repeat([*retries, self.sessions.sweep], RETRY_SECONDS)
        self.background.repeat([self.store.sweep, self.exchanges.sweep], 24 * 3600)

    def close(self) -> None:
        self.trainer.stop()
        self.batch.stop()
        self.background.close()
        with suppress(StorageError):
            self.exchanges.save_waiting()
        self.store.close()

    def counts(self) -> dict[str, int]:
        cases = self.store.entries().keys()
        return {"total": len(cases), "completed": len(self.prelabels.labelled_ids() & cases)}

    def upload(self, user: str, case: str, file: Path, asked: options.Upload) -> Scan:
        image = io.read_volume(file)
        scan = self.store.add_image(case, file, image, asked.patient)
        self.leases.note_scene(case, user, scan.content, reverse=not image.grid.matches(scan.image.grid))
        return scan

    def submit(self, user: str, case: str, file: Path, asked: options.Submit) -> dict[str, Any]:
        with suppress(EccoMambaError, OSError):  # an older file, taken in later, would hide this label
            list(self.prelabels.take_in_labels(case))
        reply = self.submissions.submit(user, case, file, asked)
        return_freed_memory()  # between cases, where no click pays for getting it back
        news = self.trainer.news(reply["model"])
        return reply | {"training": news} if news else reply

    def train(self, user: str, model: str | None, asked: options.Train) -> None:
        list(self.prelabels.take_in_labels())
        labelled = sorted({version.model for version in self.store.history()})
        if model is None and len(labelled) != 1:
            raise InputError(f"Name the model to train: {', '.join(self.models.names)}.")
        model = self.models.card(model or labelled[0]).name
        if model not in labelled:
            raise InputError(
                f"No label has been submitted for '{model}'. Submit one, or choose another trainer."
            )
        self.trainer.start(model, user, asked.minutes)

    def release_memory(self) -> None:
        self.store.volumes.clear()
        self.exchanges.working.clear()

    def _warm_up(self) -> None:
        while self._cold:
            self.models.warm_up(self._cold.pop(0))

    def _score(self) -> Iterator[None]:
        for entry in self.worklist.due():
            yield
            if self.trainer.running or self.batch.running:
                return
            self.worklist.assess(entry)
