"""Corrections in progress. A scene is what one user sees of one scan; each call says what changed in it."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache

from eccomamba_app.corrections import Session, checks
from eccomamba_app.corrections.session import hand_edits
from eccomamba_app.errors import InputError
from eccomamba_app.image import masks
from eccomamba_app.image.masks import NamedMask
from eccomamba_app.labelling.library import Library
from eccomamba_app.labelling.proposals import Proposal, Proposals
from eccomamba_app.studies import LabelVersion, Scan
from eccomamba_app.studies.scenes import Click, Scene, SceneFiles

SESSION_BUDGET = 3 << 29
MOST_NEW_CLICKS, MOST_CLICKS = 50, 500  # in one request

Point = tuple[int, int, int]
_ONLY_ADDS = (
    "{model}_slice only adds to empty voxels, so it cannot {wish}. Delete that point, and use "
    "{model}_clicks: there a click with the label `background` removes."
)


@dataclass(frozen=True)
class Change:
    before: NamedMask
    after: NamedMask
    names: tuple[str, ...]  # of the structures to show anew


@dataclass
class _Work:
    model: str
    names: tuple[str, ...]
    session: Session
    extras: np.ndarray | None  # the structures that the model lacks, which stay as they are
    spent: set[Click]  # clicks that a client still sends, but that the session's first mask already holds

    @property
    def voxels(self) -> np.ndarray:
        mask = self.session.mask
        return mask if self.extras is None else np.where(mask > 0, mask, self.extras)


class Workspace:
    def __init__(self, library: Library, proposals: Proposals) -> None:
        self._library, self._models, self._proposals = library, library.models, proposals
        self.scenes = SceneFiles(library.studies.state, "scene", Scene)
        self._working: LRUCache[tuple[str, str], _Work] = LRUCache(SESSION_BUDGET, _size)
        self._lock = threading.Lock()

    @contextmanager
    def turn(self, user: str, scan: Scan) -> Iterator[Scene]:
        """Hold it to change a scene. Without a login, several windows share one name."""
        with self._library.studies.turn(user, scan.content):
            yield self.scenes.get(user, scan.content)

    def mask_of(self, scene: Scene, scan: Scan, packed: bytes | None = None) -> NamedMask:
        voxels = masks.unpack(scene.mask if packed is None else packed, scan.image.grid.shape)
        return NamedMask(voxels, scene.names).renamed(self._library.structures.canonical)

    def clear(self, user: str, scan: Scan) -> None:
        """The user has opened the scan in an empty scene."""
        with self.turn(user, scan) as old:
            kept = {"protected": old.protected, "protected_in": old.protected_in} if old.protected_in else {}
            self._replace(user, scan, Scene.model_validate(kept))

    def doubt(self, user: str, scan: Scan) -> None:
        """The user may have closed that scene since."""
        with self.turn(user, scan) as scene:
            self.scenes.put(user, scan.content, scene.model_copy(update={"sure": False}), only_copy=False)

    def show(self, user: str, scan: Scan, proposal: Proposal, sure: bool = True) -> None:
        """The proposal's structures take the place of the scene's. Any others stay."""
        with self.turn(user, scan) as scene:
            old, label = self.mask_of(scene, scan), proposal.stored
            others = [name for name in old.filled if name not in proposal.mask.names]
            mask = old.under(others).over(proposal.mask, proposal.mask.names) if others else proposal.mask
            scene.model, scene.version, scene.sure = proposal.model, proposal.version, sure
            scene.shown = set(mask.filled)
            if (
                label
                and label.number
                and (current := self._library.studies.current(label.case, label.content))
            ):
                scene.label = current.uid  # whoever asks for another version has chosen it over this one
            if not (label and label.uid == scene.protected_in):
                scene.protected, scene.protected_in = b"", ""
            scene.names, scene.clicks, scene.spent = mask.names, set(), set()
            scene.proposal = scene.mask = scene.base = masks.pack(mask.voxels)
            self._replace(user, scan, scene)

    def submitted(self, user: str, scan: Scan, mask: NamedMask, version: LabelVersion) -> None:
        with self.turn(user, scan) as scene:
            self._renumber(scene, scan, (*scene.names, *mask.filled))
            new, old = mask.numbered(scene.names), self.mask_of(scene, scan).voxels
            scene.protected = masks.pack(self._protected(scene, scan) | hand_edits(old, new))
            scene.mask = scene.base = masks.pack(new)
            scene.shown, scene.spent, scene.sure = set(mask.filled), scene.spent | scene.clicks, True
            scene.label, scene.protected_in = scene.label if version.beside else version.uid, version.uid
            self._replace(user, scan, scene)

    def clicks(self, user: str, scan: Scan, model: str, points: Mapping[str, Sequence[Point]]) -> Change:
        """`points` holds all current clicks by structure; those under no name are for the background."""
        listed = [
            (name and self._own(model, name), *point) for name, group in points.items() for point in group
        ]
        with self._correcting(user, scan, model) as (scene, work, before):
            clicked = [click[0] for click in _fresh(listed, scene)]
            if clicked and not any(clicked) and not before.filled:
                raise InputError(
                    "The server knows of nothing here to remove. Delete that point, and press Run; or, if "
                    "you drew or imported the segments, first press Update under Scribbles with "
                    f"{model}_refine."
                )
            wanted: dict[int, list[Point]] = {}
            for name, i, j, k in (click for click in listed if click not in work.spent):
                wanted.setdefault(scene.names.index(name) + 1 if name else 0, []).append((i, j, k))
            work.session.clicks(wanted)
            scene.clicks, scene.spent, work.spent = (
                set(listed),
                scene.spent & set(listed),
                work.spent & set(listed),
            )
            return self._changed(user, scan, scene, work, before, list(filter(None, clicked)), settle=False)

    def grow(
        self, user: str, scan: Scan, model: str, name: str, k: int, points: Sequence[Point], outside: bool
    ) -> Change:
        """Add to a structure in the slice `k`, from all its clicks there. It refuses a click `outside` it."""
        name = self._own(model, name)
        listed = [(name, *checks.point(point, scan.image.grid)) for point in points if point[2] == k]
        with self._correcting(user, scan, model) as (scene, work, before):
            fresh, value = [click[1:] for click in _fresh(listed, scene)], scene.names.index(name) + 1
            taken = {
                before.names[there - 1]
                for point in fresh
                if (there := before.voxels[point]) not in (0, value)
            }
            deleted = not fresh and any(
                each[::3] == (name, k) and each not in listed for each in scene.clicks
            )
            wishes = {
                "remove any": outside,
                f"take them from {', '.join(taken)}": taken,
                "take a click back": deleted,
            }
            if wish := next((text for text, made in wishes.items() if made), None):
                raise InputError(_ONLY_ADDS.format(model=model, wish=wish))
            work.session.grow(value, fresh)
            work.spent |= {(name, *point) for point in fresh}
            scene.clicks |= set(listed)
            return self._changed(user, scan, scene, work, before, [name], settle=True)

    def refine(
        self,
        user: str,
        scan: Scan,
        model: str,
        edited: NamedMask,
        name: str,
        strokes: tuple[np.ndarray | None, np.ndarray | None] = (None, None),
        roi: Sequence[float] = (),
    ) -> Change:
        """Take over the user's mask, and repair one structure from strokes inside and outside it."""
        name, own = self._own(model, name), self._library.structures.of(self._models.card(model))
        with self._correcting(user, scan, model, edited) as (scene, work, before):
            work.session.refine(edited.numbered(own), own.index(name) + 1, *strokes, roi)
            scene.sure, scene.shown = True, scene.shown | set(edited.filled)
            return self._changed(user, scan, scene, work, before, [name], settle=True)

    def release_memory(self) -> None:
        with self._lock:
            self._working.clear()

    @contextmanager
    def _correcting(
        self, user: str, scan: Scan, model: str, edited: NamedMask | None = None
    ) -> Iterator[tuple[Scene, _Work, NamedMask]]:
        """The session leaves memory meanwhile, so that after a failure the stored scene counts."""
        with self.turn(user, scan) as scene:
            own, key = self._library.structures.of(self._models.card(model)), (user, scan.content)
            with self._lock:
                work = self._working.pop(key, None)
            if edited and not scene.sure and not edited.descends_from(self.mask_of(scene, scan)):
                scene, work = Scene(), None  # it was never shown, so nothing of it was erased
            self._renumber(scene, scan, (*own, *scene.names, *(edited.filled if edited else ())))
            usable = (
                work
                and (work.model, work.names) == (model, scene.names)
                and not (edited and scene.names != own)
            )
            if not (work and usable):
                work = self._begin(scene, scan, model, edited)
            try:
                yield scene, work, self.mask_of(scene, scan)
            except InputError:  # a session that refuses has not changed
                if usable:
                    self._keep(key, work)
                raise
            self._keep(key, work)

    def _begin(self, scene: Scene, scan: Scan, model: str, edited: NamedMask | None) -> _Work:
        self._models.check(model, scan.image)
        segmenter = self._models.segmenter(model, "corrections")
        own, others = scene.names[: len(segmenter.card.labels)], scene.names[len(segmenter.card.labels) :]
        # Hand edits are told from the mask that the user saw last, not from the one before the clicks.
        start = self.mask_of(scene, scan, scene.mask if edited else scene.base)
        protected, extras = self._protected(scene, scan), None
        if others:
            extras = (edited or start).under(others).numbered(scene.names)
            protected |= extras > 0

        def proposal() -> np.ndarray:
            if label := self._proposals.stored(scan):
                return self._proposals.of_version(label).mask.numbered(own)
            return self._proposals.of_model(model, scan, "corrections").mask.voxels

        session = Session(segmenter, scan.image, start.numbered(own), protected=protected, proposal=proposal)
        return _Work(model, scene.names, session, extras, scene.spent | (scene.clicks if edited else set()))

    def _changed(
        self,
        user: str,
        scan: Scan,
        scene: Scene,
        work: _Work,
        before: NamedMask,
        named: list[str],
        settle: bool,
    ) -> Change:
        after = NamedMask(work.voxels, scene.names)
        scene.mask = masks.pack(after.voxels)
        scene.shown |= set(named) & set(after.filled)
        if settle:
            scene.base, scene.spent = scene.mask, scene.spent | scene.clicks
            scene.protected, scene.protected_in = masks.pack(work.session.protected), ""
        self.scenes.put(user, scan.content, scene, only_copy=settle)
        return Change(before, after, tuple(dict.fromkeys([*named, *after.changed_from(before)])))

    def _renumber(self, scene: Scene, scan: Scan, names: Sequence[str]) -> None:
        names = tuple(dict.fromkeys(map(self._library.structures.canonical, names)))
        if names[: len(scene.names)] != scene.names:
            scene.proposal, scene.mask, scene.base = (
                masks.pack(self.mask_of(scene, scan, packed).numbered(names))
                for packed in (scene.proposal, scene.mask, scene.base)
            )
        scene.names = names

    def _protected(self, scene: Scene, scan: Scan) -> np.ndarray:
        """A reopened label has them only once it is shown."""
        return masks.unpack(scene.protected if scene.mask else b"", scan.image.grid.shape).view(bool)

    def _own(self, model: str, name: str) -> str:
        structures, card = self._library.structures, self._models.card(model)
        if label := card.find_label(name):
            return structures.canonical(label.name)
        if owner := next((other.name for other in self._models.cards() if other.find_label(name)), None):
            advice = (
                f"Choose {owner}_clicks, {owner}_slice or {owner}_refine, or remove that segment's points."
            )
        else:
            advice = f"Draw it by hand, or choose one of: {', '.join(card.names)}."
        raise InputError(f"'{name}' is not a structure of the model '{model}'. {advice}")

    def _replace(self, user: str, scan: Scan, scene: Scene) -> None:
        self.scenes.put(user, scan.content, scene, only_copy=False)
        with self._lock:
            self._working.pop((user, scan.content), None)

    def _keep(self, key: tuple[str, str], work: _Work) -> None:
        with self._lock:
            self._working[key] = work


def _fresh(listed: list[Click], scene: Scene) -> list[Click]:
    fresh = [click for click in listed if click not in scene.clicks and click not in scene.spent]
    if len(fresh) > MOST_NEW_CLICKS or len(listed) > MOST_CLICKS:
        raise InputError(
            f"A request may bring {MOST_NEW_CLICKS} new points, and {MOST_CLICKS} in all; this one has "
            f"{len(fresh)} and {len(listed)}. Delete some points, or use scribbles."
        )
    return fresh


def _size(work: _Work) -> int:
    """A session larger than the whole budget stays too, alone."""
    size = work.session.image.voxels.nbytes + 3 * work.session.mask.size
    return min(max(size, SESSION_BUDGET // 16), SESSION_BUDGET)
