import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.testing import check_reducer, run_ranks
from tests.stored_subclasses import Count
from tests.support import NAN, assert_same, mpiexec, needs_mpi, pickled, run, through_json

EACH = {"t": rlm.PerWorker(across=rlm.Concat())}


@pytest.mark.parametrize(
    ("across", "wanted"), [(rlm.Mean(), 6.0), (rlm.Max(), 8), (rlm.Concat(), np.array([4, 8]))]
)
def test_time_by_phase(across, wanted):
    def rank(comm):
        metrics = rlm.Metrics({"t": rlm.PerWorker(across=across)}, comm=comm)
        for _ in range(4):
            metrics.add({"t": comm.rank + 1})
        return metrics.reduce(), metrics.reduce()

    assert_same(run_ranks(rank, 2), [({"t": wanted}, {})] * 2)


@pytest.mark.parametrize(
    "reducer",
    [
        rlm.PerWorker(),
        rlm.PerWorker(rlm.Last(), rlm.Stats()),
        rlm.PerWorker(rlm.Mean(), rlm.Quantiles(0.5)),
        rlm.PerWorker(Count(0), rlm.Sum()),
    ],
    ids=repr,
)
def test_the_laws(reducer):
    check_reducer(reducer)


WITHIN = [(rlm.Sum(), np.sum), (rlm.Mean(), np.mean), (rlm.Last(), lambda values: values[-1])]
ACROSS = [(rlm.Mean(), np.mean), (rlm.Min(), np.min), (rlm.Concat(), np.array)]
events = st.lists(st.floats(-9, 9) | st.just(NAN), max_size=4)


@given(
    st.sampled_from(WITHIN),
    st.sampled_from(ACROSS),
    st.lists(st.lists(events, min_size=3, max_size=3), min_size=1, max_size=3),
    st.lists(st.sampled_from(["sync", "resume", "merge back", "peek"]), min_size=3, max_size=3),
)
def test_each_rank_is_one_worker_whatever_comes_between(within, across, ranks, breaks):
    rules = {"t": rlm.PerWorker(within[0], across[0])}

    def rank(comm):
        metrics = rlm.Metrics(rules, comm=comm)
        for values, between in zip(ranks[comm.rank], breaks):
            for value in values:
                metrics.add({"t": value})
            if between == "resume":
                state = through_json(metrics.state_dict())
                metrics = rlm.Metrics(rules, comm=comm)
                metrics.load_state_dict(state)
            elif between == "merge back":
                metrics.merge(metrics.drain())
            else:
                getattr(metrics, between)()
        metrics.add({"t": []})
        return metrics.reduce()["t"]

    present = [[value for values in own for value in values if value == value] for own in ranks]
    numbers = [within[1](values) for values in present if values]
    wanted = across[1](numbers) if numbers else across[0].result(across[0].empty())
    assert_same(run_ranks(rank, len(ranks))[-1], wanted, floor=1e-12)


def test_ranks_come_first_and_then_actors_by_arrival():
    def rank(comm):
        metrics = rlm.Metrics(EACH, comm=comm)
        actors = [rlm.Metrics(EACH) for _ in range(2)]
        for _ in range(2):
            for index, actor in enumerate(actors):
                actor.add({"t": 100 * (comm.rank + 1) - 10 * index})
                metrics.merge(pickled(actor.drain()))
        metrics.add({"t": comm.rank})
        return metrics.reduce()["t"].tolist()

    assert run_ranks(rank, 2) == [[0, 1, 200, 180, 400, 380]] * 2


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: rlm.PerWorker(rlm.Sum), TypeError, "of must"),
        (lambda: rlm.PerWorker(across="max"), TypeError, "across must"),
        (lambda: rlm.PerWorker(rlm.Stats()), ValueError, "one number"),
        (lambda: rlm.PerWorker(rlm.Concat()), ValueError, "one number"),
        (lambda: rlm.PerWorker(rlm.Lifetime()), ValueError, "of cannot"),
        (lambda: rlm.PerWorker(rlm.PerWorker()), ValueError, "of cannot"),
        (lambda: rlm.PerWorker(across=rlm.Window(2)), ValueError, "across cannot"),
        (lambda: rlm.Window(2, rlm.PerWorker()), ValueError, "of cannot"),
        (lambda: rlm.Lifetime(rlm.PerWorker()), ValueError, "of cannot"),
    ],
)
def test_bad_arguments(build, error, words):
    with pytest.raises(error, match=words):
        build()


@needs_mpi
@pytest.mark.distributed
def test_a_sync_and_a_resume_on_real_ranks(tmp_path):
    job = "-m", "tests.jobs.resume_job", tmp_path / "state.json"
    run(*mpiexec(2, *job, "save"))
    assert run(*mpiexec(2, *job, "load")).strip() == "[6, 12] 108"
    assert run(*mpiexec(3, *job, "load")).strip() == "[6, 12, 6] 110"


@pytest.mark.parametrize(
    "restart", [rlm.Metrics.reset, lambda m: m.load_state_dict(m.state_dict())]
)
def test_an_actor_stays_one_worker_through_a_reset_or_a_load(restart):
    driver, actor = rlm.Metrics(EACH), rlm.Metrics(EACH)
    for seconds in (1, 2):
        actor.add({"t": seconds})
        driver.merge(actor.drain())
        restart(actor)
    assert driver.reduce()["t"].tolist() == [3]
