"""Turn the steps of a vector env into episodes."""

from __future__ import annotations

import dataclasses
import re
import warnings
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any, Literal, TypeVar

import numpy as np

from rlmetrics._base.arrays import Array, Shape, Values, as_array
from rlmetrics._base.checks import as_list, describe, whole_number
from rlmetrics._engine.rules import compile_pattern
from rlmetrics.training._episode_records import Record, joined_record, records_by_env
from rlmetrics.training._final_infos import FinalInfos, read_final_infos
from rlmetrics.training._infos import Infos, check_infos, has_other_env_ids
from rlmetrics.training._ongoing import Ends, Ongoing, advance, drop, start
from rlmetrics.training._steps import Steps, read_envs, read_flags, read_steps
from rlmetrics.trees import Tree

K = TypeVar("K")
V = TypeVar("V")

_MODES = ("next_step", "same_step", "disabled")
_GYMNASIUM_MODES = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": "disabled"}

_ENV_ID_WARNING = (
    "infos has an env_id that does not count up from 0. If the rows are other envs on each step, "
    "these episodes are wrong: build Episodes for all envs, and pass envs=infos['env_id']. If row "
    "i is always env i, pass envs=range(num_envs)."
)


class Episodes:
    """Sums rewards and counts steps for each env, and reports the episodes that end.

    It sums the rewards that it is given. Behind a wrapper that scales or clips them, the true
    return is `info/episode/r`, from a `RecordEpisodeStatistics` inside that wrapper. It takes any
    framework's arrays, and waits for those on a device. A call that raises changes nothing.

    Args:
        num_envs: How many envs there are.
        autoreset: When an env starts its next episode, by name or as Gymnasium's `AutoresetMode`.
            With "next_step", Gymnasium's default, the step after an end is only a reset, and
            belongs to no episode. With "same_step", as in Stable-Baselines3, that step starts an
            episode, and the last info is read from `final_info` where there is one. With
            "disabled" it starts one too, so reset an env that has ended before you step it again.
        limit: For an evaluation, how many episodes to report in all. Each env gets an even share
            as its quota, so that short episodes do not crowd out long ones. None means no limit.
        ignore: Patterns, as in the rules of a `Metrics`, for the info keys to leave out.

    >>> episodes = Episodes(2, autoreset="same_step")
    >>> episodes.step([1.0, 0.5], terminated=[False, True])
    {1: {'return': 0.5, 'length': 1, 'truncated': False}}
    >>> episodes.step([1.0, 0.5], terminated=[True, False])
    {0: {'return': 2.0, 'length': 2, 'truncated': False}}
    """

    # About an `env_id` in the infos. It is set on the class, since older pickles lack it.
    _warned = False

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
        self._ignore = _read_patterns(ignore)
        self._ongoing = start(self._num_envs, self._limit)

    @property
    def finished(self) -> bool:
        """Whether every env has reported its share of `limit`. Without a limit, never.

        >>> episodes = Episodes(2, autoreset="same_step", limit=2)
        >>> list(episodes.step([1, 1], [True, False])), episodes.finished
        ([0], False)
        >>> list(episodes.step([1, 1], [True, True])), episodes.finished
        ([1], True)
        """
        quotas = self._ongoing.quotas
        return quotas is not None and not quotas.any()

    def reset(self, mask: Values | None = None) -> None:
        """Drop unfinished episodes. Call it when you reset envs whose episodes have not ended.

        Args:
            mask: Bools of shape (num_envs,), for the envs that were reset. None starts over
                altogether, and so also restores the quotas of `limit`.

        >>> episodes = Episodes(2, autoreset="same_step")
        >>> episodes.step([1, 1], [False, False])
        {}
        >>> episodes.reset([True, False])
        >>> episodes.collect([1, 1], [True, True])["length"].tolist()
        [1, 2]
        """
        if mask is None:
            self._ongoing = start(self._num_envs, self._limit)
        else:
            self._ongoing = drop(self._ongoing, read_flags("mask", mask, (self._num_envs,)))

    def step(
        self,
        reward: Values | Tree,
        terminated: Values,
        truncated: Values | None = None,
        infos: Infos | None = None,
        *,
        envs: Values | None = None,
    ) -> dict[int, Record]:
        """Take one step of the envs, and return a record for each episode that ends.

        There are n rows: one for each env, or else for each index in `envs`.

        Args:
            reward: Rewards of shape (n,) or (n, 1), or a nested dict of such terms. NaN is skipped.
                Terms may come straight from Gymnasium's infos, with their `_key` masks.
            terminated: Bools, or 0 and 1, of shape (n,) or (n, 1). For Stable-Baselines3, `dones`.
            truncated: The same, for episodes that were cut short. Without it, they are read from
                `TimeLimit.truncated` in `infos`.
            infos: A list of n dicts, or a dict of arrays whose first axis is n. There, a `_key`
                mask of any framework's bools says which envs gave `key`, and an entry without that
                axis describes the whole batch, and goes to each episode.
            envs: The env index of each row, of shape (n,). Other envs' episodes stay as they are.
                Without it, an integer `env_id` in `infos` that does not count up from 0 warns once.

        Returns:
            `{env index: record}`. A record is a dict for `Metrics.add` or a sink, with these keys:

            - `return`, `length`, `truncated`: the sum of the rewards, the steps and the last flag.
            - `terms`, if `reward` is a dict: the sum of each term. `return` is their total.
            - `info`, with `infos`: the last step's numbers, bools and strings, nested as given. An
              array of one element is a number. Other objects, even dataclasses, are left out.

        >>> episodes = Episodes(2, autoreset="same_step")
        >>> reward = {"goal": [0, 5], "fuel": [-1, -2]}
        >>> ended = episodes.step(reward, [False, True], infos=[{}, {"won": True}])
        >>> ended[1]["return"], ended[1]["terms"], ended[1]["info"]
        (3.0, {'goal': 5.0, 'fuel': -2.0}, {'won': True})
        """
        shape: Shape = (self._num_envs,)
        if envs is not None:
            envs = read_envs(envs, self._num_envs, allow_rollout=False)
            shape = envs.shape
        steps = read_steps(reward, terminated, truncated, envs, shape, self._mode == "same_step")
        return self._advance(steps, infos, records_by_env)

    def collect(
        self,
        reward: Values | Tree,
        terminated: Values,
        truncated: Values | None = None,
        infos: Infos | None = None,
        *,
        envs: Values | None = None,
    ) -> Record:
        """Take one step or a whole rollout, and return one record for all episodes that end.

        With many envs it is far faster than `step`, and the two can be mixed. For one step, the
        arguments are those of `step`. These are their shapes for a rollout of T steps with n rows.

        Args:
            reward: Rewards of shape (T, n) or (T, n, 1), or a nested dict of such terms.
            terminated: Bools, or 0 and 1, of shape (T, n) or (T, n, 1).
            truncated: The same, for episodes that were cut short.
            infos: A dict of arrays whose first axes are (T, n). An entry of shape (T,) describes
                the whole batch.
            envs: The env index of each row, of shape (n,) or (T, n).

        Returns:
            `{}` if no episode ends. Otherwise a record like those of `step`, with an array in place
            of each number, in order of ending and then of env. An array in `info` is shorter where
            some episodes lack that key, and a string is the last one. Adding the record to a
            `Metrics`, with no weight, gives what adding each record of `step` would.

        >>> episodes = Episodes(2, autoreset="same_step")
        >>> rewards = [[1, 5], [1, 5], [1, 5]]  # 3 steps of 2 envs.
        >>> episodes.collect(rewards, [[0, 1], [0, 0], [1, 1]])["return"].tolist()
        [5.0, 3.0, 10.0]
        """
        shape: Shape = (self._num_envs,)
        if envs is not None:
            envs = read_envs(envs, self._num_envs, allow_rollout=True)
            shape = envs.shape
        terminated = as_array("terminated", terminated)
        # Flags of shape (T, n) for envs of shape (n,) are a rollout, with those envs on each step.
        if terminated.shape[1:2] == shape:
            shape = terminated.shape[:2]
            if envs is not None:
                envs = np.broadcast_to(envs, shape)
        steps = read_steps(reward, terminated, truncated, envs, shape, self._mode == "same_step")
        return self._advance(steps, infos, joined_record)

    def _advance(
        self,
        steps: Steps,
        infos: Infos | None,
        report: Callable[[Ends, Array | None, FinalInfos | None], dict[K, V]],
    ) -> dict[K, V]:
        """Take `steps`, and return what `report` makes of the episodes that end."""
        ongoing, ends = advance(self._ongoing, steps, self._mode == "next_step")
        final_infos = None
        if infos is not None:
            final_infos = self._read_infos(infos, steps, ends)
        result: dict[K, V] = {}
        if ends is not None:
            result = report(ends, steps.truncated, final_infos)
        self._ongoing = ongoing  # Only now, since the infos may have been bad.
        return result

    def _read_infos(self, infos: Infos, steps: Steps, ends: Ends | None) -> FinalInfos | None:
        """Check the infos of every step, but read them only where an episode ends."""
        shape = steps.ended.shape
        check_infos(infos, shape)
        if steps.envs is None and not self._warned and has_other_env_ids(infos, shape):
            warnings.warn(_ENV_ID_WARNING, stacklevel=4)
            self._warned = True
        if ends is None:
            return None
        same_step = self._mode == "same_step"
        return read_final_infos(infos, shape, ends.positions, self._ignore, same_step)

    # A pickle has the fields of `Ongoing` as attributes, and so names no private module.
    def __getstate__(self) -> dict[str, Any]:
        state = vars(self).copy()
        del state["_ongoing"]
        for field in dataclasses.fields(Ongoing):
            state[f"_{field.name}"] = getattr(self._ongoing, field.name)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = state.copy()
        values = [attributes.pop(f"_{field.name}") for field in dataclasses.fields(Ongoing)]
        vars(self).update(attributes)
        self._ongoing = Ongoing(*values)


def _read_mode(autoreset: object) -> str:
    name = getattr(autoreset, "value", autoreset)
    message = f"autoreset must be one of {_MODES} or an AutoresetMode, got {describe(autoreset)}."
    if not isinstance(name, str):
        raise TypeError(message)
    mode = _GYMNASIUM_MODES.get(name, name)
    if mode not in _MODES:
        raise ValueError(message)
    return mode


def _read_patterns(ignore: Iterable[str]) -> list[re.Pattern[str]]:
    if isinstance(ignore, str):
        return [compile_pattern(ignore)]
    patterns = as_list("ignore", ignore)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"ignore must hold strings, got {describe(ignore)}.")
    return [compile_pattern(pattern) for pattern in patterns]
