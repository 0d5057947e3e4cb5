"""Cases and their label versions. A label belongs to a case's name and to its voxels."""

import glob
import hashlib
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from eccomamba_app import io
from eccomamba_app.errors import ConflictError, InputError, NotFoundError, StorageError
from eccomamba_app.image.handedness import reversed_volume
from eccomamba_app.image.volume import Grid, Volume
from eccomamba_app.registry.card import Card
from eccomamba_app.storage import move_into_place
from eccomamba_app.studies.folder import FolderSource, check_id, checksum, file_stem, scan_files
from eccomamba_app.studies.index import Index
from eccomamba_app.studies.memory import Memory
from eccomamba_app.studies.scratch import Scratch
from eccomamba_app.studies.source import Entry, LabelVersion, Source, Tag

STATE = ".eccomamba"
INDEX = "index.sqlite"
VOLUME_BUDGET = 1 << 30
COPY_DAYS = 7
_WHOLE_FILES = (".nii", ".nii.gz", ".nrrd", ".mha", ".png", ".jpg", ".jpeg")


@dataclass(frozen=True)
class Scan:
    case: str | None  # None for a volume that is not in the datastore
    image: Volume
    content: str  # the same for equal voxels in the same place, whatever file they came in

    @property
    def digest(self) -> str:
        """Of the voxels alone, as `io.content_hash` gives it."""
        return self.content.partition("-")[0]


def is_sheared(grid: Grid) -> bool:
    return not np.allclose(grid.directions.T @ grid.directions, np.eye(3), atol=1e-4)


