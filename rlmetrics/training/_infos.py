"""Read the final infos of episodes out of what a vector env returns.

`shape` is that of the flags: (rows,) for one step, and (steps, rows) for a rollout.
"""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, as_array
from rlmetrics._base.checks import describe
from rlmetrics.trees import Path, check_depth, name_of

Shape = tuple[int, ...]
Info = Mapping[Any, Any]

_TIME_LIMIT = ("TimeLimit.truncated",)


def check_infos(infos: Any, shape: Shape, path: Path = ()) -> None:
    if type(infos) is list and (len(infos),) == shape:
        return
    if type(infos) is dict or isinstance(infos, Mapping):
        for key, value in infos.items() if len(shape) > 1 else ():
            if isinstance(value, Mapping):
                check_depth(path)
                check_infos(value, shape, (*path, key))
            elif _shape_of(value)[:1] not in ((), (1,), shape[:1]):
                raise ValueError(
                    f"infos[{name_of((*path, key))!r}] must have the rollout's axes {shape}, got "
                    f"{_shape_of(value)}. Stack it over the steps, or leave it out."
                )
    elif len(shape) > 1 and shape != (1, 1):
        raise TypeError(f"infos of a rollout must be a dict of arrays, got {describe(infos)}.")
    elif not isinstance(infos, Sequence | np.ndarray) or isinstance(infos, str):
        raise TypeError(
            f"infos must be a dict of arrays or a list of dicts, got {describe(infos)}."
        )
    elif len(infos) != shape[0]:
        raise ValueError(f"infos must have one dict for each of {shape[0]} envs, got {len(infos)}.")


def is_mask(key: Any, siblings: Info) -> bool:
    """Gymnasium puts a mask `_key` beside each `key`, to say which envs gave it."""
    return (
        isinstance(key, str)
        and key[:1] == "_"
        and getattr(siblings.get(key), "dtype", None) == np.bool_
        and (key[1:] in siblings or any(str(other) == key[1:] for other in siblings))
    )


def has_other_env_ids(infos: Any, shape: Shape) -> bool:
    """Whether an integer `env_id` says that some row i is not env i."""
    batched = type(infos) is dict or isinstance(infos, Mapping)
    first = infos if batched else infos[0]
    if not (type(first) is dict or isinstance(first, Mapping)) or "env_id" not in first:
        return False
    with contextlib.suppress(KeyError, TypeError, ValueError):  # Such as the name of the env.
        ids = as_array("", infos["env_id"] if batched else [info["env_id"] for info in infos])
        other = ids.reshape(shape) != np.arange(shape[-1])
        if batched and is_mask("_env_id", infos):
            other &= infos["_env_id"]
        return ids.dtype.kind in "iu" and bool(other.any())
    return False


