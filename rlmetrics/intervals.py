"""Arithmetic on intervals of steps, and the schedules built on it.

Steps are whole numbers of any size: ints, numpy's integers, or floats such as 1e6.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Literal, SupportsInt, get_args

from rlmetrics._base.checks import check_callable, describe, real_number, whole_number
from rlmetrics.comm.collective import exchange
from rlmetrics.comm.protocol import Communicator, resolve

Mode = Literal["[)", "(]", "[]", "()"]
_MODES = get_args(Mode)


def count_multiples(
    start: SupportsInt, stop: SupportsInt, modulus: SupportsInt, mode: Mode = "[)"
) -> int:
    """Count the multiples of `modulus` from `start` to `stop`.

    Args:
        start: The lower end, a whole number of any size.
        stop: The upper end, which by default is left out, as in `range`.
        modulus: A whole number above 0.
        mode: One of "[)", "(]", "[]" and "()". A square bracket includes that end.

    Returns:
        How many there are, which is 0 if `stop` is below `start`.

    >>> count_multiples(0, 20, 10), count_multiples(0, 20, 10, "[]")
    (2, 3)
    """
    first = whole_number("start", start)
    last = whole_number("stop", stop)
    modulus = whole_number("modulus", modulus, minimum=1)
    _check_mode(mode)
    if mode[0] == "(":
        first += 1
    if mode[1] == ")":
        last -= 1
    return max(0, last // modulus - (first - 1) // modulus)


def _check_mode(mode: object) -> None:
    if not isinstance(mode, str):
        raise TypeError(f"mode must be one of {_MODES}, got {describe(mode)}.")
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, got {describe(mode)}.")


def contains_multiple(
    start: SupportsInt, stop: SupportsInt, modulus: SupportsInt, mode: Mode = "[)"
) -> bool:
    """Tell whether a multiple of `modulus` lies from `start` to `stop`.

    By default `stop` is left out. So a step from 990 to 1000 contains no multiple of 1000, although
    `Every(1000)` fires there, and a first step from 0 contains one. Pass "(]" to agree with
    `Every`.

    Args:
        start: The lower end, a whole number of any size.
        stop: The upper end.
        modulus: A whole number above 0. For a schedule that 0 switches off, use `Every`.
        mode: One of "[)", "(]", "[]" and "()". A square bracket includes that end.

    Returns:
        Whether `count_multiples` is above 0.

    >>> contains_multiple(990, 1010, 1000)
    True
    >>> contains_multiple(990, 1000, 1000), contains_multiple(990, 1000, 1000, "(]")
    (False, True)
    """
    return count_multiples(start, stop, modulus, mode) > 0


def split_evenly(total: SupportsInt, parts: SupportsInt) -> list[int]:
    """Share `total` among `parts` counts, as equally as can be.

    Args:
        total: How many things there are, such as episodes. It may be 0.
        parts: How many counts to make, at least 1.

    Returns:
        Counts that add up to `total` and differ by 1 at most, with the larger ones in front.

    >>> split_evenly(10, 4)
    [3, 3, 2, 2]
    """
    parts = whole_number("parts", parts, minimum=1)
    total = whole_number("total", total, minimum=0)
    smaller, left_over = divmod(total, parts)
    return [smaller + 1] * left_over + [smaller] * (parts - left_over)


class Every:
    """A schedule that fires once whenever the step has reached or passed a multiple of `steps`.

    It agrees with `contains_multiple(previous, step, steps, "(]")`, so it fires on reaching a
    multiple, where that function's default does not.

    Args:
        steps: The period. `Every(0)` never fires, which is how to switch a schedule off.
        start: The step before the first call. A resumed run passes the step that it resumes from.
        first: Whether to fire on the first call too.
        comm: Ranks that fire together, by the largest step of any. None means this process alone.

    >>> every = Every(10)
    >>> [step for step in range(4, 41, 4) if every(step)]
    [12, 20, 32, 40]
    """

    def __init__(
        self,
        steps: SupportsInt,
        *,
        start: SupportsInt = 0,
        first: bool = False,
        comm: Communicator | None = None,
    ) -> None:
        self._steps = whole_number("steps", steps, minimum=0)
        self._largest = whole_number("start", start)  # The largest step of any rank so far.
        self._own: int | None = None  # This rank's last step.
        self._first = bool(first)  # Whether the next call fires whatever its step.
        self._comm = resolve(comm)

    def __call__(self, step: SupportsInt) -> bool:
        """Tell whether to fire at `step`. With `comm`, collective: one allgather.

        Args:
            step: How far this rank has come. A step below its last is a `ValueError`.

        Returns:
            The same answer on every rank. A jump over several multiples fires once.

        >>> every = Every(10)
        >>> every(35), every(36)
        (True, False)
        """

        def prepare() -> tuple[int, int, bool]:
            own = whole_number("step", step)
            if self._own is not None:
                _check_forward(self._own, own)
            return own, self._largest, self._first

        ranks = exchange(self._comm, f"Every({self._steps})", prepare)
        steps, previous_steps, firsts = zip(*ranks)
        largest: int = max(steps)
        previous: int = max(previous_steps)  # They differ if the ranks had different starts.
        _check_forward(previous, largest)  # Only a first step, below `start`, can fail here.
        self._own = steps[self._comm.rank]
        self._largest = largest
        self._first = False
        if self._steps == 0:
            return False
        return any(firsts) or largest // self._steps > previous // self._steps


def _check_forward(previous: int, step: int) -> None:
    if step < previous:
        raise ValueError(
            f"step went back from {previous} to {step}. To start again, build a new Every."
        )


class EverySeconds:
    """A schedule that fires once `seconds` have passed since it was built or last fired.

    Args:
        seconds: The period. Unlike `Every(0)`, 0 fires on every call; `math.inf` never fires.
        comm: Ranks that fire together, by the clock of rank 0. Pass it if a collective call
            depends on the answer, since the ranks' own clocks would disagree.
        clock: A function that returns the time in seconds.

    >>> due = EverySeconds(5, clock=iter([0, 3, 6, 9]).__next__)
    >>> due(), due(), due()
    (False, True, False)
    """

    def __init__(
        self,
        seconds: float,
        *,
        comm: Communicator | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        check_callable("clock", clock)
        self._seconds = real_number("seconds", seconds)
        self._comm = resolve(comm)
        self._clock = clock
        self._since = clock()

    def __call__(self) -> bool:
        """Tell whether to fire now. With `comm`, collective: one allgather.

        Returns:
            The same answer on every rank. After True, the period starts again from now.

        >>> EverySeconds(3600)()
        False
        """
        now = self._since

        def prepare() -> bool:
            nonlocal now
            now = self._clock()
            return bool(now - self._since >= self._seconds)

        answers = exchange(self._comm, f"EverySeconds({self._seconds:g})", prepare)
        is_due = answers[0]  # Rank 0 decides for all.
        if is_due:
            self._since = now
        return is_due
