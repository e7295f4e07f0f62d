"""The named tuples that built-in partials are made of are stored as plain tuples.

That way no state or pickle names their classes. A subclass of a reducer may build plain ones too,
so a method that takes such a partial gives it its names again, once, where it comes in.
"""

from typing import Any, TypeVar

T = TypeVar("T", bound=type)

STORED_PLAIN: set[type] = set()


def _pickle_as_tuple(value: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple, (tuple(value),)


def stored_plain(cls: T) -> T:
    """Mark a named tuple as one that states and pickles hold without its names."""
    if "__reduce__" not in vars(cls):
        cls.__reduce__ = _pickle_as_tuple  # type: ignore[assignment]
    STORED_PLAIN.add(cls)
    return cls


def without_names(value: Any) -> Any:
    """Turn a marked tuple, and those inside it, into plain ones."""
    if type(value) in STORED_PLAIN:
        return tuple(map(without_names, value))
    return value
