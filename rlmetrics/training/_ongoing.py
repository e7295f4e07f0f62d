"""The arithmetic of episodes: each env's running sums, and the episodes that a step ends."""

from typing import NamedTuple

import numpy as np

from rlmetrics._base.arrays import Array
from rlmetrics.trees import Path

NO_ENVS = np.empty(0, np.intp)


class Ongoing(NamedTuple):
    """The unfinished episode of each env. A step makes a new one, and leaves this as it is."""

    sums: dict[Path, Array]  # For each term of the reward.
    steps: int
    starts: Array  # The value of `steps` when the episode began, moved on for each step missed.
    resetting: Array  # The envs whose next step is only a reset.
    quotas: Array | None  # How many more episodes each env reports.


class Ends(NamedTuple):
    """Episodes to report, in order of ending and then of env."""

    places: Array  # Where each one ended, as a flat index into the flags.
    envs: Array
    lengths: Array
    sums: list[Array]  # In the order of `Ongoing.sums`.


def advance(
    ongoing: Ongoing,
    rewards: dict[Path, Array],
    ended: Array,
    envs: Array | None,
    next_step: bool,
    own_starts: bool = False,
) -> tuple[Ongoing, Ends | None]:
    """Take one step of `envs`, or of all. The rewards have no NaN.

    `own_starts` says that `ongoing.starts` is a scratch copy, which may be changed in place.
    """
    before, steps, starts, idle, quotas = ongoing
    steps, waiting, rows = steps + 1, NO_ENVS, None
    if envs is not None:
        # Give every env a row. The others get no reward, and their episodes no longer.
        rows = np.full(len(starts), -1)
        rows[envs] = np.arange(len(envs))
        absent = rows < 0
        rewards = {path: np.append(values, 0)[rows] for path, values in rewards.items()}
        ended, starts = np.append(ended, False)[rows], starts + absent
        waiting, idle = idle[absent[idle]], idle[~absent[idle]]
    sums = {path: totals + rewards.get(path, 0.0) for path, totals in before.items()}
    if len(idle) and np.count_nonzero(ended[idle]):
        ended = ended.copy()
        ended[idle] = False
    (done,) = ended.nonzero()
    counted, ends = done, None
    if quotas is not None and len(done):
        counted, quotas = done[quotas[done] > 0], quotas.copy()
        quotas[counted] -= 1
    if len(counted):
        places = counted if rows is None else rows[counted]
        ends = Ends(places, counted, steps - starts[counted], [s[counted] for s in sums.values()])
    if len(done) or len(idle):
        starts = starts if own_starts else starts.copy()
        for restarted in (done, idle) if len(idle) else (done,):
            starts[restarted] = steps
            for totals in sums.values():
                totals[restarted] = 0.0
    if next_step:
        waiting = np.append(waiting, done) if len(waiting) else done
    return Ongoing(sums, steps, starts, waiting, quotas), ends


def advance_rollout(
    ongoing: Ongoing, rewards: dict[Path, Array], ended: Array, envs: Array | None, next_step: bool
) -> tuple[Ongoing, Ends | None]:
    """As `advance`, for arrays with a first axis of time."""
    ongoing, found = ongoing._replace(starts=ongoing.starts.copy()), []
    for time, flags in enumerate(ended):
        terms = {path: values[time] for path, values in rewards.items()}
        stepped = None if envs is None else envs[time]
        ongoing, ends = advance(ongoing, terms, flags, stepped, next_step, own_starts=True)
        if ends:
            found.append((ends.places + time * len(flags), ends.envs, ends.lengths, *ends.sums))
    if not found:
        return ongoing, None
    places, counted, lengths, *sums = map(np.concatenate, zip(*found))
    return ongoing, Ends(places, counted, lengths, sums)
