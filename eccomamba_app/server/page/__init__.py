"""The status page."""

import math
from collections import defaultdict
from dataclasses import dataclass
from io import BytesIO
from itertools import islice
from pathlib import Path
from statistics import median

import jinja2
from cachetools import LRUCache
from starlette.responses import FileResponse, HTMLResponse, Response

from eccomamba_app.errors import NotFoundError
from eccomamba_app.labelling.service import Service
from eccomamba_app.measure.overlay import overlay
from eccomamba_app.studies import LabelVersion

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
        self._thumbnails: LRUCache[object, bytes] = LRUCache(32 << 20, len)  # one thread draws them all
        loader = jinja2.FileSystemLoader(_FOLDER)
        self._template = jinja2.Environment(
            loader=loader,
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        ).get_template("page.html")

    def html(self, base: str, page: int) -> Response:
        service, studies = self._service, self._service.studies
        counts, history, rivals = service.counts(), studies.history, studies.rivals()
        latest = history.derived("latest first", lambda: _latest_first(history.versions()))
        labelled = [*rivals, *(case for case in latest if case not in rivals)]
        pages = max(1, math.ceil(max(counts["total"] - counts["completed"], len(labelled)) / ROWS))
        page = min(max(page, 1), pages)
        first, registry = (page - 1) * ROWS, service.models.registry
        return HTMLResponse(
            self._template.render(
                base=base,
                counts=counts,
                page=page,
                pages=pages,
                queue=list(
                    islice(enumerate(service.queue.order(shuffle=False), start=1), first, first + ROWS)
                ),
                labelled=[(case, history.versions(case)[::-1]) for case in labelled[first : first + ROWS]],
                any_labelled=bool(labelled),
                entries=studies.cases.entries(),
                remote=studies.cases.source and studies.cases.source.remote,
                current=studies.all_current(),
                prelabels=studies.all_current("original"),
                rivals=rivals,
                holders=studies.tables.holders(),
                problems=service.found.problems.copy(),
                undelivered=studies.tables.undelivered(),
                held_up=list(service.deliveries.problems.copy().items()),
                models=[
                    (registry.serving(name), registry.versions(name)[::-1]) for name in service.models.names
                ],
                runs=service.trainer.runs[:-11:-1],
                rounds=history.derived("rounds", lambda: rounds(history.versions())),
                polyline=polyline,
                curve_size=CURVE_SIZE,
            )
        )

    def thumbnail(self, case: str) -> Response:
        studies = self._service.studies
        content = studies.content(case)
        version = studies.current(case, content) or studies.current(case, content, "original")
        if (picture := self._thumbnails.get(key := (content, version and version.uid))) is None:
            mask = studies.history.read(version).voxels if version else None
            legend = self._service.library.structures.legend(version) if version else None
            image = studies.open(case, keep=False).image
            overlay(image, mask, legend, height=128).save(buffer := BytesIO(), "JPEG", quality=85)
            picture = self._thumbnails[key] = buffer.getvalue()
        return Response(picture, media_type="image/jpeg")

    def asset(self, name: str) -> Response:
        if name not in _ASSETS:
            raise NotFoundError("There is no such page.")
        return FileResponse(_FOLDER / name, media_type=_ASSETS[name])


def _latest_first(history: list[LabelVersion]) -> list[str]:
    return list(
        dict.fromkeys(each.case for each in sorted(history, key=lambda each: each.time, reverse=True))
    )
