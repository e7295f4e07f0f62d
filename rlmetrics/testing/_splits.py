"""Check that a user's own metrics code gives one result, however its batch is split."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rlmetrics._base.checks import check_callable, real_number, whole_number
from rlmetrics.comm.protocol import Communicator, LocalComm
from rlmetrics.comm.threads import PeerLeftError
from rlmetrics.intervals import split_evenly
from rlmetrics.testing._differences import Result, Tolerance, differences, plain_result
from rlmetrics.testing._parts import count_rows, cut
from rlmetrics.testing._plain_calls import call_plainly
from rlmetrics.testing.ranks import run_ranks

Batch = TypeVar("Batch")
Split = tuple[int, ...]  # How many rows each rank gets.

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
    rows = count_rows(batch)
    if rows < 2 * min_rows:
        raise ValueError(
            f"batch has {rows} rows, too few for two ranks with min_rows={min_rows}. "
            f"Pass at least {2 * min_rows}."
        )
    wanted = plain_result(call_plainly(fn, cut(batch, slice(0, rows)), LocalComm()))
    if wanted is None:
        raise TypeError("fn returned None, so there is nothing to compare. Return its results.")
    for split in splits(rows, min_rows):
        for rank, got in enumerate(_run_split(fn, batch, split)):
            first = next(differences(got, wanted, tolerance), None)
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
    parts = [cut(batch, slice(start, stop)) for start, stop in itertools.pairwise(bounds)]

    def run(comm: Communicator) -> Result:
        try:
            return plain_result(fn(parts[comm.rank], comm))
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


def splits(rows: int, min_rows: int) -> Iterator[Split]:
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
