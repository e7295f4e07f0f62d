"""The arithmetic of episodes: each env's running sums, and the episodes that a step ends."""

from dataclasses import dataclass, replace

import numpy as np

from rlmetrics._base.arrays import Array
from rlmetrics._engine.rules import NUMBER, Key, Names
from rlmetrics.intervals import split_evenly
from rlmetrics.training._steps import WHOLE_REWARD, Steps
from rlmetrics.trees import Path

_NO_ENVS = np.empty(0, np.intp)


@dataclass(slots=True)
class Ongoing:
    """The unfinished episode of each env."""

    sums: dict[Path, Array]  # For each term of the reward, each env's sum.
    steps: int  # Since the start. An episode's length is this less its start.
    starts: Array  # The value of `steps` when the episode began, plus the steps its env sat out.
    resetting: Array  # The indexes of the envs whose next step is only a reset.
    quotas: Array | None  # How many more episodes each env reports.


@dataclass(slots=True)
class Ends:
    """The episodes to report, in order of ending and then of env."""

    positions: Array  # Where each one ended, as a flat index into the flags.
    envs: Array
    lengths: Array
    sums: dict[Path, Array]


def start(num_envs: int, limit: int | None) -> Ongoing:
    """The state before any step."""
    quotas = None
    if limit is not None:
        quotas = np.array(split_evenly(limit, num_envs))
    starts = np.zeros(num_envs, np.int64)
    return Ongoing(sums={}, steps=0, starts=starts, resetting=_NO_ENVS, quotas=quotas)


def drop(ongoing: Ongoing, mask: Array) -> Ongoing:
    """Start the episodes of the envs in `mask` afresh."""
    is_dropped = mask[ongoing.resetting]
    return replace(
        ongoing,
        sums={path: np.where(mask, 0.0, totals) for path, totals in ongoing.sums.items()},
        starts=np.where(mask, ongoing.steps, ongoing.starts),
        resetting=ongoing.resetting[~is_dropped],
    )


def advance(before: Ongoing, steps: Steps, next_step: bool) -> tuple[Ongoing, Ends | None]:
    """Take one step or a rollout, and leave `before` as it is.

    With `next_step`, the step after an episode's end is only a reset.
    """
    # The functions below change this copy. Of its arrays, they write into `starts` alone.
    ongoing = Ongoing(
        before.sums, before.steps, before.starts.copy(), before.resetting, before.quotas
    )
    all_terms_known = steps.rewards.keys() <= ongoing.sums.keys()
    if not all_terms_known:
        _add_terms(ongoing, steps.rewards)
    with np.errstate(all="ignore"):
        if steps.ended.ndim > 1:
            ends = _roll_out(ongoing, steps, next_step)
        elif steps.envs is None:
            ends = _step_all(ongoing, steps.rewards, steps.ended, next_step)
        else:
            ends = _step_some(ongoing, steps.rewards, steps.ended, steps.envs, next_step)
    return ongoing, ends


def _add_terms(ongoing: Ongoing, rewards: dict[Path, Array]) -> None:
    new = {path: np.zeros(len(ongoing.starts)) for path in rewards if path not in ongoing.sums}
    sums = ongoing.sums | new
    if WHOLE_REWARD in sums and len(sums) > 1:
        raise ValueError("reward must be a dict of terms on every step, or on none.")
    names = Names()
    names.claim([Key(("terms", *path), NUMBER) for path in ongoing.sums], "on an earlier step")
    names.claim([Key(("terms", *path), NUMBER) for path in new], "on this step")
    ongoing.sums = sums


def _step_all(
    ongoing: Ongoing, rewards: dict[Path, Array], ended: Array, next_step: bool
) -> Ends | None:
    """Take one step in which row i is env i."""
    ongoing.steps += 1
    ongoing.sums = {path: sums + rewards.get(path, 0.0) for path, sums in ongoing.sums.items()}
    done = _envs_that_end(ended, ongoing.resetting)
    ends = None
    if len(done):
        ends = _report(ongoing, done)
        _restart(ongoing, done)
    if len(ongoing.resetting):
        _restart(ongoing, ongoing.resetting)
    ongoing.resetting = done if next_step else _NO_ENVS
    return ends


def _envs_that_end(ended: Array, resetting: Array) -> Array:
    """A step that is only a reset ends nothing, whatever its flag says."""
    if len(resetting) and np.count_nonzero(ended[resetting]):
        ended = ended.copy()
        ended[resetting] = False
    return ended.nonzero()[0]


def _report(ongoing: Ongoing, envs: Array) -> Ends | None:
    """Return the episodes of `envs` that are within their quotas, and count them against those."""
    if ongoing.quotas is not None:
        envs = envs[ongoing.quotas[envs] > 0]
        if not len(envs):
            return None
        ongoing.quotas = ongoing.quotas.copy()
        ongoing.quotas[envs] -= 1
    lengths = ongoing.steps - ongoing.starts[envs]
    final_sums = {path: sums[envs] for path, sums in ongoing.sums.items()}
    return Ends(positions=envs, envs=envs, lengths=lengths, sums=final_sums)


def _restart(ongoing: Ongoing, envs: Array) -> None:
    ongoing.starts[envs] = ongoing.steps
    for sums in ongoing.sums.values():  # This step has just made them, so no one else has them.
        sums[envs] = 0.0


def _step_some(
    ongoing: Ongoing, rewards: dict[Path, Array], ended: Array, envs: Array, next_step: bool
) -> Ends | None:
    """Take one step of `envs`, as a step of all in which the others' episodes stay as they are."""
    row_of_env = np.full(len(ongoing.starts), -1)
    row_of_env[envs] = np.arange(len(envs))
    absent = row_of_env < 0
    # An absent env gets row -1, which is the one that is appended here.
    rewards = {path: np.append(values, 0)[row_of_env] for path, values in rewards.items()}
    ended = np.append(ended, False)[row_of_env]
    ongoing.starts = np.where(absent, ongoing.starts + 1, ongoing.starts)

    # An absent env whose next step is only a reset has that step when it comes back.
    must_wait = absent[ongoing.resetting]
    resetting_later = ongoing.resetting[must_wait]
    ongoing.resetting = ongoing.resetting[~must_wait]
    ends = _step_all(ongoing, rewards, ended, next_step)
    if len(resetting_later):
        ongoing.resetting = np.append(resetting_later, ongoing.resetting)
    if ends is not None:
        ends.positions = row_of_env[ends.envs]
    return ends


def _roll_out(ongoing: Ongoing, steps: Steps, next_step: bool) -> Ends | None:
    """Take each step along the first axis."""
    found = []
    for time, ended in enumerate(steps.ended):
        rewards = {path: values[time] for path, values in steps.rewards.items()}
        if steps.envs is None:
            ends = _step_all(ongoing, rewards, ended, next_step)
        else:
            ends = _step_some(ongoing, rewards, ended, steps.envs[time], next_step)
        if ends is not None:
            ends.positions = ends.positions + time * len(ended)
            found.append(ends)
    if not found:
        return None
    return _concatenate(found)


def _concatenate(parts: list[Ends]) -> Ends:
    return Ends(
        positions=np.concatenate([part.positions for part in parts]),
        envs=np.concatenate([part.envs for part in parts]),
        lengths=np.concatenate([part.lengths for part in parts]),
        sums={path: np.concatenate([part.sums[path] for part in parts]) for path in parts[0].sums},
    )
