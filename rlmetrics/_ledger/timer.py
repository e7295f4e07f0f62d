"""A stopwatch that works as a context manager and as a decorator."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class Timer:
    """Hands the seconds spent to `record`, also if the timed code raises."""

    def __init__(self, clock: Callable[[], float], record: Callable[[float], None]) -> None:
        self._clock = clock
        self._record = record
        self._starts: dict[int, list[float]] = {}  # A stack for each thread, for reuse and nesting.

    def __enter__(self) -> None:
        self._starts.setdefault(threading.get_ident(), []).append(self._clock())

    def __exit__(self, *exception: object) -> None:
        now, thread = self._clock(), threading.get_ident()
        start = self._starts[thread].pop()
        if not self._starts[thread]:
            del self._starts[thread]
        self._record(now - start)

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
            with Timer(self._clock, self._record):  # Coroutines overlap within one thread.
                return await function(*args, **kwargs)

        return cast(F, timed_coroutine if inspect.iscoroutinefunction(function) else timed)
