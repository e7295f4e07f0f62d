import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.support import NAN, Clock, shared_error

small = st.integers(-30, 30)


@given(small, small, st.integers(1, 9), st.sampled_from(["[)", "(]", "[]", "()"]), st.booleans())
def test_counting_equals_brute_force(start, stop, modulus, mode, far_out):
    shift = modulus * 10**30 * far_out
    inside = [
        n
        for n in range(start, stop + 1)
        if n % modulus == 0 and (n != start or mode[0] == "[") and (n != stop or mode[1] == "]")
    ]
    assert rlm.count_multiples(start + shift, stop + shift, modulus, mode) == len(inside)
    assert rlm.contains_multiple(start + shift, stop + shift, modulus, mode) is bool(inside)


def test_a_closed_point_is_not_empty():
    assert rlm.count_multiples(5, 5, 5, "[]") == 1
    assert rlm.count_multiples(5, 5, 5) == 0


def test_small_integers_do_not_wrap():
    assert rlm.contains_multiple(np.int8(100), np.int8(127), np.int8(100), "()") is False
    assert rlm.count_multiples(np.uint64(0), 1e6, np.float32(10)) == 100_000


@given(st.integers(0, 100), st.integers(1, 12))
def test_split_evenly_deals_like_cards(total, parts):
    assert rlm.split_evenly(total, parts) == [len(range(i, total, parts)) for i in range(parts)]


@pytest.mark.parametrize(
    ("call", "error", "argument"),
    [
        (lambda: rlm.count_multiples(0, 5, 0), ValueError, "modulus"),
        (lambda: rlm.count_multiples(0, 5, -2), ValueError, "modulus"),
        (lambda: rlm.count_multiples(0, 5, 2, "[["), ValueError, "mode"),
        (lambda: rlm.count_multiples(0, 5, 2, None), TypeError, "mode"),
        (lambda: rlm.count_multiples(0.5, 5, 2), ValueError, "start"),
        (lambda: rlm.count_multiples(0, NAN, 2), ValueError, "stop"),
        (lambda: rlm.count_multiples(0, "5", 2), TypeError, "stop"),
        (lambda: rlm.count_multiples(0, np.ones(2, int), 2), TypeError, "stop"),
        (lambda: rlm.split_evenly(-1, 2), ValueError, "total"),
        (lambda: rlm.split_evenly(1, 0), ValueError, "parts"),
        (lambda: rlm.Every(-1), ValueError, "steps"),
        (lambda: rlm.Every(True), TypeError, "steps"),
        (lambda: rlm.Every(1, comm="world"), TypeError, "comm"),
        (lambda: rlm.EverySeconds(NAN), ValueError, "seconds"),
        (lambda: rlm.EverySeconds(1, clock=3), TypeError, "clock"),
    ],
)
def test_bad_arguments_are_named(call, error, argument):
    with pytest.raises(error, match=argument):
        call()


def fired(every, steps):
    return [step for step in steps if every(step)]


def test_a_stride_misses_no_interval():
    assert fired(rlm.Every(10), range(4, 41, 4)) == [12, 20, 32, 40]


def test_no_burst_after_a_jump():
    assert fired(rlm.Every(10), [100, 101, 102]) == [100]


@given(st.integers(0, 9), st.integers(0, 30), st.lists(st.integers(0, 25)), st.booleans())
def test_every_equals_brute_force(steps, start, strides, first):
    every, previous = rlm.Every(steps, start=start, first=first), start
    for call, stride in enumerate(strides):
        passed = range(previous + 1, previous + stride + 1)
        due = steps > 0 and ((first and call == 0) or any(n % steps == 0 for n in passed))
        previous += stride
        assert every(previous) is due


def test_a_step_that_goes_back_changes_nothing():
    every = rlm.Every(10, start=15)
    with pytest.raises(ValueError, match="from 15 to 3"):
        every(3)
    assert fired(every, [19, 20]) == [20]


def test_the_largest_step_decides():
    steps = [[3, 6, 9, 12], [7, 14, 15, 21]]

    def answers(comm):
        return list(map(rlm.Every(10, comm=comm), steps[comm.rank]))

    assert run_ranks(answers, 2) == [[False, True, False, True]] * 2


def test_one_rank_going_back_fails_all():
    def go_back(comm):
        every = rlm.Every(10, comm=comm)
        every(5)
        every([9, 4][comm.rank])

    assert "rank 1" in str(shared_error(go_back, 2))
    assert "Every(11)" in str(shared_error(lambda comm: rlm.Every(10 + comm.rank, comm=comm)(1), 2))


def test_rank_0_keeps_the_time():
    def answers(comm):
        clock = Clock()
        due = rlm.EverySeconds(5, comm=comm, clock=clock)
        for clock.now in [4, 5, 9, 30, 31] if comm.rank == 0 else [99] * 5:
            yield due()

    assert run_ranks(lambda comm: list(answers(comm)), 2) == [[False, True, False, True, False]] * 2
