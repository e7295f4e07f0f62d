"""A row's values as TensorBoard's scalars, histograms and text."""

import re

import numpy as np

from rlmetrics._base.arrays import Array, as_float, as_floats
from rlmetrics.sinks._rows import Cell, to_utf8

Fields = dict[str, object]  # The keyword arguments of a protobuf message.

_BINS = 30
_MARKDOWN = re.compile(
    r"[\\`*\[<>&#~\t\r\n]"  # Markup, or spacing that HTML would lose.
    r"|  "
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore that is not inside a word.
    r"|^(?:\s|[+-]\s|--|[0-9]+\.\s)"  # An indent, a list or a rule.
)


def summary_value(value: Cell) -> Fields | None:
    """Return the fields of a `Summary.Value`, less its tag, or None if there is nothing to show."""
    if value is None:
        return None
    if isinstance(value, str):
        return {
            "tensor": {"dtype": "DT_STRING", "string_val": [to_utf8(_as_literal(value))]},
            "metadata": {"plugin_data": {"plugin_name": "text"}},
        }
    if isinstance(value, np.ndarray):
        values = as_floats(value)
        finite = values[np.isfinite(values)]
        if finite.size == 0:
            return None
        return {"histo": _histogram(finite)}
    return {"simple_value": as_float(value)}


def _as_literal(text: str) -> str:
    """TensorBoard renders text as Markdown, which leaves a block of code as it is."""
    if not _MARKDOWN.search(text):
        return text
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}\n{text}\n{fence}"


def _histogram(values: Array) -> Fields:
    low = float(values.min())
    high = float(values.max())
    with np.errstate(all="ignore"):
        # Not np.histogram, which fails on a range that is too narrow or too wide to divide.
        fractions = np.linspace(0, 1, _BINS + 1)[1:]
        limits = low * (1 - fractions) + high * fractions
        limits = np.unique(limits.clip(low, high))  # Rounding may pass an end, or repeat a limit.
        total = float(values.sum())
        total_of_squares = float(np.square(values).sum())
    counts = np.bincount(limits.searchsorted(values), minlength=len(limits))
    return {
        "min": low,
        "max": high,
        "num": len(values),
        "sum": total,
        "sum_squares": total_of_squares,
        "bucket_limit": limits.tolist(),
        "bucket": counts.tolist(),
    }
