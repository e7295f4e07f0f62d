"""What every sink does to a row before it writes it."""

import warnings
from typing import Any

from rlmetrics._base.arrays import snapshot
from rlmetrics._base.checks import whole_number
from rlmetrics.trees import flatten_tree


class UnsafeLogError(ValueError):
    """A log cannot be continued until someone mends it. The row itself is fine."""


def plain_row(row: Any) -> dict[str, Any]:
    """Copy a nested row as a flat one of None, strings, Python numbers and numpy arrays."""
    flat = {name: snapshot(repr(name), leaf) for name, leaf in flatten_tree(row).items()}
    if "step" in flat and "metrics/step" in flat:
        raise ValueError(
            "A metric called 'step' is written as 'metrics/step', which this row also has. "
            "Give one of them another key."
        )
    return flat


def read_row(row: Any, step: Any) -> tuple[dict[str, Any], int]:
    """Check a sink's arguments, and move a metric called `step` out of the step's way."""
    flat = plain_row(row)
    if "step" in flat:
        flat = {"metrics/step" if name == "step" else name: value for name, value in flat.items()}
    return flat, whole_number("step", step)


def warn_if_earlier(step: int, last_step: int | None, log: object) -> None:
    if last_step is not None and step < last_step:
        warnings.warn(
            f"{log} ends at step {last_step}, and this run starts at step {step}, so its curves "
            "will double back. Resume with Logger.load_state_dict, or log to another place.",
            stacklevel=4,
        )
