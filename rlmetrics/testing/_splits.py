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
Tolerance = tuple[float, float]  # Relative and absolute, as in `np.isclose`.
# A result in plain types, whatever its framework. A number is an array with no axes.
Result = dict[Any, "Result"] | list["Result"] | Array | str | None

_GROUP_SIZES = (2, 3, 4, 5)
_FEW_SPLITS = 20  # With no more than this many for a group size, all are tried.
_RANDOM_SPLITS = 6  # For each group size that has more.
_SCREENFUL = 20  # The most keys that an error names.


def check_split(
    fn: Callable[[Batch, Communicator], object],
    batch: Batch,
    *,
    min_rows: int = 0,
    multiple_of: int = 1,
    rtol: float = 1e-5,
    atol: float = 1e-6,
) -> None:
    """Check that `fn` gives on every rank of a split batch what it gives for the whole batch.

    It cuts the batch into consecutive parts for 2 to 5 ranks, which run as threads. It tries at
    most 80 splits, the simplest first and the same ones each time. Hypothesis is not needed.

    `fn` must return what is pooled over the ranks, so gather a result for each row first, as
    `allgather_flat` does. Leave out times, and a `Window` without steps: they do depend on the
    split. Only `comm` joins the ranks: a call of `torch.distributed` or MPI does not reach them.

    Args:
        fn: Called as `fn(part, comm)`, where `part` is a copy with the batch's structure and types.
            It returns a number, an array, or a tree or list of those and of strings. NaN equals
            NaN, and integers, strings, keys and shapes must be equal.
        batch: A list, an array or a tensor; or a dict, named tuple or dataclass of them with one
            length, nested or not, where None may stand for a field. A list is cut by its items and
            an array by its rows. A plain tuple is refused, since it could be rows or fields.
        min_rows: The fewest rows that a rank gets. Pass 1 if your ranks are never empty.
        multiple_of: Each rank gets a multiple of this many rows, so that groups stay whole.
        rtol: The relative tolerance for floats, as in `numpy.isclose`. The default suits float32.
        atol: The absolute tolerance.

    Raises:
        AssertionError: If a rank gives another result, raises, or skips a collective call. It has a
            line for each key that differs, up to 20, with the rows of each rank and both values.
        ValueError: If nothing was tested: the batch is too short to give two ranks unequal numbers
            of rows, or all results are NaN or empty.

    >>> from rlmetrics import nanmean
    >>> check_split(lambda losses, comm: {"loss": nanmean(losses, comm)}, [1, 1, 7])
    >>> def mean_of_means(losses, comm):
    ...     return {"loss": nanmean([nanmean(losses)], comm)}
    >>> check_split(mean_of_means, [1, 1, 7])
    Traceback (most recent call last):
    AssertionError: On 2 ranks with [1, 2] rows, 'loss' is 2.5 on rank 0, but 3.0 in one process.

    With `multiple_of`, code may rely on whole groups, here of two rows:

    >>> def best_of_two(scores, comm):
    ...     return nanmean(list(map(max, scores[::2], scores[1::2])), comm)
    >>> check_split(best_of_two, [1, 5, 2, 0, 3, 9], multiple_of=2)
    """
    check_callable("fn", fn)
    min_rows = whole_number("min_rows", min_rows, minimum=0)
    multiple_of = whole_number("multiple_of", multiple_of, minimum=1)
    tolerance = real_number("rtol", rtol), real_number("atol", atol)
    rows = _count_rows(batch)
    if rows % multiple_of:
        raise ValueError(f"batch has {rows} rows, which is no multiple_of={multiple_of}.")
    (whole,) = _parts(batch, (rows,))
    wanted = _plain_result(_call_plainly(fn, whole, LocalComm()))
    if wanted is None:
        raise TypeError("fn returned None, so there is nothing to compare. Return its results.")
    min_groups = math.ceil(min_rows / multiple_of)
    splits = [
        tuple(groups * multiple_of for groups in split)
        for split in _splits(rows // multiple_of, min_groups)
    ]
    _compare(fn, batch, splits, wanted, tolerance)
    # Two ranks each get their least number of groups, and one of them gets one more.
    enough_rows = (2 * max(min_groups, 1) + 1) * multiple_of
    if rows < enough_rows:
        raise ValueError(
            f"This tested nothing: batch has {rows} rows, too few for an uneven split, and on an "
            f"even one a mean of means is right. Pass at least {enough_rows}."
        )
    if not _has_value(wanted):
        raise ValueError(
            "This tested nothing: all of fn's results are NaN or empty. Pass rows that give some."
        )


def _compare(
    fn: Callable[[Batch, Communicator], object],
    batch: Batch,
    splits: list[Split],
    wanted: Result,
    tolerance: Tolerance,
) -> None:
    """Raise with a line for each key that differs, from the simplest split on which it does."""
    lines: dict[AnyPath, str] = {}
    for split in splits:
        try:
            results = _run_split(fn, batch, split)
        except AssertionError as error:
            raise AssertionError("\n".join([*lines.values(), str(error)])) from error.__cause__
        for rank, result in enumerate(results):
            for path, got, expected, element in _differences(result, wanted, tolerance):
                lines.setdefault(
                    path,
                    f"{_describe(split)}, {_place(path)}{element} is {got} on rank {rank}, "
                    f"but {expected} in one process.",
                )
                if len(lines) > _SCREENFUL:
                    lines.popitem()
                    raise AssertionError("\n".join([*lines.values(), "More keys differ."]))
    if lines:
        raise AssertionError("\n".join(lines.values()))


def _run_split(
    fn: Callable[[Batch, Communicator], object], batch: Batch, split: Split
) -> list[Result]:
    """Return each rank's result, or raise `AssertionError` if a rank has none."""
    parts = _parts(batch, split)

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
    """The number of empty ranks, and then the spread. The split itself breaks ties."""
    return split.count(0), max(split) - min(split), split


def _ways_to_split(rows: int, size: int) -> set[Split]:
    """All splits if they are few; otherwise the even one, the extreme ones and some by chance."""
    if math.comb(rows + size - 1, size - 1) <= _FEW_SPLITS:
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


def _parts(batch: Batch, split: Split) -> list[Batch]:
    bounds = itertools.pairwise([0, *itertools.accumulate(split)])
    try:
        return [_cut(batch, slice(start, stop)) for start, stop in bounds]
    except RecursionError:
        raise ValueError("batch has a row that nests too deep to be copied. Flatten it.") from None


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


class Difference(NamedTuple):
    """A key at which two results differ."""

    path: AnyPath
    got: str
    wanted: str
    element: str = ""  # Such as " at [3]".


def _plain_result(value: Any, path: AnyPath = ()) -> Result:
    """Copy what a user's function returned, so that a later call cannot change it."""
    if value is None:
        return None
    if isinstance(value, str):
        return str.__str__(value)
    check_depth(path)
    if (fields := children(value)) is not None:
        return {key: _plain_result(child, (*path, key)) for key, child in fields}
    if isinstance(value, np.ndarray) and value.dtype.kind in "UO":
        return _plain_result(value.tolist(), path)
    # As one array, a count beside a float would turn into a float.
    if isinstance(value, list | tuple) and not _are_numbers_of_one_type(value):
        items = [_plain_result(item, (*path, index)) for index, item in enumerate(value)]
        return _stacked(items)
    return as_array(_place(path), value).copy()


def _are_numbers_of_one_type(items: Sequence[object]) -> bool:
    types = set(map(type, items))
    return len(types) < 2 and types <= NUMBER_TYPES


def _stacked(items: list[Result]) -> Result:
    """Arrays of one shape and type become one array, which is far quicker to compare."""
    arrays = [item for item in items if isinstance(item, np.ndarray)]
    if len(arrays) == len(items) and len({(array.shape, array.dtype) for array in arrays}) == 1:
        return np.stack(arrays)
    return items


def _has_value(result: Result) -> bool:
    """Whether it has a string, or a number other than NaN."""
    if isinstance(result, dict):
        return _has_value(list(result.values()))
    if isinstance(result, list):
        return any(map(_has_value, result))
    if isinstance(result, np.ndarray):
        return not np.isnan(as_floats(result)).all()
    return bool(result)


def _differences(
    got: Result, wanted: Result, tolerance: Tolerance, path: AnyPath = ()
) -> Iterator[Difference]:
    """Yield a difference for each key that has one, in the order of the keys of `wanted`."""
    if isinstance(got, dict) and isinstance(wanted, dict):
        yield from _in_dicts(got, wanted, tolerance, path)
    elif isinstance(got, np.ndarray) and isinstance(wanted, np.ndarray):
        yield from _in_arrays(got, wanted, tolerance, path)
    elif _has_rows(got) and _has_rows(wanted):
        yield from _in_dicts(_by_row(got), _by_row(wanted), tolerance, path)
    elif type(got) is not type(wanted) or got != wanted:  # Only strings and None can be equal.
        yield Difference(path, _show(got), _show(wanted))


def _has_rows(value: Result) -> TypeGuard[list[Result] | Array]:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _by_row(rows: list[Result] | Array) -> dict[int, Result]:
    if isinstance(rows, list):
        return dict(enumerate(rows))
    return {index: np.asarray(row) for index, row in enumerate(rows)}


def _in_dicts(
    got: dict[Any, Result], wanted: dict[Any, Result], tolerance: Tolerance, path: AnyPath
) -> Iterator[Difference]:
    for key in wanted | got:
        below = (*path, key)
        if key not in got:
            yield Difference(below, "missing", _show(wanted[key]))
        elif key not in wanted:
            yield Difference(below, _show(got[key]), "missing")
        else:
            yield from _differences(got[key], wanted[key], tolerance, below)


def _in_arrays(
    got: Array, wanted: Array, tolerance: Tolerance, path: AnyPath
) -> Iterator[Difference]:
    """Yield the first element that differs, if any does."""
    if got.shape != wanted.shape:
        yield Difference(path, _show(got), _show(wanted))
        return
    for index in np.argwhere(~_agree(got, wanted, tolerance))[:1].tolist():
        element = f" at {index}" if index else ""
        yield Difference(path, repr(got.item(*index)), repr(wanted.item(*index)), element)


def _agree(got: Array, wanted: Array, tolerance: Tolerance) -> Array:
    """Which elements agree. NaN agrees with NaN, and an infinity with itself."""
    if "f" not in (got.dtype.kind, wanted.dtype.kind):
        return np.asarray(got == wanted)
    with np.errstate(all="ignore"):
        return np.isclose(as_floats(got), as_floats(wanted), *tolerance, equal_nan=True)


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
