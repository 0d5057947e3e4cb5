"""The studies together with the models that are served for them."""

from collections.abc import Sequence

from eccomamba_app.image.masks import NamedMask
from eccomamba_app.inference import choice
from eccomamba_app.inference.suitability import modality_of
from eccomamba_app.labelling.models import Models
from eccomamba_app.registry.card import Card
from eccomamba_app.studies import LabelVersion, Scan, Studies
from eccomamba_app.studies.history import DESTINATIONS
from eccomamba_app.studies.structures import Structures


class Library:
    def __init__(self, studies: Studies, models: Models) -> None:
        self.studies, self.models = studies, models

    @property
    def structures(self) -> Structures:
        history, cards = self.studies.history, self.models.cards()
        return history.derived(
            "structures", lambda: Structures(history, cards), [card.labels for card in cards]
        )

    def add(
        self,
        scan: Scan,
        mask: NamedMask,
        sender: str,
        hints: Sequence[str | None] = (),
        deliver: Sequence[str] = DESTINATIONS,
        **fields: object,
    ) -> LabelVersion:
        """Store a label with every structure that it has. `hints` are models that it may be for."""
        structures = self.structures
        mask = mask.renamed(structures.canonical)
        card = self._card_for(scan, mask.filled, hints)
        names = structures.numbering(card.name, mask.filled)
        version = LabelVersion.model_validate(
            {
                "case": scan.case,
                "content": scan.content,
                "modality": modality_of(scan.image),
                "sender": sender,
                "model": card.name,
                "names": names,
                "labelled": [name for name in names if name in mask.filled],
                "unsuitable": choice.problem_with(scan.image, card),
            }
            | fields
        )
        return self.studies.add_label(scan.image.with_voxels(mask.numbered(names)), version, deliver)

    def _card_for(self, scan: Scan, names: Sequence[str], hints: Sequence[str | None]) -> Card:
        def fit(card: Card) -> tuple[int, ...]:
            known = sum(bool(card.find_label(name)) for name in names)
            return known, not choice.problem_with(scan.image, card), *(card.name == hint for hint in hints)

        return max(self.models.cards(), key=fit)
