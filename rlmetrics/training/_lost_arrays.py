"""The warning for an array that a Logger's CSVs leave out, and that no other sink can keep."""

import warnings
from collections.abc import Sequence

import numpy as np

from rlmetrics.sinks._rows import Row, Sink, is_array
from rlmetrics.sinks.console import Console
from rlmetrics.sinks.csv import CSV


def warn_of_lost_arrays(row: Row, sinks: Sequence[Sink], warned: set[str]) -> None:
    """Warn of each such array whose name is not in `warned` yet, and add that name."""
    for name, value in row.items():
        if not isinstance(value, np.ndarray) or value.size <= 1 or name in warned:
            continue
        if _keeps_only_csv(sinks) and is_array(value) and not _has_columns(name, row):
            warned.add(name)
            warnings.warn(
                f"{name!r} is an array of shape {value.shape}, which a CSV leaves out, so it is in "
                "no file. For a column for each element, return "
                f"{{{name!r}: dict(enumerate(row[{name!r}].flat))}} from the Logger's derive, or "
                "give such a dict to write. Or add a JSONL or TensorBoard sink.",
                stacklevel=4,
            )


def _keeps_only_csv(sinks: Sequence[Sink]) -> bool:
    """With consoles alone, the user keeps no file, and misses nothing in one."""
    others = [sink for sink in sinks if not _acts_as(sink, Console)]
    return bool(others) and all(_acts_as(sink, CSV) for sink in others)


def _acts_as(sink: Sink, kind: type[CSV] | type[Console]) -> bool:
    """A wrapper, or a subclass with a `__call__` of its own, may do anything with an array."""
    return isinstance(sink, kind) and type(sink).__call__ is kind.__call__


def _has_columns(name: str, row: Row) -> bool:
    """What `derive` makes of an array is added to the row, where the array itself stays too."""
    return any(other.startswith(f"{name}/") for other in row)
