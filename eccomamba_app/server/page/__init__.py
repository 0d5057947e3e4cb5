"""The status page."""

import math
from collections import defaultdict
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from statistics import median

import jinja2
from starlette.responses import FileResponse, HTMLResponse, Response

from eccomamba_app.errors import NotFoundError
from eccomamba_app.measure.overlay import overlay
from eccomamba_app.server.calls import Call
from eccomamba_app.server.service import Service
from eccomamba_app.studies import LabelVersion
from eccomamba_app.studies.memory import Memory

ROWS = 25
CURVE_SIZE = (600, 120)
_FOLDER = Path(__file__).parent
_ASSETS = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}


@dataclass(frozen=True)
class Round:
    """The labels that began from one model version."""

    model: str
    version: str
    cases: int
    changed: float  # the median of 1 - Dice between proposal and label


def rounds(history: list[LabelVersion]) -> list[Round]:
    """A case counts by its first submission: later ones may have begun from that label."""
    firsts = {(each.case, each.content): each for each in reversed(history)}
    changes = defaultdict(list)
    for each in sorted(firsts.values(), key=lambda each: each.time):
        if each.began_from and each.changed is not None:
            changes[each.model, each.began_from].append(each.changed)
    return [Round(*key, len(values), median(values)) for key, values in changes.items()]


def polyline(curve: list[tuple[int, float]]) -> str:
    last, top = max(curve[-1][0], 1), max(loss for _, loss in curve) or 1
    width, height = CURVE_SIZE
    return " ".join(f"{width * step / last:.1f},{height * (1 - loss / top):.1f}" for step, loss in curve)


class Page:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._thumbnails: Memory[bytes] = Memory(32 << 20, most=2000)
        loader = jinja2.FileSystemLoader(_FOLDER)
        self._template = jinja2.Environment(
            loader=loader,
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        ).get_template("page.html")

    def html(self, call: Call) -> Response:
        service, store = self._service, self._service.store
        entries, history, current = store.entries(), store.history(), store.current()
        versions = defaultdict(list)
        for version in reversed(history):
            versions[version.case].append(version)
        queue = service.worklist.order(shuffle=False)
        pages = max(1, math.ceil(max(len(queue), len(versions)) / ROWS))
        page = min(max(call.number("page"), 1), pages) if "page" in call.query else 1
        shown = slice((page - 1) * ROWS, page * ROWS)
        registry = service.models.registry
        return HTMLResponse(
            self._template.render(
                base=call.base,
                counts=service.counts(),
                page=page,
                pages=pages,
                queue=list(enumerate(queue, start=1))[shown],
                labelled=list(versions.items())[shown],
                entries=entries,
                current=current,
                prelabels=store.current("original"),
                holders=service.leases.holders(),
                problems=service.prelabels.problems.copy(),
                undelivered={version.uid for version in store.undelivered()},
                models=[
                    (registry.serving(name), registry.versions(name)[::-1]) for name in service.models.names
                ],
                runs=service.trainer.runs[:-11:-1],
                rounds=rounds(history),
                polyline=polyline,
                curve_size=CURVE_SIZE,
            )
        )

    def thumbnail(self, call: Call) -> Response:
        store, case = self._service.store, call.need("image")
        version = store.current().get(case) or store.current("original").get(case)
        key = (store.find(case)[1], version.uid if version else None)
        if (picture := self._thumbnails.get(key)) is None:
            scan = store.open(case, keep=False)
            mask, card = None, None
            if version and version.content == scan.content:
                mask, card = (
                    store.read_label(version),
                    self._service.models.registry.serving(version.model).card,
                )
            overlay(scan.image, mask, card, height=128).save(buffer := BytesIO(), "JPEG", quality=85)
            picture = buffer.getvalue()
            self._thumbnails.put(key, picture, len(picture))
        return Response(picture, media_type="image/jpeg")

    def asset(self, call: Call) -> Response:
        if (name := call.path["asset"]) not in _ASSETS:
            raise NotFoundError("There is no such page.")
        return FileResponse(_FOLDER / name, media_type=_ASSETS[name])
