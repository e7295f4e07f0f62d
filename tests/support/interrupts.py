"""Interrupt a call at each point where CPython looks for signals."""

import contextlib
import inspect
import itertools
import signal
import sys
import time


def handler_at(point, handler, call, *arguments):
    """Run `handler()` inside `call`, as a signal's would be, and tell whether it came that far.

    The points are the start of each Python function and the end of each function in C.
    """
    points = itertools.count()
    reached = False

    def profile(frame, event, argument):
        nonlocal reached
        if event not in ("call", "c_return") or frame.f_code is handler_at.__code__:
            return
        # What is raised while a generator is thrown away is only printed, as Python does with any.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if event == "call" and is_generator and frame.f_lasti > 4:
            return
        if next(points) == point:
            reached = True
            sys.setprofile(None)
            handler()

    try:
        sys.setprofile(profile)
        call(*arguments)
    finally:
        sys.setprofile(None)
    return reached


def interrupt_at(point, call, *arguments, error=KeyboardInterrupt):
    """Raise `error` at one point inside `call`, and tell whether it came that far."""

    def interrupt():
        raise error

    try:
        return handler_at(point, interrupt, call, *arguments)
    except error:
        return True


@contextlib.contextmanager
def ctrl_c_after(seconds):
    """A real signal. It borrows the timer of the tests' time-out, and hands it back."""

    def ring(*_):
        raise KeyboardInterrupt

    remaining, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    before = signal.signal(signal.SIGALRM, ring)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            yield
            time.sleep(1)
    finally:
        signal.signal(signal.SIGALRM, before)
        signal.setitimer(signal.ITIMER_REAL, remaining)
