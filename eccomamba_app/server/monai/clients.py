"""Which scan a client means by a name.

The extension names a loaded volume once, and keeps that name in its requests. But it uploads the volume
under whatever it is called by then, and the file behind a name may be replaced meanwhile.
"""

import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from eccomamba_app.errors import ConflictError, InputError, StorageError
from eccomamba_app.labelling.service import Service
from eccomamba_app.server.monai import options
from eccomamba_app.server.monai.overlaps import Overlaps
from eccomamba_app.server.monai.sessions import Sessions
from eccomamba_app.studies import Scan
from eccomamba_app.studies.tables import View

HEARD_SECONDS = 60  # at most, from the extension's question about a login to its request
_TEMPORARY = re.compile(r"(^|[/\\])tmp\w{8}\.[\w.]+$")  # how the extension names the files that it sends


@dataclass(frozen=True)
class Origin:
    """What HTTP adds to a task's request."""

    files: Mapping[str, Path] = field(default_factory=dict)
    file_names: Sequence[str] = ()
    near: bool = True  # the client can read the server's files
    tls: bool = False
    arrived: float = math.inf

    @property
    def temporary_files(self) -> bool:
        return any(map(_TEMPORARY.search, self.file_names))


@dataclass(frozen=True)
class Window:
    """One user's view of one scan."""

    user: str
    scan: Scan
    reversed: bool = False  # they count its slices from the other end


class _Upload(NamedTuple):
    name: str
    view: View
    by_extension: bool


class Clients:
    def __init__(self, service: Service) -> None:
        self.service, self._studies, self._tables = service, service.studies, service.studies.tables
        self.sessions, self.overlaps = Sessions(service.studies), Overlaps(service)
        self._loaded: dict[
            str, tuple[str, str]
        ] = {}  # by user: the name and the content of a volume of their own
        self._uploads: dict[str, _Upload] = {}  # by user, until a request names a scan
        self._heard = -math.inf

    def note_extension(self) -> None:
        self._heard = time.monotonic()

    def follows_extension(self, origin: Origin) -> bool:
        return origin.arrived - self._heard < HEARD_SECONDS

    def opened(self, user: str, name: str, scan: Scan) -> None:
        """The user has this scan in a new, empty scene."""
        self._tables.note_view(user, name, View(scan.content))
        self._loaded.pop(user, None)
        self._uploads.pop(user, None)
        self.overlaps.clear(user, scan)

    def upload(self, asked: options.Upload, name: str, file: Path, origin: Origin) -> Scan:
        user, sent = asked.user, self.sessions.scan_of(file)
        try:
            scan = self._studies.add_image(name, file, sent, asked.patient)
        except ConflictError as error:
            if self._loaded.get(user, ("", ""))[1] != sent.content:  # it may have been renamed before
                self._loaded[user] = name, sent.content
            raise ConflictError(
                f"{error} Rename your volume in Slicer's Data module, and press the same button again. "
                "Your segments stay as they are."
            ) from None
        view = View(scan.content, reversed=scan.content != sent.content)
        self._tables.note_view(user, name, view)
        self._uploads[user] = _Upload(name, view, origin.temporary_files and self.follows_extension(origin))
        self.overlaps.uploaded(user, scan)
        return scan

    def window(self, asked: options.Infer, name: str, session: str | None, origin: Origin) -> Window:
        user = asked.user
        if session:
            return self._in_session(user, name, session)
        if "file" in origin.files:
            return Window(user, self.sessions.scan_of(origin.files["file"]))
        if not name:
            raise InputError("The request's address needs `image=`.")
        return self.named(user, name, extension="result_dtype" in asked.model_fields_set)

    def named(
        self, user: str, name: str, extension: bool, fits: Callable[[Scan], bool | None] | None = None
    ) -> Window:
        """For a label, `fits` says that it came from a scan's scene, or cannot be for that scan; or None."""
        views = self._tables.views(user, name)
        renamed = self._renamed(user, name, views, extension, fits)
        if renamed:
            self._tables.note_view(user, name, renamed._replace(renamed=extension))
            return self._open(user, name, renamed, verify=False)
        for view in views if fits and len(views) > 1 else ():  # two windows may share a user's name
            with suppress(ConflictError):
                if fits and fits((window := self._open(user, name, view, verify=True)).scan):
                    return window
        if meant := [each for each in views if extension or not each.renamed]:
            return self._open(user, name, meant[0], verify=fits is not None)
        scan = self._studies.open(name, verify=fits is not None)
        with suppress(StorageError):
            self._tables.note_view(user, name, View(scan.content, firm=False))
        return Window(user, scan)

    def _in_session(self, user: str, name: str, key: str) -> Window:
        upload, scan = self.sessions.open(key)
        if not upload.asked and (stored := self._studies.stored_as(name, scan)):
            upload.stored = stored.content
        self._loaded[user] = name, upload.stored or scan.content
        window = Window(user, scan)
        if upload.stored and self._studies.cases.find(name) and self._studies.content(name) == upload.stored:
            window = Window(user, self._studies.open(name), reversed=upload.stored != scan.content)
        if not upload.asked and not upload.resumed:
            self.overlaps.clear(user, window.scan, local=True)
        upload.asked = True
        return window

    def _renamed(
        self,
        user: str,
        name: str,
        views: list[View],
        extension: bool,
        fits: Callable[[Scan], bool | None] | None,
    ) -> View | None:
        """The volume that the user has just uploaded under another name, if this request is for it."""
        if not (upload := self._uploads.get(user)):
            return None
        known = self._loaded.get(user) == (name, upload.view.content)
        if upload.name != name and not (known or (upload.by_extension and extension)):
            return None
        other = views and views[0].content != upload.view.content
        if upload.name != name and not known and other and user in self._tables.holders().get(name, ()):
            verdict = fits(self._open(user, name, views[0], verify=False).scan) if fits else None
            if verdict:
                return None
            if verdict is None:
                raise ConflictError(
                    f"You have just uploaded '{upload.name}', but this request is for '{name}', another scan "
                    f"that you have open. If it is for '{upload.name}', save your segmentation, open that "
                    "case with the strategy `review` and its option `case`, and use Import Label."
                )
        self._uploads.pop(user, None)
        self._loaded.pop(user, None)
        return upload.view if upload.name != name else None

    def _open(self, user: str, name: str, view: View, verify: bool) -> Window:
        there = self._studies.cases.find(name) and self._studies.content(name, verify) == view.content
        moved = (
            None
            if there or (not view.firm and self._studies.cases.find(name))
            else self._studies.holder_of(view.content)
        )
        if there or moved:
            return Window(user, self._studies.open(moved or name), view.reversed)
        raise ConflictError(
            f"The scan '{name}' was replaced or removed on the server after you opened it, so nothing was "
            "changed. To keep your work, have the scan that you see put back among the studies, under any "
            "name, and press the same button again. To go on with the new scan, open it anew."
        )
