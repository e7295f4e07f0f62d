"""Arithmetic on intervals of steps, and the schedules built on it."""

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
    """Count the multiples of `modulus` from `start` to `stop`. `mode` says which ends count.

    >>> count_multiples(0, 20, 10), count_multiples(0, 20, 10, "[]")
    (2, 3)
    """
    start, stop = whole_number("start", start), whole_number("stop", stop)
    modulus = whole_number("modulus", modulus, minimum=1)
    if not isinstance(mode, str) or mode not in _MODES:
        error = ValueError if isinstance(mode, str) else TypeError
        raise error(f"mode must be one of {_MODES}, got {describe(mode)}.")
    first = start + (mode[0] == "(")
    last = stop - (mode[1] == ")")
    return max(0, last // modulus - (first - 1) // modulus)


def contains_multiple(
    start: SupportsInt, stop: SupportsInt, modulus: SupportsInt, mode: Mode = "[)"
) -> bool:
    """Tell whether `count_multiples` is above 0.

    >>> contains_multiple(8, 12, 10)
    True
    """
    return count_multiples(start, stop, modulus, mode) > 0


def split_evenly(total: SupportsInt, parts: SupportsInt) -> list[int]:
    """Share `total` among `parts` counts, as equally as can be, with the larger ones in front.

    >>> split_evenly(10, 4)
    [3, 3, 2, 2]
    """
    parts = whole_number("parts", parts, minimum=1)
    smaller, larger_count = divmod(whole_number("total", total, minimum=0), parts)
    return [smaller + 1] * larger_count + [smaller] * (parts - larger_count)


class Every:
    """A schedule that fires once whenever the step has reached or passed a multiple of `steps`.

    A resumed run passes its step as `start`. `first=True` also fires on the first call, and
    `steps=0` never fires. With `comm`, the largest step of any rank decides.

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
        self._largest = whole_number("start", start)
        self._own: int | None = None
        self._first = bool(first)
        self._comm = resolve(comm)

    def __call__(self, step: SupportsInt) -> bool:
        """Tell whether to fire at `step`. With `comm`, collective: one allgather."""

        def prepare() -> tuple[int, int, bool]:
            own = whole_number("step", step)
            if self._own is not None:
                _check_forward(self._own, own)
            return own, self._largest, self._first

        ranks = exchange(self._comm, f"Every({self._steps})", prepare)
        largest, previous, first = map(max, zip(*ranks))
        _check_forward(previous, largest)
        self._own, self._largest, self._first = ranks[self._comm.rank][0], largest, False
        return self._steps > 0 and (first or largest // self._steps > previous // self._steps)


def _check_forward(previous: int, step: int) -> None:
    if step < previous:
        raise ValueError(
            f"step went back from {previous} to {step}. To start again, build a new Every."
        )


class EverySeconds:
    """A schedule that fires once `seconds` have passed since it was built or last fired.

    With `comm`, rank 0's clock decides.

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
        """Tell whether to fire now. With `comm`, collective: one allgather."""

        def prepare() -> tuple[bool, float]:
            now = self._clock()
            return bool(now - self._since >= self._seconds), now

        ranks = exchange(self._comm, f"EverySeconds({self._seconds:g})", prepare)
        due = ranks[0][0]
        if due:
            self._since = ranks[self._comm.rank][1]
        return due
