"""Check and read what a vector env returns: flags, rewards, infos, and the env of each row.

`shape` is that of the flags: (rows,) for one step, and (steps, rows) for a rollout. A position is
a flat index into them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, Shape, as_array, as_floats
from rlmetrics._base.checks import describe
from rlmetrics.trees import Path, check_depth, children, is_mask, name_of, plain_key

Info = Mapping[Any, Any]
Infos = Info | Sequence[Info] | Array
InfoColumns = dict[Path, dict[int, Any]]  # For each info, its value at each position with one.

_BOOL = np.dtype(np.bool_)
_SCALAR_TYPES = frozenset({bool, int, float, str})
_PLAIN_TYPES = _SCALAR_TYPES | {dict}
_FINAL = "final_info"
_STATISTICS = {"r", "l", "t"}


def read_envs(envs: object, num_envs: int, *, allow_rollout: bool) -> Array:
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


def read_flags(what: str, values: object, shape: Shape) -> Array:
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


def read_rewards(reward: object, ended: Array, same_step: bool) -> dict[Path, Array]:
    """Each term by its path. A reward that is not a dict has the empty path."""
    if type(reward) is np.ndarray or children(reward) is None:
        return {(): _read_rows("reward", reward, ended.shape)}
    # Terms from the top of Gymnasium's infos would lack each episode's last step.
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


def _read_terms(node: object, path: Path, shape: Shape) -> dict[Path, Array]:
    """The terms at or below `path`, with 0 where a mask says that an env did not give one."""
    items = children(node)
    if items is None:
        return {path: _read_rows(f"reward {name_of(path)!r}", node, shape)}
    check_depth(path)
    branch = dict(items)
    terms: dict[Path, Array] = {}
    for key, child in branch.items():
        if child is None or is_mask(key, branch):
            continue
        below = _read_terms(child, (*path, plain_key(path, key)), shape)
        if is_mask(f"_{key}", branch):
            mask = _read_rows(f"reward '_{key}'", branch[f"_{key}"], shape)
            below = {term: np.where(mask, array, 0.0) for term, array in below.items()}
        terms |= below
    return terms


def check_infos(infos: object, shape: Shape, rows_are_envs: bool) -> None:
    """Raise unless `infos` can belong to flags of that `shape`."""
    if _is_mapping(infos):
        if len(shape) > 1:
            _check_rollout(infos, shape, ())
    # With one env, flags of shape (1, 1) may be one step with a last axis.
    elif len(shape) > 1 and shape != (1, 1):
        raise TypeError(f"infos of a rollout must be a dict of arrays, got {describe(infos)}.")
    elif not isinstance(infos, (list, np.ndarray, Sequence)) or isinstance(infos, str):
        raise TypeError(
            f"infos must be a dict of arrays or a list of dicts, got {describe(infos)}."
        )
    elif len(infos) != shape[0]:
        raise ValueError(f"infos must have one dict for each of {shape[0]} envs, got {len(infos)}.")
    if rows_are_envs and _has_other_env_ids(infos, shape):
        raise ValueError(
            "infos has an env_id that does not count up from 0. If the rows are other envs on each "
            "step, build Episodes for all envs, and pass envs=infos['env_id']. If row i is always "
            "env i, pass envs=range(num_envs)."
        )


def _is_mapping(value: object) -> bool:
    """This runs on every step, and `isinstance` with an abstract class is slow."""
    return type(value) is dict or (type(value) is not list and isinstance(value, Mapping))


def _check_rollout(infos: Any, shape: Shape, parent: Path) -> None:
    """Refuse an array that was not stacked over the steps, such as the last step's alone."""
    check_depth(parent)
    for key, value in infos.items():
        path = (*parent, key)
        own_shape = _shape_of(value)
        if isinstance(value, Mapping):
            _check_rollout(value, shape, path)
        elif own_shape and own_shape[0] not in (1, shape[0]):
            raise ValueError(
                f"infos[{name_of(path)!r}] must have the rollout's axes {shape}, got {own_shape}. "
                "Stack it over the steps, or leave it out."
            )


