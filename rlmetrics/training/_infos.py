"""Check and read the infos of a vector env: a dict of arrays, or a list with a dict for each env.

`shape` is that of the flags: (rows,) for one step, and (steps, rows) for a rollout. A position is
a flat index into them.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, Shape, as_array
from rlmetrics._base.checks import describe
from rlmetrics.trees import Path, check_depth, is_mask, name_of

Info = Mapping[Any, Any]
Infos = Info | Sequence[Info] | Array
Scalar = bool | int | float | str
InfoColumns = dict[Path, dict[int, Scalar]]  # For each info, its value at each position with one.

_SCALAR_TYPES = frozenset({bool, int, float, str})
_PLAIN_TYPES = _SCALAR_TYPES | {dict}
_FINAL = "final_info"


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
        if not _is_mapping(infos):
            infos = {"env_id": [info["env_id"] for info in infos]} if "env_id" in infos[0] else {}
        if "env_id" not in infos:
            return False
        ids = as_array("env_id", infos["env_id"]).reshape(shape)
    except (KeyError, TypeError, ValueError):  # It is something else, such as the env's name.
        return False
    differing = np.flatnonzero(ids != np.arange(shape[-1]))
    return ids.dtype.kind in "iu" and len(_having("env_id", infos, differing, shape)) > 0


def _having(key: object, infos: Info, positions: Array, shape: Shape) -> Array:
    """Those of `positions` whose env gave `key`, as far as a mask `_key` tells."""
    if is_mask(f"_{key}", infos):
        mask = as_array("A mask", infos[f"_{key}"])
        if mask.size == math.prod(shape):  # One of another size cannot pick envs.
            return positions[mask.take(positions)]
    return positions if key in infos else positions[:0]


class InfoReader:
    """Finds numbers, bools and strings in the infos of one call. An array is read once for all."""

    def __init__(self, shape: Shape, is_wanted: Callable[[Path], bool]) -> None:
        self._shape = shape
        self._is_wanted = is_wanted  # It is asked about branches too.
        self.columns: InfoColumns = defaultdict(dict)

    def read(self, infos: Infos, positions: Array, prefer_final: bool) -> None:
        """Add to `columns`. With `prefer_final`, an env that has a "final_info" is read there."""
        if not isinstance(infos, Mapping):
            self._read_list(infos, positions, prefer_final)
        elif prefer_final and _FINAL in infos:
            self._read_final(infos, positions)
        else:
            self._read_batch(infos, positions, ())

    def _read_list(self, infos: Any, positions: Array, prefer_final: bool) -> None:
        for position in positions.tolist():
            info = infos[position]
            if not _is_mapping(info):
                raise TypeError(f"infos[{position}] must be a dict, got {describe(info)}.")
            if prefer_final and _FINAL in info and _is_mapping(info[_FINAL]):
                info = {key: info[key] for key in _statistics_in(info)} | dict(info[_FINAL])
            self._read_own(info, position, ())

    def _read_final(self, infos: Info, positions: Array) -> None:
        final = infos[_FINAL]
        ended = _having(_FINAL, infos, positions, self._shape)
        if isinstance(final, Mapping):  # A dict of arrays, as in Gymnasium 1.
            self._read_statistics(infos, final, ended)
            self._read_batch(final, ended, ())
        else:  # An array with a dict or None for each env.
            ended = ended[[isinstance(self._element(final, at), Mapping) for at in ended]]
            for position in ended.tolist():
                info = self._element(final, position)
                self._read_statistics(infos, info, np.array([position]))
                self._read_own(info, position, ())
        self._read_batch(infos, _without(positions, ended), ())

    def _read_statistics(self, infos: Info, final: Info, positions: Array) -> None:
        """Read a vector wrapper's statistics, where `final` has none of the env's own."""
        for key in _statistics_in(infos):
            lacking = _without(positions, _having(key, final, positions, self._shape))
            self._read_entry(infos, key, lacking, ())

    def _read_batch(self, infos: Info, positions: Array, parent: Path) -> None:
        """Read a dict of arrays, with their masks."""
        if not len(positions):
            return
        check_depth(parent)
        for key in infos.keys():  # noqa: SIM118 (a TensorDict iterates over its batch)
            if not is_mask(key, infos):
                self._read_entry(infos, key, positions, parent)

    def _read_entry(self, infos: Info, key: object, positions: Array, parent: Path) -> None:
        path = _path_to(key, parent)
        if not self._is_wanted(path):
            return
        positions = _having(key, infos, positions, self._shape)
        value = infos[key]
        if _is_mapping(value):
            self._read_batch(value, positions, path)
        elif len(positions):
            self._read_array(value, positions, path)

    def _read_array(self, value: object, positions: Array, path: Path) -> None:
        # An array without the axis of envs, or without that of steps too, holds for all along it.
        rest = _shape_of(value)
        repeats = math.prod(self._shape)
        for size in self._shape:
            if rest[:1] != (size,):
                break
            rest = rest[1:]
            repeats //= size
        if math.prod(rest) != 1:
            self._leave_out(path, value)
        elif (numbers := _as_numbers(value)) is not None:
            self._keep_many(path, positions, numbers.take(positions // repeats))
        else:
            for position in positions.tolist():
                self._read_own(self._element(value, position), position, path)

    def _element(self, value: Any, position: int) -> Any:
        """One env's part of nested lists or arrays, as far as their lengths fit."""
        for index, size in zip(np.unravel_index(position, self._shape), self._shape):
            shape = (len(value),) if isinstance(value, list | tuple) else _shape_of(value)
            if shape[:1] == (size,):
                value = value[index]
        return value

    def _read_own(self, value: Any, position: int, path: Path) -> None:
        """Read one env's info, or a value in it."""
        plain: Any = value if type(value) in _PLAIN_TYPES else _unwrapped(value)
        if plain is None:
            self._leave_out(path, value)
        elif type(plain) in _SCALAR_TYPES:
            self._keep(path, position, plain)
        else:
            check_depth(path)
            for key, child in plain.items():
                below = _path_to(key, path)
                if self._is_wanted(below):
                    self._read_own(child, position, below)

    def _keep(self, path: Path, position: int, value: Scalar) -> None:
        self.columns[path][position] = value

    def _keep_many(self, path: Path, positions: Array, values: Array) -> None:
        self.columns[path].update(zip(positions.tolist(), values.tolist()))

    def _leave_out(self, path: Path, value: object) -> None:
        """An image or another object is the env's own business."""


