"""Refuse a function whose call does not run its body, since a test of it would check nothing."""

import inspect
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def call_plainly(fn: Callable[..., T], *arguments: object) -> T:
    """Return `fn(*arguments)`, unless the call only made a coroutine or a generator."""
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError("fn yields, so calling it runs nothing. Return its result instead.")
    result = fn(*arguments)
    if inspect.iscoroutine(result):
        result.close()  # Otherwise Python would warn that it was never awaited.
        raise TypeError(
            "fn gives a coroutine, as an async def does, so calling it runs nothing. "
            "Pass a plain function, which may call asyncio.run."
        )
    return result
