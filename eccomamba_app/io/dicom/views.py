"""What a series' headers say of its view of the heart."""

import re

import numpy as np

from eccomamba_app.image.volume import Grid
from eccomamba_app.io.dicom.series import Series

APEX = np.array([-0.66, 0.6, -0.45])  # where a typical left ventricle points, in RAS


def words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])", re.IGNORECASE)


_SHORT_AXIS = words("sax?|short.?axis")
_LONG_AXIS = words("[234].?ch(?:amber|v)?|(?:two|three|four).?chamber|lax|[hv]la|[lr]vot|long.?axis")
_CINE = words("cine|b?ssfp|fiesta|trufi|b.?[tf]fe")
_OTHER_CONTRAST = words("lge|psir|mde|perf(?:usion)?|(?:sh)?molli|t[12].?map|tag(?:ging|ged)?|flow")


def is_long_axis(series: Series) -> bool:
    return not _SHORT_AXIS.search(series.description) and bool(_LONG_AXIS.search(series.description))


def doubt_of_short_axis(series: Series) -> str | None:
    """Why it seems not to be a short-axis cine, though nothing says that it is a long-axis view."""
    called_short = _SHORT_AXIS.search(series.description)
    if _OTHER_CONTRAST.search(series.description):
        return "Its description names another sequence than a plain cine."
    if series.phases == 1 and not (called_short or _CINE.search(series.description)):
        return "It is MR, but not a cardiac cine."
    if not called_short and _along_the_heart(series.grid):
        return "Its slices lie along the heart, as in a long-axis view."
    return None


def _along_the_heart(grid: Grid) -> bool:
    """Planes on the scanner's own axes say nothing: converters write those when they know no better."""
    normal = np.cross(*grid.directions.T[:2])
    return bool(np.abs(normal).max() < 0.999 and abs(normal @ APEX) < 0.5)
