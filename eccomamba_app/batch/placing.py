"""Which jobs a run has, and each one's record and name in the output folder."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from eccomamba_app import io
from eccomamba_app.batch import publishing
from eccomamba_app.batch.folder import OutputFolder
from eccomamba_app.batch.jobs import Job, slug
from eccomamba_app.batch.records import Record
from eccomamba_app.batch.request import Request
from eccomamba_app.errors import InputError
from eccomamba_app.studies.files import BATCH_STATE


def place(jobs: Sequence[Job], folder: OutputFolder, request: Request) -> list[Job]:
    earlier = folder.records()
    jobs = _without_outputs(jobs, earlier, folder)
    _follow_scans(jobs, earlier, folder, request)
    records = {record.id: record for record in folder.records()}
    for id in records.keys() - {job.id for job in jobs}:
        if not records[id].outputs:  # a complaint about an input that is no longer given
            folder.forget(records.pop(id))
    taken = {record.name.casefold() for record in records.values()}
    uses = Counter(job.name.casefold() for job in jobs)
    placed = []
    for job in jobs:
        name = job.name
        if job.path and (uses[name.casefold()] > 1 or name.casefold() in taken):
            name = f"{slug(job.path.parent.name)}_{name}"  # as in patient1/ct.nii.gz, patient2/ct.nii.gz
        if name.casefold() in taken:
            name = f"{name}_{job.id[:8]}"
        placed.append(replace(job, name=records[job.id].name if job.id in records else name))
        taken.add(placed[-1].name.casefold())
    return placed


def _without_outputs(jobs: Sequence[Job], records: Sequence[Record], folder: OutputFolder) -> list[Job]:
    """This folder, and those of other runs, may lie among the inputs."""
    around = {job.files[0].parent.parent for job in jobs if not job.named}
    others = [OutputFolder(path) for path in around - {folder.path} if (path / BATCH_STATE).is_dir()]
    ours = {path for record in records for path in folder.files(record)}
    ours |= {path for other in others for record in other.records() for path in other.files(record)}
    return [job for job in jobs if not ours.issuperset(job.files)]


def _follow_scans(
    jobs: Sequence[Job], records: Sequence[Record], folder: OutputFolder, request: Request
) -> None:
    """A result stays with a scan that was only touched, copied, renamed or moved."""
    ids, known = {job.id for job in jobs}, {record.id: record for record in records}
    lost: dict[str, list[Record]] = {}
    for record in records:
        if record.status == "done" and record.id not in ids and not os.path.lexists(record.source):
            lost.setdefault(_size(record.stamp), []).append(record)
    for job in jobs:
        own = known.get(job.id)
        alike = (
            [own] * (own.status == "done" and own.stamp != job.stamp)
            if own
            else lost.get(_size(job.stamp), [])
        )
        try:
            images = job.read() if alike else []
        except InputError:
            continue  # the worker reports it
        contents = [io.content_hash(image) for image in images]
        for record in alike:
            if publishing.same_scan(record, contents, images[0].grid, folder):
                alike.remove(record)
                folder.reassign(
                    record,
                    {"id": job.id, "source": job.source, **publishing.restamped(record, job.stamp, request)},
                )
                break


def _size(stamp: str) -> str:
    return stamp.partition("-")[0]
