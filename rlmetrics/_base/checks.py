"""Checks on arguments, and the wording of the errors that they raise."""

import importlib
import math
import operator
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Real
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")


def describe(value: object) -> str:
    """Show a received value in an error message, briefly and with its type."""
    return "None" if value is None else f"{type(value).__name__} {reprlib.repr(value)}"


def in_context(context: str, error: Exception) -> Exception:
    """Restate `error` with `context` in front, as a built-in type that any rank can raise."""
    for cls in (TypeError, ValueError):
        if isinstance(error, cls):
            return cls(f"{context}: {error}")
    return RuntimeError(f"{context}: {type(error).__name__}: {error}")


def _unwrap(value: Any) -> object:
    """Turn a numpy scalar or a 0-d array or tensor into the Python value that it holds."""
    return value.item() if getattr(value, "shape", None) == () else value


def whole_number(name: str, value: object, *, minimum: int | None = None) -> int:
    """Return `value` as a Python int, which cannot wrap. Floats such as 1e6 are accepted."""
    number = value if type(value) is int else _as_int(name, _unwrap(value))
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}.")
    return number


def _as_int(name: str, value: object) -> int:
    if isinstance(value, float):
        if not value.is_integer():
            raise ValueError(f"{name} must be a whole number, got {value}.")
        return int(value)
    # Bools and arrays have an `__index__` too.
    if hasattr(value, "__index__") and not isinstance(value, bool) and not hasattr(value, "shape"):
        return operator.index(value)
    raise TypeError(f"{name} must be a whole number, got {describe(value)}.")


def real_number(name: str, value: object, *, maximum: float = math.inf) -> float:
    """Return `value` as a float from 0 to `maximum`."""
    value = _unwrap(value)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {describe(value)}.")
    number = float(value)
    if not 0 <= number <= maximum:
        allowed = "at least 0" if maximum == math.inf else f"from 0 to {maximum:g}"
        raise ValueError(f"{name} must be {allowed}, got {value}.")
    return number


def as_list(name: str, items: Iterable[T]) -> list[T]:
    """Return `items` as a new list. Strings, mappings and tables iterate, but never on purpose."""
    wanted = f"{name} must be a list or another iterable of items"
    if _is_table(items):
        raise TypeError(
            f"{wanted}, got a {type(items).__name__}, which iterates over its columns. "
            'Pass its rows, as to_dict("records") gives them in pandas, or put it in a list.'
        )
    if isinstance(items, str | bytes | Mapping):
        raise TypeError(f"{wanted}, got {describe(items)}.")
    try:
        iterator = iter(items)
    except TypeError:
        raise TypeError(f"{wanted}, got {describe(items)}.") from None
    return list(iterator)


def _is_table(value: object) -> bool:
    """Whether it is a data frame, such as those of pandas, Polars, Dask and Arrow."""
    # The type is asked, because a pandas Series has an attribute for each label of its index.
    cls = type(value)
    return hasattr(cls, "columns") and hasattr(cls, "shape")


def check_axis(axis: object) -> None:
    """Allow the two ways to reduce an array: all of it, or along its first axis."""
    if axis is not None and whole_number("axis", axis) != 0:
        raise ValueError(f"axis must be None or 0, got {axis}. Move that axis to the front.")


def check_callable(name: str, value: object) -> None:
    """Raise unless the argument `name` can be called."""
    if not callable(value):
        raise TypeError(f"{name} must be callable, got {describe(value)}.")


def import_optional(module: str, *, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Could not import {module} ({error}). Install the extra: rlmetrics[{extra}]."
        ) from error
