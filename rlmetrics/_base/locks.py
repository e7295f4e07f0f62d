"""A lock that survives Ctrl-C and `os.fork`, and never waits for its own thread."""

import _thread
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_PATIENCE = 2.0  # Seconds.
_ADVICE = "as by a signal handler. Set a flag in the handler, and act on it in the training loop."


class NestedCallError(RuntimeError):
    """A call was refused because it came from inside another."""


class Lock(_thread.RLock):  # type: ignore[misc]
    """Take it by `with lock.unheld():`.

    Entering and leaving are CPython's own, in C, so no signal can come between them and the block.
    """

    __slots__ = ("_owner",)

    _is_owned: Any
    _at_fork_reinit: Any

    def __init__(self, owner: str) -> None:
        self._owner = owner
        _ALL[id(self)] = self

    def unheld(self) -> "Lock":
        """Return the lock, unless this thread holds it, as under a signal handler."""
        if self._is_owned():
            raise NestedCallError(
                f"This {self._owner} was called from inside one of its own calls, {_ADVICE}"
            )
        return self

    def run(self, action: Callable[[], T]) -> T:
        """Call `action` under a lock that is taken both before and after others.

        A thread that holds another lock soon gives up, since this one's holder may need that.
        """
        self.unheld()
        try:
            while not self.acquire(timeout=_PATIENCE):
                if any(lock._is_owned() for lock in _living()):
                    raise NestedCallError(
                        f"This {self._owner} is busy in another thread, and was called from inside "
                        f"a call that that thread may be waiting for, {_ADVICE}"
                    )
            return action()
        finally:
            try:  # noqa: SIM105
                self.release()
            except RuntimeError:  # It was never taken.
                pass


_ALL: weakref.WeakValueDictionary[int, Lock] = weakref.WeakValueDictionary()


def _living() -> list[Lock]:
    """Unlike a loop over `_ALL`, this is safe while other threads make locks."""
    return [lock for reference in _ALL.valuerefs() if (lock := reference())]


def _free_in_child() -> None:
    """A child has only the thread that forked, so no other can ever release its locks."""
    for lock in _living():
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)
