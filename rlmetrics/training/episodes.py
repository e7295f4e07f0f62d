"""Turn the steps of a vector env into episodes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any, Literal

import numpy as np

from rlmetrics._base.arrays import Array, Shape, Values, as_array, from_numbers
from rlmetrics._base.checks import as_list, describe, whole_number
from rlmetrics._engine.rules import NUMBER, STRING, Key, Names, compile_pattern
from rlmetrics.intervals import split_evenly
from rlmetrics.reducers.base import Reducer
from rlmetrics.training import _inputs
from rlmetrics.training._inputs import InfoColumns, InfoReader, Infos, read_flags
from rlmetrics.trees import Path, Tree, name_of, nest

Record = dict[str, Any]

Column = tuple[str, Path]  # The kind of a total, and which reward term or info it is of.
Table = dict[Column, Array]  # Its rows are envs, the rows of a call, or episodes that have ended.

_REWARD: Column = ("reward", ())  # A reward that is not a dict. Without it, there are terms.
_LENGTH: Column = ("length", ())  # It is -1 for an env whose next step is only a reset.
_QUOTA: Column = ("quota", ())  # How many more episodes an env reports, if there is a limit.
_POSITION: Column = ("position", ())  # Where an episode ended, as a flat index into the flags.

# A reduced info has a column of the kind "count", and one whose kind is its reducer's repr, by
# which reducers are compared everywhere. Any kind but an extreme starts at 0, and adds up.
_INFO_REDUCERS = ("Sum()", "Mean()", "Min()", "Max()")
_EXTREMES = {"Min()": np.minimum, "Max()": np.maximum}
_STARTS = {"Min()": np.inf, "Max()": -np.inf}

_MODES = ("next_step", "same_step", "disabled")
_GYMNASIUM_MODES = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": "disabled"}

# Stable-Baselines3 adds these two to an info.
_TIME_LIMIT = ("TimeLimit.truncated",)
_TERMINAL_OBSERVATION = ("terminal_observation",)

_ONE = np.array(1)  # numpy takes a 0-d array twice as fast as a Python number.


class Episodes:
    """Sums rewards and counts steps for each env, and reports the episodes that end.

    It sums the rewards that it is given. Behind a wrapper that scales or clips them, the true
    return is `info/episode/r`, from a `RecordEpisodeStatistics` inside that wrapper. It takes any
    framework's arrays, and waits for those on a device. A call that raises changes nothing.

    Args:
        num_envs: How many envs there are.
        autoreset: When an env starts its next episode, by name or as Gymnasium's `AutoresetMode`.
            With "next_step", Gymnasium's default, the step after an end is only a reset, and
            belongs to no episode. With "same_step", as in Stable-Baselines3, that step starts an
            episode, and the last info is read from `final_info` where there is one. With
            "disabled" it starts one too, so reset an env that has ended before you step it again.
        limit: For an evaluation, how many episodes to report in all. Each env gets an even share
            as its quota, so that short episodes do not crowd out long ones. None means no limit.
        ignore: Patterns, as in the rules of a `Metrics`, for the info keys to leave out.
        info_reducers: From an info's name to `Sum()`, `Min()`, `Max()` or `Mean()`. The record's
            `info/<name>` is then a float, taken over those of the episode's steps that gave it. If
            none did, a sum is 0 and the rest are NaN. Every call must then pass `infos`.

    >>> episodes = Episodes(2, autoreset="same_step")
    >>> episodes.step([1.0, 0.5], terminated=[False, True])
    {1: {'return': 0.5, 'length': 1, 'truncated': False}}
    >>> episodes.step([1.0, 0.5], terminated=[True, False])
    {0: {'return': 2.0, 'length': 2, 'truncated': False}}

    A cost that is summed over the episode:

    >>> from rlmetrics import Sum
    >>> episodes = Episodes(1, autoreset="same_step", info_reducers={"cost": Sum()})
    >>> episodes.step([1.0], [False], infos=[{"cost": 2}])
    {}
    >>> episodes.step([1.0], [True], infos=[{"cost": 3}])[0]["info"]
    {'cost': 5.0}
    """

    def __init__(
        self,
        num_envs: int,
        *,
        autoreset: Literal["next_step", "same_step", "disabled"] | Enum,
        limit: int | None = None,
        ignore: Iterable[str] = (),
        info_reducers: Mapping[str, Reducer] | None = None,
    ) -> None:
        self._num_envs = whole_number("num_envs", num_envs, minimum=1)
        self._mode = _read_mode(autoreset)
        self._limit = None if limit is None else whole_number("limit", limit, minimum=0)
        self._info_reducers = {} if info_reducers is None else _read_reducers(info_reducers)
        self._ignore = _read_patterns(ignore)
        for path in self._info_reducers:  # Its result stands in for its last value.
            self._ignore.append(re.compile(re.escape(name_of(path))))
        self._table: Table = {}
        self.reset()

    @property
    def finished(self) -> bool:
        """Whether every env has reported its share of `limit`. Without a limit, never.

        >>> episodes = Episodes(2, autoreset="same_step", limit=2)
        >>> list(episodes.step([1, 1], [True, False])), episodes.finished
        ([0], False)
        >>> list(episodes.step([1, 1], [True, True])), episodes.finished
        ([1], True)
        """
        return _QUOTA in self._table and not self._table[_QUOTA].any()

    def reset(self, mask: Values | None = None) -> None:
        """Drop unfinished episodes. Call it when you reset envs whose episodes have not ended.

        Args:
            mask: Bools of shape (num_envs,), for the envs that were reset. None starts over
                altogether, and so also restores the quotas of `limit`.

        >>> episodes = Episodes(2, autoreset="same_step")
        >>> episodes.step([1, 1], [False, False])
        {}
        >>> episodes.reset([True, False])
        >>> episodes.collect([1, 1], [True, True])["length"].tolist()
        [1, 2]
        """
        if mask is not None:
            _restart(self._table, read_flags("mask", mask, (self._num_envs,)))
            return
        table: Table = {_LENGTH: np.zeros(self._num_envs, np.int64)}
        if self._limit is not None:
            table[_QUOTA] = np.array(split_evenly(self._limit, self._num_envs))
        for path, reducer in self._info_reducers.items():
            table[reducer, path] = np.full(self._num_envs, _STARTS.get(reducer, 0.0))
            table["count", path] = np.zeros(self._num_envs)
        self._table = table

    def step(
        self,
        reward: Values | Tree,
        terminated: Values,
        truncated: Values | None = None,
        infos: Infos | None = None,
        *,
        envs: Values | None = None,
    ) -> dict[int, Record]:
        """Take one step of the envs, and return a record for each episode that ends.

        There are n rows: one for each env, or else for each index in `envs`.

        Args:
            reward: Rewards of shape (n,) or (n, 1), or a nested dict of such terms, which may come
                straight from Gymnasium's infos, with their `_key` masks. NaN makes a return NaN.
            terminated: Bools, or 0 and 1, of shape (n,) or (n, 1). For Stable-Baselines3, `dones`.
            truncated: The same, for episodes that were cut short. Without it, they are read from
                `TimeLimit.truncated` in `infos`.
            infos: A list of n dicts, or a dict of arrays whose first axis is n. There, a `_key`
                mask of any framework's bools says which envs gave `key`, and an entry without that
                axis describes the whole batch, and goes to each episode.
            envs: The env index of each row, of shape (n,). Other envs' episodes stay as they are.
                Without it, an integer `env_id` in `infos` that does not count up from 0 is refused.

        Returns:
            `{env index: record}`. A record is a dict for `Metrics.add` or a sink, with these keys:

            - `return`, `length`, `truncated`: the sum of the rewards, the steps and the last flag.
            - `terms`, if `reward` is a dict: the sum of each term. `return` is their total.
            - `info`, with `infos`: the last step's numbers, bools and strings, nested as given. An
              array of one element is a number. Other objects, even dataclasses, are left out.

        >>> episodes = Episodes(2, autoreset="same_step")
        >>> reward = {"goal": [0, 5], "fuel": [-1, -2]}
        >>> ended = episodes.step(reward, [False, True], infos=[{}, {"won": True}])
        >>> ended[1]["return"], ended[1]["terms"], ended[1]["info"]
        (3.0, {'goal': 5.0, 'fuel': -2.0}, {'won': True})
        """
        shape: Shape = (self._num_envs,)
        if envs is not None:
            envs = _inputs.read_envs(envs, self._num_envs, allow_rollout=False)
            shape = envs.shape
        return self._advance(reward, terminated, truncated, infos, envs, shape, _records_by_env)

    def collect(
        self,
        reward: Values | Tree,
        terminated: Values,
        truncated: Values | None = None,
        infos: Infos | None = None,
        *,
        envs: Values | None = None,
    ) -> Record:
        """Take one step or a whole rollout, and return one record for all episodes that end.

        With many envs it is far faster than `step`, and the two can be mixed. For one step, the
        arguments are those of `step`. These are their shapes for a rollout of T steps with n rows.

        Args:
            reward: Rewards of shape (T, n) or (T, n, 1), or a nested dict of such terms.
            terminated: Bools, or 0 and 1, of shape (T, n) or (T, n, 1).
            truncated: The same, for episodes that were cut short.
            infos: A dict of arrays whose first axes are (T, n). An entry of shape (T,) describes
                the whole batch.
            envs: The env index of each row, of shape (n,) or (T, n).

        Returns:
            `{}` if no episode ends. Otherwise a record like those of `step`, with an array in place
            of each number, in order of ending and then of env. An array in `info` is shorter where
            some episodes lack that key, and a string is the last one. Adding the record to a
            `Metrics`, with no weight, gives what adding each record of `step` would.

        >>> episodes = Episodes(2, autoreset="same_step")
        >>> rewards = [[1, 5], [1, 5], [1, 5]]  # 3 steps of 2 envs.
        >>> episodes.collect(rewards, [[0, 1], [0, 0], [1, 1]])["return"].tolist()
        [5.0, 3.0, 10.0]
        """
        shape: Shape = (self._num_envs,)
        if envs is not None:
            envs = _inputs.read_envs(envs, self._num_envs, allow_rollout=True)
            shape = envs.shape
        terminated = as_array("terminated", terminated)
        # Flags of shape (T, n) for envs of shape (n,) are a rollout, with those envs on each step.
        if terminated.shape[1:2] == shape:
            shape = terminated.shape[:2]
            if envs is not None:
                envs = np.broadcast_to(envs, shape)
        return self._advance(reward, terminated, truncated, infos, envs, shape, _joined_record)

    def _advance(
        self,
        reward: object,
        terminated: object,
        truncated: object,
        infos: Infos | None,
        envs: Array | None,
        shape: Shape,
        report: Callable[[Table, Array, Array, InfoColumns | None], dict[Any, Any]],
    ) -> dict[Any, Any]:
        """Take the steps, and return what `report` makes of the episodes that end."""
        ended = read_flags("terminated", terminated, shape)
        cut_short = None
        if truncated is not None:
            cut_short = read_flags("truncated", truncated, shape)
            ended = ended | cut_short
        if infos is not None:
            _inputs.check_infos(infos, shape, rows_are_envs=envs is None)
        values = self._summands(reward, infos, ended)
        # A step of all envs replaces the arrays of this copy. One of `envs` writes into them.
        table = self._table.copy()
        if not values.keys() <= table.keys():
            _add_terms(table, values)
        before = {} if envs is None else _take(self._table, envs)
        try:
            result = {}
            with np.errstate(all="ignore"):
                ends = _play(table, values, ended, envs, self._mode == "next_step")
                if ends is not None:
                    ended_envs = ends[_POSITION] if envs is None else envs.take(ends[_POSITION])
                    flags, columns = self._last_steps(ends, cut_short, infos, shape)
                    result = report(ends, ended_envs, flags, columns)
        except BaseException:  # Such as an info that cannot be read.
            if envs is not None:
                _put(self._table, envs, before)
            raise
        self._table = table
        return result

    def _summands(self, reward: object, infos: Infos | None, ended: Array) -> Table:
        """What the steps bring to each column of the table."""
        same_step = self._mode == "same_step"
        terms = _inputs.read_rewards(reward, ended, same_step)
        values = {("reward", path): array for path, array in terms.items()}
        for path, reducer in self._info_reducers.items():
            if infos is None:
                raise ValueError("info_reducers needs infos on every step. Pass them as infos=.")
            numbers, given = _inputs.read_number(name_of(path), infos, ended, same_step)
            values[reducer, path] = np.where(given, numbers, _STARTS.get(reducer, 0.0))
            values["count", path] = given
        return values

    def _last_steps(
        self, ends: Table, truncated: Array | None, infos: Infos | None, shape: Shape
    ) -> tuple[Array, InfoColumns | None]:
        """Whether each episode of `ends` was truncated, and the infos for their records."""
        positions = ends[_POSITION]
        columns = None
        timed_out = {}
        if infos is not None:
            # A time-out sets `truncated` even if it is not wanted in the record.
            reader = InfoReader(shape, lambda path: path == _TIME_LIMIT or self._is_wanted(path))
            reader.read(infos, positions, prefer_final=self._mode == "same_step")
            columns = reader.columns()
            timed_out = columns.get(_TIME_LIMIT, {})
            if not self._is_wanted(_TIME_LIMIT):
                columns.pop(_TIME_LIMIT, None)
            for path, reducer in self._info_reducers.items():
                results = _results(reducer, ends[reducer, path], ends["count", path])
                columns[path] = dict(zip(positions.tolist(), results.tolist()))
        if truncated is None:
            truncated = np.zeros(shape, np.bool_)
            truncated.put([position for position, flag in timed_out.items() if flag], True)
        return truncated.take(positions), columns

    def _is_wanted(self, path: Path) -> bool:
        if self._ignore and any(pattern.fullmatch(name_of(path)) for pattern in self._ignore):
            return False
        return path != _TERMINAL_OBSERVATION

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "_table" in state else _migrated(state.copy()))
        # The arrays may be the original's, or read-only as Ray hands them out.
        self._table = {column: array.copy() for column, array in self._table.items()}


def _migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Read the attributes of a pickle of rlmetrics 0.3 or earlier, which had no table."""
    table = {("reward", path): sums for path, sums in state.pop("_sums").items()}
    table[_LENGTH] = state.pop("_steps") - state.pop("_starts")
    table[_LENGTH][state.pop("_resetting")] = -1
    if (quotas := state.pop("_quotas")) is not None:
        table[_QUOTA] = quotas
    return state | {"_table": table, "_info_reducers": {}}


