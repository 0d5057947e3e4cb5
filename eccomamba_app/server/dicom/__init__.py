"""Cases from DICOM in the studies folder, or from a PACS."""

from collections.abc import Callable
from pathlib import Path

from eccomamba_app.registry.card import Card
from eccomamba_app.server.dicom.source import DicomSource
from eccomamba_app.studies.source import Source


def open_sources(studies: str, state: Path, cards: Callable[[], list[Card]]) -> list[Source]:
    """`state` is a folder for what must outlast a restart, and `cards` gives the served models."""
    return [DicomSource(studies, state, cards)]
