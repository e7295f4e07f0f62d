"""A stopwatch that works as a context manager and as a decorator."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class _Owner(Protocol):
    """What a timer needs of its `Metrics`."""

    _clock: Callable[[], float]

    def add(self, tree: dict[str | int, float], /) -> None: ...

    def timer(self, name: str) -> Timer: ...


class _Start(NamedTuple):
    frame: FrameType
    thread: int
    time: float


class Timer:
    """What `Metrics.timer` returns: a context manager, and a decorator of functions and coroutines.

    Each use adds its seconds as one value, also if the timed code raises. Uses may nest, and may
    overlap among threads and coroutines.

    >>> from rlmetrics import Metrics
    >>> metrics = Metrics(clock=iter([0, 1, 4, 9]).__next__)
    >>> timer: Timer = metrics.timer("seconds")
    >>> with timer:
    ...     pass
    >>> metrics.reduce()
    {'seconds': 3.0}
    """

    def __init__(self, _metrics: _Owner, _key: str | int) -> None:
        self._metrics = _metrics
        self._key = _key
        self._starts: list[_Start] = []

    def __enter__(self) -> None:
        self._starts.append(_Start(sys._getframe(1), threading.get_ident(), self._metrics._clock()))

    def __exit__(self, *exception: object) -> None:
        now = self._metrics._clock()
        start = self._start_for(sys._getframe(1))
        self._starts.remove(start)
        self._metrics.add({self._key: now - start.time})

    def _start_for(self, frame: FrameType) -> _Start:
        """A `with` ends in the frame where it began, which tells coroutines on one thread apart."""
        starts = self._starts.copy()
        in_frame = [start for start in starts if start.frame is frame]
        in_thread = [start for start in starts if start.thread == threading.get_ident()]
        # An `ExitStack` enters and leaves from other frames, and perhaps from another thread.
        candidates = in_frame or in_thread or starts
        return candidates[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._metrics).timer, (self._metrics, self._key)

    def __call__(self, function: F) -> F:
        """Return `function` with each of its calls timed.

        Args:
            function: A function or a coroutine function, but no generator.

        >>> from rlmetrics import Metrics
        >>> metrics = Metrics(clock=iter([0, 1, 4, 9]).__next__)
        >>> @metrics.timer("seconds")
        ... def update():
        ...     pass
        >>> update()
        >>> metrics.reduce()
        {'seconds': 3.0}
        """
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"{function!r} is a generator, whose call returns before its work is done. "
                "Put `with metrics.timer(...)` inside it."
            )

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def timed_coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        return cast(F, timed_coroutine if inspect.iscoroutinefunction(function) else timed)
