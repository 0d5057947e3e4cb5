"""What is known about one series of a run. The reports are made from these alone."""

from typing import Literal

from pydantic import BaseModel

from eccomamba_app.measure.quantities import Measurement, Phase

Status = Literal["done", "skipped", "failed"]


class Flag(BaseModel):
    kind: Literal["view", "gaps", "missing", "size", "curve", "uncertain", "partial"]
    text: str


class Record(BaseModel):
    format: Literal[1] = 1
    id: str
    name: str
    source: str
    stamp: str
    status: Status
    reason: str = ""  # why it was skipped or failed, or what to know about its outputs
    signature: str = ""  # of the input, options and model version: while it holds, nothing is redone
    card: str | None = None  # the fingerprint of the model's card, which its owner may edit

    patient_id: str = ""
    study_date: str = ""
    description: str = ""
    series_uids: tuple[str, ...] = ()

    model: str | None = None
    version: str | None = None
    kernel: str | None = None
    outputs: list[str] = []  # file names in the series' folder
    overlays: dict[int, str] = {}  # by phase
    stored_in: list[str] = []  # the PACS addresses that have the DICOM outputs
    store_error: str | None = None

    contents: list[str] = []  # the hash of each phase's voxels
    labels_hash: str = ""
    phases: list[Phase] = []
    trigger_ms: tuple[float, ...] | None = None
    ends: tuple[int, int] | None = None  # the end-diastolic and end-systolic phase
    corrected: list[int] = []  # phases whose labels a person has replaced
    automatic: dict[int, list[str]] = {}  # for those phases: the structures that they left unlabelled
    uncertainty: list[dict[str, float]] = []  # for each phase
    doubtful_slices: list[int] = []
    measurements: list[Measurement] = []
    flags: list[Flag] = []

    @property
    def outcome(self) -> Status:
        """Labels that did not reach the PACS are a failure, though only the store needs repeating."""
        return "failed" if self.store_error else self.status

    @property
    def key_phases(self) -> list[int]:
        return list(dict.fromkeys(self.ends or (0,)))

    def is_corrected(self, phase: int, structure: str) -> bool:
        return phase in self.corrected and structure not in self.automatic.get(phase, ())

    def file_name(self, suffix: str, phase: int | None = None) -> str:
        numbered = phase is not None and len(self.phases) > 1
        return f"{self.name}.phase{(phase or 0) + 1:02}{suffix}" if numbered else f"{self.name}{suffix}"
