"""The one configuration behind every network. It needs no torch, so cards can be read quickly."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _split(value: Any) -> Any:
    """Let the command line give a list as `64,96,160`."""
    if isinstance(value, str):
        return [item for item in value.strip("[]() ").split(",") if item.strip()]
    return [value] if isinstance(value, int) else value


Widths = Annotated[tuple[Annotated[int, Field(ge=8, le=2048, multiple_of=8)], ...], BeforeValidator(_split)]
Depths = Annotated[tuple[Annotated[int, Field(ge=0, le=32)], ...], BeforeValidator(_split)]
Distances = Annotated[tuple[Annotated[int, Field(ge=1, le=16)], ...], BeforeValidator(_split)]


class Architecture(BaseModel):
    """A U-shaped network whose stages start at 1/4 resolution. Lists run from fine to coarse.

    The defaults are the `compact` preset.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    in_channels: int = Field(default=1, ge=1, le=64)
    classes: int = Field(default=4, ge=1, le=256)  # output channels; one means a sigmoid

    widths: Widths = Field(default=(64, 96, 160), min_length=2, max_length=6)
    # True: 3x3 convolutions in every stage, and skips from the stages' outputs.
    # False: the paper's merges and expansions, and skips from the stages' inputs.
    convolutional: bool = True
    fine_widths: Widths = (16, 32)  # stages at full and 1/2 resolution, at 1/2 alone, or none
    finest_skip: bool = True  # the paper leaves the skip at 1/4 resolution unconnected
    deep_supervision: bool = True

    vss_depths: Depths = (0, 1, 1)
    vss_decoder_depths: Depths = (0, 0, 0)
    vss_states: int = Field(default=4, ge=1, le=64)
    vss_expansion: int = Field(default=1, ge=1, le=4)
    drop_path: float = Field(default=0, ge=0, lt=1)  # stochastic depth of the deepest VSS block

    hae: Literal["none", "encoder", "decoder", "both"] = "encoder"
    hae_kind: Literal["light", "paper", "nov2025", "dynamic"] = "light"

    sco: bool = True
    sco_kind: Literal["light", "paper"] = "light"
    sco_depths: Depths = (0, 1, 1)
    shift_size: int = Field(default=3, ge=1, le=15)  # odd; 1 moves nothing
    shift_distances: Distances = Field(default=(1,), min_length=1, max_length=4)
    shift_diagonals: bool = False
    shift_deformable: bool = False

    boundary_aware: bool = False
    shape_prior: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("vss_depths", "vss_decoder_depths", "sco_depths"):
            if len(getattr(self, name)) != len(self.widths):
                raise ValueError(f"{name} needs {len(self.widths)} numbers, one for each of the widths")
        if len(self.fine_widths) > 2:
            raise ValueError("fine_widths takes two numbers at most: full and half resolution")
        if self.shift_size % 2 == 0:
            raise ValueError("shift_size must be odd")
        groups = self.shift_size * len(self.shift_distances)
        shifted = [width for width, depth in zip(self.widths, self.sco_depths, strict=True) if depth]
        if self.sco and shifted and groups > min(shifted) // 2:
            raise ValueError(f"{groups} shift groups need a width of {2 * groups}; lower shift_size")
        if self.shape_prior and self.classes == 1:
            raise ValueError("shape_prior attends between classes, so count the background as one")
        return self

    @property
    def multiple(self) -> int:
        """The height and width of an input must be multiples of this."""
        return 2 ** (len(self.widths) + 1)

    def changed(self, **fields: Any) -> "Architecture":
        """A copy with other values, checked like any other."""
        return Architecture.model_validate(self.model_dump() | fields)


PRESETS: dict[str, Architecture] = {
    "paper": Architecture(
        in_channels=3,
        classes=9,
        widths=(96, 192, 384, 768),
        convolutional=False,
        fine_widths=(),
        finest_skip=False,
        deep_supervision=False,
        vss_depths=(2, 2, 2, 2),
        vss_decoder_depths=(1, 2, 2, 2),
        vss_states=16,
        vss_expansion=2,
        drop_path=0.2,
        hae_kind="paper",
        sco_kind="paper",
        sco_depths=(2, 2, 2, 2),
        shift_size=1,
    ),
    "compact": Architecture(),
    "tiny": Architecture(widths=(16, 16, 32), fine_widths=(8, 8), vss_depths=(0, 0, 1), sco_depths=(0, 1, 0)),
}