def _read_mode(autoreset: object) -> str:
    name = getattr(autoreset, "value", autoreset)
    message = f"autoreset must be one of {_MODES} or an AutoresetMode, got {describe(autoreset)}."
    if not isinstance(name, str):
        raise TypeError(message)
    mode = _GYMNASIUM_MODES.get(name, name)
    if mode not in _MODES:
        raise ValueError(message)
    return mode


def _read_patterns(ignore: Iterable[str]) -> list[re.Pattern[str]]:
    patterns = [ignore] if isinstance(ignore, str) else as_list("ignore", ignore)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"ignore must hold strings, got {describe(ignore)}.")
    return [compile_pattern(pattern) for pattern in patterns]


def _read_reducers(info_reducers: object) -> dict[Path, str]:
    """The repr of each info's reducer. A record nests a name at its slashes."""
    if not isinstance(info_reducers, Mapping):
        raise TypeError(f"info_reducers must be a dict, got {describe(info_reducers)}.")
    by_path: dict[Path, str] = {}
    for name, reducer in info_reducers.items():
        if not isinstance(name, str) or repr(reducer) not in _INFO_REDUCERS:
            raise TypeError(
                f"info_reducers must map names to one of {', '.join(_INFO_REDUCERS)}, "
                f"got {name!r}: {reducer!r}."
            )
        by_path[tuple(name.split("/"))] = repr(reducer)
    Names().claim([Key(path, NUMBER) for path in by_path], "in info_reducers")
    return by_path


