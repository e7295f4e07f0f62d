"""Check that a user's own metrics code gives one result, however its batch is split."""

from __future__ import annotations

import copy
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar

import numpy as np

from rlmetrics._base.arrays import NUMBER_TYPES, Array, as_array, as_floats
from rlmetrics._base.checks import check_callable, describe, real_number, whole_number
from rlmetrics.comm.protocol import Communicator, LocalComm
from rlmetrics.comm.threads import PeerLeftError
from rlmetrics.intervals import split_evenly
from rlmetrics.testing.ranks import _call_plainly, run_ranks
from rlmetrics.trees import AnyPath, check_depth, children, name_of

Batch = TypeVar("Batch")
Split = tuple[int, ...]  # How many rows each rank gets.
# A result in plain types, whatever its framework. A number is an array with no axes.
Result = dict[Any, "Result"] | list["Result"] | Array | str | None

_GROUP_SIZES = (2, 3, 4, 5)
_FEW_SPLITS = 20  # With no more than this many for a group size, all are tried.
_RANDOM_SPLITS = 6  # For each group size that has more.


def check_split(
    fn: Callable[[Batch, Communicator], object],
    batch: Batch,
    *,
    min_rows: int = 0,
    rtol: float = 1e-5,
    atol: float = 1e-6,
) -> None:
    """Check that `fn` gives on every rank of a split batch what it gives for the whole batch.

    It cuts the batch into consecutive parts for 2 to 5 ranks, which run as threads. It tries at
    most 80 splits, the simplest first and the same ones each time. Hypothesis is not needed.

    `fn` must return what is pooled over the ranks, so gather a result for each row first, as
    `allgather_flat` does. Leave out times, and a `Window` without steps: they do depend on the
    split.

    Args:
        fn: Called as `fn(part, comm)`, where `part` is a copy with the batch's structure and types.
            It returns a number, an array, or a tree or list of those and of strings. NaN equals
            NaN, and strings, keys and shapes must be equal.
        batch: A list, an array or a tensor; or a dict, named tuple or dataclass of them with one
            length, nested or not, where None may stand for a field. A list is cut by its items and
            an array by its rows. A plain tuple is refused, since it could be rows or fields.
        min_rows: The fewest rows that a rank gets. Pass 1 if your ranks are never empty.
        rtol: The relative tolerance, as in `numpy.isclose`. The default allows for float32.
        atol: The absolute tolerance.

    Raises:
        AssertionError: If a rank gives another result, raises, or skips a collective call. It gives
            the rows of each rank, the first key that differs, and both values.
        ValueError: If the batch is too short for two ranks of `min_rows` rows.

    >>> from rlmetrics import nanmean
    >>> check_split(lambda losses, comm: {"loss": nanmean(losses, comm)}, [1, 1, 7])
    >>> def mean_of_means(losses, comm):
    ...     return {"loss": nanmean([nanmean(losses)], comm)}
    >>> check_split(mean_of_means, [1, 1, 7])
    Traceback (most recent call last):
    AssertionError: On 2 ranks with [1, 2] rows, 'loss' is 2.5 on rank 0, but 3.0 in one process.
    """
    check_callable("fn", fn)
    min_rows = whole_number("min_rows", min_rows, minimum=0)
    tolerance = Tolerance(real_number("rtol", rtol), real_number("atol", atol))
    rows = _count_rows(batch)
    if rows < 2 * min_rows:
        raise ValueError(
            f"batch has {rows} rows, too few for two ranks with min_rows={min_rows}. "
            f"Pass at least {2 * min_rows}."
        )
    wanted = _plain_result(_call_plainly(fn, _cut(batch, slice(0, rows)), LocalComm()))
    if wanted is None:
        raise TypeError("fn returned None, so there is nothing to compare. Return its results.")
    for split in _splits(rows, min_rows):
        for rank, got in enumerate(_run_split(fn, batch, split)):
            first = next(_differences(got, wanted, tolerance), None)
            if first is not None:
                raise AssertionError(
                    f"{_describe(split)}, {first.place} is {first.got} on rank {rank}, "
                    f"but {first.wanted} in one process."
                )


