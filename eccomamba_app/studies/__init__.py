"""A studies folder: its cases, every label version submitted for them, and the server's records."""

from eccomamba_app.studies.labelled import LabelledCase, is_datastore, labelled_cases
from eccomamba_app.studies.source import Entry, LabelVersion, PreLabel, Source
from eccomamba_app.studies.store import Datastore, Scan

__all__ = [
    "Datastore",
    "Entry",
    "LabelVersion",
    "LabelledCase",
    "PreLabel",
    "Scan",
    "Source",
    "is_datastore",
    "labelled_cases",
]