class FinalInfos:
    """The numbers, bools and strings in the last info of each episode, less those to `ignore`.

    Episode i ended at the flat index `places[i]`. `values` maps each path to `{i: value}`, and
    `timed_out` is the same for Stable-Baselines3's flag, ignored or not.
    """

    def __init__(
        self,
        infos: Any,
        places: Array,
        shape: Shape,
        ignore: Sequence[re.Pattern[str]],
        same_step: bool,
    ) -> None:
        self._places, self._shape, self._ignore = places, shape, ignore
        self.values: dict[Path, dict[int, Any]] = {}
        if isinstance(infos, Mapping):
            self._axes = np.divmod(places, shape[1]) if len(shape) > 1 else (places,)
            self._read_arrays(infos, same_step)
        else:
            self._read_dicts(infos, same_step)
        self.timed_out = self.values.get(_TIME_LIMIT, {})
        if self.timed_out and self._ignored(_TIME_LIMIT):
            del self.values[_TIME_LIMIT]

    def _read_dicts(self, infos: Any, same_step: bool) -> None:
        for episode, place in enumerate(self._places.tolist()):
            if not isinstance(info := infos[place], Mapping):
                raise TypeError(f"infos[{place}] must be a dict, got {describe(info)}.")
            if same_step and isinstance(final := info.get("final_info"), Mapping):
                info = {**_statistics(info), **final}
            self._take(info, [episode], ())

    def _read_arrays(self, infos: Info, same_step: bool) -> None:
        episodes: Sequence[int] = range(len(self._places))
        if same_step and (inside := self._given("final_info", infos, episodes)):
            if isinstance(final := infos["final_info"], Mapping):
                own = set(self._given("episode", final, inside))
                self._unbatch(_statistics(infos), [i for i in inside if i not in own], ())
                self._unbatch(final, inside, ())
            else:  # An array of dicts.
                finals = {i: self._pick(final, i) for i in inside}
                inside = [i for i in inside if isinstance(finals[i], Mapping)]
                lacking = [i for i in inside if "episode" not in finals[i]]
                self._unbatch(_statistics(infos), lacking, ())
                for episode in inside:
                    self._take(finals[episode], [episode], ())
            episodes = sorted(set(episodes).difference(inside))
        self._unbatch(infos, episodes, ())

    def _given(self, key: Any, infos: Info, episodes: Sequence[int]) -> Sequence[int]:
        """Those of `episodes` whose info has `key`."""
        mask = f"_{key}"
        if mask in infos and is_mask(mask, infos) and infos[mask].size == math.prod(self._shape):
            flags = np.asarray(infos[mask]).take(self._places).tolist()
            return [episode for episode in episodes if flags[episode]]
        return episodes if key in infos else []

    def _unbatch(self, infos: Info, episodes: Sequence[int], parent: Path) -> None:
        """Take from a dict of arrays, reading each array of numbers once."""
        for path, key, value in self._entries(infos, parent) if episodes else ():
            if is_mask(key, infos) or not (given := self._given(key, infos, episodes)):
                continue
            if isinstance(value, Mapping):
                self._unbatch(value, given, path)
                continue
            index, rest = list[Array](), _shape_of(value)
            for positions, size in zip(self._axes, self._shape):
                if rest[:1] == (size,):
                    index, rest = [*index, positions], rest[1:]
            if math.prod(rest) != 1:
                continue
            if index and (array := _numbers(value)) is not None:
                column = array[tuple(index)].ravel().tolist()
                self.values.setdefault(path, {}).update({i: column[i] for i in given})
            elif index or isinstance(value, list | tuple):
                for episode in given:
                    self._take({key: self._pick(value, episode)}, [episode], parent)
            else:  # It describes the whole batch.
                self._take({key: value}, given, parent)

    def _pick(self, value: Any, episode: int) -> Any:
        for positions, size in zip(self._axes, self._shape):
            if isinstance(value, list | tuple):
                value = value[positions[episode]] if len(value) == size else None
            elif _shape_of(value)[:1] == (size,):
                value = value[positions[episode]]
        return value

    def _take(self, info: Info, episodes: Iterable[int], parent: Path) -> None:
        """Take from the info of one env. An array of one element is a number."""
        for path, _, value in self._entries(info, parent):
            if type(value) is np.ndarray and value.dtype.hasobject and value.size == 1:
                value = value.item()
            if type(value) not in (float, int, bool, str):
                if isinstance(value, Mapping):
                    self._take(value, episodes, path)
                    continue
                if isinstance(value, str):
                    value = str.__str__(value)
                elif math.prod(_shape_of(value)) == 1 and (array := _numbers(value)) is not None:
                    value = array.item()
                else:
                    continue
            for episode in episodes:
                self.values.setdefault(path, {})[episode] = value

    def _entries(self, info: Info, parent: Path) -> Iterator[tuple[Path, Any, Any]]:
        check_depth(parent)
        for key, value in info.items():
            path = (*parent, key if type(key) in (str, int) else str(key))
            ignored = self._ignore and path != _TIME_LIMIT and self._ignored(path)
            if not ignored and path != ("terminal_observation",):
                yield path, key, value

    def _ignored(self, path: Path) -> bool:
        return any(pattern.fullmatch(name_of(path)) for pattern in self._ignore)


def _statistics(info: Info) -> Info:
    """A vector wrapper's statistics. All else outside "final_info" is the next episode's."""
    return {key: info[key] for key in ("episode", "_episode") if key in info}


def _shape_of(value: Any) -> Shape:
    shape = getattr(value, "shape", ())
    return tuple(shape) if isinstance(shape, tuple) else ()


def _numbers(value: Any) -> Array | None:
    """A number or an array of numbers as an array. Dates and the like are an env's own business."""
    if isinstance(value, int | float) or (
        hasattr(value, "shape") and getattr(value, "dtype", None) != np.object_
    ):
        with contextlib.suppress(TypeError):
            return as_array("", value)
    return None