def _run_split(
    fn: Callable[[Batch, Communicator], object], batch: Batch, split: Split
) -> list[Result]:
    """Return each rank's result, or raise `AssertionError` if a rank has none."""
    bounds = [0, *itertools.accumulate(split)]
    parts = [_cut(batch, slice(start, stop)) for start, stop in itertools.pairwise(bounds)]

    def run(comm: Communicator) -> Result:
        try:
            return _plain_result(fn(parts[comm.rank], comm))
        except PeerLeftError:
            raise  # Another rank is to blame.
        except Exception as error:
            raise AssertionError(
                f"{_describe(split)}, rank {comm.rank} raised {type(error).__name__}: {error}"
            ) from error

    try:
        return run_ranks(run, len(split))
    except PeerLeftError as error:
        raise AssertionError(
            f"{_describe(split)}, a rank skipped a collective call. {error} "
            "Every rank must make the same collective calls, also one with no rows."
        ) from error


def _describe(split: Split) -> str:
    return f"On {len(split)} ranks with {list(split)} rows"


def _splits(rows: int, min_rows: int) -> Iterator[Split]:
    """Yield the splits to try: few ranks before many, and even splits before uneven ones."""
    for size in _GROUP_SIZES:
        spare_rows = rows - size * min_rows
        if spare_rows < 0:
            return
        for spare_split in sorted(_ways_to_split(spare_rows, size), key=_unevenness):
            yield tuple(min_rows + spare for spare in spare_split)


def _unevenness(split: Split) -> tuple[int, int, Split]:
    empty_ranks = split.count(0)
    spread = max(split) - min(split)
    return empty_ranks, spread, split  # The split itself breaks ties.


def _ways_to_split(rows: int, size: int) -> set[Split]:
    """All splits if they are few; otherwise the even one, the extreme ones and some by chance."""
    number_of_splits = math.comb(rows + size - 1, size - 1)
    if number_of_splits <= _FEW_SPLITS:
        all_cuts = itertools.combinations_with_replacement(range(rows + 1), size - 1)
        return {_split_at(cuts, rows) for cuts in all_cuts}
    found = {tuple(split_evenly(rows, size)), *_extreme_splits(rows, size)}
    chance = random.Random(size)
    for _ in range(_RANDOM_SPLITS):
        cuts = sorted(chance.choices(range(rows + 1), k=size - 1))
        found.add(_split_at(cuts, rows))
    return found


def _extreme_splits(rows: int, size: int) -> Iterator[Split]:
    """Each rank in turn gets no row, and one row. The first gets them all, and so does the last."""
    for rank in range(size):
        for own_rows in (0, 1):
            split = split_evenly(rows - own_rows, size - 1)
            split.insert(rank, own_rows)
            yield tuple(split)
    empty_ranks = [0] * (size - 1)
    yield (rows, *empty_ranks)
    yield (*empty_ranks, rows)


def _split_at(cuts: Sequence[int], rows: int) -> Split:
    return tuple(stop - start for start, stop in itertools.pairwise([0, *cuts, rows]))


def _count_rows(batch: object) -> int:
    """Check a batch, and return the one length of its lists and arrays."""
    lengths = list(_lengths(batch, ("batch",)))
    if not lengths:
        raise ValueError(f"batch must hold a list or an array to cut, got {describe(batch)}.")
    first_name, rows = lengths[0]
    for name, length in lengths:
        if length != rows:
            raise ValueError(
                f"{first_name!r} has {rows} rows but {name!r} has {length}. "
                "All lists and arrays of a batch must have one length."
            )
    return rows


