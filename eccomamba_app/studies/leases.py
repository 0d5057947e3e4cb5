"""Who has which case open."""

import time
from collections.abc import Sequence

from eccomamba_app.errors import ConflictError
from eccomamba_app.studies.index import Index

LEASE_SECONDS = 2 * 3600
SCENE_SECONDS = 24 * 3600  # how long a scan that was handed out may still be on someone's screen


class Leases:
    def __init__(self, index: Index) -> None:
        self._index = index

    def take(self, cases: Sequence[str], user: str) -> str:
        """Lease the first case that is free, or else the one that was handed out longest ago."""
        now = time.time()
        with self._index.writing() as database:
            ends = dict(database.execute("SELECT case_id, max(until) FROM leases GROUP BY case_id"))
            case = min(cases, key=lambda case: max(ends.get(case, 0), now))
            row = (case, user, None, now, now + LEASE_SECONDS)
            database.execute("INSERT OR REPLACE INTO leases VALUES (?, ?, ?, ?, ?, 0)", row)
        return case

    def note_scene(self, case: str, user: str, content: str, reverse: bool = False) -> None:
        """Remember which voxels the user sees under this name, and whether with the slices reversed."""
        self._index.write(
            "INSERT INTO leases VALUES (?1, ?2, ?3, ?4, 0, ?5) "
            "ON CONFLICT (case_id, user) DO UPDATE SET content=?3, opened=?4, reversed=?5",
            *(case, user, content, time.time(), reverse),
        )

    def sees_reversed(self, case: str | None, user: str, content: str) -> bool:
        query = "SELECT 1 FROM leases WHERE case_id=? AND user=? AND content=? AND reversed"
        return bool(self._index.read(query, case, user, content))

    def check_scene(self, case: str, user: str, content: str) -> None:
        query = "SELECT 1 FROM leases WHERE case_id=? AND user=? AND content!=? AND opened>?"
        if self._index.read(query, case, user, content, time.time() - SCENE_SECONDS):
            raise ConflictError(
                f"The scan '{case}' was replaced on the server after you opened it, so your label is for "
                "other voxels. Rename your volume, save the scene, load it again and submit it anew."
            )

    def release(self, case: str, user: str | None = None) -> None:
        """One user's lease, or everyone's."""
        self._index.write("UPDATE leases SET until=0 WHERE case_id=? AND user=coalesce(?, user)", case, user)

    def holders(self) -> dict[str, list[str]]:
        """By case: who has it open, the latest last."""
        holders: dict[str, list[str]] = {}
        for case, user in self._index.read(
            "SELECT case_id, user FROM leases WHERE until>? ORDER BY until", time.time()
        ):
            holders.setdefault(case, []).append(user)
        return holders

    def last_opened(self) -> dict[str, float]:
        return dict(self._index.read("SELECT case_id, max(opened) FROM leases GROUP BY case_id"))
