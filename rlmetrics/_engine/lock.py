"""A lock that raises where a plain one would wait for its own thread for ever."""

import threading
from collections.abc import Callable


class Lock:
    """Not re-entrant. A thread comes back for it when a signal handler interrupts its holder."""

    def __init__(self) -> None:
        lock = threading.RLock()
        self.acquire, self.release = lock.acquire, lock.release
        self.is_mine: Callable[[], bool] = lock._is_owned  # type: ignore[attr-defined]

    def reentry_error(self) -> RuntimeError:
        return RuntimeError(
            "This Metrics was called from inside one of its own calls, as by a signal handler. "
            "Set a flag in the handler, and act on it in the training loop."
        )

    def __enter__(self) -> None:
        if self.is_mine():
            raise self.reentry_error()
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()