def _add_terms(table: Table, values: Table) -> None:
    """Give `table` a column for each new term, unless its name clashes with another."""
    paths = _terms_in(table | values)
    if () in paths and len(paths) > 1:
        raise ValueError("reward must be a dict of terms on every step, or on none.")
    Names().claim([Key(("terms", *path), NUMBER) for path in paths], "on some step")
    for column in values:
        table.setdefault(column, np.zeros(len(table[_LENGTH])))


def _play(
    table: Table, values: Table, ended: Array, envs: Array | None, next_step: bool
) -> Table | None:
    """Take a step or a rollout in `table`, and return the episodes to report, if there are any.

    The arrays of `values`, `ended` and `envs` all have the shape (rows,) or (steps, rows). With
    `next_step`, the step after an episode's end is only a reset. A step of `envs` touches only
    their rows, so that it costs no more among many others.
    """
    if ended.ndim > 1:
        return _roll_out(table, values, ended, envs, next_step)
    if envs is None:
        return _step(table, values, ended, next_step)
    order = envs.argsort()  # Episodes are reported in the order of their envs.
    part = _take(table, envs[order])
    ends = _step(part, _take(values, order), ended[order], next_step)
    _put(table, envs[order], part)
    if ends is not None:
        ends[_POSITION] = order[ends[_POSITION]]  # From rows of `part` to rows of the call.
    return ends


