"""Check the infos of a vector env, which are a dict of arrays or a list with a dict for each env.

`shape` is that of the flags: (rows,) for one step, and (steps, rows) for a rollout. The checks run
on every step, so they look at the exact type first: `isinstance(infos, Mapping)` is far slower.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, Shape, as_array
from rlmetrics._base.checks import describe
from rlmetrics.trees import Path, check_depth, is_mask, name_of

Info = Mapping[Any, Any]
Infos = Info | Sequence[Info] | Array


def check_infos(infos: object, shape: Shape) -> None:
    """Raise unless `infos` can belong to flags of that `shape`."""
    if type(infos) is list and (len(infos),) == shape:
        return
    if type(infos) is not dict and not isinstance(infos, Mapping):
        _check_list(infos, shape)
    elif len(shape) > 1:
        _check_rollout(infos, shape, ())


def _check_list(infos: object, shape: Shape) -> None:
    # With one env, flags of shape (1, 1) may be one step with a last axis.
    if len(shape) > 1 and shape != (1, 1):
        raise TypeError(f"infos of a rollout must be a dict of arrays, got {describe(infos)}.")
    if not isinstance(infos, Sequence | np.ndarray) or isinstance(infos, str):
        raise TypeError(
            f"infos must be a dict of arrays or a list of dicts, got {describe(infos)}."
        )
    if len(infos) != shape[0]:
        raise ValueError(f"infos must have one dict for each of {shape[0]} envs, got {len(infos)}.")


def _check_rollout(infos: Info, shape: Shape, parent: Path) -> None:
    """Refuse an array that was not stacked over the steps, such as the last step's alone."""
    for key, value in infos.items():
        path = (*parent, key)
        own_shape = shape_of(value)
        if isinstance(value, Mapping):
            check_depth(parent)
            _check_rollout(value, shape, path)
        elif own_shape and own_shape[0] not in (1, shape[0]):
            raise ValueError(
                f"infos[{name_of(path)!r}] must have the rollout's axes {shape}, got {own_shape}. "
                "Stack it over the steps, or leave it out."
            )


def has_other_env_ids(infos: Infos, shape: Shape) -> bool:
    """Whether an integer `env_id` says that some row i is not env i."""
    try:
        # This is `isinstance(infos, Mapping)`, with a shortcut for the two usual types.
        if type(infos) is dict or (type(infos) is not list and isinstance(infos, Mapping)):
            return "env_id" in infos and _are_other_envs(infos["env_id"], shape, _id_mask(infos))
        first = infos[0]
        if (type(first) is dict or isinstance(first, Mapping)) and "env_id" in first:
            return _are_other_envs([info["env_id"] for info in infos], shape)
    except (KeyError, TypeError, ValueError):  # It is something else, such as the env's name.
        pass
    return False


def _id_mask(infos: Info) -> Array | None:
    if is_mask("_env_id", infos):
        return as_array("A mask", infos["_env_id"])
    return None


def _are_other_envs(env_ids: object, shape: Shape, mask: Array | None = None) -> bool:
    ids = as_array("env_id", env_ids)
    differs = ids.reshape(shape) != np.arange(shape[-1])
    if mask is not None:
        differs &= mask
    return ids.dtype.kind in "iu" and bool(differs.any())


def shape_of(value: object) -> Shape:
    """The shape of any framework's array, and () for anything else, even a list."""
    shape = getattr(value, "shape", ())
    if isinstance(shape, tuple):
        return tuple(shape)
    return ()
