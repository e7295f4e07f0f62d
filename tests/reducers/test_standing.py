import pytest

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.support import INF, NAN, Clock, assert_same


def test_a_result_shares_nothing_with_the_standing_value():
    metrics = rlm.Metrics({"a": rlm.Lifetime(rlm.Concat()), "b": rlm.Window(3, of=rlm.Concat())})
    metrics.add({"a": [1], "b": [1]})
    for result in metrics.reduce().values():
        result[:] = 9
    assert metrics.reduce() == {"a": 1, "b": 1}


@pytest.mark.parametrize("of", [rlm.Concat(), rlm.Mean(axis=0)], ids=repr)
@pytest.mark.parametrize("standing", [rlm.Lifetime, lambda of: rlm.Window(9, of)])
def test_rows_that_clash_with_a_standing_value_are_refused_as_they_come(standing, of):
    metrics, worker = (rlm.Metrics({"x": standing(of)}) for _ in range(2))
    metrics.add({"x": [[1, 2]]})
    before = metrics.reduce()
    metrics.add({"loss": 1.0})
    worker.add({"x": [[1, 2, 3]]})
    for call in (lambda: metrics.merge(worker.drain()), lambda: metrics.add({"x": [1]})):
        with pytest.raises(ValueError, match=r"'x'.*shape \(2,\)"):
            call()
    metrics.add({"x": []})
    assert_same(metrics.reduce(), {**before, "loss": 1.0})


@pytest.mark.parametrize("infinity", [INF, -INF])
def test_an_ema_shows_an_infinity_once(infinity):
    metrics = rlm.Metrics({"x": rlm.Ema(0.5)})
    results = []
    for value in (1, infinity, 3):
        metrics.add({"x": value})
        results.append(metrics.reduce()["x"])
    assert results == [1, infinity, 2]


def test_rate_is_over_the_longest_ranks_interval():
    def rank(comm):
        clock = Clock()
        metrics = rlm.Metrics({"n": rlm.Rate()}, comm=comm, clock=clock)
        metrics.add({} if comm.rank else {"n": 8})
        clock.now = [1, 4][comm.rank]
        return metrics.reduce()

    assert run_ranks(rank, 2) == [{"n": 2}] * 2


def test_rate_when_no_time_passed():
    metrics = rlm.Metrics({"n": rlm.Rate()}, clock=Clock())
    metrics.add({"n": 8})
    assert_same(metrics.reduce(), {"n": NAN})


def test_rate_adds_up_the_intervals_of_one_worker():
    clock, rules, partials = Clock(), {"n": rlm.Rate()}, []
    workers = [rlm.Metrics(rules, clock=clock) for _ in range(2)]
    for clock.now in range(1, 11):
        for worker in workers:
            worker.add({"n": 100})
            partials.append(worker.drain())
    late_driver = rlm.Metrics(rules, clock=clock)
    late_driver.merge(*partials)
    assert late_driver.reduce() == {"n": 200}
    workers[0].merge(partials[0])
    clock.now += 1
    assert workers[0].reduce() == {"n": 50}
