"""A stopwatch that works as a context manager and as a decorator."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from rlmetrics.metrics import Metrics

F = TypeVar("F", bound=Callable[..., Any])


class Timer:
    """Adds the seconds spent to `metrics` under `key`, also if the timed code raises."""

    def __init__(self, metrics: "Metrics", key: str | int) -> None:
        self._metrics, self._key = metrics, key
        self._starts: list[tuple[FrameType, int, float]] = []  # With the thread of each.

    def __enter__(self) -> None:
        self._starts.append((sys._getframe(1), threading.get_ident(), self._metrics._clock()))

    def __exit__(self, *exception: object) -> None:
        # A `with` ends in the frame where it began, which tells coroutines on one thread apart.
        now, frame, thread = self._metrics._clock(), sys._getframe(1), threading.get_ident()
        start = max(self._starts[::-1], key=lambda start: (start[0] is frame, start[1] == thread))
        self._starts.remove(start)
        self._metrics.add({self._key: now - start[2]})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._metrics).timer, (self._metrics, self._key)

    def __call__(self, function: F) -> F:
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
