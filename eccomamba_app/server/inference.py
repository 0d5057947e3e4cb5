"""Auto Segmentation, clicks and scribbles, answered in the terms that the Slicer extension reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from eccomamba_app.corrections import Session
from eccomamba_app.errors import InputError, NotFoundError
from eccomamba_app.image import masks
from eccomamba_app.image.handedness import reversed_slices, reversed_volume
from eccomamba_app.image.volume import Volume
from eccomamba_app.registry.card import Card, Label
from eccomamba_app.server import options
from eccomamba_app.server.exchanges import Click, Exchanges, Proposal, Work
from eccomamba_app.server.models import AUTO, Models
from eccomamba_app.server.prelabels import PreLabels
from eccomamba_app.server.segments import Segments
from eccomamba_app.studies import Datastore, LabelVersion, Scan
from eccomamba_app.studies.leases import Leases

_OPTIONS: dict[str, type[options.Infer]] = {
    "segment": options.Infer,
    "slice": options.Slice,
    "clicks": options.Clicks,
    "refine": options.Refine,
}


@dataclass(frozen=True)
class Reply:
    mask: Volume
    labels: list[Label]  # of the values 1, 2, 3, ...: Slicer pairs names with values by position
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def params(self) -> dict[str, Any]:
        return {"label_names": {label.name: label.id for label in self.labels}, **self.facts}


class Inference:
    def __init__(
        self, store: Datastore, models: Models, exchanges: Exchanges, leases: Leases, prelabels: PreLabels
    ) -> None:
        self._leases = leases
        self._store, self._models, self._exchanges, self._prelabels = store, models, exchanges, prelabels

    def parse(self, offered: str, params: Mapping[str, Any]) -> options.Infer:
        if offered != AUTO and offered not in self._models.offered:
            known = ", ".join([AUTO, *self._models.offered])
            raise NotFoundError(f"There is no model '{offered}' here. The models are: {known}.")
        return options.parse(_OPTIONS[self._models.offered.get(offered, (AUTO, "segment"))[1]], params)

    def run(self, offered: str, user: str, scan: Scan, asked: options.Infer, label: Path | None) -> Reply:
        if not self._leases.sees_reversed(scan.case, user, scan.content):
            return self._run(offered, user, scan, asked, label)
        reply = self._run(offered, user, scan, asked.reversed(scan.image.grid.shape[2] - 1), label)
        return self._reversed(reply)

    def prelabel(self, user: str, scan: Scan, version: LabelVersion) -> Reply:
        reply = self._reopen(user, scan, version)
        return self._reversed(reply) if self._leases.sees_reversed(scan.case, user, scan.content) else reply

    def _reversed(self, reply: Reply) -> Reply:
        facts, grid = dict(reply.facts), reply.mask.grid
        if "doubtful_slices" in facts:
            card = self._models.card(facts["model"])
            facts["doubtful_slices"] = reversed_slices(facts["doubtful_slices"], grid, card)
        return Reply(reversed_volume(reply.mask), reply.labels, facts)

    def _run(self, offered: str, user: str, scan: Scan, asked: options.Infer, label: Path | None) -> Reply:
        if offered == AUTO:
            if version := self._prelabels.opening(scan):
                return self._reopen(user, scan, version)
            return self._segment(self._models.fitting(scan.image), user, scan)
        card = self._models.card(self._models.offered[offered][0])
        with self._exchanges.turn(user, scan):
            match asked:
                case options.Slice():
                    return self._slice(card, user, scan, asked)
                case options.Clicks():
                    return self._clicks(card, user, scan, asked)
                case options.Refine():
                    return self._refine(card, user, scan, asked, label)
        return self._segment(card.name, user, scan)

    def _reopen(self, user: str, scan: Scan, version: LabelVersion) -> Reply:
        mask = self._store.read_label(version)
        self._exchanges.propose(user, scan, version.model, Proposal(mask, version.began_from))
        origin = f"version {version.number} from {version.sender}" if version.number else version.sender
        facts = {"model": version.model, "version": version.began_from, "stored_label": origin}
        return Reply(scan.image.with_voxels(mask), list(self._models.card(version.model).labels), facts)

    def _segment(self, model: str, user: str, scan: Scan) -> Reply:
        result = self._models.segment(model, scan.image)
        with self._exchanges.turn(user, scan):
            self._exchanges.propose(user, scan, model, Proposal(result.labels.voxels, result.version))
            self._begin(model, user, scan, result.labels.voxels, True, set())  # spares the first click
        facts = {
            "model": model,
            "version": result.version,
            "kernel": self._models.segmenter(model, "volumes").kernel,
            "uncertainty": {name: round(value, 3) for name, value in result.uncertainty.items()},
            "doubtful_slices": result.doubtful_slices,
        }
        return Reply(result.labels, list(result.card.labels), facts)

    def _slice(self, card: Card, user: str, scan: Scan, asked: options.Slice) -> Reply:
        label = self._label(card, asked.label, "_slice")
        planes = {point[2] for point in (*asked.foreground, *asked.background)}
        if asked.roi and asked.slice not in planes:  # then Slicer would clear a slice picked by millimetres
            raise InputError(
                f"{card.name}_slice works from clicks. Remove the box, and click in the structure."
            )
        session = self._work(card, user, scan).session
        plane = session.plane_of(asked.slice, asked.foreground, asked.background)
        mask = session.slice(label.id, plane, asked.foreground, asked.background)
        self._exchanges.store(user, scan, card.name, mask)
        alone = np.zeros(mask.shape, np.uint8, order="F")
        alone[:, :, plane] = mask[:, :, plane] == label.id
        return Reply(scan.image.with_voxels(alone), [label.model_copy(update={"id": 1})])

    def _clicks(self, card: Card, user: str, scan: Scan, asked: options.Clicks) -> Reply:
        listed: list[Click] = [
            (0 if name == "background" else self._label(card, name, "_clicks").id, i, j, k)
            for name, points in (asked.model_extra or {}).items()
            for i, j, k in points
        ]
        work = self._work(card, user, scan)
        points: dict[int, list[tuple[int, ...]]] = {}
        for click in listed:
            if click not in work.spent:
                points.setdefault(click[0], []).append(click[1:])
        mask = work.session.clicks(points)
        work.clicks = set(listed)
        work.spent &= work.clicks
        if not work.shown:
            self._exchanges.mark_shown(user, scan, card.name)
            work.shown = True
        # With Freeze ticked, Slicer pairs names with the values present, so absent structures go last.
        present = masks.values_in(mask)
        order = sorted(card.labels, key=lambda label: label.id not in present)
        if order != list(card.labels):
            mask = masks.renumbered(mask, {label.id: value for value, label in enumerate(order, start=1)})
        labels = [label.model_copy(update={"id": value}) for value, label in enumerate(order, start=1)]
        return Reply(scan.image.with_voxels(mask), labels)

    def _refine(self, card: Card, user: str, scan: Scan, asked: options.Refine, file: Path | None) -> Reply:
        label = self._label(card, asked.selected_label_name, "_refine")
        if file is None:
            raise InputError(f"{card.name}_refine needs the scene's segments, sent as the file `label`.")
        names = {segment.id or place: segment.name for place, segment in enumerate(asked.label_info, start=1)}
        segments = Segments.read(file, scan.image, names)
        segments.structures()  # refuses values without a name
        edited = segments.to_ids(card)
        strokes = segments.mask_of("foreground_scribbles"), segments.mask_of("background_scribbles")
        mask = self._work(card, user, scan, edited).session.refine(edited, label.id, *strokes, asked.roi)
        self._exchanges.store(user, scan, card.name, mask)
        return Reply(
            scan.image.with_voxels((mask == label.id).view(np.uint8)), [label.model_copy(update={"id": 1})]
        )

    def _work(self, card: Card, user: str, scan: Scan, scene: np.ndarray | None = None) -> Work:
        """The user's session. A new one starts from the last mask exchanged, or else as Auto would."""
        if work := self._exchanges.working.get((user, scan.content, card.name)):
            return work
        self._models.check(card.name, scan.image)
        mask, shown, spent = self._exchanges.stored(user, scan, card.name) or (scene, False, set())
        if mask is None:
            if version := self._prelabels.opening(scan, card.name):
                proposal = Proposal(self._store.read_label(version), version.began_from)
            else:
                result = self._models.segment(card.name, scan.image)
                proposal = Proposal(result.labels.voxels, result.version)
            self._exchanges.propose(user, scan, card.name, proposal, shown=False)
            mask = proposal.mask
        return self._begin(card.name, user, scan, mask, shown, spent)

    def _begin(
        self, model: str, user: str, scan: Scan, mask: np.ndarray, shown: bool, spent: set[Click]
    ) -> Work:
        work = Work(Session(self._models.segmenter(model, "corrections"), scan.image, mask), shown, spent)
        self._exchanges.working.put(
            (user, scan.content, model), work, scan.image.voxels.nbytes + 3 * mask.size
        )
        return work

    def _label(self, card: Card, name: str, ending: str) -> Label:
        if label := card.find_label(name):
            return label
        if owner := self._models.owner(name):
            advice = f"Choose the model {owner}{ending}, or remove that segment's points."
        else:
            advice = f"Choose one of: {', '.join(label.name for label in card.labels)}."
        raise InputError(f"'{name}' is not a structure of the model '{card.name}'. {advice}")
