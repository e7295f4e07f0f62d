"""A lock that survives Ctrl-C, `os.fork` and copying, and never waits for its own thread."""

import _thread
import os
import weakref
from typing import Any


class Lock(_thread.RLock):  # type: ignore[misc]
    """Take it by `with lock.unheld():`.

    Entering and leaving are CPython's own, in C, so no signal can come between them and the block.
    A copy is a new lock.
    """

    _is_owned: Any
    _at_fork_reinit: Any

    def __init__(self, owner: str) -> None:
        self._owner = owner
        _ALL.add(self)

    def unheld(self) -> "Lock":
        """Return the lock, unless this thread holds it, as under a signal handler."""
        if self._is_owned():
            raise RuntimeError(
                f"This {self._owner} was called from inside one of its own calls, as by a signal "
                "handler. Set a flag in the handler, and act on it in the training loop."
            )
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, (self._owner,)


_ALL: weakref.WeakSet[Lock] = weakref.WeakSet()


def _free_in_child() -> None:
    """A child has only the thread that forked, so no other can ever release its locks."""
    for lock in _ALL:
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)