def _roll_out(
    table: Table, values: Table, ended: Array, envs: Array | None, next_step: bool
) -> Table | None:
    found = []
    for time, flags in enumerate(ended):
        values_now = {column: array[time] for column, array in values.items()}
        envs_now = None if envs is None else envs[time]
        ends = _play(table, values_now, flags, envs_now, next_step)
        if ends is not None:
            ends[_POSITION] += time * len(flags)
            found.append(ends)
    if not found:
        return None
    return {column: np.concatenate([ends[column] for ends in found]) for column in found[0]}


def _step(table: Table, values: Table, ended: Array, next_step: bool) -> Table | None:
    """Take one step of every row. Each column gets a new array, and the old ones stay whole."""
    for column, totals in table.items():
        if column in values:
            table[column] = _EXTREMES.get(column[0], np.add)(totals, values[column])
        elif column == _LENGTH:
            table[column] = totals + _ONE
        else:
            table[column] = totals.copy()
    lengths = table[_LENGTH]
    done = ended.nonzero()[0]
    if next_step and len(resetting := (lengths < _ONE).nonzero()[0]):
        # A step that is only a reset counts for nothing and ends nothing, whatever it says.
        _restart(table, resetting)
        if np.count_nonzero(ended[resetting]):
            done = done[lengths[done] > 0]
    return _finish(table, done, next_step) if len(done) else None


