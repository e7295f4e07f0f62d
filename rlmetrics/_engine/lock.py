"""A lock that survives Ctrl-C and `os.fork`, and the one place that notices a fork."""

import _thread
import os
import sys
import weakref
from collections.abc import Callable
from typing import Protocol


class ForkAware(Protocol):
    def _after_fork(self) -> None:
        """Become a copy. This runs in the child, which has only the thread that forked."""


_WATCHED: weakref.WeakValueDictionary[int, ForkAware] = weakref.WeakValueDictionary()


def watch_forks(owner: ForkAware) -> None:
    """Call `owner._after_fork()` in each child that is forked while `owner` lives.

    If it has a `_before_fork()`, that is called in the parent, which may be inside any other call.
    """
    _WATCHED[id(owner)] = owner


def _tell_all(event: str) -> None:
    # Unlike a loop over the dict, this is safe among threads. An owner that has gone is None.
    for reference in _WATCHED.valuerefs():
        owner = reference()
        if hasattr(owner, event):
            getattr(owner, event)()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(
        before=lambda: _tell_all("_before_fork"), after_in_child=lambda: _tell_all("_after_fork")
    )


class Lock(_thread.RLock):  # type: ignore[misc]
    """Take it by `with lock.not_nested():`, or by `with lock:` where a call may nest in itself."""

    __slots__ = ("_owner",)

    # CPython's own, and present from 3.10 to 3.15.
    _is_owned: Callable[[], bool]
    _at_fork_reinit: Callable[[], None]

    def __init__(self, owner: str) -> None:
        self._owner = owner  # The name of the class whose lock it is, for errors.
        watch_forks(self)

    # From Python 3.14, a signal can come between an `__enter__` that is written in C and its block,
    # which would leave the lock held. Leaving is CPython's own, and has no such gap.
    if sys.version_info >= (3, 14):

        def __enter__(self) -> bool:  # type: ignore[override]
            try:
                return self.acquire()
            except BaseException:
                if self._is_owned():
                    self.release()
                raise

    def is_held(self) -> bool:
        """Whether this thread holds the lock."""
        return self._is_owned()

    def not_nested(self) -> "Lock":
        """Return the lock, unless this thread holds it, as under a signal handler."""
        if self._is_owned():
            raise RuntimeError(
                f"This {self._owner} was called from inside one of its own calls, as by a signal "
                "handler. Set a flag in the handler, and act on it in the training loop."
            )
        return self

    def _after_fork(self) -> None:
        """Any other thread that held the lock is gone, and can never release it."""
        if not self._is_owned():
            self._at_fork_reinit()
