"""Next Sample: which case comes next and why, and the scores that the order rests on."""

import random
import secrets
import time
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from eccomamba_app import io
from eccomamba_app.errors import InputError, NotFoundError, UnsuitableScanError
from eccomamba_app.image.handedness import is_left_handed, reversed_slices
from eccomamba_app.labelling import ranking as selection
from eccomamba_app.labelling.ranking import CaseScore
from eccomamba_app.server import options
from eccomamba_app.server.exchanges import Exchanges
from eccomamba_app.server.failures import describe
from eccomamba_app.server.models import Models
from eccomamba_app.server.prelabels import PreLabels
from eccomamba_app.studies import Datastore, Entry
from eccomamba_app.studies.folder import checksum, file_stem
from eccomamba_app.studies.leases import Leases

STRATEGIES = {
    "uncertainty": "The unlabelled case that the model can learn most from",
    "random": "An unlabelled case at random",
    "review": "A submitted case again, with its latest label. The option `case` names one",
}
RETRY_SECONDS = 3600
REMOTE_POOL = 100  # scoring a PACS's case downloads it, so only this many wait with a score


class Assessment(BaseModel):
    stamp: str
    versions: dict[str, str]  # what was served when it was made
    model: str | None = None
    score: CaseScore | None = None
    problem: str | None = None
    retry: float | None = None  # when a failure may have passed


@dataclass(frozen=True)
class Place:
    case: str
    reason: str


