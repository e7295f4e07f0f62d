"""The arithmetic of episodes: each env's running totals, and the episodes that a step ends."""

import numpy as np

from rlmetrics._base.arrays import Array
from rlmetrics.intervals import split_evenly
from rlmetrics.trees import Path

Column = tuple[str, Path]  # The kind of a total, and which reward term or info it is of.
Table = dict[Column, Array]  # Its rows are envs, the rows of a call, or episodes that have ended.

REWARD: Column = ("reward", ())  # A reward that is not a dict of terms.
LENGTH: Column = ("length", ())  # It is -1 for an env whose next step is only a reset.
QUOTA: Column = ("quota", ())  # How many more episodes an env reports, if there is a limit.
POSITION: Column = ("position", ())  # Where an episode ended, as a flat index into the flags.

# An info has two columns. The kind of one is "count", and that of the other is its reducer's repr.
INFO_REDUCERS = ("Sum()", "Mean()", "Min()", "Max()")
_EXTREMES = {"Min()": np.minimum, "Max()": np.maximum}  # Any other kind adds up,
_STARTS = {"Min()": np.inf, "Max()": -np.inf}  # and starts at 0.

_ONE = np.array(1)  # numpy takes a 0-d array twice as fast as a Python number.


def start(num_envs: int, limit: int | None, info_reducers: dict[Path, str]) -> Table:
    """The table before any step."""
    table = {LENGTH: np.zeros(num_envs, np.int64)}
    if limit is not None:
        table[QUOTA] = np.array(split_evenly(limit, num_envs))
    for path, reducer in info_reducers.items():
        table |= info_columns(path, reducer, np.zeros(num_envs), np.zeros(num_envs, np.int64))
    return table


def info_columns(path: Path, reducer: str, values: Array, given: Array) -> Table:
    """The columns of an info, which change nothing where it was not `given`."""
    neutral = _STARTS.get(reducer, 0.0)
    return {(reducer, path): np.where(given, values, neutral), ("count", path): given}


def info_results(ends: Table, path: Path, reducer: str) -> Array:
    """An info's result for each episode. If no step gave it, a sum is 0 and the rest are NaN."""
    totals = ends[reducer, path]
    counts = ends["count", path]
    if reducer == "Sum()":
        return totals
    return np.where(counts, totals / counts if reducer == "Mean()" else totals, np.nan)


def take(table: Table, rows: Array) -> Table:
    """A copy of some rows."""
    return {column: totals[rows] for column, totals in table.items()}


def put(table: Table, rows: Array, part: Table) -> None:
    """Write back what `take` gave."""
    for column, totals in part.items():
        table[column][rows] = totals


def restart(table: Table, rows: Array) -> None:
    """Start the episodes of `rows` afresh."""
    for column, totals in table.items():
        if column != QUOTA:
            totals[rows] = _STARTS.get(column[0], 0)


def advance(
    table: Table, values: Table, ended: Array, envs: Array | None, next_step: bool
) -> Table | None:
    """Take a step or a rollout in `table`, and return the episodes to report, if there are any.

    The arrays of `values`, `ended` and `envs` all have the shape (rows,) or (steps, rows). With
    `next_step`, the step after an episode's end is only a reset.

    Without `envs`, it replaces the table's arrays. With them, it writes into their rows alone, so
    that a step costs no more than its own envs.
    """
    if ended.ndim > 1:
        return _roll_out(table, values, ended, envs, next_step)
    if envs is None:
        return _step(table, values, ended, next_step)
    order = envs.argsort()  # Episodes are reported in the order of their envs.
    part = take(table, envs[order])
    ends = _step(part, take(values, order), ended[order], next_step)
    put(table, envs[order], part)
    if ends is not None:
        ends[POSITION] = order[ends[POSITION]]
    return ends


def _roll_out(
    table: Table, values: Table, ended: Array, envs: Array | None, next_step: bool
) -> Table | None:
    found = []
    for time, flags in enumerate(ended):
        values_now = {column: array[time] for column, array in values.items()}
        envs_now = None if envs is None else envs[time]
        ends = advance(table, values_now, flags, envs_now, next_step)
        if ends is not None:
            ends[POSITION] += time * len(flags)
            found.append(ends)
    if not found:
        return None
    return {column: np.concatenate([ends[column] for ends in found]) for column in found[0]}


def _step(table: Table, values: Table, ended: Array, next_step: bool) -> Table | None:
    """Take one step of every row. Each column gets a new array, and the old ones stay whole."""
    for column, totals in table.items():
        if column in values:
            table[column] = _EXTREMES.get(column[0], np.add)(totals, values[column])
        elif column == LENGTH:
            table[column] = totals + _ONE
        else:
            table[column] = totals.copy()
    lengths = table[LENGTH]
    done = ended.nonzero()[0]
    if next_step and len(resetting := (lengths < _ONE).nonzero()[0]):
        # A step that is only a reset counts for nothing and ends nothing, whatever it says.
        restart(table, resetting)
        if np.count_nonzero(ended[resetting]):
            done = done[lengths[done] > 0]
    return _finish(table, done, next_step) if len(done) else None


def _finish(table: Table, done: Array, next_step: bool) -> Table | None:
    """End the episodes of the rows `done`, and return those that are within their quotas."""
    reported = done
    if QUOTA in table:
        reported = done[table[QUOTA][done] > 0]
        table[QUOTA][reported] -= 1
    ends = take(table, reported)
    ends[POSITION] = reported
    restart(table, done)
    if next_step:
        table[LENGTH][done] = -1
    return ends if len(reported) else None
