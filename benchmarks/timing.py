"""The clock that the benchmarks share."""

import timeit
from collections.abc import Callable


def seconds(work: Callable[..., object], *arguments: object) -> float:
    return best(lambda: work(*arguments), 1)


def best(work: Callable[[], object], repeats: int) -> float:
    """The shortest of several runs, in seconds."""
    return min(timeit.repeat(work, "import gc; gc.enable()", number=1, repeat=repeats))
