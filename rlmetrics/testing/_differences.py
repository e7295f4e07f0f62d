"""Find where two results differ by more than rounding."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from rlmetrics._base.arrays import NUMBER_TYPES, Array, as_array, as_floats
from rlmetrics.trees import AnyPath, check_depth, children, name_of

# A result in plain types, whatever its framework. A number is an array with no axes.
Result = dict[Any, "Result"] | list["Result"] | Array | str | None


class Tolerance(NamedTuple):
    """Two numbers agree if they differ by at most `absolute + relative * abs(wanted)`."""

    relative: float
    absolute: float


class Difference(NamedTuple):
    """One place at which two results differ, and what each has there, in words."""

    place: str
    got: str
    wanted: str


def plain_result(value: Any, path: AnyPath = ()) -> Result:
    """Copy what a user's function returned, so that a later call cannot change it."""
    if value is None or isinstance(value, str):
        return value
    check_depth(path)
    if (fields := children(value)) is not None:
        return {key: plain_result(child, (*path, key)) for key, child in fields}
    if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
        return plain_result(value.tolist(), path)
    if isinstance(value, list | tuple) and not NUMBER_TYPES.issuperset(map(type, value)):
        items = [plain_result(item, (*path, index)) for index, item in enumerate(value)]
        return _stacked(items)
    return as_array(_place(path), value).copy()


def _stacked(items: list[Result]) -> Result:
    """Arrays of one shape become one array, which is far quicker to compare."""
    arrays = [item for item in items if isinstance(item, np.ndarray)]
    if len(arrays) == len(items) and len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    return items


def differences(
    got: Result, wanted: Result, tolerance: Tolerance, path: AnyPath = ()
) -> Iterator[Difference]:
    """Yield the differences in the order of the keys of `wanted`."""
    if isinstance(got, dict) and isinstance(wanted, dict):
        yield from _in_dicts(got, wanted, tolerance, path)
    elif isinstance(got, np.ndarray) and isinstance(wanted, np.ndarray):
        yield from _in_arrays(got, wanted, tolerance, path)
    elif _has_rows(got) and _has_rows(wanted):
        yield from _in_dicts(_by_row(got), _by_row(wanted), tolerance, path)
    elif not _same_text_or_none(got, wanted):
        yield Difference(_place(path), _show(got), _show(wanted))


def _same_text_or_none(got: Result, wanted: Result) -> bool:
    return isinstance(got, str | None) and isinstance(wanted, str | None) and got == wanted


def _has_rows(value: Result) -> TypeGuard[list[Result] | Array]:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _by_row(rows: list[Result] | Array) -> dict[int, Result]:
    if isinstance(rows, list):
        return dict(enumerate(rows))
    return {index: np.asarray(row) for index, row in enumerate(rows)}


def _in_dicts(
    got: dict[Any, Result], wanted: dict[Any, Result], tolerance: Tolerance, path: AnyPath
) -> Iterator[Difference]:
    for key in {**wanted, **got}:
        below = (*path, key)
        if key not in got:
            yield Difference(_place(below), "missing", _show(wanted[key]))
        elif key not in wanted:
            yield Difference(_place(below), _show(got[key]), "missing")
        else:
            yield from differences(got[key], wanted[key], tolerance, below)


def _in_arrays(
    got: Array, wanted: Array, tolerance: Tolerance, path: AnyPath
) -> Iterator[Difference]:
    if got.shape != wanted.shape:
        yield Difference(_place(path), _show(got), _show(wanted))
        return
    for index in np.argwhere(~_agree(got, wanted, tolerance)).tolist():
        place = _place(path)
        if index:
            place += f" at {index}"
        yield Difference(place, repr(got.item(*index)), repr(wanted.item(*index)))


def _agree(got: Array, wanted: Array, tolerance: Tolerance) -> Array:
    """Which elements agree. NaN agrees with NaN, and an infinity with itself."""
    with np.errstate(all="ignore"):
        close = np.isclose(
            as_floats(got),
            as_floats(wanted),
            rtol=tolerance.relative,
            atol=tolerance.absolute,
            equal_nan=True,
        )
    return np.asarray(close)


def _place(path: AnyPath) -> str:
    return repr(name_of(path)) if path else "the result"


def _show(value: Result) -> str:
    if isinstance(value, dict):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, list):
        return f"a list of {len(value)} items"
    if not isinstance(value, np.ndarray):
        return repr(value)
    if value.ndim == 0:
        return repr(value.item())
    elements = np.array2string(value.ravel(), threshold=8, separator=", ")
    return f"{elements} of shape {value.shape}"