def _has_other_env_ids(infos: Any, shape: Shape) -> bool:
    """Whether an integer `env_id` says that some row i is not env i."""
    try:
        if not _is_mapping(infos) and "env_id" in infos[0]:
            infos = {"env_id": [info["env_id"] for info in infos]}
        if not _is_mapping(infos) or "env_id" not in infos:
            return False
        ids = as_array("env_id", infos["env_id"]).reshape(shape)
    except (KeyError, TypeError, ValueError):  # It is something else, such as the env's name.
        return False
    differing = np.flatnonzero(ids != np.arange(shape[-1]))
    return ids.dtype.kind in "iu" and len(_unmasked(differing, infos, "env_id", shape)) > 0


def _unmasked(positions: Array, infos: Info, key: object, shape: Shape) -> Array:
    """Those of `positions` whose env gave `key`, as far as a mask `_key` tells."""
    if is_mask(f"_{key}", infos):
        mask = as_array("A mask", infos[f"_{key}"])
        if mask.size == math.prod(shape):  # One of another size cannot pick envs.
            return positions[mask.take(positions)]
    return positions


def read_number(name: str, infos: Infos, ended: Array, same_step: bool) -> tuple[Array, Array]:
    """The info `name` at every position, and whether the env gave it there."""

    def is_on_the_way(path: Path) -> bool:
        """Whether it is the info, above it or below it."""
        return all(a == b for a, b in zip(name_of(path).split("/"), name.split("/")))

    reader = InfoReader(ended.shape, is_on_the_way)
    reader.read(infos, np.flatnonzero(~ended), prefer_final=False)
    reader.read(infos, np.flatnonzero(ended), prefer_final=same_step)
    values = np.zeros(ended.shape)
    given = np.zeros(ended.shape, np.bool_)
    for path, at, value in reader.found:
        if name_of(path) == name and (type(at) is not int or isinstance(value, int | float)):
            values.flat[at] = value
            given.flat[at] = True
        elif value is not None:
            raise TypeError(
                f"info_reducers names {name!r}, which must be one number for each env, but "
                f"infos[{name_of(path)!r}] has {describe(value)}."
            )
    return values, given


