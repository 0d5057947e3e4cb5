"""A folder's dataset.json."""

import json
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, PositiveFloat, TypeAdapter, ValidationError, field_validator

from eccomamba_app.errors import InputError
from eccomamba_app.registry.card import explain

T = TypeVar("T")


class Description(BaseModel):
    """The parts of dataset.json that matter here."""

    names: dict[Annotated[int, Field(le=65535)], str] = Field(default={}, validation_alias="labels")
    spacing_mm: PositiveFloat | None = None
    hu_range: tuple[float, float] | None = None
    folder_name: str = ""

    @field_validator("names", mode="before")
    @classmethod
    def _by_value(cls, labels: object) -> dict[int, str]:
        """The Decathlon maps values to names, and nnU-Net names to values."""
        if not isinstance(labels, dict):
            raise ValueError('name each value, as in {"1": "liver"}')
        names = {}
        for key, entry in labels.items():
            other = str(entry[0] if isinstance(entry, list) and len(entry) == 1 else entry)
            value, name = (key, other) if key.isdecimal() else (other, key)
            if not value.isdecimal():
                raise ValueError(f"{key!r} needs one voxel value of its own, not {entry}")
            if name == "ignore":
                raise ValueError("an ignore label would be learnt as background")
            if int(value):
                names[int(value)] = name
        return names


def read_description(folder: Path) -> Description:
    path = folder / "dataset.json"
    description = read_json(path, Description) if path.is_file() else Description()
    return description.model_copy(update={"folder_name": folder.resolve().name})


def read_json(path: Path, shape: type[T]) -> T:
    try:
        return TypeAdapter(shape).validate_python(json.loads(path.read_bytes()))
    except ValidationError as error:
        raise InputError(f"Correct {path}: {explain(error)}.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as JSON: {error}.") from error
