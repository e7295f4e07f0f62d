"""Turn the steps of a vector env into episodes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any, Literal

import numpy as np

from rlmetrics._base.arrays import Array, Shape, Values, as_array, as_floats, from_numbers
from rlmetrics._base.checks import as_list, describe, whole_number
from rlmetrics._engine.rules import NUMBER, STRING, Key, Names, compile_pattern
from rlmetrics.reducers.base import Reducer
from rlmetrics.training import _ongoing
from rlmetrics.training._infos import (
    InfoColumns,
    InfoReader,
    Infos,
    NumberReader,
    check_infos,
)
from rlmetrics.training._ongoing import INFO_REDUCERS, LENGTH, POSITION, QUOTA, REWARD, Table
from rlmetrics.trees import Path, Tree, check_depth, children, is_mask, name_of, nest, plain_key

Record = dict[str, Any]

_MODES = ("next_step", "same_step", "disabled")
_GYMNASIUM_MODES = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": "disabled"}

# Stable-Baselines3 adds these two to an info.
_TIME_LIMIT = ("TimeLimit.truncated",)
_TERMINAL_OBSERVATION = ("terminal_observation",)

_BOOL = np.dtype(np.bool_)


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
        self._table = _ongoing.start(self._num_envs, self._limit, self._info_reducers)

    @property
    def finished(self) -> bool:
        """Whether every env has reported its share of `limit`. Without a limit, never.

        >>> episodes = Episodes(2, autoreset="same_step", limit=2)
        >>> list(episodes.step([1, 1], [True, False])), episodes.finished
        ([0], False)
        >>> list(episodes.step([1, 1], [True, True])), episodes.finished
        ([1], True)
        """
        return QUOTA in self._table and not self._table[QUOTA].any()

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
        if mask is None:
            self._table = _ongoing.start(self._num_envs, self._limit, self._info_reducers)
        else:
            _ongoing.restart(self._table, _read_flags("mask", mask, (self._num_envs,)))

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
            envs = _read_envs(envs, self._num_envs, allow_rollout=False)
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
            envs = _read_envs(envs, self._num_envs, allow_rollout=True)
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
        ended = _read_flags("terminated", terminated, shape)
        cut_short = None
        if truncated is not None:
            cut_short = _read_flags("truncated", truncated, shape)
            ended = ended | cut_short
        values = _read_rewards(reward, ended, self._mode == "same_step")
        if infos is not None:
            check_infos(infos, shape, rows_are_envs=envs is None)
        if self._info_reducers:
            values |= self._read_reduced_infos(infos, ended)
        table = self._table.copy()
        if not values.keys() <= table.keys():
            table = _with_new_terms(table, values)
        before = {} if envs is None else _ongoing.take(self._table, envs)
        try:
            result = {}
            with np.errstate(all="ignore"):
                ends = _ongoing.advance(table, values, ended, envs, self._mode == "next_step")
                if ends is not None:
                    ended_envs = ends[POSITION] if envs is None else envs.take(ends[POSITION])
                    flags, columns = self._last_steps(ends, cut_short, infos, shape)
                    result = report(ends, ended_envs, flags, columns)
        except BaseException:  # Such as an info that cannot be read.
            if envs is not None:
                _ongoing.put(self._table, envs, before)
            raise
        self._table = table
        return result

    def _read_reduced_infos(self, infos: Infos | None, ended: Array) -> Table:
        if infos is None:
            raise ValueError("info_reducers needs the infos of every step. Pass them as infos=.")
        columns: Table = {}
        for path, reducer in self._info_reducers.items():
            reader = NumberReader(ended.shape, name_of(path))
            reader.read(infos, np.flatnonzero(~ended), prefer_final=False)
            reader.read(infos, np.flatnonzero(ended), prefer_final=self._mode == "same_step")
            columns |= _ongoing.info_columns(path, reducer, reader.values, reader.given)
        return columns

    def _last_steps(
        self, ends: Table, truncated: Array | None, infos: Infos | None, shape: Shape
    ) -> tuple[Array, InfoColumns | None]:
        """Whether each episode of `ends` was truncated, and the infos for their records."""
        positions = ends[POSITION]
        columns = None
        timed_out = {}
        if infos is not None:
            reader = InfoReader(shape, self._is_wanted)
            reader.read(infos, positions, prefer_final=self._mode == "same_step")
            columns = reader.columns
            timed_out = columns.get(_TIME_LIMIT, {})
            if timed_out and self._is_ignored(_TIME_LIMIT):
                del columns[_TIME_LIMIT]
            for path, reducer in self._info_reducers.items():
                results = _ongoing.info_results(ends, path, reducer)
                columns[path] = dict(zip(positions.tolist(), results.tolist()))
        if truncated is not None:
            return truncated.take(positions), columns
        flags = np.zeros(shape, np.bool_)
        if timed_out:
            flags.put(list(timed_out), list(map(bool, timed_out.values())))
        return flags.take(positions), columns

    def _is_wanted(self, path: Path) -> bool:
        if path == _TIME_LIMIT:  # Even if it is ignored, it sets `truncated`.
            return True
        return path != _TERMINAL_OBSERVATION and not (self._ignore and self._is_ignored(path))

    def _is_ignored(self, path: Path) -> bool:
        name = name_of(path)
        return any(pattern.fullmatch(name) for pattern in self._ignore)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "_table" in state else _migrated(state.copy()))
        # The arrays may be the original's, or read-only as Ray hands them out.
        self._table = {column: array.copy() for column, array in self._table.items()}


def _migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Read the attributes of a pickle of rlmetrics 0.3 or earlier, which had no table."""
    table = {("reward", path): sums for path, sums in state.pop("_sums").items()}
    table[LENGTH] = state.pop("_steps") - state.pop("_starts")
    table[LENGTH][state.pop("_resetting")] = -1
    if (quotas := state.pop("_quotas")) is not None:
        table[QUOTA] = quotas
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
        if not isinstance(name, str) or repr(reducer) not in INFO_REDUCERS:
            raise TypeError(
                f"info_reducers must map names to one of {', '.join(INFO_REDUCERS)}, "
                f"got {name!r}: {reducer!r}."
            )
        by_path[tuple(name.split("/"))] = repr(reducer)
    Names().claim([Key(path, NUMBER) for path in by_path], "in info_reducers")
    return by_path


