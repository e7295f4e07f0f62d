"""Check the arrays that `Episodes` is given, and bring them to the shape of the step or rollout."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rlmetrics._base.arrays import Array, Shape, as_array, as_floats
from rlmetrics._base.checks import describe
from rlmetrics.training._info_masks import without_masks
from rlmetrics.training._infos import Info
from rlmetrics.trees import Path, children, is_mask, leaves, name_of

WHOLE_REWARD: Path = ()  # The path of a reward that is not a dict of terms.

_BOOL = np.dtype(np.bool_)


@dataclass(slots=True)
class Steps:
    """The checked arguments of one call. All arrays have one shape: (rows,) or (steps, rows)."""

    rewards: dict[Path, Array]  # For each term, with 0 in place of NaN.
    ended: Array  # Terminated or truncated.
    truncated: Array | None
    envs: Array | None  # The env of each row. None means that row i is env i.


def read_steps(
    reward: object,
    terminated: object,
    truncated: object,
    envs: Array | None,
    shape: Shape,
    same_step: bool,
) -> Steps:
    """Check rewards and flags against `shape`. `envs` is checked already."""
    ended = read_flags("terminated", terminated, shape)
    truncated_flags = None
    if truncated is not None:
        # Stable-Baselines3 returns its infos where Gymnasium returns `truncated`.
        if type(truncated) is list and truncated and isinstance(truncated[0], Mapping):
            raise TypeError("truncated must hold bools, got a list of dicts. Pass it as infos=.")
        truncated_flags = read_flags("truncated", truncated, shape)
        ended = ended | truncated_flags
    if type(reward) is np.ndarray or children(reward) is None:
        rewards = {WHOLE_REWARD: _read_term("reward", reward, shape)}
    else:
        rewards = _read_terms(reward, ended, same_step)
    return Steps(rewards, ended, truncated_flags, envs)


def read_envs(envs: object, num_envs: int, *, allow_rollout: bool) -> Array:
    """Check the env index of each row."""
    array = as_array("envs", envs)
    if array.size and array.dtype.kind not in "iuO":
        message = f"envs must hold env indexes as integers, got {describe(envs)}."
        if array.dtype.kind == "b":
            message += " For a mask, pass np.flatnonzero(mask)."
        raise TypeError(message)
    if allow_rollout and array.ndim not in (1, 2):
        raise ValueError(f"envs must have shape (n,) or (T, n) for n rows, got {array.shape}.")
    if not allow_rollout and array.ndim != 1:
        raise ValueError(f"envs must have shape (n,) for n rows, got {array.shape}.")
    _check_env_indexes(array, num_envs)
    return array.astype(np.intp, copy=False)


def _check_env_indexes(envs: Array, num_envs: int) -> None:
    outside = envs[(envs < 0) | (envs >= num_envs)]
    if len(outside):
        raise ValueError(f"envs must be from 0 to num_envs - 1 = {num_envs - 1}, got {outside[0]}.")
    ordered = np.sort(envs)
    earlier = ordered[..., :-1]
    later = ordered[..., 1:]
    twice = later[later == earlier]
    if len(twice):
        raise ValueError(f"envs has env {twice[0]} twice in one step. Give each step its own rows.")


def read_flags(what: str, values: object, shape: Shape) -> Array:
    """Return bools, or 0 and 1, as a bool array of `shape`."""
    if type(values) is np.ndarray and values.dtype is _BOOL and values.shape == shape:
        return values
    array = _read_rows(what, values, shape)
    if array.dtype is _BOOL:
        return array
    flags = array.astype(np.bool_)
    if np.count_nonzero(flags != array):
        raise ValueError(f"{what} must hold bools, or 0 and 1, got {describe(values)}.")
    return flags


def _read_rows(what: str, values: object, shape: Shape) -> Array:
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


def _read_terms(terms: object, ended: Array, same_step: bool) -> dict[Path, Array]:
    """Terms that are taken straight from Gymnasium's infos come with masks, which are no terms."""
    if same_step and isinstance(terms, Mapping):
        _check_last_step_has_terms(terms, ended)
    return {
        path: _read_term(f"reward {name_of(path)!r}", values, ended.shape)
        for path, values in leaves(without_masks(terms))
        if values is not None
    }


def _check_last_step_has_terms(terms: Info, ended: Array) -> None:
    masks = [
        _read_rows(f"reward {key!r}", values, ended.shape)
        for key, values in terms.items()
        if is_mask(key, terms)
    ]
    if not masks:
        return
    has_terms = np.any(masks, axis=0)
    if (ended & ~has_terms).any():
        raise ValueError(
            "reward has no terms for an env that has just ended. In same-step mode Gymnasium "
            "puts them under infos['final_info']: take them from there, or use next-step mode."
        )


def _read_term(what: str, values: object, shape: Shape) -> Array:
    array = _read_rows(what, values, shape)
    if array.dtype.hasobject:  # Integers beyond int64.
        return as_floats(array)
    missing = np.isnan(array)
    if np.count_nonzero(missing):
        return np.where(missing, 0.0, array)
    return array