def _lengths(node: Any, path: AnyPath) -> Iterator[tuple[str, int]]:
    """The name and length of each list and array."""
    name = name_of(path)
    if isinstance(node, list) or _is_array(node):
        yield name, len(node)
    elif (fields := children(node)) is not None:
        check_depth(path)
        for key, child in fields:
            if child is not None:
                yield from _lengths(child, (*path, key))
    elif isinstance(node, tuple):
        raise TypeError(
            f"{name!r} is a plain tuple, which could be rows or fields. "
            "Pass a list of rows, or a dict or a named tuple of fields."
        )
    else:
        raise TypeError(
            f"{name!r} must be a list, an array with rows, or a dict, named tuple or dataclass of "
            f"them, got {describe(node)}. Bind what all ranks share into fn."
        )


def _is_array(node: Any) -> bool:
    """Whether it has rows to slice, as the arrays of any framework and a TensorDict do."""
    kind = type(node)
    if issubclass(kind, tuple | dict):  # One of its fields may be called "shape".
        return False
    return hasattr(kind, "shape") and hasattr(kind, "__getitem__") and len(node.shape) > 0


def _cut(batch: Any, rows: slice) -> Any:
    """Return a copy of some rows of a checked batch, which a rank is free to change in place."""
    if isinstance(batch, list):
        return type(batch)(_copied(batch[rows]))
    if _is_array(batch):
        return _copied(batch[rows])
    fields = children(batch)
    if fields is None:
        return None
    return _with_fields(batch, {key: _cut(child, rows) for key, child in fields})


def _copied(value: Any, ancestors: frozenset[int] = frozenset()) -> Any:
    """Copy arrays and containers. `copy.deepcopy` would refuse a tensor that is part of a graph."""
    if _is_array(value):
        return value.clone() if hasattr(value, "clone") else copy.deepcopy(value)
    if id(value) in ancestors:  # Such as a step that refers back to its episode.
        return value
    ancestors = ancestors | {id(value)}
    if type(value) in (list, tuple):
        return type(value)(_copied(item, ancestors) for item in value)
    fields = children(value)
    if fields is None:
        return value
    return _with_fields(value, {key: _copied(child, ancestors) for key, child in fields})


def _with_fields(node: Any, fields: dict[Any, Any]) -> Any:
    """Return a branch of the type of `node` that holds `fields`."""
    kind: Any = type(node)
    if isinstance(node, defaultdict):
        return kind(node.default_factory, fields)
    if isinstance(node, Mapping):
        try:
            return kind(fields)
        except TypeError:  # Some take only keywords, such as scikit-learn's `Bunch`.
            return kind(**fields)
    if isinstance(node, tuple):
        # Named tuples that are made in C, such as what `torch.max` returns, have no `_make`.
        make = getattr(kind, "_make", kind)
        return make(list(fields.values()))
    # A dataclass may be frozen, or have fields that its constructor does not take.
    copied = copy.copy(node)
    for name, value in fields.items():
        object.__setattr__(copied, name, value)
    return copied


class Tolerance(NamedTuple):
    """Two numbers agree if they differ by at most `absolute + relative * abs(wanted)`."""

    relative: float
    absolute: float


class Difference(NamedTuple):
    """One place at which two results differ, and what each has there, in words."""

    place: str
    got: str
    wanted: str


def _plain_result(value: Any, path: AnyPath = ()) -> Result:
    """Copy what a user's function returned, so that a later call cannot change it."""
    if value is None or isinstance(value, str):
        return value
    check_depth(path)
    if (fields := children(value)) is not None:
        return {key: _plain_result(child, (*path, key)) for key, child in fields}
    if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
        return _plain_result(value.tolist(), path)
    if isinstance(value, list | tuple) and not NUMBER_TYPES.issuperset(map(type, value)):
        items = [_plain_result(item, (*path, index)) for index, item in enumerate(value)]
        return _stacked(items)
    return as_array(_place(path), value).copy()


def _stacked(items: list[Result]) -> Result:
    """Arrays of one shape become one array, which is far quicker to compare."""
    arrays = [item for item in items if isinstance(item, np.ndarray)]
    if len(arrays) == len(items) and len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    return items


def _differences(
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
            yield from _differences(got[key], wanted[key], tolerance, below)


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
