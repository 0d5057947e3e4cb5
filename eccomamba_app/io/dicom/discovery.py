"""From whatever a hospital hands over to a list of series, each usable or with its reason."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from eccomamba_app.errors import InputError
from eccomamba_app.io.dicom import places
from eccomamba_app.io.dicom.instances import File, Frame, Instance, Place
from eccomamba_app.io.dicom.series import Series
from eccomamba_app.io.dicom.stacks import NoStack, Stack, arrange, by_plane, grouped, heights, separate
from eccomamba_app.io.dicom.web import Pacs
from eccomamba_app.io.sources import fingerprint, is_address
from eccomamba_app.io.voxels import check_size

WHOLE_CINE = 5  # slices; a cine with fewer may be one breath-hold of a stack


def discover(inputs: Iterable[str | Path], progress: Callable[[int], None] | None = None) -> list[Series]:
    """The series in files, folders, zips and DICOMweb addresses. `progress` hears the count of objects."""
    return Finder().find(inputs, progress)


class Finder:
    """Discovery that can be repeated cheaply: it reads only what has changed since the last time."""

    def __init__(self, cache: Path | None = None) -> None:
        self._cache = cache  # for a PACS's headers, which are slow to fetch
        self._files: dict[tuple[Place, str, str], Instance] = {}
        self._remote: dict[str, list[Instance]] = {}
        self._seen: list[Instance] = []
        self._series: list[Series] = []

    def find(
        self, inputs: Iterable[str | Path], progress: Callable[[int], None] | None = None
    ) -> list[Series]:
        instances = []
        for source in inputs:
            if is_address(source):
                found = Pacs(str(source)).scan(self._remote, self._cache)
            else:
                found = places.scan(Path(source), self._files)
            for instance in found:
                instances.append(instance)
                if progress:
                    progress(len(instances))
        if instances != self._seen:
            self._files = {(each.file.place, each.file.name, each.file.stamp): each for each in instances}
            self._seen, self._series = instances, assemble(instances)
        return list(self._series)


def assemble(instances: Iterable[Instance]) -> list[Series]:
    groups = grouped(instances, _series_key)
    series = [each for key, members in groups.items() for each in _describe(fingerprint(key), members)]
    return [_judge(each) for each in _join_cines(series)]


def _series_key(instance: Instance) -> Hashable:
    file, header = instance.file, instance.file.header
    if instance.damaged:
        return str(file)
    # Some anonymisers give different patients the same UIDs.
    patient = header.get("PatientID") or header.get("PatientName")
    if header.series_uid:
        return patient, header.get("StudyInstanceUID"), header.series_uid
    # Without a UID, files belong together only if they share a folder and all else that is known.
    return file.place.origin, str(PurePosixPath(file.name).parent), patient, header.identity, ascii(header)


def _describe(series_id: str, instances: list[Instance]) -> Iterator[Series]:
    instances = list({_identity(instance): instance for instance in reversed(instances)}.values())[::-1]
    frames = [frame for instance in instances for frame in instance.frames]
    others = [instance for instance in instances if instance.reason]
    if others:
        files = tuple(instance.file for instance in others)
        name = fingerprint(series_id, "others") if frames else series_id
        yield Series(name, files, reason=others[0].reason, damaged=others[0].damaged)
    planes = by_plane(frames)
    single = [part for part in planes if len({frame.position for frame in part}) == 1]
    if len(single) > 1:  # long-axis views, or a rotating projection: one line for them all
        planes = [part for part in planes if len({frame.position for frame in part}) > 1]
        files = _files(frame for part in single for frame in part)
        reason = "it holds single slices in several directions, such as long-axis views or a scout"
        yield Series(fingerprint(series_id, "views"), files, reason=reason)
    for number, part in enumerate(planes):
        name = fingerprint(series_id, part[0].plane) if number else series_id
        try:
            for mark, stack in separate(part).items():
                yield Series(fingerprint(name, mark) if mark else name, _files(stack.frames), stack)
        except NoStack as refusal:
            # Most MR series with repeated positions are diffusion or perfusion: whole, but not for us.
            faulty = part[0].file.header.modality == "CT" or part[0].file.header.says_cine
            one_slice = len({frame.position for frame in part}) == 1  # such as bolus tracking
            yield Series(name, _files(part), reason=str(refusal), damaged=faulty and not one_slice)


def _identity(instance: Instance) -> Hashable:
    """Equal for two copies of one object."""
    file = instance.file
    frames = tuple(
        (frame.position, frame.trigger_ms, frame.kind, frame.acquisition) for frame in instance.frames
    )
    return file.uid or str(file), frames


def _files(frames: Iterable[Frame]) -> tuple[File, ...]:
    return tuple(dict.fromkeys(frame.file for frame in frames))


def _join_cines(series: Sequence[Series]) -> Iterator[Series]:
    """Some scanners store each slice or breath-hold of a cine as a series of its own."""
    families: dict[Hashable, list[tuple[Series, Stack]]] = {}
    for each in series:
        if each.stack and each.phases > 1 and not each.unreferenced:
            header, kind = each.header, each.stack.frames[0].kind
            key = (
                each.patient,
                each.study_uid,
                header.frame_of_reference,
                header.sequence,
                kind,
                each.phases,
            )
            families.setdefault(key, []).append((each, each.stack))
        else:
            yield each
    for family in families.values():
        while family:
            plane = family[0][1].frames[0].plane
            parallel = [piece for piece in family if piece[1].frames[0].plane.like(plane)]
            family = [piece for piece in family if piece not in parallel]
            yield from _join(parallel)


def _join(pieces: list[tuple[Series, Stack]]) -> Iterator[Series]:
    """Whole stacks choose their slices first; of a slice that was scanned again, the later scan counts."""
    plane = pieces[0][1].frames[0].plane
    chosen: list[Series] = []
    frames: list[Frame] = []
    order = sorted(pieces, key=lambda piece: (len(piece[1].slices) >= WHOLE_CINE, piece[0].number or 0))
    for each, stack in reversed(order):
        taken = heights(frames, plane) if frames else np.array([np.inf])
        if np.abs(taken[:, None] - heights(stack.frames, plane)).min() > 1:
            chosen.append(each)
            frames += stack.frames
        elif len(stack.slices) < WHOLE_CINE:
            yield replace(each, stack=None, reason="another series of the cine holds the same slices")
        else:
            yield each
    if len(chosen) == 1:
        yield chosen[0]
        return
    try:
        stack = arrange(frames)
    except NoStack as refusal:
        for each in chosen:
            whole = each.grid.shape[2] >= WHOLE_CINE
            reason = f"it is part of a cine that does not form one stack: {refusal}"
            yield (
                each if whole else replace(each, stack=None, reason=reason, damaged=len(chosen) >= WHOLE_CINE)
            )
    else:
        first = min(chosen, key=lambda each: (each.number or 0, each.id))
        yield Series(first.id, tuple(dict.fromkeys([*first.files, *_files(stack.frames)])), stack)


def _judge(series: Series) -> Series:
    if series.stack is None:
        return series
    if series.grid.shape[2] == 1:
        what = "a cine of one slice, such as a long-axis view" if series.phases > 1 else "a single image"
        return replace(series, stack=None, reason=f"it is {what}")
    try:
        check_size("it", (*series.grid.shape, series.phases), 2)
    except InputError as error:
        return replace(series, stack=None, reason=str(error).rstrip("."), damaged=True)
    return series
