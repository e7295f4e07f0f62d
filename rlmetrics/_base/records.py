"""The named tuples that built-in partials are made of.

They are stored as plain tuples, so that no state or pickle names their classes. A subclass of a
reducer may build plain ones too. So a function that takes one goes by position, or names it anew.
"""

from typing import Any, TypeVar

T = TypeVar("T", bound=type)

RECORDS: set[type] = set()


def _reduce(value: Any) -> tuple[Any, ...]:
    return tuple, (tuple(value),)


def record(kind: T) -> T:
    if "__reduce__" not in vars(kind):
        kind.__reduce__ = _reduce  # type: ignore[assignment]
    RECORDS.add(kind)
    return kind


def unnamed(value: Any) -> Any:
    return tuple(map(unnamed, value)) if type(value) in RECORDS else value