def _read_envs(envs: object, num_envs: int, *, allow_rollout: bool) -> Array:
    array = as_array("envs", envs)
    if array.size and array.dtype.kind not in "iuO":
        raise TypeError(
            f"envs must hold env indexes as integers, got {describe(envs)}. "
            "For a mask, pass np.flatnonzero(mask)."
        )
    if array.ndim != 1 and not (allow_rollout and array.ndim == 2):
        allowed = "(n,) or (T, n)" if allow_rollout else "(n,)"
        raise ValueError(f"envs must have shape {allowed} for n rows, got {array.shape}.")
    outside = array[(array < 0) | (array >= num_envs)]
    if len(outside):
        raise ValueError(f"envs must be from 0 to num_envs - 1 = {num_envs - 1}, got {outside[0]}.")
    ordered = np.sort(array)
    later = ordered[..., 1:]
    twice = later[later == ordered[..., :-1]]
    if len(twice):
        raise ValueError(f"envs has env {twice[0]} twice in one step. Give each step its own rows.")
    return array.astype(np.intp, copy=False)


def _read_flags(what: str, values: object, shape: Shape) -> Array:
    """Return bools, or 0 and 1, as a bool array of `shape`."""
    if type(values) is np.ndarray and values.dtype is _BOOL and values.shape == shape:
        return values
    # Stable-Baselines3 returns its infos where Gymnasium returns `truncated`.
    if type(values) is list and values and isinstance(values[0], Mapping):
        raise TypeError(f"{what} must hold bools, got a list of dicts. Pass it as infos=.")
    array = _read_rows(what, values, shape)
    flags = array.astype(np.bool_)
    if np.count_nonzero(flags != array):
        raise ValueError(f"{what} must hold bools, or 0 and 1, got {describe(values)}.")
    return flags


def _read_rows(what: str, values: object, shape: Shape) -> Array:
    array = as_array(what, values)
    if array.dtype.hasobject:  # Integers beyond int64.
        array = as_floats(array)
    if array.shape == shape:
        return array
    # With one env, (1, 1) is a rollout of one step and also a step with a last axis.
    if array.shape == (*shape, 1) or (shape == (1, 1) and array.shape == (1,)):
        return array.reshape(shape)
    raise ValueError(
        f"{what} must have shape {shape} or {(*shape, 1)}, with a row for each env or else for "
        f"each index in envs=, got {array.shape}."
    )


