"""The routes that the Slicer extension uses, and a few of our own. MONAI Label's others do not exist here."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from starlette.applications import Starlette
from starlette.responses import FileResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from eccomamba_app import io
from eccomamba_app.errors import InputError, NotFoundError
from eccomamba_app.server import options, replies
from eccomamba_app.server.calls import NOBODY, Call, Dispatcher, Handler, Lane
from eccomamba_app.server.guard import Guard
from eccomamba_app.server.models import AUTO
from eccomamba_app.server.page import Page
from eccomamba_app.server.service import Service
from eccomamba_app.server.submissions import summary
from eccomamba_app.studies import LabelVersion
from eccomamba_app.studies.folder import file_stem

BINARY = "application/octet-stream"


def web_app(service: Service, info: Callable[[], dict[str, Any]], login: bool) -> ASGIApp:
    api, page, dispatcher = _Api(service), Page(service), Dispatcher(service)
    table: list[tuple[str, str, Handler, Lane | Callable[[Call], Lane]]] = [
        ("GET", "/info", lambda call: info(), "quick"),
        ("POST", "/infer/{model}", api.infer, api.infer_lane),
        ("POST", "/activelearning/{strategy}", api.next_sample, "edits"),
        ("GET", "/datastore", api.datastore, "quick"),
        ("PUT", "/datastore", api.upload, "edits"),
        ("PUT", "/datastore/image", api.upload, "edits"),
        ("GET", "/datastore/image", api.image, "edits"),
        ("GET", "/datastore/label", api.label, "edits"),
        ("PUT", "/datastore/label", api.submit, "edits"),
        ("GET", "/datastore/label/info", api.label_info, "edits"),
        ("GET", "/datastore/label/history", api.history, "quick"),
        ("POST", "/datastore/label/restore", api.restore, "edits"),
        ("PUT", "/session", api.create_session, "edits"),
        ("GET", "/session/{key}", api.session, "quick"),
        ("DELETE", "/session/{key}", api.remove_session, "quick"),
        ("GET", "/train", api.training, "quick"),
        ("POST", "/train", api.train, "waiting"),
        ("POST", "/train/{model}", api.train, "waiting"),
        ("DELETE", "/train", api.stop_training, "waiting"),
        ("GET", "/batch/infer", api.batch, "quick"),
        ("POST", "/batch/infer/{model}", api.start_batch, "waiting"),
        ("DELETE", "/batch/infer", api.stop_batch, "waiting"),
        ("GET", "/", page.html, "waiting"),
        ("GET", "/status", page.html, "waiting"),
        ("GET", "/status/thumbnail", page.thumbnail, "pictures"),
        ("GET", "/status/{asset}", page.asset, "quick"),
    ]

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        service.close()

    routes = [
        Route(path, dispatcher.endpoint(handler, lane), methods=[verb]) for verb, path, handler, lane in table
    ]
    return Guard(Starlette(routes=routes, lifespan=lifespan), login)


def objects(service: Service) -> dict[str, Any]:
    """The datastore as MONAI Label lists it. Slicer loads only `original`, so that is the latest mask."""
    finals, originals = service.store.current("final"), service.store.current("original")
    listed = {}
    for case in service.store.entries():
        tagged = {"final": finals.get(case), "original": finals.get(case) or originals.get(case)}
        labels = {tag: {"ext": each.suffix, "info": label_info(each)} for tag, each in tagged.items() if each}
        listed[case] = {"image": {"info": {"name": case}}, "labels": labels}
    return {"name": "EccoMamba", "objects": listed}


def label_info(version: LabelVersion) -> dict[str, Any]:
    values = {name: value for value, name in enumerate(version.names, start=1)}
    segments = [{"name": name, "idx": value} for name, value in values.items()]
    return {**summary(version), "label_info": segments, "params": {"label_names": values}}


class _Api:
    def __init__(self, service: Service) -> None:
        self.service, self.store = service, service.store

    def infer_lane(self, call: Call) -> Lane:
        return "volumes" if call.path["model"] in (AUTO, *self.service.models.names) else "edits"

    def infer(self, call: Call) -> Response | dict[str, Any]:
        asked = self.service.inference.parse(call.path["model"], call.params)
        if (output := call.query.get("output", "all")) not in ("all", "image", "json"):
            raise InputError("`output` is one of: all, image, json.")
        if key := call.query.get("session_id"):
            scan = self.service.sessions.open(key)
        elif "file" in call.files:
            scan = self.service.sessions.scan_of(call.files["file"])
        else:
            scan = self.store.open(call.need("image"))
        with self.service.background.request():
            reply = self.service.inference.run(
                call.path["model"], call.user, scan, asked, call.files.get("label")
            )
        if output == "json":
            return reply.params
        file = replies.encode(reply, asked.result_extension, self.store)
        body, kind = (
            (file, BINARY) if output == "image" else replies.multipart(reply, asked.result_extension, file)
        )
        return Response(body, media_type=kind)

    def next_sample(self, call: Call) -> dict[str, Any]:
        asked = options.parse(options.NextSample, call.params)
        return self.service.worklist.next_sample(
            call.path["strategy"], call.user, asked, local=not call.login
        )

    def datastore(self, call: Call) -> dict[str, Any]:
        return objects(self.service) if call.query.get("output") == "all" else self.service.counts()

    def upload(self, call: Call) -> dict[str, Any]:
        asked = options.parse(options.Upload, call.params)
        return {"image": self.service.upload(call.user, call.need("image"), call.file("file"), asked).case}

    def image(self, call: Call) -> Response:
        file = self.service.worklist.download(call.need("image"), call.login)
        return FileResponse(file, media_type=BINARY, filename=file_stem(call.need("image")) + io.suffix(file))

    def label(self, call: Call) -> Response:
        version = self._version(call)
        if call.query.get("tag") != "original":
            return FileResponse(
                self.store.label_file(version), media_type=BINARY, filename=f"label{version.suffix}"
            )
        # This request names no user. Without a login it comes from whoever was just handed the case.
        user = call.login or self.service.leases.holders().get(version.case, [NOBODY])[-1]
        reply = self.service.inference.prelabel(user, self.store.open(version.case), version)
        headers = {"Content-Disposition": f'attachment; filename="label{version.suffix}"'}
        return Response(replies.encode(reply, version.suffix, self.store), headers=headers, media_type=BINARY)

    def label_info(self, call: Call) -> dict[str, Any]:
        return label_info(self._version(call))

    def _version(self, call: Call) -> LabelVersion:
        case, tag = call.need("label"), call.query.get("tag", "final")
        if "version" in call.query:
            if tag != "final":
                raise InputError("Only the tag `final` has versions.")
            return self.store.version(case, call.number("version"))
        scan = self.store.open(case)
        version = self.service.prelabels.opening(scan) if tag == "original" else self.store.latest(scan)
        if version is None or tag not in ("final", "original"):
            raise NotFoundError(f"'{case}' has no label with the tag '{tag}'.")
        return version

    def submit(self, call: Call) -> dict[str, Any]:
        if call.query.get("tag", "final") not in ("", "final"):
            raise InputError("Labels are submitted with the tag `final`, or with none.")
        asked = options.parse(options.Submit, call.params)
        return self.service.submit(call.user, call.need("image"), call.file("label"), asked)

    def history(self, call: Call) -> list[dict[str, Any]]:
        return [summary(version) for version in self.store.history(call.need("image"))]

    def restore(self, call: Call) -> dict[str, Any]:
        options.parse(options.Options, call.params)
        return self.service.submissions.restore(call.user, call.need("image"), call.number("version"))

    def create_session(self, call: Call) -> dict[str, Any]:
        options.parse(options.Options, call.params)
        return {"session_id": self.service.sessions.add(call.file("files"))}

    def session(self, call: Call) -> dict[str, Any]:
        # An empty answer makes the extension send the volume again; a 404 would make it fail.
        return {"session_id": call.path["key"]} if self.service.sessions.renew(call.path["key"]) else {}

    def remove_session(self, call: Call) -> dict[str, Any]:
        self.service.sessions.remove(call.path["key"])
        return {}

    def training(self, call: Call) -> dict[str, Any]:
        trainer = self.service.trainer
        if not trainer.runs or (call.flag("check_if_running") and not trainer.running):
            raise NotFoundError("No model is training.")
        return trainer.runs[-1].report()

    def train(self, call: Call) -> dict[str, Any]:
        trainer = self.service.trainer
        self.service.train(call.user, call.path.get("model"), options.parse(options.Train, call.params))
        if call.flag("run_sync"):
            trainer.wait()
        return trainer.runs[-1].report()

    def stop_training(self, call: Call) -> dict[str, Any] | None:
        run = self.service.trainer.stop()
        return run.report() if run else None

    def batch(self, call: Call) -> dict[str, Any]:
        report = self.service.batch.report()
        if report is None or (call.flag("check_if_running") and report["status"] != "RUNNING"):
            raise NotFoundError("No batch is running.")
        return report

    def start_batch(self, call: Call) -> dict[str, Any] | None:
        options.parse(options.Batch, call.params)
        self.service.batch.start(call.path["model"], call.query.get("images", "all"))
        if call.flag("run_sync"):
            self.service.batch.wait()
        return self.service.batch.report()

    def stop_batch(self, call: Call) -> dict[str, Any] | None:
        self.service.batch.stop()
        return self.service.batch.report()