class NumberReader(InfoReader):
    """Reads the info `name` into `values`, and says in `given` which envs gave it."""

    def __init__(self, shape: Shape, name: str) -> None:
        super().__init__(shape, self._is_on_the_way)
        self._name = name
        self.values = np.zeros(shape)
        self.given = np.zeros(shape, np.bool_)

    def _is_on_the_way(self, path: Path) -> bool:
        """Whether it is the info, above it or below it."""
        return all(map(operator.eq, name_of(path).split("/"), self._name.split("/")))

    def _keep(self, path: Path, position: int | Array, value: Scalar | Array) -> None:
        if isinstance(value, str) or name_of(path) != self._name:
            self._leave_out(path, value)
        self.values.flat[position] = value
        self.given.flat[position] = True

    def _keep_many(self, path: Path, positions: Array, values: Array) -> None:
        self._keep(path, positions, values)

    def _leave_out(self, path: Path, value: object) -> None:
        if value is not None:
            raise TypeError(
                f"info_reducers names {self._name!r}, which must be one number for each env, but "
                f"infos[{name_of(path)!r}] has {describe(value)}."
            )


def _path_to(key: Any, parent: Path) -> Path:
    return (*parent, key if type(key) in (str, int) else str(key))


def _without(positions: Array, some: Array) -> Array:
    if len(some) == len(positions):  # The usual case, which is spared the search.
        return positions[:0]
    return np.setdiff1d(positions, some, assume_unique=True)


def _statistics_in(info: Info) -> list[Any]:
    """The keys of a vector `RecordEpisodeStatistics`, under whichever `stats_key`.

    They lie outside "final_info", where all else is the next episode's.
    """
    return [
        key
        for key, value in info.items()
        if key == "episode" or (_is_mapping(value) and {"r", "l", "t"} <= set(value.keys()))
    ]


def _unwrapped(value: object) -> Scalar | Info | None:
    """`value`, or an array's only element, as a Python scalar or a mapping. Otherwise None."""
    if type(value) is np.ndarray and value.dtype.hasobject and value.size == 1:
        value = value.item()
    if isinstance(value, Mapping):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # Its text, where `str` would give the name of an enum.
    numbers = _as_numbers(value) if math.prod(_shape_of(value)) == 1 else None
    return None if numbers is None else numbers.item()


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
