"""Turn the steps of a vector env into episodes."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, Literal

import numpy as np

from rlmetrics._base.arrays import Array, Values, as_array, from_numbers
from rlmetrics._base.checks import as_list, describe, whole_number
from rlmetrics._reduction.patterns import compile_pattern
from rlmetrics.intervals import split_evenly
from rlmetrics.training._infos import FinalInfos, Info, Shape, check_infos, has_other_env_ids
from rlmetrics.training._ongoing import NO_ENVS, Ends, Ongoing, advance, advance_rollout
from rlmetrics.training._steps import PLAIN, check_paths, read_envs, read_flags, read_rewards
from rlmetrics.trees import Path, Tree, name_of, nest

_MODES = ("next_step", "same_step", "disabled")
_GYMNASIUM_MODES = dict(zip(("NextStep", "SameStep", "Disabled"), _MODES))

_ENV_ID_WARNING = (
    "infos has an env_id that does not count up from 0. If the rows are other envs on each step, "
    "these episodes are wrong: build Episodes for all envs, and pass envs=infos['env_id']. If row "
    "i is always env i, pass envs=range(num_envs)."
)

Infos = Info | Sequence[Info] | Array


class Episodes:
    """Sums rewards and counts steps for each env, and reports the episodes that end.

    It sums the rewards that it is given: behind a wrapper that scales them, the true return is the
    inner wrapper's `info/episode/r`. `limit` shares that many episodes evenly among the envs.
    `ignore` has patterns, as in rules, for the info keys to leave out.

    >>> episodes = Episodes(2, autoreset="same_step")
    >>> episodes.step([1.0, 0.5], terminated=[False, True])
    {1: {'return': 0.5, 'length': 1, 'truncated': False}}
    >>> episodes.collect([1.0, 0.5], terminated=[True, True])["return"].tolist()
    [2.0, 0.5]
    """

    _warned = False  # About an `env_id` in the infos.

    def __init__(
        self,
        num_envs: int,
        *,
        autoreset: Literal["next_step", "same_step", "disabled"] | Enum,
        limit: int | None = None,
        ignore: Iterable[str] = (),
    ) -> None:
        self._num_envs = whole_number("num_envs", num_envs, minimum=1)
        self._mode = _read_mode(autoreset)
        self._limit = None if limit is None else whole_number("limit", limit, minimum=0)
        patterns = [ignore] if isinstance(ignore, str) else as_list("ignore", ignore)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"ignore must hold strings, got {describe(ignore)}.")
        self._ignore = [compile_pattern(pattern) for pattern in patterns]
        self._ongoing: Ongoing
        self.reset()

    @property
    def finished(self) -> bool:
        """Whether every env has met its quota. Without a `limit`, never."""
        return self._ongoing.quotas is not None and not self._ongoing.quotas.any()

    def reset(self, mask: Values | None = None) -> None:
        """Drop the unfinished episodes of the envs in `mask`, or all and restore the quotas."""
        if mask is None:
            limit, count = self._limit, self._num_envs
            quotas = None if limit is None else np.array(split_evenly(limit, count))
            self._ongoing = Ongoing({}, 0, np.zeros(count, np.int64), NO_ENVS, quotas)
            return
        dropped = read_flags("mask", mask, (self._num_envs,))
        sums, steps, starts, resetting, quotas = self._ongoing
        sums = {path: np.where(dropped, 0.0, totals) for path, totals in sums.items()}
        starts = np.where(dropped, steps, starts)
        self._ongoing = Ongoing(sums, steps, starts, resetting[~dropped[resetting]], quotas)

    def step(
        self,
        reward: Values | Tree,
        terminated: Values,
        truncated: Values | None = None,
        infos: Infos | None = None,
        *,
        envs: Values | None = None,
    ) -> dict[int, dict[str, Any]]:
        """Take one step, and return `{env index: record}` for the episodes that end.

        Each argument has a row for every env, or else for each env index in `envs`.
        """
        return self._take(reward, terminated, truncated, infos, envs, False)

    def collect(
        self,
        reward: Values | Tree,
        terminated: Values,
        truncated: Values | None = None,
        infos: Infos | None = None,
        *,
        envs: Values | None = None,
    ) -> dict[str, Any]:
        """As `step`, but return one record of arrays for all episodes that end, or `{}` for none.

        With n rows, the shape (n,) is one step and (T, n) is a rollout of T steps.
        """
        return self._take(reward, terminated, truncated, infos, envs, True)

    def _take(
        self, reward: Any, terminated: Any, truncated: Any, infos: Any, envs: Any, joined: bool
    ) -> dict[Any, Any]:
        shape: Shape = (self._num_envs,)
        if envs is not None:
            envs = read_envs(envs, self._num_envs, rollout=joined)
            shape = envs.shape
        if joined and (terminated := as_array("terminated", terminated)).shape[1:2] == shape:
            shape = terminated.shape[:2]
            envs = None if envs is None else np.broadcast_to(envs, shape)
        ended = read_flags("terminated", terminated, shape)
        if truncated is not None:
            if type(truncated) is list and truncated and isinstance(truncated[0], Mapping):
                raise TypeError(
                    "truncated must hold bools, got a list of dicts. Pass it as infos=."
                )
            truncated = read_flags("truncated", truncated, shape)
            ended = ended | truncated
        ongoing, same_step = self._ongoing, self._mode == "same_step"
        rewards = read_rewards(reward, ended, same_step)
        if not rewards.keys() <= ongoing.sums.keys():
            ongoing = self._with_terms(rewards)
        if infos is not None:
            check_infos(infos, shape)
            if envs is None and not self._warned and has_other_env_ids(infos, shape):
                warnings.warn(_ENV_ID_WARNING, stacklevel=3)
                self._warned = True
        result: dict[Any, Any] = {}
        move = advance if len(shape) == 1 else advance_rollout
        with np.errstate(all="ignore"):
            ongoing, ends = move(ongoing, rewards, ended, envs, self._mode == "next_step")
            if ends:
                finals = None
                if infos is not None:
                    finals = FinalInfos(infos, ends.places, shape, self._ignore, same_step)
                build = _joined_record if joined else _records
                result = build(ongoing, ends, _columns(ongoing, ends, truncated, finals), finals)
        self._ongoing = ongoing  # Only now, since the infos may have been bad.
        return result

    def _with_terms(self, paths: Iterable[Path]) -> Ongoing:
        sums = self._ongoing.sums
        sums = sums | {path: np.zeros(self._num_envs) for path in paths if path not in sums}
        if PLAIN in sums and len(sums) > 1:
            raise ValueError("reward must be a dict of terms on every step, or on none.")
        check_paths("terms", sums)
        return self._ongoing._replace(sums=sums)

    # A pickle has the fields of `Ongoing` as attributes, and so names no private module.
    def __getstate__(self) -> dict[str, Any]:
        state = vars(self).copy()
        fields = state.pop("_ongoing")._asdict()
        return {f"_{name}": value for name, value in fields.items()} | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._ongoing = Ongoing(*(vars(self).pop(f"_{name}") for name in Ongoing._fields))


def _columns(
    ongoing: Ongoing, ends: Ends, truncated: Array | None, finals: FinalInfos | None
) -> dict[str, Array]:
    if truncated is not None:
        flags = truncated.take(ends.places)
    else:
        flags = np.zeros(len(ends.places), np.bool_)
        if finals and finals.timed_out:
            flags[[episode for episode, flag in finals.timed_out.items() if flag]] = True
    returns = ends.sums[0] if PLAIN in ongoing.sums else sum(ends.sums, np.zeros(len(flags)))
    return {"return": returns, "length": ends.lengths, "truncated": flags}


def _records(
    ongoing: Ongoing, ends: Ends, columns: dict[str, Array], finals: FinalInfos | None
) -> dict[int, dict[str, Any]]:
    rows = zip(*[column.tolist() for column in columns.values()])
    records = [{"return": total, "length": n, "truncated": flag} for total, n, flag in rows]
    if finals:
        for i, record in enumerate(records):
            record["info"] = nest([(path, of[i]) for path, of in finals.values.items() if i in of])
    if PLAIN not in ongoing.sums:
        terms = list(zip(*[column.tolist() for column in ends.sums])) or [()] * len(records)
        for record, sums in zip(records, terms):
            record["terms"] = nest(zip(ongoing.sums, sums))
    return dict(zip(ends.envs.tolist(), records))


def _joined_record(
    ongoing: Ongoing, ends: Ends, columns: dict[str, Any], finals: FinalInfos | None
) -> dict[str, Any]:
    if finals:
        check_paths("info", finals.values)
        columns["info"] = nest((path, _join(path, of)) for path, of in finals.values.items())
    if PLAIN not in ongoing.sums:
        columns["terms"] = nest(zip(ongoing.sums, ends.sums))
    return columns


def _join(path: Path, by_episode: dict[int, Any]) -> Any:
    """Numbers as an array, or the last of strings."""
    values = [by_episode[episode] for episode in sorted(by_episode)]
    kinds = set(map(type, values))
    if str in kinds and len(kinds) > 1:
        raise ValueError(
            f"{name_of(('info', *path))!r} is a string in one episode but a number in another. "
            "Give one of them another key, or list it in ignore."
        )
    return values[-1] if str in kinds else from_numbers(values)


def _read_mode(autoreset: object) -> str:
    name = getattr(autoreset, "value", autoreset)
    if isinstance(name, str) and (name in _MODES or name in _GYMNASIUM_MODES):
        return _GYMNASIUM_MODES.get(name, name)
    error = ValueError if isinstance(name, str) else TypeError
    raise error(
        f"autoreset must be one of {_MODES} or an AutoresetMode, got {describe(autoreset)}."
    )
