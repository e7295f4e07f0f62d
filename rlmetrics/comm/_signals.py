"""Keep signal handlers, which may raise, out of a block that must run to its end."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]

_SIGNALS = signal.valid_signals()


@contextlib.contextmanager
def signals_postponed() -> Iterator[None]:
    """Run the handler of a signal that comes during the block, such as Ctrl-C's, after it.

    The same signal a second time is handled at once, so that a user can leave a block that hangs.
    """
    handlers = _python_handlers()
    postponed: dict[int, FrameType | None] = {}
    # A handler may raise while the others are being put back, and so leave `postpone` installed.
    # Once the block is over, it therefore passes each signal straight on.
    is_over = False

    def postpone(number: int, frame: FrameType | None) -> None:
        if is_over or number in postponed:
            handlers[number](number, frame)
        else:
            postponed[number] = frame

    def restore(number: int) -> None:
        if signal.getsignal(number) is postpone:  # A handler that ran may have installed another.
            signal.signal(number, handlers[number])
        if number in postponed:
            handlers[number](number, postponed[number])

    with contextlib.ExitStack() as at_end:
        try:
            for number in handlers:
                at_end.callback(restore, number)
                signal.signal(number, postpone)
            yield
        finally:
            is_over = True


def _python_handlers() -> dict[int, _Handler]:
    """The handlers that could run on this thread. Python runs them on the main thread only."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    return {number: handler for number, handler in handlers.items() if callable(handler)}
