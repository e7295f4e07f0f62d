"""The one place that notices `os.fork`, and tells the child's objects that they are copies."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def _after_fork(self) -> None:
        """Become a copy. This runs in the child, which has only the thread that forked."""


_WATCHED: weakref.WeakValueDictionary[int, ForkAware] = weakref.WeakValueDictionary()


def watch(owner: ForkAware) -> None:
    """Call `owner._after_fork()` in each child that is forked while `owner` lives."""
    _WATCHED[id(owner)] = owner


def watched() -> list[ForkAware]:
    """All that are being watched. Unlike a loop over the dict, this is safe among threads."""
    owners = [reference() for reference in _WATCHED.valuerefs()]
    return [owner for owner in owners if owner is not None]


def _tell_all() -> None:
    for owner in watched():
        owner._after_fork()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_tell_all)
