"""Interrupt a call at each point where CPython looks for signals."""

import contextlib
import inspect
import itertools
import os
import signal
import sys
import traceback


def may_handle_signals(event, function):
    """The start of each Python function, and the end of each function in C.

    An error before a call into C would skip it, even a lock's `__exit__`, as no signal can.
    """
    return event in ("call", "c_return")


def handler_at(point, handler, call, *arguments, is_point=may_handle_signals):
    """Run `handler()` inside `call`, as a signal's would be, and tell whether it came that far.

    `is_point(event, function)` picks the points among the events of `sys.setprofile`.
    """
    points = itertools.count()
    reached = False

    def profile(frame, event, argument):
        nonlocal reached
        if frame.f_code is handler_at.__code__:
            return
        # What is raised while a generator is thrown away is only printed, as Python does with any.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if event == "call" and is_generator and frame.f_lasti > 4:
            return
        if is_point(event, argument) and next(points) == point:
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


def count_points(call, *arguments):
    """Run `call`, and count its points. That is also a measure of its work that needs no clock."""
    points = []

    def note(event, function):
        points.append(may_handle_signals(event, function))
        return False

    handler_at(0, None, call, *arguments, is_point=note)
    return points.count(True)


def signal_child_at(point, number, call, *arguments, is_point=may_handle_signals):
    """Run `call` in a fork that gets a real signal at one point. Tell whether it came that far."""
    finished = 0
    failed = 1
    signalled = 3
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (finished, signalled, -number), code
        return code != finished

    def send():
        os.kill(os.getpid(), number)

    try:
        reached = handler_at(point, send, call, *arguments, is_point=is_point)
        os._exit(signalled if reached else finished)
    except KeyboardInterrupt:
        os._exit(signalled)
    except BaseException:
        traceback.print_exc()
        os._exit(failed)


@contextlib.contextmanager
def ctrl_c_after(seconds):
    """End the block by a real signal, unless it ends first.

    It borrows the timer of the tests' time-out, and hands it back.
    """
    is_over = False

    def ring(_, frame):
        if is_over:
            return
        # The signal can come while the block is being entered or left. Then it comes again soon.
        if frame.f_globals is globals() or frame.f_globals is vars(contextlib):
            signal.setitimer(signal.ITIMER_REAL, 1e-4)
        else:
            raise KeyboardInterrupt

    remaining, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    before = signal.signal(signal.SIGALRM, ring)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            yield
    finally:
        is_over = True
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        signal.setitimer(signal.ITIMER_REAL, remaining)
