"""Label files that were put in labels/final or labels/original by MONAI Label or by hand."""

import json
from dataclasses import dataclass
from pathlib import Path

from eccomamba_app.errors import InputError
from eccomamba_app.studies.folder import scan_files
from eccomamba_app.studies.source import Tag
from eccomamba_app.studies.store import Datastore

NOT_STRUCTURES = ("background", "background_scribbles", "foreground_scribbles")


@dataclass(frozen=True)
class FoundLabel:
    case: str
    path: Path
    names: dict[int, str]  # empty if nothing says what its values mean


def submitted_values(segments: list[str]) -> dict[int, str]:
    """Slicer numbers a label by position. The `idx` beside each name counts skipped segments too."""
    return dict(enumerate((name for name in segments if name not in NOT_STRUCTURES), start=1))


def found_labels(folder: Path, tag: Tag) -> dict[str, FoundLabel]:
    files = scan_files(folder / "labels" / tag)
    index = folder / "datastore_v2.json"
    replaced = _replaced(folder) if tag == "final" and index.is_file() else {}
    try:
        objects = json.loads(index.read_bytes())["objects"] if files and index.is_file() else {}
        found = {}
        for case, path in files.items():
            info = objects.get(case, {}).get("labels", {}).get(tag, {}).get("info", {})
            if info.get("ts", 0) < replaced.get(case, 0):
                info = {}  # it describes the file that made way for ours, whose values are in another order
            names = submitted_values([segment["name"] for segment in info.get("label_info") or ()])
            if isinstance(predicted := (info.get("params") or {}).get("label_names"), dict) and not names:
                names = {int(value): name for name, value in predicted.items() if value}
            found[case] = FoundLabel(case, path, names)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{index} is damaged, so the labels beside it have no names. Restore it, or remove it."
        ) from error
    return found


def _replaced(folder: Path) -> dict[str, float]:
    """By case: when a submit last took the place of the user's own file."""
    places = sorted((place.stat().st_mtime, place) for place in (folder / "labels" / "replaced").glob("*"))
    return {case: when for when, place in places for case in scan_files(place)}


def is_new(store: Datastore, case: str, sha256: str) -> bool:
    """Whether a label is neither our own copy nor one that was taken in, perhaps for other voxels."""
    taken = store.index.read("SELECT 1 FROM found WHERE sha256=? AND case_id=?", sha256, case)
    return not taken and sha256 not in {version.sha256 for version in store.history(case)}


def mark_taken(store: Datastore, case: str, sha256: str) -> None:
    store.index.write("INSERT OR IGNORE INTO found VALUES (?, ?)", sha256, case)
