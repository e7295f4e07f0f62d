"""`run_ranks` behaves as processes would, and fails at once."""

import functools
import pickle
import sys

import pytest

from rlmetrics.testing import run_ranks


@pytest.mark.timeout(20)  # The group's own time-out is 60 seconds.
def test_run_ranks_raises_the_cause_at_once():
    with pytest.raises(ZeroDivisionError):
        run_ranks(lambda comm: comm.allgather(1 / (2 - comm.rank)), 3)
    with pytest.raises(RuntimeError, match="Rank 0 ended"):
        run_ranks(lambda comm: comm.rank and comm.allgather(1), 2)


def test_run_ranks_names_the_rank_that_raised():
    with pytest.raises(KeyError) as caught:
        run_ranks(lambda comm: comm.allgather({0: "a", 1: "b", 3: "d"}[comm.rank]), 4)
    assert caught.value.args == (2,)
    if sys.version_info >= (3, 11):
        assert caught.value.__notes__ == ["Raised on rank 2 of 4."]


async def coroutine(comm):
    raise AssertionError


def generator(comm):
    yield


async def async_generator(comm):
    yield


@pytest.mark.parametrize(
    "fn",
    [
        coroutine,
        lambda comm: coroutine(comm),
        functools.partial(coroutine),
        generator,
        async_generator,
    ],
)
def test_run_ranks_refuses_a_function_that_would_not_run(fn):
    with pytest.raises(TypeError, match="runs nothing"):
        run_ranks(fn, 2)


def test_run_ranks_pickles():
    sent = [1]
    assert run_ranks(lambda comm: comm.allgather(sent)[0] is sent, 1) == [False]
    with pytest.raises((pickle.PicklingError, AttributeError)):
        run_ranks(lambda comm: comm.allgather(lambda: 1), 2)
