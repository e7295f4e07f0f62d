"""Turn the steps of a vector env into episodes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlmetrics._base.arrays import Array, as_array, as_floats
from rlmetrics._base.checks import as_list, describe, whole_number
from rlmetrics._ledger.keys import NUMBER, Outline
from rlmetrics._ledger.rules import compile_pattern
from rlmetrics.intervals import split_evenly
from rlmetrics.training._infos import (
    check_infos,
    check_terms_are_final,
    final_info,
    is_mask,
    scalars,
)
from rlmetrics.trees import Path, check_depth, children, leaves, name_of, nest

_MODES = ("next_step", "same_step", "disabled")
_GYMNASIUM_MODES = dict(zip(("NextStep", "SameStep", "Disabled"), _MODES))

_PLAIN: Path = ()  # The path of a reward that is not a dict of terms.


class Episodes:
    """Sums rewards and counts steps for each env, and reports the episodes that end.

    It sums the rewards that it is given: behind a wrapper that scales them, the true return is the
    inner wrapper's `info/episode/r`. `limit` shares that many episodes evenly among the envs.
    `ignore` has patterns, as in rules, for the info keys to leave out.

    >>> episodes = Episodes(2, autoreset="same_step")
    >>> episodes.step([1.0, 0.5], terminated=[False, True])
    {1: {'return': 0.5, 'length': 1, 'truncated': False}}
    """

    def __init__(
        self, num_envs: int, *, autoreset: Any, limit: int | None = None, ignore: Iterable[str] = ()
    ) -> None:
        self._num_envs = whole_number("num_envs", num_envs, minimum=1)
        self._mode = _read_mode(autoreset)
        self._limit = None if limit is None else whole_number("limit", limit, minimum=0)
        patterns = [ignore] if isinstance(ignore, str) else as_list("ignore", ignore)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"ignore must hold strings, got {describe(ignore)}.")
        self._ignore = [compile_pattern(pattern) for pattern in patterns]
        self._resetting: Array  # The envs whose next step is only a reset.
        self.reset()

    @property
    def finished(self) -> bool:
        """Whether every env has met its quota. Without a `limit`, never."""
        return self._quotas is not None and not self._quotas.any()

    def reset(self, mask: Any = None) -> None:
        """Drop the unfinished episodes of the envs in `mask`, or all and restore the quotas."""
        if mask is not None:
            envs = np.flatnonzero(self._flags("mask", mask))
            self._restart(envs)
            self._resetting = np.setdiff1d(self._resetting, envs)
            return
        self._sums: dict[Path, Array] = {}
        self._steps = 0
        self._starts = np.zeros(self._num_envs, np.int64)  # `_steps` when each episode began.
        self._resetting = np.empty(0, np.intp)
        self._quotas = None
        if self._limit is not None:
            self._quotas = np.array(split_evenly(self._limit, self._num_envs))

    def step(
        self, reward: Any, terminated: Any, truncated: Any = None, infos: Any = None
    ) -> dict[int, dict[str, Any]]:
        """Take one step of all envs, and return `{env index: record}` for the episodes that end."""
        rewards, claims = self._read_rewards(reward)
        ended = self._flags("terminated", terminated)
        if truncated is not None:
            if type(truncated) is list and truncated and isinstance(truncated[0], Mapping):
                raise TypeError(
                    "truncated must hold bools, got a list of dicts. Pass it as infos=."
                )
            truncated = self._flags("truncated", truncated)
            ended = ended | truncated
        if infos is not None:
            check_infos(infos, self._num_envs)
        if self._mode == "same_step" and isinstance(reward, Mapping):
            check_terms_are_final(reward, ended)
        if len(self._resetting):
            ended = ended.copy()
            ended[self._resetting] = False
        (envs,) = ended.nonzero()
        counted = envs if self._quotas is None else envs[self._quotas[envs] > 0]
        details = self._details(counted, truncated, infos) if len(counted) else []

        # Nothing has changed so far, and nothing can fail from here on.
        if claims:
            self._sums.update({p: np.zeros(self._num_envs) for p in rewards if p not in self._sums})
        self._steps += 1
        with np.errstate(all="ignore"):
            for path, values in rewards.items():
                np.add(self._sums[path], values, out=self._sums[path], where=values == values)
        self._restart(self._resetting)
        records = self._records(counted, details) if details else {}
        self._restart(envs)
        if self._quotas is not None:
            self._quotas[counted] -= 1
        if self._mode == "next_step":
            self._resetting = envs
        return records

    def _restart(self, envs: Array) -> None:
        if len(envs):
            self._starts[envs] = self._steps
            for sums in self._sums.values():
                sums[envs] = 0.0

    def _per_env(self, what: str, values: Any) -> Array:
        array = as_array(what, values)
        if array.shape != (self._num_envs,):
            raise ValueError(
                f"{what} must have shape ({self._num_envs},), one for each env, got {array.shape}."
            )
        return array

    def _flags(self, what: str, values: Any) -> Array:
        array = self._per_env(what, values)
        if array.dtype.kind != "b" and not ((array == 0) | (array == 1)).all():
            raise ValueError(f"{what} must hold bools, or 0 and 1, got {describe(values)}.")
        return array.astype(np.bool_, copy=False)

    def _read_rewards(self, reward: Any) -> tuple[dict[Path, Array], bool]:
        """Each term's rewards, and whether some term is new."""
        plain = type(reward) is np.ndarray or children(reward) is None
        if plain:
            rewards = {_PLAIN: as_floats(self._per_env("reward", reward))}
        else:
            rewards = {
                path: as_floats(self._per_env(f"reward {name_of(path)!r}", values))
                for path, values in leaves(_without_masks(reward, ()))
                if values is not None
            }
        if rewards.keys() <= self._sums.keys():
            return rewards, False
        if self._sums and plain != (_PLAIN in self._sums):
            raise ValueError("reward must be a dict of terms on every step, or on none.")
        claims = Outline()
        for path in (*self._sums, *rewards):
            claims.claim(("terms", *path), NUMBER, "in this reward")
        return rewards, True

    def _details(self, envs: Array, truncated: Array | None, infos: Any) -> list[dict[str, Any]]:
        """The parts of each record that come from outside, and so may be bad."""
        flags = [False] * len(envs) if truncated is None else truncated[envs].tolist()
        details: list[dict[str, Any]] = [{"truncated": flag} for flag in flags]
        if infos is not None:
            for env, detail in zip(envs.tolist(), details):
                info = final_info(infos, env, self._num_envs, same_step=self._mode == "same_step")
                if truncated is None:
                    detail["truncated"] = bool(info.get("TimeLimit.truncated", False))
                detail["info"] = nest(scalars(info, self._ignore))
        return details

    def _records(self, envs: Array, details: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
        columns = [sums[envs].tolist() for sums in self._sums.values()]
        lengths = (self._steps - self._starts[envs]).tolist()
        terms = list(zip(*columns)) or [()] * len(envs)
        records = {
            env: {"return": sum(sums, 0.0), "length": length, **detail}
            for env, sums, length, detail in zip(envs.tolist(), terms, lengths, details)
        }
        if _PLAIN not in self._sums:
            for record, sums in zip(records.values(), terms):
                record["terms"] = nest(zip(self._sums, sums))
        return records


def _read_mode(autoreset: Any) -> str:
    name = getattr(autoreset, "value", autoreset)
    if isinstance(name, str) and (name in _MODES or name in _GYMNASIUM_MODES):
        return _GYMNASIUM_MODES.get(name, name)
    error = ValueError if isinstance(name, str) else TypeError
    raise error(
        f"autoreset must be one of {_MODES} or an AutoresetMode, got {describe(autoreset)}."
    )


def _without_masks(terms: Any, path: Path) -> Any:
    """Terms that are taken straight from Gymnasium's infos come with masks, which are no terms."""
    if not isinstance(terms, Mapping):
        return terms
    check_depth(path)
    return {k: _without_masks(v, (*path, k)) for k, v in terms.items() if not is_mask(k, terms)}
