"""Label versions as MONAI Label's clients read them."""

from typing import Any

from eccomamba_app.server.monai.tools import values_of
from eccomamba_app.studies import LabelVersion


def summary(version: LabelVersion) -> dict[str, Any]:
    shown = {
        "model",
        "sender",
        "time",
        "began_from",
        "labelled",
        "absent",
        "changed",
        "restored_from",
        "beside",
    }
    facts = version.model_dump(mode="json", include=shown)
    return {"version": version.number, **facts, "unlabelled": list(version.unlabelled)}


def label_info(version: LabelVersion) -> dict[str, Any]:
    values = values_of(version.names)
    segments = [{"name": name, "idx": value} for name, value in values.items()]
    return {**summary(version), "label_info": segments, "params": {"label_names": values}}
