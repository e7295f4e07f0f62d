"""Keep `torch.compile` out of our code, which it would otherwise trace and miscompile."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_WRAPPED: dict[Callable[..., Any], Any] = {}


def uncompiled(function: F) -> F:
    """`function`, which runs as plain Python even if its caller is compiled."""
    if "torch._dynamo" not in sys.modules:  # Nothing can be compiled before that is imported.
        return function
    if function not in _WRAPPED:
        _WRAPPED[function] = sys.modules["torch"].compiler.disable(function)
    wrapped: F = _WRAPPED[function]
    return wrapped
