"""Read one env's final info out of what a vector env returns."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, snapshot
from rlmetrics._base.checks import describe
from rlmetrics.trees import Path, check_depth, name_of


def check_infos(infos: Any, num_envs: int) -> None:
    if isinstance(infos, Mapping):
        return
    if not isinstance(infos, Sequence | np.ndarray) or isinstance(infos, str):
        raise TypeError(
            f"infos must be a dict of arrays or a list of dicts, got {describe(infos)}."
        )
    if len(infos) != num_envs:
        raise ValueError(f"infos must have one dict for each of {num_envs} envs, got {len(infos)}.")


def is_mask(key: Any, siblings: Mapping[Any, Any]) -> bool:
    """Gymnasium puts a mask `_key` beside each `key`, to say which envs gave it."""
    return (
        isinstance(key, str)
        and key[:1] == "_"
        and getattr(siblings[key], "dtype", None) == np.bool_
        and any(str(other) == key[1:] for other in siblings)
    )


def check_terms_are_final(terms: Mapping[Any, Any], ended: Array) -> None:
    """Catch terms that were taken from same-step infos, where an ended env has none."""
    masks = [terms[key] for key in terms if is_mask(key, terms)]
    if masks and (ended & ~np.any(masks, axis=0)).any():
        raise ValueError(
            "reward has no terms for an env that has just ended. In same-step mode Gymnasium puts "
            "them under infos['final_info']: take them from there, or use next-step mode."
        )


def final_info(infos: Any, env: int, num_envs: int, *, same_step: bool) -> Mapping[Any, Any]:
    """The info of the last step of the episode that `env` has just ended."""
    info = _unbatch(infos, env, num_envs, ()) if isinstance(infos, Mapping) else infos[env]
    if not isinstance(info, Mapping):
        raise TypeError(f"infos[{env}] must be a dict, got {describe(info)}.")
    final = info.get("final_info") if same_step else None
    if not isinstance(final, Mapping):
        return {key: value for key, value in info.items() if key != "terminal_observation"}
    # What lies outside "final_info" is the next episode's, except a vector wrapper's statistics.
    return {"episode": info["episode"], **final} if "episode" in info else final


def _unbatch(infos: Mapping[Any, Any], env: int, num_envs: int, path: Path) -> dict[Any, Any]:
    check_depth(path)
    info: dict[Any, Any] = {}
    for key, value in infos.items():
        mask = f"_{key}"
        if is_mask(key, infos) or (mask in infos and is_mask(mask, infos) and not infos[mask][env]):
            continue
        if isinstance(value, Mapping):
            info[key] = _unbatch(value, env, num_envs, (*path, key))
        elif isinstance(value, list | tuple):
            info[key] = value[env] if len(value) == num_envs else None
        else:
            info[key] = value[env] if getattr(value, "shape", ())[:1] == (num_envs,) else value
    return info


def scalars(
    info: Mapping[Any, Any], ignore: Sequence[re.Pattern[str]], parent: Path = ()
) -> Iterator[tuple[Path, Any]]:
    """The path and value of each number, bool and string that no pattern in `ignore` covers."""
    check_depth(parent)
    for key, value in info.items():
        path = (*parent, key if type(key) in (str, int) else str(key))
        if any(pattern.fullmatch(name_of(path)) for pattern in ignore):
            continue
        if isinstance(value, Mapping):
            yield from scalars(value, ignore, path)
        elif isinstance(value, str | int | float) or getattr(value, "shape", None) == ():
            try:
                scalar = snapshot("", value)
            except TypeError:  # Such as a complex number or a date: an env's own business.
                continue
            yield path, scalar
