"""Submitted labels: checked, mapped by name, kept as a new version, and passed on."""

import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from eccomamba_app.batch import results
from eccomamba_app.errors import InputError, NotFoundError, StorageError
from eccomamba_app.image import masks
from eccomamba_app.registry.card import Card
from eccomamba_app.server import options
from eccomamba_app.server.exchanges import Exchanges
from eccomamba_app.server.failures import RefusalError, describe, log
from eccomamba_app.server.models import Models
from eccomamba_app.server.prelabels import version_of
from eccomamba_app.server.segments import Segments
from eccomamba_app.studies import Datastore, LabelVersion, Scan
from eccomamba_app.studies.found import submitted_values
from eccomamba_app.studies.leases import Leases


class Submissions:
    def __init__(self, store: Datastore, models: Models, exchanges: Exchanges, leases: Leases) -> None:
        self._store, self._models, self._exchanges, self._leases = store, models, exchanges, leases
        self._delivering = threading.Lock()

    def submit(self, user: str, case: str, file: Path, asked: options.Submit) -> dict[str, Any]:
        scan = self._store.open(case)
        self._leases.check_scene(case, user, scan.content)
        listed = [segment.name for segment in asked.label_info or ()]
        segments = Segments.read(file, scan.image, submitted_values(listed))
        if not segments.names and asked.label_info is None:  # a script's label, with the model's own ids
            model = asked.model if asked.model in self._models.names else self._models.fitting(scan.image)
            labels = self._models.card(str(model)).labels
            segments = replace(segments, names={label.id: label.name for label in labels})
        card = self._card_for(segments.structures(), user, scan, asked.model)
        mask = segments.to_ids(card)

        with self._exchanges.turn(user, scan):
            proposal = self._exchanges.proposal(user, scan, card.name)
            earlier = self._store.latest(scan, model=card.name)
            version = version_of(
                scan, mask, card, user, unsuitable=self._models.problem(card.name, scan.image)
            )
            # An empty segment says nothing, unless the user had it filled and emptied it.
            erased = (
                {version.names[value - 1] for value in masks.values_in(proposal.mask)} if proposal else set()
            )
            erased |= set(earlier.absent if earlier else ())
            judged = {
                "absent": tuple(name for name in version.names if name in erased - set(version.labelled)),
                "began_from": proposal.version if proposal else None,
                "changed": masks.difference(proposal.mask, mask) if proposal else None,
            }
            version = self._store.add_label(scan, mask, card, version.model_copy(update=judged))
            with suppress(StorageError):  # the label is safe, and the reply must say so
                self._exchanges.store(user, scan, card.name, mask, only_copy=False)
                self._leases.release(case)
            self._exchanges.working.forget((user, scan.content, card.name))
        return self._acknowledge(version)

    def restore(self, user: str, case: str, number: int) -> dict[str, Any]:
        return self._acknowledge(self._store.restore(case, number, user))

    def deliver_waiting(self) -> None:
        """Try again what a kill, a full disk or a PACS held up, and what the command line restored."""
        for version in self._store.undelivered():
            if version.model in self._models.names:
                try:
                    self._deliver(version)
                except NotFoundError:
                    continue  # until its scan is back
                except Exception as error:
                    log.warning("A stored label could not be passed on yet (status %d).", describe(error)[0])

    def _deliver(self, version: LabelVersion) -> list[str]:
        card = self._models.card(version.model)
        with self._delivering:
            scan = self._store.open(version.case)
            notes = []
            if self._store.latest(scan, model=version.model) == version:
                labels = scan.image.with_voxels(self._store.read_label(version))
                notes.append(results.renew(scan.image, labels, card, digest=scan.digest))
            notes.append(self._store.deliver(version, card))
        return [note for note in notes if note]

    def _acknowledge(self, version: LabelVersion) -> dict[str, Any]:
        try:
            notes = self._deliver(version)
        except Exception as error:
            raise RefusalError(
                502,
                f"Your label is safe on this server as version {version.number}, but could not be passed on. "
                f"{describe(error)[1]} The server tries again every minute.",
            ) from error
        if version.unlabelled:
            notes.append("Unlabelled structures teach the model nothing.")
        if version.unsuitable:
            notes.append(f"The label is kept, but not trained on. {version.unsuitable}")
        return {"image": version.case, "label": version.case, **summary(version), "notes": notes}

    def _card_for(self, names: list[str], user: str, scan: Scan, hint: str | None) -> Card:
        def fit(card: Card) -> tuple[bool, ...]:
            exchanged = self._exchanges.proposal(user, scan, card.name) is not None
            return not self._models.problem(card.name, scan.image), card.name == hint, exchanged

        known = [(card, sum(bool(card.find_label(name)) for name in names)) for card in self._models.cards()]
        best = [card for card, count in known if count == max(count for _, count in known)]
        card = best[0] if len(best) == 1 else max(best, key=fit)
        if strangers := [name for name in names if not card.find_label(name)]:
            raise InputError(
                f"The model '{card.name}' has no structure called {', '.join(map(repr, strangers))}. "
                "Nothing was changed, and your segments are still in Slicer. Rename or delete that segment, "
                f"then submit again. The structures are: {', '.join(label.name for label in card.labels)}."
            )
        return card


def summary(version: LabelVersion) -> dict[str, Any]:
    shown = {"model", "sender", "time", "began_from", "labelled", "absent", "changed", "restored_from"}
    facts = version.model_dump(mode="json", include=shown)
    return {"version": version.number, **facts, "unlabelled": list(version.unlabelled)}
