import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.support import pickled

RULES = {
    "all": rlm.Window(4, of=rlm.Concat()),
    "last": rlm.Last(),
    "ever": rlm.Lifetime(rlm.Last()),
}


def add(metrics, value, step=None):
    metrics.add(dict.fromkeys(RULES, value), step=step)


def newest(metrics):
    result = metrics.reduce()
    assert result["last"] == result["ever"] == result["all"][-1]
    return result["all"].tolist()


def test_a_window_is_not_one_ranks_tail():
    def rank(comm):
        metrics = rlm.Metrics({"r": rlm.Window(4)}, comm=comm)
        for value in (0, 0, 8, 8):
            metrics.add({"r": value})
        return metrics.reduce()

    assert run_ranks(rank, 2) == [{"r": 8}] * 2


@given(st.permutations(range(12)), st.lists(st.integers(0, 2), min_size=12, max_size=12))
def test_distinct_steps_make_it_exact(steps, owners):
    def rank(comm):
        metrics = rlm.Metrics(RULES, comm=comm)
        for step, owner in zip(steps, owners):
            if owner == comm.rank:
                add(metrics, step, 2**60 + step)
        return newest(metrics)

    assert run_ranks(rank, 3) == [[8, 9, 10, 11]] * 3


def test_a_later_interval_beats_a_greater_step():
    metrics = rlm.Metrics(RULES)
    add(metrics, 1, step=100)
    metrics.reduce()
    add(metrics, 2, step=5)
    add(metrics, 3)
    assert newest(metrics) == [1, 2, 3]


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=25))
def test_how_often_a_worker_drains_does_not_matter(events):
    def run(drains_early):
        driver, workers = rlm.Metrics(RULES), [rlm.Metrics(RULES) for _ in range(3)]
        partials = [[], [], []]
        for value, (index, drains) in enumerate(events):
            add(workers[index], value)
            if drains and drains_early:
                partials[index].append(pickled(workers[index].drain()))
        for earlier, worker in zip(partials, workers):
            for partial in (*earlier, worker.drain()):
                driver.merge(partial)
        return newest(driver)

    assert run(drains_early=True) == run(drains_early=False)


@pytest.mark.parametrize("merges_first", [True, False])
def test_a_drain_that_is_merged_back_keeps_its_place_in_the_window(merges_first):
    metrics = rlm.Metrics(RULES)
    add(metrics, [1, 2, 3])
    partial = metrics.drain()
    calls = [lambda: metrics.merge(partial), lambda: add(metrics, [4, 5])]
    for call in calls if merges_first else reversed(calls):
        call()
    assert metrics.reduce()["all"].tolist() == [2, 3, 4, 5]


def test_scalars_and_arrays_keep_their_order():
    metrics = rlm.Metrics({"x": rlm.Window(4, of=rlm.Sum())})
    for leaf in (1, [10, 100], 1000, [10_000], 100_000):
        metrics.add({"x": leaf})
    assert metrics.reduce() == {"x": 111_100}


@given(st.lists(st.sampled_from(["add", "add", "drain", "merge"])))
def test_merging_back_ones_own_drains_changes_nothing(events):
    metrics, drained, count = rlm.Metrics(RULES), [], 0
    for event in ("add", *events, "merge"):
        if event == "add":
            add(metrics, count := count + 1)
        elif event == "drain":
            drained.append(metrics.drain())
        while event == "merge" and drained:
            metrics.merge(drained.pop(0))
    assert newest(metrics) == list(range(1, count + 1))[-4:]


def test_a_window_goes_on_after_its_own_drain():
    metrics = rlm.Metrics({"x": rlm.Window(3, of=rlm.Concat())})
    for value in range(1, 9):
        metrics.add({"x": value})
        if value == 4:
            metrics.merge(metrics.drain())
    assert metrics.reduce()["x"].tolist() == [6, 7, 8]


@pytest.mark.parametrize("between", [repr, id])
@pytest.mark.parametrize("last", [2**53 + 1, 2**70, 0.25])
def test_the_last_value_is_exact_whenever_it_was_folded(between, last):
    metrics = rlm.Metrics({"x": rlm.Last()})
    for value in (0.5, 1, last):
        metrics.add({"x": value})
        between(metrics)
    assert repr(metrics.reduce()) == repr({"x": last})


class OwnLast(rlm.Last):
    pass


def saved_and_loaded(metrics):
    metrics.load_state_dict(metrics.state_dict())


@pytest.mark.parametrize("between", [id, repr, pickled, rlm.Metrics.sync, saved_and_loaded])
@pytest.mark.parametrize("form", [int, lambda x: [x], lambda x: [x] * 40_000])
@pytest.mark.parametrize("rule", [rlm.Last(), rlm.Window(1), OwnLast()], ids=repr)
def test_a_value_with_no_step_takes_the_last_one_of_its_key(rule, form, between):
    def last_of(*calls):
        metrics = rlm.Metrics({"*": rule})
        for key, value, step in calls:
            metrics.add({key: form(value)}, step=step)
            changed = between(metrics)
            metrics = changed if isinstance(changed, rlm.Metrics) else metrics
        return metrics.reduce()["lr"]

    assert last_of(("lr", 1, 5), ("lr", 2, None)) == 2
    assert last_of(("lr", 1, 5), ("lr", 2, 3), ("lr", 3, None)) == 1
    assert last_of(("other", 0, 9), ("lr", 1, None), ("lr", 2, 3)) == 2


def test_a_step_is_not_taken_from_another_worker_or_interval():
    metrics = rlm.Metrics(RULES)
    worker = rlm.Metrics(RULES)
    add(metrics, 0, step=9)
    metrics.reduce()
    add(worker, 1, step=5)
    metrics.merge(worker.drain())
    add(metrics, 2)
    assert newest(metrics) == [0, 2, 1]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 4), st.integers(0, 1)), min_size=1))
def test_a_peek_between_merges_changes_no_window(drains):
    def run(between):
        rules = {"x": rlm.Window(4, rlm.Concat())}
        driver = rlm.Metrics(rules)
        workers = [rlm.Metrics(rules) for _ in range(3)]
        for index, (worker, count, step) in enumerate(drains):
            workers[worker].add({"x": [10 * index + n for n in range(count)]}, step=step)
            driver.merge(workers[worker].drain())
            between(driver)
        return driver.reduce()["x"].tolist()

    assert run(rlm.Metrics.peek) == run(id)
