"""Where the records of some studies are kept."""

import hashlib
from pathlib import Path

from eccomamba_app.io import dicom
from eccomamba_app.storage import home


def folder_of(studies: str | None) -> Path:
    """The studies folder itself, or one under the home for the samples and for each PACS."""
    if studies is None:
        return home() / "sample-studies"
    if dicom.is_address(studies):  # a new password or query must lead to the same labels
        return home() / "pacs" / hashlib.sha256(dicom.root_of(studies).encode()).hexdigest()[:16]
    return Path(studies).expanduser().absolute()