class InfoReader:
    """Walks the infos of one call. It reads an array of numbers once for all positions."""

    def __init__(self, shape: Shape, is_wanted: Callable[[Path], bool]) -> None:
        self._shape = shape
        self._is_wanted = is_wanted  # It is asked about branches too.
        # Each is a path with one position and any value, or with arrays of positions and numbers.
        self.found: list[tuple[Path, Any, Any]] = []

    def columns(self) -> InfoColumns:
        """The numbers, bools and strings. An image or another object is the env's own business."""
        columns: InfoColumns = defaultdict(dict)
        for path, at, value in self.found:
            if type(at) is not int:
                columns[path].update(zip(at.tolist(), value.tolist()))
            elif type(value) in _SCALAR_TYPES:
                columns[path][at] = value
        return columns

    def read(self, infos: Any, positions: Array, prefer_final: bool) -> None:
        """Add to `found`. With `prefer_final`, an env that has a "final_info" is read there."""
        if not _is_mapping(infos):
            self._read_list(infos, positions, prefer_final)
            return
        if prefer_final and _FINAL in infos:
            final = infos[_FINAL]
            ended = _unmasked(positions, infos, _FINAL, self._shape)
            if not _is_mapping(final):  # Before Gymnasium 1, it has a dict or None for each env.
                ended = ended[[_is_mapping(self._element(final, at)) for at in ended]]
            self._read_batch(_statistics_in(infos), ended, ())
            self._read_batch(final, ended, ())  # What is found later wins.
            if len(ended) == len(positions):  # The usual case, which is spared the search.
                return
            positions = np.setdiff1d(positions, ended, assume_unique=True)
        self._read_batch(infos, positions, ())

    def _read_list(self, infos: Any, positions: Array, prefer_final: bool) -> None:
        for position in positions.tolist():
            info = infos[position]
            if not _is_mapping(info):
                raise TypeError(f"infos[{position}] must be a dict, got {describe(info)}.")
            if prefer_final and _FINAL in info and _is_mapping(info[_FINAL]):
                info = _statistics_in(info) | dict(info[_FINAL])
            self._read_own(info, position, ())

    def _read_batch(self, value: Any, positions: Array, path: Path) -> None:
        """Read what all envs gave: a dict of arrays with their masks, or a value in it."""
        if not len(positions):
            return
        if _is_mapping(value):
            check_depth(path)
            for key in value.keys():  # noqa: SIM118 (a TensorDict iterates over its batch)
                if not is_mask(key, value) and self._is_wanted(below := _path_to(key, path)):
                    given = _unmasked(positions, value, key, self._shape)
                    self._read_batch(value[key], given, below)
        elif not self._has_one_for_each(_shape_of(value)):
            self.found.append((path, positions.item(0), value))
        elif (numbers := _as_numbers(value)) is not None:
            repeats = math.prod(self._shape) // numbers.size
            self.found.append((path, positions, numbers.take(positions // repeats)))
        else:
            for position in positions.tolist():
                self._read_own(self._element(value, position), position, path)

    def _has_one_for_each(self, shape: Shape) -> bool:
        """Whether an array has one element for each position, for each step, or for all."""
        size = math.prod(shape)
        for axes in (self._shape, self._shape[:1]):
            if shape[: len(axes)] == axes and size == math.prod(axes):
                return True
        return size == 1

    def _element(self, value: Any, position: int) -> Any:
        """One env's part of nested lists or an array of objects, as far as their lengths fit."""
        for index, size in zip(np.unravel_index(position, self._shape), self._shape):
            shape = (len(value),) if isinstance(value, list | tuple) else _shape_of(value)
            if shape[:1] == (size,):
                value = value[index]
        return value

    def _read_own(self, value: Any, position: int, path: Path) -> None:
        """Read one env's info, or a value in it."""
        plain = value if type(value) in _PLAIN_TYPES else _unwrapped(value)
        if type(plain) in _SCALAR_TYPES or not _is_mapping(plain):
            self.found.append((path, position, plain))
            return
        check_depth(path)
        for key, child in plain.items():
            if self._is_wanted(below := _path_to(key, path)):
                self._read_own(child, position, below)


def _path_to(key: Any, parent: Path) -> Path:
    return (*parent, key if type(key) in (str, int) else str(key))


def _statistics_in(info: Info) -> dict[Any, Any]:
    """What a vector `RecordEpisodeStatistics` has added, under whichever `stats_key`.

    It lies outside "final_info", where all else is the next episode's.
    """
    return {
        key_or_mask: info[key_or_mask]
        for key, value in info.items()
        if _is_mapping(value) and set(value.keys()) >= ({"r"} if key == "episode" else _STATISTICS)
        for key_or_mask in (key, f"_{key}")
        if key_or_mask in info
    }


def _unwrapped(value: Any) -> Any:
    """A scalar or an array's only element as Python has it. Anything else stays as it is."""
    if type(value) is np.ndarray and value.dtype.hasobject and value.size == 1:
        value = value.item()
    if isinstance(value, str):
        return str.__str__(value)  # Its text, where `str` would give the name of an enum.
    numbers = _as_numbers(value) if math.prod(_shape_of(value)) == 1 else None
    return value if numbers is None else numbers.item()


def _as_numbers(value: object) -> Array | None:
    """A number or an array of numbers as a numpy array, and anything else as None."""
    is_array = hasattr(value, "shape") and getattr(value, "dtype", None) != np.object_
    if not is_array and not isinstance(value, int | float):
        return None
    try:
        return as_array("An info", value)
    except TypeError:  # Such as dates.
        return None


def _shape_of(value: object) -> Shape:
    """The shape of any framework's array, and () for anything else, even a list."""
    shape = getattr(value, "shape", ())
    return tuple(shape) if isinstance(shape, tuple) else ()