def _read_rewards(reward: object, ended: Array, same_step: bool) -> Table:
    if type(reward) is np.ndarray or children(reward) is None:
        return {REWARD: _read_rows("reward", reward, ended.shape)}
    if same_step and isinstance(reward, Mapping):
        masks = [
            _read_rows(f"reward {key!r}", values, ended.shape)
            for key, values in reward.items()
            if is_mask(key, reward)
        ]
        if masks and (ended & ~np.any(masks, axis=0)).any():
            raise ValueError(
                "reward has no terms for an env that has just ended. In same-step mode Gymnasium "
                "puts them under infos['final_info']: take them from there, or use next-step mode."
            )
    return _read_terms(reward, (), ended.shape)


def _read_terms(node: object, path: Path, shape: Shape) -> Table:
    """The terms at or below `path`, with 0 where a mask says that an env did not give one."""
    items = children(node)
    if items is None:
        return {("reward", path): _read_rows(f"reward {name_of(path)!r}", node, shape)}
    check_depth(path)
    branch = dict(items)
    terms: Table = {}
    for key, child in branch.items():
        if child is None or is_mask(key, branch):
            continue
        below = _read_terms(child, (*path, plain_key(path, key)), shape)
        if is_mask(f"_{key}", branch):
            mask = _read_rows(f"reward '_{key}'", branch[f"_{key}"], shape)
            below = {column: np.where(mask, array, 0.0) for column, array in below.items()}
        terms |= below
    return terms


def _with_new_terms(table: Table, values: Table) -> Table:
    """Return a table that also has a column for each term in `values`."""
    old_paths = list(_terms_in(table))
    new_paths = [path for path in _terms_in(values) if path not in old_paths]
    paths = old_paths + new_paths
    if () in paths and len(paths) > 1:
        raise ValueError("reward must be a dict of terms on every step, or on none.")
    names = Names()
    names.claim([Key(("terms", *path), NUMBER) for path in old_paths], "on an earlier step")
    names.claim([Key(("terms", *path), NUMBER) for path in new_paths], "on this step")
    return table | {("reward", path): np.zeros(len(table[LENGTH])) for path in new_paths}


def _terms_in(table: Table) -> dict[Path, Array]:
    return {path: array for (kind, path), array in table.items() if kind == "reward"}


def _returns(ends: Table) -> Array:
    if REWARD in ends:
        return ends[REWARD]
    return sum(_terms_in(ends).values(), np.zeros(len(ends[LENGTH])))


def _records_by_env(
    ends: Table, envs: Array, truncated: Array, infos: InfoColumns | None
) -> dict[int, Record]:
    """A record of Python numbers for each episode of one step."""
    rows = zip(_returns(ends).tolist(), ends[LENGTH].tolist(), truncated.tolist())
    records = [{"return": total, "length": steps, "truncated": flag} for total, steps, flag in rows]
    if infos is not None:
        for at, record in zip(ends[POSITION].tolist(), records):
            record["info"] = nest([(path, info[at]) for path, info in infos.items() if at in info])
    if REWARD not in ends:
        terms = [(path, sums.tolist()) for path, sums in _terms_in(ends).items()]
        for index, record in enumerate(records):
            record["terms"] = nest([(path, sums[index]) for path, sums in terms])
    return dict(zip(envs.tolist(), records))


def _joined_record(ends: Table, envs: Array, truncated: Array, infos: InfoColumns | None) -> Record:
    """One record, with an array in place of each number, and the last of each string."""
    record: Record = {"return": _returns(ends), "length": ends[LENGTH], "truncated": truncated}
    if infos is not None:
        positions = ends[POSITION].tolist()
        names = Names()
        joined = []
        for path, info in infos.items():
            values = [info[position] for position in positions if position in info]
            kinds = {STRING if cls is str else NUMBER for cls in set(map(type, values))}
            keys = [Key(("info", *path), kind) for kind in sorted(kinds, reverse=True)]
            names.claim(keys, "in one episode")
            joined.append((path, values[-1] if STRING in kinds else from_numbers(values)))
        record["info"] = nest(joined)
    if REWARD not in ends:
        record["terms"] = nest(_terms_in(ends).items())
    return record
