"""A datastore's labelled cases, as training and export need them."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from eccomamba_app.errors import InputError
from eccomamba_app.studies.folder import checksum, scan_files
from eccomamba_app.studies.found import found_labels, is_new
from eccomamba_app.studies.store import INDEX, STATE, Datastore


@dataclass(frozen=True)
class LabelledCase:
    id: str
    patient: str | None  # None: the id tells
    image: Path
    label: Path
    names: dict[int, str]  # voxel value -> structure; empty if nothing says
    known: frozenset[str] | None = None  # labelled or absent; None: all
    model: str | None = None


def is_datastore(folder: Path) -> bool:
    return (folder / STATE / INDEX).is_file() or (folder / "labels" / "final").is_dir()


def labelled_cases(folder: Path) -> list[LabelledCase]:
    """Submitted labels, then label files that no server has taken in. A stock datastore is only read."""
    store = Datastore(folder) if (folder / STATE / INDEX).is_file() else None
    cases = submitted_cases(store) if store else []
    done = {case.id for case in cases}
    images = scan_files(folder)
    for found in found_labels(folder, "final").values():
        if found.case not in images or found.case in done:
            continue
        if store is None or is_new(store, found.case, checksum(found.path)):
            cases.append(LabelledCase(found.case, None, images[found.case], found.path, found.names))
    return cases


def submitted_cases(store: Datastore, model: str | None = None) -> list[LabelledCase]:
    """Each scan's latest label that can teach something, in the order of first submission."""
    rows = store.index.read("SELECT case_id, content, patient, copied FROM contents")
    records = {case: rest for case, *rest in rows}
    cases: dict[str, LabelledCase | None] = {}
    for version in store.history():
        if model not in (None, version.model) or version.case not in records:
            continue
        content, patient, copied = records[version.case]
        image = store.copy_path(content) if copied else None
        with suppress(InputError):  # the file is gone or damaged
            if not copied and store.content(version.case) == version.content:
                content, image = version.content, store.files.path(version.case)
        if image is None or content != version.content:
            continue
        known = frozenset((*version.labelled, *version.absent))
        names = dict(enumerate(version.names, start=1))
        case = LabelledCase(
            version.case, patient, image, store.label_file(version), names, known, version.model
        )
        # One scan under two names counts once, or it could be both trained on and held out.
        first = cases.get(content)
        if first is None or first.id == version.case:
            cases[content] = case if known and not version.unsuitable else None
    return [case for case in cases.values() if case]