class Datastore:
    """Files are complete before the index names them, so a kill at any point leaves it consistent."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.state = folder, folder / STATE
        try:
            self.state.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot keep labels in {folder}: {error.strerror}. Choose a folder that you can write to."
            ) from error
        self.index = Index(self.state / INDEX)
        self.files = FolderSource(folder)
        self.sources: list[Source] = [self.files]
        self.volumes: Memory[Scan] = Memory(VOLUME_BUDGET)

    @cached_property
    def scratch(self) -> Scratch:
        return Scratch(self.state / "scratch")

    def close(self) -> None:
        if "scratch" in vars(self):  # a full disk may have had no room for it
            self.scratch.close()

    # Cases

    def entries(self) -> dict[str, tuple[Source, Entry]]:
        listed: dict[str, tuple[Source, Entry]] = {}
        for source in self.sources:
            for entry in source.list():
                listed.setdefault(entry.id, (source, entry))
        return listed

    def find(self, case: str) -> tuple[Source, Entry]:
        for source in self.sources:
            if entry := source.find(case):
                return source, entry
        raise NotFoundError(
            f"There is no scan called '{case}' here. Upload it, or open one with Next Sample."
        )

    def open(self, case: str, keep: bool = True) -> Scan:
        """With `keep`, the decoded voxels stay in memory for the next request."""
        source, entry = self.find(case)
        if scan := self.volumes.get(entry):
            return scan
        if (content := self._known_content(entry)) and self.copy_path(content).exists():
            image = io.read_volume(self.copy_path(content))
        else:
            image = source.read(entry)
            content = self.identify(image)
            with suppress(StorageError, OSError):  # reading goes on when the disk is full or read-only
                self._record(entry, content, copied=source is not self.files)
                if any(version.content != content for version in self.history(case)):
                    self.mirror(case)
        image = replace(image, name=f"'{case}'", modality=entry.modality or image.modality)
        scan = Scan(case, image, content)
        if keep:
            self.volumes.put(entry, scan, image.voxels.nbytes)
        return scan

    def identify(self, image: Volume) -> str:
        """Headers round differently, so a grid is compared with those seen before, not hashed alone."""
        digest, grid = io.content_hash(image), image.grid
        for content, affine in self.index.read("SELECT content, affine FROM grids WHERE digest=?", digest):
            if grid.matches(Grid(grid.shape, np.frombuffer(affine, "<f8").reshape(4, 4))):
                return str(content)
        affine = grid.affine.astype("<f8").tobytes()
        content = f"{digest}-{hashlib.sha256(affine).hexdigest()[:12]}"
        with suppress(StorageError):
            self.index.write("INSERT OR IGNORE INTO grids VALUES (?, ?, ?)", digest, content, affine)
        return content

    def content(self, case: str) -> str:
        return self._known_content(self.find(case)[1]) or self.open(case, keep=False).content

    def image_file(self, case: str, reverse: bool = False) -> Path:
        """One file that holds the case: its own, or a copy if that is DICOM, in two files or reversed."""
        self.find(case)
        if (own := self.files.path(case)) and own.name.endswith(_WHOLE_FILES) and not reverse:
            return own
        scan = self.open(case)
        copy = self.copy_path(f"{scan.content}-reversed" if reverse else scan.content)
        if not copy.exists():
            image = reversed_volume(scan.image) if reverse else scan.image
            with self.scratch.volume(copy.suffix, lambda path: io.write_volume(image, path)) as draft:
                move_into_place(draft, copy)
        return copy

    def copy_path(self, content: str) -> Path:
        return self.state / "images" / f"{content}.nrrd"

    def add_image(self, case: str, upload: Path, image: Volume, patient: str | None = None) -> Scan:
        """Move an uploaded file in. The same voxels may come twice; other voxels never take a name."""
        check_id(case)
        scan = Scan(case, replace(image, name=f"'{case}'"), self.identify(image))
        path = self.folder / (file_stem(case) + upload.name.removeprefix(io.stem(upload)))
        elsewhere = any(source.find(case) for source in self.sources if source is not self.files)
        with self.index.writing():  # of two uploads under one name, one goes first
            stems = {io.stem(each).casefold() for each in scan_files(self.folder).values()}
            free = not (elsewhere or self.files.find(case) or file_stem(case).casefold() in stems)
            if free:
                move_into_place(upload, path)
        if free:
            entry = self.find(case)[1]
            try:
                self._record(replace(entry, patient=patient), scan.content, copied=False)
            except StorageError:
                path.unlink()  # a second try must not find it here without its patient
                raise
            self.volumes.put(entry, scan, image.voxels.nbytes)
            return scan
        if case in self.entries():
            if (content := self.content(case)) == scan.content:
                return scan
            if content == self.identify(reversed_volume(image)):  # the same file, saved again by Slicer
                return self.open(case)
        raise ConflictError(
            f"The name '{case}' is taken by another scan, and nothing was changed. Rename your volume "
            "in Slicer's Data module, save the scene, load it again, and upload it under the new name."
        )

    def _known_content(self, entry: Entry) -> str | None:
        rows = self.index.read(
            "SELECT content FROM contents WHERE case_id=? AND stamp=?", entry.id, entry.stamp
        )
        return rows[0][0] if rows else None

    def _record(self, entry: Entry, content: str, copied: bool) -> None:
        self.index.write(
            "INSERT INTO contents VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (case_id) DO UPDATE SET stamp=?2, "
            "patient=CASE WHEN content=?3 THEN coalesce(?4, patient) ELSE ?4 END, content=?3, copied=?5",
            *(entry.id, entry.stamp, content, entry.patient, copied),
        )

    # Labels

    def history(self, case: str | None = None, tag: Tag = "final") -> list[LabelVersion]:
        """Every version, the oldest first, whichever voxels it was drawn on."""
        where, values = ("", ()) if case is None else ("AND case_id=?", (case,))
        rows = self.index.read(f"SELECT record FROM labels WHERE tag=? {where} ORDER BY rowid", tag, *values)
        return [LabelVersion.model_validate_json(record) for (record,) in rows]

    def version(self, case: str, number: int) -> LabelVersion:
        versions = {version.number: version for version in self.history(case)}
        if number not in versions:
            known = f"Its versions are 1 to {len(versions)}." if versions else "Nothing was submitted for it."
            raise NotFoundError(f"'{case}' has no label version {number}. {known}")
        return versions[number]

    def latest(self, scan: Scan, tag: Tag = "final", model: str | None = None) -> LabelVersion | None:
        versions = reversed(self.history(scan.case, tag)) if scan.case else ()
        return next((v for v in versions if v.content == scan.content and model in (None, v.model)), None)

    def current(self, tag: Tag = "final") -> dict[str, LabelVersion]:
        """Each case's latest version, for its voxels as they were last read."""
        contents = dict(self.index.read("SELECT case_id, content FROM contents"))
        return {each.case: each for each in self.history(tag=tag) if contents.get(each.case) == each.content}

    def labelled(self) -> dict[str, bool]:
        """For each case with a submission: whether one is for its voxels as they were last read."""
        rows = self.index.read(
            "SELECT case_id, max(labels.content=contents.content) FROM labels JOIN contents USING (case_id) "
            "WHERE tag='final' GROUP BY case_id"
        )
        return {case: bool(fits) for case, fits in rows}

    def check_changed(self) -> None:
        """Read again each labelled case whose file was touched, in case it now holds other voxels."""
        stamps = dict(self.index.read("SELECT case_id, stamp FROM contents JOIN labels USING (case_id)"))
        for case, (_, entry) in self.entries().items():
            if stamps.get(case, entry.stamp) != entry.stamp:
                with suppress(InputError):
                    self.open(case, keep=False)

    def label_file(self, version: LabelVersion) -> Path:
        return self.state / "labels" / f"{version.uid}{version.suffix}"

    def read_label(self, version: LabelVersion) -> np.ndarray:
        return io.read_labels(self.label_file(version)).voxels.astype(np.uint8, copy=False)

    def add_label(
        self, scan: Scan, mask: np.ndarray, card: Card, version: LabelVersion, deliver: bool = True
    ) -> LabelVersion:
        """Keep a mask with the card's ids. A pre-label replaces the one before; a submission never does."""
        source, entry = self.find(version.case)
        if not self._known_content(entry):  # it was read on a full disk, and would not count as labelled
            self._record(entry, self.open(version.case).content, copied=source is not self.files)
        if version.tag == "final":
            self.image_file(version.case)  # training and export must not depend on a PACS
        if is_sheared(scan.image.grid):  # which ITK's NIfTI cannot hold
            version = version.model_copy(update={"suffix": ".nrrd"})
        labels = scan.image.with_voxels(mask)
        with self.scratch.volume(
            version.suffix, lambda to: io.write_labels(labels, to, card.labels)
        ) as draft:
            return self._commit(version, draft, deliver)

    def restore(self, case: str, number: int, sender: str) -> LabelVersion:
        """Make an earlier version the latest, as a new version."""
        earlier = self.version(case, number)
        if self.files.find(case):
            self.content(case)
        if [(earlier.content,)] != self.index.read("SELECT content FROM contents WHERE case_id=?", case):
            raise ConflictError(
                f"Version {number} was drawn on other voxels than '{case}' holds now. Put that scan back."
            )
        kept = earlier.model_dump(exclude={"uid", "time", "changed"})
        version = LabelVersion.model_validate(kept | {"sender": sender, "restored_from": number})
        with self.scratch.folder() as folder:
            return self._commit(version, Path(shutil.copy(self.label_file(earlier), folder)), deliver=True)

    def _commit(self, version: LabelVersion, draft: Path, deliver: bool) -> LabelVersion:
        version = version.model_copy(update={"sha256": checksum(draft)})
        try:
            version, replaced = self._enter(version, draft, deliver)
        except StorageError:
            if not self.index.read("SELECT 1 FROM labels WHERE uid=?", version.uid):
                self.label_file(version).unlink(missing_ok=True)
            raise
        for record in replaced:
            self.label_file(LabelVersion.model_validate_json(record)).unlink(missing_ok=True)
        return version

    def _enter(self, version: LabelVersion, draft: Path, deliver: bool) -> tuple[LabelVersion, list[str]]:
        """The version with its number, and the records of the pre-labels whose place it takes."""
        case, final = version.case, version.tag == "final"
        with self.index.writing() as database:
            query = "FROM labels WHERE case_id=? AND tag=?"
            earlier = [
                record for (record,) in database.execute(f"SELECT record {query}", (case, version.tag))
            ]
            if not final:
                database.execute(f"DELETE {query}", (case, version.tag))
            version = version.model_copy(update={"number": len(earlier) + 1 if final else 0})
            row = (version.uid, case, version.content, version.tag, not (final and deliver))
            database.execute(
                "INSERT INTO labels VALUES (?, ?, ?, ?, ?, ?)", (*row, version.model_dump_json())
            )
            move_into_place(draft, self.label_file(version))
        return version, [] if final else earlier

    # Passing labels on

    def undelivered(self) -> list[LabelVersion]:
        rows = self.index.read("SELECT record FROM labels WHERE NOT delivered ORDER BY rowid")
        return [LabelVersion.model_validate_json(record) for (record,) in rows]

    def deliver(self, version: LabelVersion, card: Card) -> str | None:
        """Hand a version to its case's source, unless a later one has taken its place."""
        source, entry = self.find(version.case)
        note = None
        if source is self.files:
            self.mirror(version.case)
        elif self.latest(scan := self.open(version.case), model=version.model) == version:
            labels = scan.image.with_voxels(self.read_label(version))
            note = source.submitted(entry, scan.image, labels, card, version)
        self.index.write("UPDATE labels SET delivered=1 WHERE uid=?", version.uid)
        return note

    def mirror(self, case: str) -> None:
        """Keep a copy of the latest label in labels/final, where tools for MONAI Label look for it."""
        if not self.files.find(case) or not (image := self.files.path(case)):
            return
        content, final = self.content(case), self.folder / "labels" / "final"
        stem = case if image.name == case else io.stem(image)
        with self.scratch.folder() as folder, self.index.writing() as database:
            rows = database.execute(
                "SELECT record FROM labels WHERE case_id=? AND tag='final' ORDER BY rowid", (case,)
            )
            versions = [LabelVersion.model_validate_json(record) for (record,) in rows]
            fitting = [version for version in versions if version.content == content]
            draft = Path(shutil.copy(self.label_file(fitting[-1]), folder)) if fitting else None
            for there in final.glob(f"{glob.escape(stem)}.*"):
                if io.stem(there) != stem or not io.is_volume_file(there):
                    continue
                if (sha256 := checksum(there)) not in {version.sha256 for version in versions}:
                    if draft:  # the user's own file: it makes way, whole
                        move_into_place(there, self.folder / "labels" / "replaced" / sha256[:12] / there.name)
                elif not draft or io.suffix(there) != fitting[-1].suffix:
                    there.unlink()
            if draft:
                move_into_place(draft, final / f"{stem}{fitting[-1].suffix}")

    def sweep(self) -> None:
        """Remove old copies of scans that have no label."""
        needed = {content for (content,) in self.index.read("SELECT content FROM labels WHERE tag='final'")}
        for path in (self.state / "images").glob("*.nrrd"):
            if path.stem not in needed and path.stat().st_mtime < time.time() - COPY_DAYS * 86400:
                path.unlink(missing_ok=True)
