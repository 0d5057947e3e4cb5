"""Cards for tests that need no weights."""

from eccomamba_app.registry.architecture import PRESETS
from eccomamba_app.registry.card import Card, Label, Preprocessing

COLORS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]


def card_of(*names, modality="CT", anatomy=None):
    return Card(
        name="test",
        description="",
        modality=modality,
        anatomy=anatomy,
        network=PRESETS["tiny"].changed(in_channels=1, classes=len(names) + 1),
        labels=[Label(id=i + 1, name=name, color=COLORS[i]) for i, name in enumerate(names)],
        preprocessing=Preprocessing(
            plane="axial" if modality == "CT" else "acquired", spacing_mm=2, intensity="range"
        ),
    )


HEART = card_of("right ventricle", "myocardium", "left ventricle", modality="MR", anatomy="heart")
