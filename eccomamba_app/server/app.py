"""The MONAI Label app."""

import argparse
import atexit
import sys
from importlib.metadata import version
from typing import Any

import eccomamba_app.server.pydicom_shim  # noqa: F401

# isort: split
from monailabel.interfaces.app import MONAILabelApp

from eccomamba_app.errors import NotFoundError
from eccomamba_app.process import configure_server
from eccomamba_app.server import options, tasks
from eccomamba_app.server.guard import needs_login
from eccomamba_app.server.routes import web_app
from eccomamba_app.server.service import Service
from eccomamba_app.server.worklist import STRATEGIES


class EccoMambaApp(MONAILabelApp):
    """`conf` takes `models` (separated by commas), `device` and `require_login`."""

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        configure_server()
        names = [name.strip() for name in conf.get("models", "").split(",") if name.strip()]
        self.service = Service(studies, names, conf.get("device") or None)
        # Slicer makes a segment for each of these. Background clicks need one called `background`.
        labels = [*self.service.models.structures(), "background"]
        description = "Segments abdominal CT and cardiac MRI, and learns from your corrections"
        super().__init__(app_dir, studies, conf, "EccoMamba", description, version("eccomamba"), labels)
        self._auto_update_scoring = False  # the service scores in a thread of its own

    def init_datastore(self) -> tasks.Studies:
        return tasks.Studies(self.service)

    def init_infers(self) -> dict[str, Any]:
        return tasks.models(self.service)

    def init_trainers(self) -> dict[str, Any]:
        return {name: tasks.FineTuning(self.service, name) for name in self.service.models.names}

    def init_strategies(self) -> dict[str, Any]:
        return {name: tasks.NextSample(self.service, name) for name in STRATEGIES}

    def _load_sessions(self, load: bool = False) -> None:
        """MONAI Label's sessions would keep scans in ~/.cache. The service has its own."""

    def info(self) -> dict[str, Any]:
        info = super().info()
        for key in ("trainers", "train_stats"):
            info[key] = {name: info[key][name] for name in self.service.trainer.order() if name in info[key]}
        return dict(info)

    def infer(self, request: dict[str, Any], datastore: object = None) -> dict[str, Any]:
        """Unlike MONAI Label's, `image` is never a path, and a result is never saved as a label."""
        if (task := self._infers.get(request.get("model"))) is None:
            raise NotFoundError(f"Name one of the models: {', '.join(self._infers)}.")
        file, params = task(request)
        return {"label": file, "tag": "original", "file": file, "params": params}

    def batch_infer(self, request: dict[str, Any], datastore: object = None) -> dict[str, Any] | None:
        options.parse(options.Batch, {key: request[key] for key in request.keys() - {"model", "images"}})
        self.service.batch.start(request["model"], request.get("images", "all"))
        self.service.batch.wait()
        return self.service.batch.report()

    def on_init_complete(self) -> None:
        """Under MONAI Label's own launcher, put our guard and routes in the place of all of its own."""
        if stock := sys.modules.get("monailabel.app"):
            login = needs_login(_stock_host(), self.conf.get("require_login", "").lower() == "true")
            stock.app.middleware_stack = web_app(self.service, self.info, login)
            atexit.register(self.service.close)
        self.service.start()


def _stock_host() -> str:
    """That launcher tells the app nothing of its address. The guard checks each caller's as well."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-i", "--host", default="0.0.0.0" if "start_server" in sys.argv else "127.0.0.1")
    return str(parser.parse_known_args()[0].host)
