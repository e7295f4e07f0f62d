"""Check the arrays that `Episodes` is given, and bring them to the shape of the step or rollout."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, as_array, as_floats
from rlmetrics._base.checks import describe
from rlmetrics.training._infos import Shape, is_mask
from rlmetrics.trees import Path, check_depth, children, leaves, name_of

PLAIN: Path = ()  # The path of a reward that is not a dict of terms.

_BOOL = np.dtype(np.bool_)


def read_envs(envs: Any, num_envs: int, *, rollout: bool) -> Array:
    array = as_array("envs", envs)
    if array.size and array.dtype.kind not in "iuO":
        hint = " For a mask, pass np.flatnonzero(mask)." if array.dtype.kind == "b" else ""
        raise TypeError(f"envs must hold env indexes as integers, got {describe(envs)}.{hint}")
    if array.ndim != 1 and not (rollout and array.ndim == 2):
        allowed = "(n,) or (T, n)" if rollout else "(n,)"
        raise ValueError(f"envs must have shape {allowed} for n rows, got {array.shape}.")
    if len(wrong := array[(array < 0) | (array >= num_envs)]):
        raise ValueError(f"envs must be from 0 to num_envs - 1 = {num_envs - 1}, got {wrong[0]}.")
    ordered = np.sort(array)
    if len(twice := ordered[..., 1:][ordered[..., 1:] == ordered[..., :-1]]):
        raise ValueError(f"envs has env {twice[0]} twice in one step. Give each step its own rows.")
    return array.astype(np.intp, copy=False)


def _read_rows(what: str, values: Any, shape: Shape) -> Array:
    array = as_array(what, values)
    if array.shape == shape:
        return array
    # With one env, (1, 1) is a rollout of one step and also a step with a last axis.
    if array.shape == (*shape, 1) or (shape == (1, 1) and array.shape == (1,)):
        return array.reshape(shape)
    raise ValueError(
        f"{what} must have shape {shape} or {(*shape, 1)}, with a row for each env or else for "
        f"each index in envs=, got {array.shape}."
    )


def read_flags(what: str, values: Any, shape: Shape) -> Array:
    if type(values) is np.ndarray and values.dtype is _BOOL and values.shape == shape:
        return values
    array = _read_rows(what, values, shape)
    flags = array.astype(np.bool_, copy=False)
    if flags is not array and np.count_nonzero(flags != array):
        raise ValueError(f"{what} must hold bools, or 0 and 1, got {describe(values)}.")
    return flags


def read_rewards(reward: Any, ended: Array, same_step: bool) -> dict[Path, Array]:
    """Each term's rewards, with 0 in place of NaN."""
    if type(reward) is np.ndarray or children(reward) is None:
        return {PLAIN: _read_term("reward", reward, ended.shape)}
    if same_step and isinstance(reward, Mapping):
        keys = [key for key in reward if is_mask(key, reward)]
        masks = [_read_rows(f"reward {key!r}", reward[key], ended.shape) for key in keys]
        if masks and (ended & ~np.any(masks, axis=0)).any():
            raise ValueError(
                "reward has no terms for an env that has just ended. In same-step mode Gymnasium "
                "puts them under infos['final_info']: take them from there, or use next-step mode."
            )
    return {
        path: _read_term(f"reward {name_of(path)!r}", values, ended.shape)
        for path, values in leaves(_without_masks(reward, ()))
        if values is not None
    }


def _read_term(what: str, values: Any, shape: Shape) -> Array:
    array = _read_rows(what, values, shape)
    if array.dtype.kind == "O":
        return as_floats(array)
    missing = np.isnan(array)
    return np.where(missing, 0.0, array) if np.count_nonzero(missing) else array


def _without_masks(terms: Any, path: Path) -> Any:
    """Terms that are taken straight from Gymnasium's infos come with masks, which are no terms."""
    if not isinstance(terms, Mapping):
        return terms
    check_depth(path)
    return {k: _without_masks(v, (*path, k)) for k, v in terms.items() if not is_mask(k, terms)}


def check_paths(root: str, paths: Collection[Path]) -> None:
    """Refuse leaves at `paths` that cannot all be in one record, under `root`."""
    named: dict[str, Path] = {}
    for path in paths:
        for part in (path[:depth] for depth in range(1, len(path) + 1)):
            name = name_of((root, *part))
            if named.setdefault(name, part) != part:
                raise ValueError(f"Two paths have the name {name!r}. Give one of them another key.")
            if part != path and part in paths:
                raise ValueError(
                    f"{name!r} is a number or a string in one place but a dict in another. "
                    "Give one of them another key."
                )
