"""A studies folder: its cases, every version of their labels, and the server's records."""

from eccomamba_app.studies.records import Entry, LabelVersion, Scan, Source
from eccomamba_app.studies.store import Studies, folder_of

__all__ = ["Entry", "LabelVersion", "Scan", "Source", "Studies", "folder_of"]
