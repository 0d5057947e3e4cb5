"""report.json, measurements.csv and index.html. People read them, so phases and slices count from 1."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from io import StringIO
from pathlib import Path
from typing import Any

import jinja2

from eccomamba_app.batch import flags
from eccomamba_app.batch.records import Record
from eccomamba_app.measure.quantities import LEFT_VENTRICLE, RIGHT_VENTRICLE

COLUMNS = (
    *("series", "patient_id", "study_date", "description", "structure", "quantity", "value", "unit"),
    *("phase", "partial", "labels", "model", "version", "flags", "source"),
)


def ordered(records: Sequence[Record]) -> list[Record]:
    """The most doubtful first."""
    return sorted(records, key=lambda record: (-flags.doubt(record), record.name))


def as_json(records: Sequence[Record]) -> str:
    counts = Counter(record.outcome for record in records)
    summary = {status: counts[status] for status in ("done", "skipped", "failed")}
    return (
        json.dumps({"format": 1, "summary": summary, "series": list(map(_entry, records))}, indent=1) + "\n"
    )


def as_csv(records: Sequence[Record]) -> str:
    text = StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    for entry in sorted(map(_entry, records), key=lambda entry: entry["name"]):
        kinds = " ".join(dict.fromkeys(flag["kind"] for flag in entry["flags"]))
        for row in entry.get("measurements", ()):
            cells = {**entry, **row, "series": entry["name"], "flags": kinds}
            writer.writerow(_cell(cells[column]) for column in COLUMNS)
    return text.getvalue()


def as_html(records: Sequence[Record]) -> str:
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = pages.from_string(Path(__file__).with_name("index.html.j2").read_text(encoding="utf-8"))
    entries = list(map(_entry, records))
    return page.render(
        labelled=[entry for entry in entries if "measurements" in entry],
        failed=[entry for entry in entries if entry["status"] == "failed"],
        skipped=[entry for entry in entries if entry["status"] == "skipped"],
        ventricles=(LEFT_VENTRICLE, RIGHT_VENTRICLE),
    )


WRITERS: dict[str, Callable[[Sequence[Record]], str]] = {
    "report.json": as_json,
    "measurements.csv": as_csv,
    "index.html": as_html,
}


def _entry(record: Record) -> dict[str, Any]:
    plain = ("name", "source", "patient_id", "study_date", "description", "series_uids")
    entry = {
        **{key: getattr(record, key) for key in plain},
        "status": record.outcome,
        "reason": record.store_error or record.reason,
        **{key: getattr(record, key) for key in ("model", "version", "kernel", "stored_in")},
        "outputs": [f"{record.name}/{name}" for name in record.outputs],
        "flags": [flag.model_dump() for flag in record.flags],
    }
    if record.status != "done":
        return entry
    entry |= {
        "overlays": [f"{record.name}/{record.overlays[phase]}" for phase in record.key_phases],
        "doubt": round(flags.doubt(record), 3),
        "uncertainty": {name: round(value, 3) for name, value in flags.uncertainty(record).items()},
        "doubtful_slices": [index + 1 for index in record.doubtful_slices],
        "corrected_phases": [phase + 1 for phase in record.corrected],
        "measurements": [
            asdict(row)
            | {
                "value": round(row.value, 2),
                "phase": None if row.phase is None else row.phase + 1,
                "labels": _origin(
                    record, row.structure, record.key_phases if row.phase is None else [row.phase]
                ),
            }
            for row in record.measurements
        ],
    }
    if record.ends:
        entry["cine"] = {
            "end_diastole": record.ends[0] + 1,
            "end_systole": record.ends[1] + 1,
            "trigger_ms": record.trigger_ms,
            "volumes_ml": {
                name: [round(each[name].ml, 2) for each in record.phases] for name in record.phases[0]
            },
        }
    return entry


def _origin(record: Record, structure: str, phases: Sequence[int]) -> str:
    corrected = [record.is_corrected(phase, structure) for phase in phases]
    return "corrected" if all(corrected) else "partly corrected" if any(corrected) else "automatic"


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value
