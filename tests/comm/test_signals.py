"""Ctrl-C never takes a rank out of an allgather between two of its frames."""

import itertools
import signal
import sys

import numpy as np
import pytest

from rlmetrics.comm._frames import allgather_framed
from tests.support.interrupts import handler_at

TWO_FRAMES = bytes(20_000)


class Transport:
    """The transport of a lone rank, which sends itself `signals` in its first round."""

    def __init__(self, *signals):
        self.signals = signals
        self.rounds = 0

    def __call__(self, frame):
        if self.rounds == 0:
            for number in self.signals:
                signal.raise_signal(number)
        self.rounds += 1
        return np.stack([frame])


@pytest.fixture(autouse=True)
def handlers():
    """Ctrl-C raises as in a terminal, and SIGTERM as in a job that saves before it is preempted."""
    wanted = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: lambda *_: sys.exit()}
    before = {number: signal.signal(number, handler) for number, handler in wanted.items()}
    yield wanted
    for number, handler in before.items():
        signal.signal(number, handler)


def installed(handlers):
    return {number: signal.getsignal(number) for number in handlers}


def test_ctrl_c_at_any_point_is_raised_before_the_first_frame_or_after_the_last(handlers):
    rounds = set()
    for point in itertools.count():
        transport = Transport()
        arguments = allgather_framed, transport, TWO_FRAMES
        try:
            reached = handler_at(point, lambda: signal.raise_signal(signal.SIGINT), *arguments)
        except KeyboardInterrupt:
            rounds.add(transport.rounds)
        else:
            assert not reached, f"the signal at point {point} was lost"
            break
        assert installed(handlers) == handlers
    assert rounds == {0, 2}


def test_a_users_handler_runs_once_after_the_last_frame(handlers):
    transport = Transport(signal.SIGINT)
    seen = []
    handlers[signal.SIGINT] = lambda number, frame: seen.append((number, transport.rounds))
    signal.signal(signal.SIGINT, handlers[signal.SIGINT])
    assert allgather_framed(transport, TWO_FRAMES) == [TWO_FRAMES]
    assert seen == [(signal.SIGINT, 2)]
    assert installed(handlers) == handlers


def test_no_other_signal_is_held_back():
    transport = Transport(signal.SIGTERM)
    with pytest.raises(SystemExit):
        allgather_framed(transport, TWO_FRAMES)
    assert transport.rounds == 0


def test_a_second_ctrl_c_does_not_wait(handlers):
    transport = Transport(signal.SIGINT, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        allgather_framed(transport, TWO_FRAMES)
    assert transport.rounds == 0
    assert installed(handlers) == handlers


def test_an_ignored_signal_stays_ignored():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert allgather_framed(Transport(signal.SIGINT), TWO_FRAMES) == [TWO_FRAMES]
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
