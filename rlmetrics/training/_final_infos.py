"""Read the last info of each episode that ends, out of what a vector env returns.

An episode here is a number: its place among those that end in one call, from 0.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._base.arrays import Array, Shape, as_array
from rlmetrics._base.checks import describe
from rlmetrics.training._infos import Info, Infos, shape_of
from rlmetrics.trees import Path, check_depth, is_mask, name_of

Scalar = bool | int | float | str
Column = dict[int, Scalar]  # One info key's value, for each episode that has it.

_SCALAR_TYPES = frozenset({bool, int, float, str})
# Stable-Baselines3 adds these two.
_TIME_LIMIT = ("TimeLimit.truncated",)
_TERMINAL_OBSERVATION = ("terminal_observation",)


class FinalInfos(NamedTuple):
    """The numbers, bools and strings in the last info of each episode."""

    columns: dict[Path, Column]
    timed_out: list[int]  # The episodes that Stable-Baselines3 marks as truncated.


def read_final_infos(
    infos: Infos,
    shape: Shape,
    positions: Array,
    ignore: Sequence[re.Pattern[str]],
    same_step: bool,
) -> FinalInfos:
    """Read the episodes that ended at `positions`, which are flat indexes into flags of `shape`."""
    collector = _Collector(ignore)
    if not isinstance(infos, Mapping):
        _read_list(collector, infos, positions, same_step)
    elif same_step:
        _BatchReader(collector, shape, positions).read_same_step(infos)
    else:
        _BatchReader(collector, shape, positions).read(infos, range(len(positions)))
    return collector.finish()


class _Collector:
    """The columns that have been read so far, without the keys to ignore."""

    def __init__(self, ignore: Sequence[re.Pattern[str]]) -> None:
        self._ignore = ignore
        self._columns: dict[Path, Column] = {}

    def entries(self, info: Info, parent: Path) -> Iterator[tuple[Path, Any, Any]]:
        """The path, key and value of each entry of `info` that is worth reading."""
        check_depth(parent)
        for key, value in info.items():
            if type(key) in (str, int):
                path = (*parent, key)
            else:
                path = (*parent, str(key))
            if path == _TERMINAL_OBSERVATION:
                continue
            # The time limit is read even if it is ignored, since it also sets `truncated`.
            if self._ignore and path != _TIME_LIMIT and self._is_ignored(path):
                continue
            yield path, key, value

    def _is_ignored(self, path: Path) -> bool:
        name = name_of(path)
        return any(pattern.fullmatch(name) for pattern in self._ignore)

    def add_column(self, path: Path, column: Column) -> None:
        self._columns.setdefault(path, {}).update(column)

    def add_info(self, info: Info, episodes: Sequence[int], parent: Path = ()) -> None:
        """Give each of `episodes` the values of one env's info."""
        for path, _, value in self.entries(info, parent):
            if type(value) not in _SCALAR_TYPES:
                value = _unwrapped(value)
            if type(value) in _SCALAR_TYPES:
                for episode in episodes:
                    self._columns.setdefault(path, {})[episode] = value
            elif value is not None:
                self.add_info(value, episodes, path)

    def finish(self) -> FinalInfos:
        flags = self._columns.get(_TIME_LIMIT)
        if flags is None:
            return FinalInfos(self._columns, [])
        if self._is_ignored(_TIME_LIMIT):
            del self._columns[_TIME_LIMIT]
        return FinalInfos(self._columns, [episode for episode, flag in flags.items() if flag])


def _read_list(
    collector: _Collector, infos: Sequence[Info] | Array, positions: Array, same_step: bool
) -> None:
    for episode, position in enumerate(positions.tolist()):
        info = infos[position]
        if not isinstance(info, Mapping):
            raise TypeError(f"infos[{position}] must be a dict, got {describe(info)}.")
        if same_step and isinstance(info.get("final_info"), Mapping):
            info = {**_wrapper_statistics(info), **info["final_info"]}
        collector.add_info(info, [episode])


