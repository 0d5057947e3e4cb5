"""The service's models, trainers, strategies and studies as MONAI Label's interfaces."""

import shutil
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.interfaces.tasks.train import TrainTask

from eccomamba_app.errors import InputError
from eccomamba_app.server import options, replies
from eccomamba_app.server.calls import NOBODY
from eccomamba_app.server.models import AUTO
from eccomamba_app.server.routes import label_info, objects
from eccomamba_app.server.service import Service
from eccomamba_app.server.worklist import STRATEGIES
from eccomamba_app.studies import LabelVersion
from eccomamba_app.studies.labelled import submitted_cases

_AUTO = (
    "Opens the scan's latest submitted label or pre-label. Without one, runs the model that fits the scan. "
    "Choose a model by name to segment afresh."
)
_CORRECTIONS = {
    "slice": (InferType.DEEPGROW, "Click in a structure to segment it on that slice of the stack."),
    "clicks": (
        InferType.DEEPEDIT,
        "Click where a structure is missing, or with the label `background` where there should be none. "
        "Slicer does not send hand edits with a click, so those not yet sent are lost: "
        "to keep them, first press Update under Scribbles with {model}_refine.",
    ),
    "refine": (
        InferType.SCRIBBLES,
        "Repairs the selected structure from scribbles, and keeps your hand edits. "
        "A slice that you fixed by hand is carried into its neighbours, with or without scribbles.",
    ),
}


def _user(request: dict[str, Any]) -> str:
    return str(request.get("client_id") or NOBODY)


def _without(request: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in request.items() if key not in keys}


class Model(InferTask):
    def __init__(self, service: Service, offered: str) -> None:
        self._service, self._offered = service, offered
        self._model, self._kind = service.models.offered.get(offered, ("", "segment"))
        names = [label.name for label in service.models.card(self._model).labels] if self._model else None
        labels = {name: value for value, name in enumerate(names or service.models.structures(), start=1)}
        kind, text = _CORRECTIONS.get(self._kind, (InferType.SEGMENTATION, _AUTO))
        labels |= {"background": 0} if self._kind == "clicks" else {}
        super().__init__(
            kind.value, labels, 2 if self._kind == "slice" else 3, text.format(model=self._model)
        )

    def info(self) -> dict[str, Any]:
        if self._model and self._kind == "segment":
            served, news = self._service.models.serving(self._model), self._service.trainer.news(self._model)
            self.description = f"{served.card.description} Version {served.version}. {news}".strip()
        return dict(super().info())

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The caller deletes the file."""
        label = Path(request["label"]) if self._kind == "refine" and "label" in request else None
        params = _without(request, "model", "image", *(["label"] if label else []))
        asked = self._service.inference.parse(self._offered, params)
        scan = self._service.store.open(request["image"])
        reply = self._service.inference.run(self._offered, _user(request), scan, asked, label)
        encoded = replies.encode(reply, asked.result_extension, self._service.store)
        with tempfile.NamedTemporaryFile(suffix=asked.result_extension, delete=False) as file:
            file.write(encoded)
        return file.name, reply.params


def models(service: Service) -> dict[str, InferTask]:
    # Slicer runs the first model on every scan that it opens, whatever the modality or the pre-label.
    return {offered: Model(service, offered) for offered in (AUTO, *service.models.offered)}


class FineTuning(TrainTask):
    def __init__(self, service: Service, model: str) -> None:
        super().__init__(
            f"Fine-tunes {model} on the submitted labels, and serves the result only if it is better"
        )
        self._service, self._trainer, self._model = service, service.trainer, model

    def config(self) -> dict[str, Any]:
        return {"minutes": options.DEFAULT_MINUTES}

    def stats(self) -> dict[str, Any]:
        return self._trainer.stats(self._model)

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any]:
        asked = options.parse(options.Train, _without(request, "model"))
        self._service.train(_user(request), self._model, asked)
        self._trainer.wait()
        return self._trainer.runs[-1].report()


class NextSample(Strategy):
    def __init__(self, service: Service, name: str) -> None:
        super().__init__(STRATEGIES[name])
        self._service, self._name = service, name

    def info(self) -> dict[str, Any]:
        config = {"model": [options.ANY_MODEL, *self._service.models.names]}
        return {**super().info(), "config": {**config, "case": ""} if self._name == "review" else config}

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any]:
        asked = options.parse(options.NextSample, _without(request, "strategy"))
        return self._service.worklist.next_sample(self._name, _user(request), asked, local=True)


class Studies(Datastore):
    """Reads and adds. Nothing here removes or edits what is stored."""

    def __init__(self, service: Service) -> None:
        self._service, self._store = service, service.store

    def name(self) -> str:
        return self._store.folder.name

    def description(self) -> str:
        return "Scans with every version of their labels"

    def status(self) -> dict[str, Any]:
        return self._service.counts()

    def json(self) -> dict[str, Any]:
        return objects(self._service)

    def refresh(self) -> None:
        self._store.check_changed()

    def list_images(self) -> list[str]:
        return list(self._store.entries())

    def datalist(self) -> list[dict[str, Any]]:
        return [{"image": str(case.image), "label": str(case.label)} for case in submitted_cases(self._store)]

    def get_labeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        return [case for case in self.list_images() if self._version(case, label_tag or "final")]

    def get_unlabeled_images(
        self, label_tag: str | None = None, labels: list[str] | None = None
    ) -> list[str]:
        return [case for case in self.list_images() if not self._version(case, label_tag or "final")]

    def get_image_uri(self, image_id: str) -> str:
        return str(self._store.image_file(image_id))

    def get_image(self, image_id: str, params: object = None) -> bytes:
        return self._store.image_file(image_id).read_bytes()

    def get_image_info(self, image_id: str) -> dict[str, Any]:
        return {"name": self._store.find(image_id)[1].id}

    def get_labels_by_image_id(self, image_id: str) -> dict[str, str]:
        return {tag: image_id for tag in ("final", "original") if self._version(image_id, tag)}

    def get_label_by_image_id(self, image_id: str, tag: str) -> str:
        return self.get_labels_by_image_id(image_id).get(tag, "")

    def get_label_uri(self, label_id: str, label_tag: str) -> str:
        version = self._version(label_id, label_tag)
        return str(self._store.label_file(version)) if version else ""

    def get_label(self, label_id: str, label_tag: str, params: object = None) -> bytes | None:
        return Path(uri).read_bytes() if (uri := self.get_label_uri(label_id, label_tag)) else None

    def get_label_info(self, label_id: str, label_tag: str) -> dict[str, Any]:
        return label_info(version) if (version := self._version(label_id, label_tag)) else {}

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        with self._store.scratch.folder() as folder:
            copy = Path(shutil.copy(image_filename, folder))
            self._service.upload(_user(image_info), image_id, copy, options.parse(options.Upload, image_info))
        return image_id

    def save_label(
        self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]
    ) -> str:
        if label_tag != "final":
            self._refuse()
        asked = options.parse(options.Submit, label_info)
        self._service.submit(_user(label_info), image_id, Path(label_filename), asked)
        return image_id

    def _version(self, case: str, tag: str) -> LabelVersion | None:
        return self._store.current("final" if tag == "final" else "original").get(case)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise InputError(
            "This datastore only adds scans and final labels. To copy them out, use `labels export`."
        )

    set_name = set_description = remove_image = remove_label = _refuse
    update_image_info = update_label_info = get_dataset_archive = _refuse