class Worklist:
    def __init__(
        self, store: Datastore, models: Models, exchanges: Exchanges, leases: Leases, prelabels: PreLabels
    ) -> None:
        self._store, self._models, self._exchanges = store, models, exchanges
        self._leases, self._prelabels = leases, prelabels

    def next_sample(self, strategy: str, user: str, asked: options.NextSample, local: bool) -> dict[str, Any]:
        """With `local`, Slicer shares the server's disk and is told the file's path."""
        if strategy not in STRATEGIES:
            raise NotFoundError(f"There is no strategy '{strategy}'. Choose from: {', '.join(STRATEGIES)}.")
        self._store.check_changed()
        if asked.case:
            places = [Place(self._store.find(asked.case)[1].id, "Asked for by name.")]
        else:
            places = (
                self._for_review(asked.model) if strategy == "review" else self.order(strategy, asked.model)
            )
        reasons, problem = {place.case: place.reason for place in places}, None
        while reasons:
            case = self._leases.take(list(reasons), user)
            try:
                return self._hand_out(case, user, reasons.pop(case), asked.model, local)
            except Exception as error:
                self._leases.release(case, user)
                if not isinstance(error, InputError):
                    raise
                problem = error  # one bad file never blocks the others
        if problem and (asked.case or asked.model == options.ANY_MODEL):
            raise InputError(f"No case that is left can be opened. {problem}")
        return {}

    def order(
        self, strategy: str = "uncertainty", model: str = options.ANY_MODEL, shuffle: bool = True
    ) -> list[Place]:
        """The unlabelled cases: ranked ones, then those without a score, then those with a problem."""
        entries, labelled, assessed = (
            self._store.entries(),
            self._prelabels.labelled_ids(),
            self.assessments(),
        )
        wanted = self._models.names if model == options.ANY_MODEL else [self._models.card(model).name]
        rankings, waiting = [], [case for case in entries if case not in labelled]
        for name in wanted:
            scores = {
                case: each.score for case, each in assessed.items() if each.score and each.model == name
            }
            done = [score for case, score in scores.items() if case in labelled]
            candidates = {case: scores[case] for case in waiting if case in scores}
            rankings.append(selection.rank(candidates, done, len(done)) if candidates else [])
        ranked = [Place(each.id, each.reason) for each in chain(*zip_longest(*rankings)) if each]
        unscored = [
            Place(case, "Not scored yet, so in random order.") for case in waiting if case not in assessed
        ]
        if shuffle:
            random.shuffle(unscored)
        places = ranked + unscored
        if strategy == "random":
            places = [Place(place.case, "Chosen at random.") for place in random.sample(places, len(places))]
        problems = {case: assessed[case].problem for case in waiting if case in assessed}
        return places + [
            Place(case, text) for case, text in problems.items() if text and model == options.ANY_MODEL
        ]

    def _for_review(self, model: str) -> list[Place]:
        entries, opened = self._store.entries(), self._leases.last_opened()
        versions = [each for each in self._store.current().values() if each.case in entries]
        return [
            Place(each.case, f"Version {each.number}, from {each.sender}.")
            for each in sorted(versions, key=lambda each: (opened.get(each.case, 0), each.time))
            if model in (options.ANY_MODEL, each.model)
        ]

    def _hand_out(self, case: str, user: str, reason: str, model: str, local: bool) -> dict[str, Any]:
        scan = self._store.open(case)
        if model != options.ANY_MODEL:
            self._models.check(model, scan.image)
        reverse = is_left_handed(scan.image.grid)
        file = self._store.image_file(case, reverse)
        self._leases.note_scene(case, user, scan.content)
        self._exchanges.forget(user, scan, self._models.names)
        prelabel, assessment = self._prelabels.opening(scan, renew=True), self.assessments().get(case)
        doubtful: list[int] = []
        if assessment and assessment.model and assessment.score and not prelabel:
            doubtful = assessment.score.doubtful_slices
            if reverse:
                doubtful = reversed_slices(doubtful, scan.image.grid, self._models.card(assessment.model))
        title = self._store.find(case)[1].title or case
        # Only a download shows that the client has the reversed copy, so it must not be in Slicer's cache.
        unique = f"-{secrets.token_hex(4)}" if reverse else ""
        return {
            "id": case,
            "name": file_stem(case) + unique + io.suffix(file),
            "checksum": f"SHA256:{checksum(file)}",  # or Slicer reuses any earlier download of this name
            # Slicer names the volume after this, which is the only part of the reply that the user sees.
            "PatientID": f"{title} (check slices {', '.join(map(str, doubtful[:3]))})" if doubtful else title,
            "reason": reason,
            "doubtful_slices": doubtful,
            **({"path": str(file)} if local and not reverse else {}),
        }

    def download(self, case: str, login: str | None) -> Path:
        """For those who have the case open, the file that Next Sample announced; else the scan as stored."""
        users = [user for user in self._leases.holders().get(case, ()) if login in (None, user)]
        if not users or not is_left_handed((scan := self._store.open(case)).image.grid):
            return self._store.image_file(case)
        for user in users:
            self._leases.note_scene(case, user, scan.content, reverse=True)
        return self._store.image_file(case, reverse=True)

    def assessments(self) -> dict[str, Assessment]:
        """Of the cases as they are now. A score from an older model stands until it is renewed."""
        entries = self._store.entries()
        rows = self._store.index.read("SELECT case_id, record FROM scores")
        stored = {case: Assessment.model_validate_json(record) for case, record in rows if case in entries}
        return {
            case: each
            for case, each in stored.items()
            if each.stamp == entries[case][1].stamp and each.model in (None, *self._models.names)
        }

    def due(self) -> list[Entry]:
        """Cases whose score is missing or out of date, the most needed first."""
        assessed, labelled, versions = self.assessments(), self._prelabels.labelled_ids(), self._versions()
        entries = self._store.entries().values()
        remote = [entry.id for source, entry in entries if source.remote and entry.id not in labelled]
        beyond = set(remote[REMOTE_POOL:])

        def current(each: Assessment) -> bool:
            if each.retry:
                return each.retry > time.time()
            return (
                each.versions.get(each.model) == versions[each.model]
                if each.model
                else each.versions == versions
            )

        due = [
            e for _, e in entries if e.id not in beyond and not (e.id in assessed and current(assessed[e.id]))
        ]
        return sorted(due, key=lambda entry: (entry.id in labelled, entry.id in assessed))

    def assess(self, entry: Entry) -> None:
        assessment = Assessment(stamp=entry.stamp, versions=self._versions())
        try:
            image = self._store.open(entry.id, keep=False).image
            assessment.model = self._models.fitting(image)
            assessment.score = selection.score(self._models.segmenter(assessment.model, "background"), image)
        except UnsuitableScanError as error:
            assessment.problem = str(error)
        except Exception as error:
            assessment.retry = time.time() + RETRY_SECONDS
            assessment.problem = f"It could not be scored. {describe(error)[1]}"
        record = assessment.model_dump_json()
        self._store.index.write("INSERT OR REPLACE INTO scores VALUES (?, ?)", entry.id, record)

    def _versions(self) -> dict[str, str]:
        return {name: self._models.serving(name).version for name in self._models.names}