class _BatchReader:
    """Reads infos that are a dict of arrays into a collector."""

    def __init__(self, collector: _Collector, shape: Shape, positions: Array) -> None:
        self._collector = collector
        self._shape = shape
        self._positions = positions
        # For each axis of the flags, where along it each episode ended.
        self._coordinates = np.unravel_index(positions, shape)

    def read_same_step(self, infos: Info) -> None:
        """Read an episode from under "final_info" if it has one, and else from the top."""
        episodes = range(len(self._positions))
        with_final = self._episodes_with("final_info", infos, episodes)
        if with_final and isinstance(infos["final_info"], Mapping):
            self._read_final_arrays(infos, with_final)
        elif with_final:
            with_final = self._read_final_dicts(infos, with_final)
        self.read(infos, sorted(set(episodes).difference(with_final)))

    def _read_final_arrays(self, infos: Info, episodes: Sequence[int]) -> None:
        """Read a "final_info" that is a dict of arrays, as in Gymnasium 1."""
        final = infos["final_info"]
        with_statistics = set(self._episodes_with("episode", final, episodes))
        lacking = [episode for episode in episodes if episode not in with_statistics]
        self.read(_wrapper_statistics(infos), lacking)
        self.read(final, episodes)

    def _read_final_dicts(self, infos: Info, episodes: Sequence[int]) -> list[int]:
        """Read a "final_info" that is an array of dicts, and return the episodes that had one."""
        finals = {}
        for episode in episodes:
            final = self._element(infos["final_info"], episode)
            if isinstance(final, Mapping):
                finals[episode] = final
        lacking = [episode for episode, final in finals.items() if "episode" not in final]
        self.read(_wrapper_statistics(infos), lacking)
        for episode, final in finals.items():
            self._collector.add_info(final, [episode])
        return list(finals)

    def read(self, infos: Info, episodes: Sequence[int], parent: Path = ()) -> None:
        """Read each entry of `infos`, for those of `episodes` that its mask picks."""
        if not episodes:
            return
        for path, key, value in self._collector.entries(infos, parent):
            if is_mask(key, infos):
                continue
            having = self._episodes_with(key, infos, episodes)
            if isinstance(value, Mapping):
                self.read(value, having, path)
            elif having:
                self._read_leaf(path, value, having)

    def _episodes_with(self, key: object, infos: Info, episodes: Sequence[int]) -> Sequence[int]:
        """Those of `episodes` whose own info has `key`."""
        mask_key = f"_{key}"
        if is_mask(mask_key, infos):
            mask = as_array("A mask", infos[mask_key])
            if mask.size == math.prod(self._shape):  # One of another size cannot pick envs.
                flags = mask.take(self._positions).tolist()
                return [episode for episode in episodes if flags[episode]]
        if key in infos:
            return episodes
        return []

    def _read_leaf(self, path: Path, value: object, episodes: Sequence[int]) -> None:
        index, shape_for_one_env = self._index_into(shape_of(value))
        if math.prod(shape_for_one_env) != 1:
            return
        parent = path[:-1]
        key = path[-1]
        if not index and not isinstance(value, list | tuple):  # It describes the whole batch.
            self._collector.add_info({key: value}, episodes, parent)
            return
        numbers = _as_numbers(value)
        if numbers is not None:  # The fast path: one read serves all episodes.
            values = numbers[index].ravel().tolist()
            self._collector.add_column(path, {episode: values[episode] for episode in episodes})
            return
        for episode in episodes:
            self._collector.add_info({key: self._element(value, episode)}, [episode], parent)

    def _index_into(self, shape: Shape) -> tuple[tuple[Array, ...], Shape]:
        """The index that picks the episodes from an array of `shape`, and the axes that remain.

        The array may lack the axis of steps, that of envs, or both.
        """
        index = []
        for coordinates, size in zip(self._coordinates, self._shape):
            if shape and shape[0] == size:
                index.append(coordinates)
                shape = shape[1:]
        return tuple(index), shape

    def _element(self, value: Any, episode: int) -> object:
        """An episode's part of nested lists or arrays, or None if a list has another length."""
        for coordinates, size in zip(self._coordinates, self._shape):
            if isinstance(value, list | tuple):
                if len(value) != size:
                    return None
                value = value[coordinates[episode]]
            elif shape_of(value)[:1] == (size,):
                value = value[coordinates[episode]]
        return value


def _wrapper_statistics(info: Info) -> Info:
    """A vector wrapper's statistics. All else outside "final_info" is the next episode's."""
    return {key: info[key] for key in ("episode", "_episode") if key in info}


def _unwrapped(value: object) -> Scalar | Info | None:
    """`value`, or an array's only element, as a Python scalar or a mapping. Otherwise None."""
    if type(value) is np.ndarray and value.dtype.hasobject and value.size == 1:
        value = value.item()
    if isinstance(value, str):
        return str.__str__(value)  # Its text, where `str` would give the name of an enum.
    if isinstance(value, Mapping):
        return value
    if math.prod(shape_of(value)) != 1:
        return None
    numbers = _as_numbers(value)
    if numbers is None:
        return None
    number: Scalar = numbers.item()
    return number


def _as_numbers(value: object) -> Array | None:
    """A number or an array of numbers as a numpy array, and anything else as None."""
    is_array = hasattr(value, "shape") and getattr(value, "dtype", None) != np.object_
    if not is_array and not isinstance(value, int | float):
        return None
    try:
        return as_array("An info", value)
    except TypeError:  # Dates and the like are an env's own business.
        return None