def _finish(table: Table, done: Array, next_step: bool) -> Table | None:
    """End the episodes of the rows `done`, and return those that are within their quotas."""
    reported = done
    if _QUOTA in table:
        reported = done[table[_QUOTA][done] > 0]
        table[_QUOTA][reported] -= 1
    ends = _take(table, reported)
    ends[_POSITION] = reported
    _restart(table, done)
    if next_step:
        table[_LENGTH][done] = -1
    return ends if len(reported) else None


def _take(table: Table, rows: Array) -> Table:
    """A copy of some rows."""
    return {column: totals[rows] for column, totals in table.items()}


def _put(table: Table, rows: Array, part: Table) -> None:
    """Write back what `_take` gave."""
    for column, totals in part.items():
        table[column][rows] = totals


def _restart(table: Table, rows: Array) -> None:
    """Start the episodes of `rows` afresh."""
    for column, totals in table.items():
        if column != _QUOTA:
            totals[rows] = _STARTS.get(column[0], 0)


def _results(reducer: str, totals: Array, counts: Array) -> Array:
    """An info's result for each episode. If no step gave it, a sum is 0 and the rest are NaN."""
    if reducer == "Sum()":
        return totals
    return np.where(counts, totals / counts if reducer == "Mean()" else totals, np.nan)


def _terms_in(table: Table) -> dict[Path, Array]:
    return {path: array for (kind, path), array in table.items() if kind == "reward"}


def _returns(ends: Table) -> Array:
    if _REWARD in ends:
        return ends[_REWARD]
    return sum(_terms_in(ends).values(), np.zeros(len(ends[_LENGTH])))


def _records_by_env(
    ends: Table, envs: Array, truncated: Array, infos: InfoColumns | None
) -> dict[int, Record]:
    """A record of Python numbers for each episode of one step."""
    rows = zip(_returns(ends).tolist(), ends[_LENGTH].tolist(), truncated.tolist())
    records = [{"return": total, "length": steps, "truncated": flag} for total, steps, flag in rows]
    if infos is not None:
        for at, record in zip(ends[_POSITION].tolist(), records):
            record["info"] = nest([(path, info[at]) for path, info in infos.items() if at in info])
    if _REWARD not in ends:
        terms = [(path, sums.tolist()) for path, sums in _terms_in(ends).items()]
        for index, record in enumerate(records):
            record["terms"] = nest([(path, sums[index]) for path, sums in terms])
    return dict(zip(envs.tolist(), records))


def _joined_record(ends: Table, envs: Array, truncated: Array, infos: InfoColumns | None) -> Record:
    """One record, with an array in place of each number, and the last of each string."""
    record: Record = {"return": _returns(ends), "length": ends[_LENGTH], "truncated": truncated}
    if infos is not None:
        positions = ends[_POSITION].tolist()
        names = Names()
        joined = []
        for path, info in infos.items():
            values = [info[position] for position in positions if position in info]
            kinds = {STRING if cls is str else NUMBER for cls in set(map(type, values))}
            keys = [Key(("info", *path), kind) for kind in sorted(kinds)]
            names.claim(keys, "in some episode")  # It raises if the episodes cannot be joined.
            joined.append((path, values[-1] if STRING in kinds else from_numbers(values)))
        record["info"] = nest(joined)
    if _REWARD not in ends:
        record["terms"] = nest(_terms_in(ends).items())
    return record
