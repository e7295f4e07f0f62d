import copy
import itertools
import json
import pickle
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import rlmetrics as rlm
from rlmetrics.testing import run_ranks, shards
from tests.support import (
    INF,
    NAN,
    ROOT,
    CutOffComm,
    assert_same,
    mpiexec,
    need_installed,
    needs_fork,
    needs_mpi,
    pickled,
    run,
    shared_error,
    through_json,
    torchrun,
)
from tests.support.interrupts import interrupt_at

RELEASE_0_3 = ROOT / "tests/fixtures/release_c25ddc9"


def stored_by_release_0_3(name):
    if np.lib.NumpyVersion(np.__version__) < "1.26.1":
        pytest.skip("this numpy cannot open the arrays that numpy 2 pickled")
    return pickle.loads((RELEASE_0_3 / f"{name}.pickle").read_bytes())


def synced(rounds_by_rank, shape=()):
    def rank(comm):
        normalizer = rlm.Normalizer(shape, comm=comm)
        for batch in rounds_by_rank[comm.rank]:
            normalizer.update(batch)
            normalizer.sync()
        return normalizer.moments

    results = run_ranks(rank, len(rounds_by_rank))
    assert results == [results[0]] * len(results)
    return results[0]


def test_old_data_is_not_counted_again():
    moments = synced([[1, 3, 5], [2, 4, 6]])
    assert_same([moments.count, moments.mean, moments.var()], [6, 3.5, 35 / 12])


def test_variances_are_not_averaged():
    moments = synced([[[0, 0, 0]], [[4]]])
    assert (moments.mean, moments.var()) == (1, 3)


def test_a_bad_observation_does_not_poison_it():
    assert synced([[1, INF, NAN, 3]]).mean == 2


def test_one_observation_is_not_a_batch():
    moments = synced([[[1, 2, 3]]], shape=(3,))
    assert (moments.count.tolist(), moments.mean.tolist()) == ([1, 1, 1], [1, 2, 3])


@given(arrays(np.float32, (9, 2, 3), elements=st.integers(-9, 9)), st.data())
def test_any_split_equals_numpy(batch, data):
    moments, pooled = synced([[p] for p in data.draw(shards(batch))], (2, 3)), batch.astype(float)
    assert_same([moments.mean, moments.std()], [pooled.mean(0), pooled.std(0)])


def test_scaling():
    normalizer, uncentred = rlm.Normalizer(3, clip=2), rlm.Normalizer(3, center=False, clip=None)
    for each in (normalizer, uncentred):
        each.update([[[0, 5, 1]], [[4, 5, NAN]]])
    assert_same(normalizer([[4, 5, 50], [-90, NAN, 1]]), np.array([[1, 0, 50], [-2, NAN, 1]]))
    assert_same(uncentred([90.0, 0, 7]), np.array([45.0, 0, 7]))
    dtypes = [normalizer(np.ones(3, dtype)).dtype for dtype in ("f2", "f4", "f8", "u1")]
    assert dtypes == ["f2", "f4", "f8", "f4"]
    assert normalizer.moments.count.tolist() == [2, 2, 1]
    normalizer.update([2, 5, 3])
    assert normalizer([2, 5, 3]).tolist() == [0, 0, 1]


def test_dict_observations():
    normalizer = rlm.Normalizer({"arm": {"angle": 1}})
    normalizer.update({"arm": {"angle": [[1], [3]]}, "image": "unread"})
    observation = {"image": "unread", "arm": {"angle": [3], "id": 7}}
    assert normalizer(observation) == {"image": "unread", "arm": {"angle": 1, "id": 7}}
    assert observation["arm"]["angle"] == [3]
    assert normalizer.moments["arm"]["angle"].mean == 2


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        ({"a": [1]}, ValueError, "lacks 'b'"),
        ({"a": [1], "b": [1, 2, 3]}, ValueError, r"x\['b'\] must have shape \(2,\).*\(3,\)"),
        ({"a": [1], "b": 1}, ValueError, "must have shape"),
        ({"a": [1], "b": "xy"}, TypeError, r"x\['b'\]"),
        ([1], TypeError, "must be a dict"),
    ],
)
def test_a_bad_update_changes_nothing(x, error, words):
    normalizer = rlm.Normalizer({"a": 1, "b": 2})
    with pytest.raises(error, match=words):
        normalizer.update(x)
    assert normalizer.moments["a"].count == 0


def test_actors_count_everything_once():
    driver, workers = rlm.Normalizer(1), [rlm.Normalizer(1), rlm.Normalizer(1)]
    for turn in range(3):
        for index, worker in enumerate(workers):
            worker.update([2 * turn + index])
            driver.merge(pickled(worker.drain()))
            assert worker.moments.count == 2 * turn + 1 + (turn == 2 and index == 0)
        if turn == 1:
            workers[0].update([6])
        for worker in workers:
            worker.adopt(driver.moments)
    assert_same([driver.moments.count, driver.moments.var()], [np.array([7]), np.array([4.0])])
    assert workers[0].moments == workers[1].moments == driver.moments
    with pytest.raises(ValueError, match=r"shape \(1,\), got \(2,\)"):
        driver.merge(rlm.Normalizer(2).drain())
    with pytest.raises(TypeError, match="Moments"):
        workers[0].adopt(driver)


def reloaded(original):
    """A new normalizer with the state of `original`, whose shape is (2,)."""
    loaded = rlm.Normalizer(2)
    loaded.load_state_dict(through_json(original.state_dict()))
    return loaded


each_kind_of_copy = pytest.mark.parametrize(
    "duplicate", [pickled, copy.copy, copy.deepcopy, reloaded]
)


def having(*values, comm=None):
    """A normalizer with two features, the second of which never has a value."""
    normalizer = rlm.Normalizer(2, comm=comm)
    return given_more(normalizer, *values)


def given_more(normalizer, *values):
    normalizer.update(np.reshape([[value, NAN] for value in values], (-1, 2)))
    return normalizer


def assert_has(normalizer, *values):
    moments = normalizer.moments
    assert (moments.count.tolist(), moments.nans.tolist()) == ([len(values), 0], [0, len(values)])
    got = [moments.mean[0], moments.std()[0], moments.min[0], moments.max[0]]
    assert got == pytest.approx([np.mean(values), np.std(values), min(values), max(values)])


@pytest.mark.parametrize("duplicate", [pickled, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("comes_back", [False, True])
def test_copies_as_workers_count_everything_once(duplicate, comes_back):
    driver = rlm.Normalizer(())
    for turn in range(10):
        workers = [duplicate(driver) for _ in range(4)]
        for worker in workers:
            worker.update([turn, turn + 1])
        driver.merge(*[(pickled(worker) if comes_back else worker).drain() for worker in workers])
    moments = driver.moments
    assert_same([moments.count, moments.mean, moments.var(), moments.max], [80, 5.0, 8.5, 10])


@each_kind_of_copy
@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda driver: None,
        rlm.Normalizer.drain,
        rlm.Normalizer.sync,
        lambda driver: driver.load_state_dict(driver.state_dict()),
    ],
)
def test_what_a_copy_inherited_counts_once_in_the_original(duplicate, meanwhile):
    driver = having(1, 2)
    idle = duplicate(driver)
    busy = given_more(duplicate(driver), 9)
    given_more(driver, 4)
    meanwhile(driver)
    assert_has(busy, 1, 2, 9)
    driver.merge(idle.drain(), pickled(busy.drain()))
    driver.merge(given_more(busy, 7).drain())
    assert_has(driver, 1, 2, 4, 9, 7)


@each_kind_of_copy
def test_a_workers_own_values_reach_the_driver_by_way_of_a_copy(duplicate):
    driver = having(1)
    driver.merge(duplicate(having(2, 3)).drain(), duplicate(having(5)).drain())
    assert_has(driver, 1, 2, 3, 5)


def test_a_driver_and_its_worker_go_back_to_their_own_states_together():
    driver, worker = having(1), having(2)
    states = driver.state_dict(), worker.state_dict()
    for value in (3, 4, 5):
        driver.merge(given_more(worker, value).drain())
        assert_has(driver, 1, 2, value)
        driver.load_state_dict(states[0])
        worker.load_state_dict(states[1])


def test_a_state_that_is_loaded_twice_still_counts_once():
    driver, worker = having(1, 2), having()
    for value in (3, 4):
        worker.load_state_dict(driver.state_dict())
        given_more(worker, value)
    driver.merge(worker.drain())
    assert_has(driver, 1, 2, 4)


def test_workers_that_chance_to_see_the_same_all_count():
    driver = having()
    for worker in (having(1, 2), having(1, 2)):
        worker.state_dict()
        driver.merge(pickled(worker).drain())
    assert_has(driver, 1, 2, 1, 2)


@each_kind_of_copy
def test_copies_count_once_where_they_meet_each_other(duplicate):
    original = having(1, 2)
    driver, first, second = (given_more(duplicate(original), value) for value in (3, 4, 5))
    stranger = having(6)
    drained = first.drain(), second.drain()
    driver.merge(*drained)
    stranger.merge(drained[0].merge(drained[1]))
    assert_has(driver, 1, 2, 3, 4, 5)
    assert_has(stranger, 1, 2, 4, 5, 6)


@each_kind_of_copy
def test_a_copy_that_adopts_its_original_counts_its_inheritance_once(duplicate):
    driver = having(1, 2)
    worker = given_more(duplicate(driver), 9)
    worker.adopt(pickled(given_more(driver, 4).moments))
    assert_has(worker, 1, 2, 4, 9)
    driver.merge(worker.drain())
    assert_has(driver, 1, 2, 4, 9)


@each_kind_of_copy
@pytest.mark.parametrize("way", ["the original after its copy", "through a third"])
def test_what_cannot_be_told_apart_is_refused_and_changes_nothing(duplicate, way):
    original = having(1, 2)
    between = having()
    between.merge(duplicate(original).drain())
    given_more(original, 3)
    receiver, sender = (original, between) if way == "through a third" else (between, original)
    before = receiver.moments
    with pytest.raises(ValueError, match="count twice"):
        receiver.merge(having(7).drain(), sender.drain())
    assert receiver.moments == before


@given(seed=st.integers(0, 2**32))
def test_in_any_order_an_observation_counts_once_or_the_merge_is_refused(seed):
    """The model of a normalizer is the set of its values that are new, and the set of all."""
    random = np.random.default_rng(seed)
    values = random.normal(1e6, 1, 40)
    crowd = [(having(), set(), set())]
    for value in values:
        normalizer, new, every = crowd[random.integers(len(crowd))]
        other, others_new, _ = crowd[random.integers(len(crowd))]
        action = random.choice(["update", "copy", "hand on"])
        if action == "update":
            given_more(normalizer, value)
            new.add(value)
            every.add(value)
        elif action == "copy":
            crowd.append((pickled(normalizer), set(new), set(every)))
        elif other is not normalizer:
            crowd = [member for member in crowd if member[0] is not other]
            try:
                normalizer.merge(other.drain())
            except ValueError:
                assert others_new & every
            else:
                new |= others_new
                every |= others_new
        if every:
            assert_has(normalizer, *every)


@pytest.mark.parametrize("values", [[], [NAN], [NAN, 6]])
def test_a_copy_of_one_number_may_bring_nothing_of_its_own(values):
    driver = rlm.Normalizer(())
    driver.update([1.0, 2.0])
    worker = pickled(driver)
    worker.update(values)
    worker.adopt(driver.moments)
    driver.merge(pickled(worker).drain())
    wanted = rlm.Moments.of([1, 2, *values])
    for got in (worker.moments, driver.moments):
        assert_same([got.count, got.nans, got.mean], [wanted.count, wanted.nans, wanted.mean])
        assert_same([got.var(), got.min], [wanted.var(), 1.0])


def test_leaving_out_an_inheritance_keeps_the_digits():
    values = 1e9 + np.random.default_rng(0).normal(size=(100_200, 2)) * [1e-3, 0]
    driver = rlm.Normalizer(2)
    driver.update(values[200:])
    for row in values[:200]:
        worker = copy.copy(driver)
        worker.update(row)
        driver.merge(worker.drain())
    np.testing.assert_allclose(driver.moments.std(), (values - 1e9).std(axis=0), rtol=1e-12)
    assert driver.moments.mean.tolist() == (1e9 + (values - 1e9).mean(axis=0)).tolist()


@pytest.mark.slow
def test_what_it_remembers_of_its_copies_is_bounded():
    driver = having(1)
    sizes = []
    for turn in range(1, 1201):
        driver = pickled(driver)
        driver.merge(pickled(given_more(pickled(driver), 1)).drain())
        if turn % 600 == 0:
            sizes.append(len(pickle.dumps(driver)))
    assert_has(driver, *[1] * 1201)
    assert sizes[1] < 1.1 * sizes[0]


@pytest.mark.parametrize("rank_0_keeps_the_original", [False, True])
def test_one_pickle_on_all_ranks_counts_once(rank_0_keeps_the_original):
    original = having(1, 2, comm=AnyRank())
    stored = pickle.dumps(original)

    def rank(comm):
        AnyRank.here.comm = comm
        keeps = rank_0_keeps_the_original and comm.rank == 0
        normalizer = given_more(original if keeps else pickle.loads(stored), 5 + comm.rank)
        normalizer.sync()
        assert_has(normalizer, 1, 2, 5, 6, 7)
        return normalizer.moments

    assert len(set(run_ranks(rank, 3))) == 1


class AnyRank:
    """Like a `TorchComm` on the default group, it stands for the rank of whoever uses it."""

    here = threading.local()
    rank = property(lambda self: getattr(self.here, "comm", rlm.LocalComm()).rank)
    size = property(lambda self: getattr(self.here, "comm", rlm.LocalComm()).size)

    def allgather(self, obj):
        return self.here.comm.allgather(obj)


def test_the_state_of_one_process_serves_all_ranks():
    alone = rlm.Normalizer(())
    alone.update([100, 300])

    def rank(comm):
        normalizer = rlm.Normalizer((), comm=comm)
        normalizer.load_state_dict(alone.state_dict())
        scaled = normalizer(300.0).item()
        normalizer.load_state_dict(normalizer.state_dict())
        normalizer.sync()
        return scaled, normalizer.moments.count

    assert run_ranks(rank, 2) == [(1, 2)] * 2


def test_the_state_and_pickles_of_release_0_3():
    # Each had [1, 10] and [3, 30] with speeds of 1 and 3 before a sync, and then [5, 20] and 5.
    original, its_copy, *_ = stored_by_release_0_3("others")
    loaded = rlm.Normalizer({"arm": 2, "speed": ()})
    loaded.load_state_dict(json.loads((RELEASE_0_3 / "normalizer.json").read_text()))
    its_copy.update({"arm": [7, 20], "speed": 7})
    original.merge(its_copy.drain())
    loaded.update({"arm": [7, 20], "speed": 7})
    for normalizer in (original, its_copy, loaded):
        normalizer.sync()
        arm, speed = normalizer.moments.values()
        assert_same([arm.mean, speed.count, speed.var()], [np.array([4.0, 20]), 4, 5.0])


def modules_in_pickle(value):
    return set(re.findall(rb"c(rlmetrics[\w.]*)\n", pickle.dumps(value, 2)))


def test_a_pickle_names_no_private_module():
    worker = pickled(having(1, 2))
    worker([0, 0])
    assert modules_in_pickle([pickled(worker), worker, worker.moments, worker.scaling]) == {
        b"rlmetrics.comm.protocol",
        b"rlmetrics.moments",
        b"rlmetrics.training.normalizer",
    }


def test_threads_share_one():
    normalizer = rlm.Normalizer(1)
    driver = rlm.Normalizer(1)

    def work(thread):
        for step in range(500):
            normalizer.update([thread])
            normalizer([0.0])
            if step % 50 == 0:
                driver.merge(normalizer.drain())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    driver.merge(normalizer.drain())
    for each in (normalizer, driver):
        assert each.moments.count.tolist() == [2000]
        assert each([1.5 + 1.25**0.5]) == pytest.approx(1)


@pytest.mark.parametrize("call", ["update", "merge", "sync", "drain"])
def test_ctrl_c_leaves_a_call_whole_or_undone(call):
    arguments = {"update": [[5, NAN]], "merge": [having(5).drain()]}.get(call, [])
    for point in itertools.count():
        normalizer = pickled(having(1, 2, 3))
        normalizer([0, 0])
        if not interrupt_at(point, getattr(normalizer, call), *arguments):
            break
        moments = normalizer.moments
        assert moments.count[0] in (3, 3 + len(arguments))
        assert normalizer.scaling.shift[0] == pytest.approx(moments.mean[0])
        given_more(normalizer, 1)  # The lock is free.
    assert point > 10


def test_under_a_launcher_only_a_sync_with_no_communicator_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for normalizer in (having(1, 2), pickled(having(1, 2))):
        with pytest.raises(ValueError, match=r"WORLD_SIZE=2.*LocalComm"):
            normalizer.sync()
        assert normalizer.drain().count[0] == 2
    having(1, 2, comm=rlm.LocalComm()).sync()


JOB = "-m", "tests.jobs.normalizer_job"


@pytest.mark.distributed
@pytest.mark.parametrize("engine", [pytest.param("fork", marks=needs_fork), "spawn", "ray"])
def test_copies_in_real_workers(engine):
    if engine == "ray":
        need_installed("ray")
    assert run(sys.executable, *JOB, engine).count("passed") == 1


@pytest.mark.distributed
@needs_mpi
@pytest.mark.parametrize(("launcher", "engine"), [(mpiexec, "mpi4py"), (torchrun, "torch")])
def test_under_a_real_launcher(launcher, engine):
    need_installed(engine)
    assert run(*launcher(2, *JOB, engine)).count("passed") == 2


def test_a_pickle_leaves_out_what_a_call_has_cached():
    normalizer = rlm.Normalizer(2)
    normalizer.update([[1, 10], [3, 30]])
    before = pickle.dumps(normalizer)
    assert normalizer([3, 10]).tolist() == [1, -1]
    assert pickle.dumps(normalizer) == before


def test_state():
    saver = rlm.Normalizer(2, comm=CutOffComm(0, 2))
    saver.update([[1, NAN], [3, NAN]])
    saver.drain()
    saver.update([5, NAN])
    state = through_json(saver.state_dict())
    same, other = (rlm.Normalizer(2, comm=CutOffComm(rank, 2)) for rank in range(2))
    same.load_state_dict(state)
    with pytest.warns(UserWarning, match="Normalizer.sync"):
        other.load_state_dict(state)
    assert same.moments == saver.moments
    assert other.moments.count.tolist() == [2, 0]
    with pytest.raises(ValueError, match=r"for shape \(2,\), not for \(3,\)"):
        rlm.Normalizer(3).load_state_dict(state)


def test_ranks_that_disagree_all_raise():
    def load_on_one(comm):
        normalizer = rlm.Normalizer(1, comm=comm)
        if comm.rank:
            normalizer.load_state_dict(normalizer.state_dict())
        normalizer.sync()

    assert "load_state_dict" in str(shared_error(load_on_one, 2))
    assert "(2,) on rank 1" in str(
        shared_error(lambda c: rlm.Normalizer(1 + c.rank, comm=c).sync(), 2)
    )


def test_the_scaling_of_features_that_are_ready_constant_and_not_ready():
    normalizer = rlm.Normalizer(3, clip=2, eps=0.5)
    assert [part.tolist() for part in normalizer.scaling] == [[0] * 3, [1] * 3, [INF] * 3]
    normalizer.update([[0, 5, 1], [4, 5, NAN]])
    scaling = normalizer.scaling
    assert scaling.shift.tolist() == [2, 5, 0]
    assert scaling.scale.tolist() == [2, 0.5, 1]
    assert scaling.clip.tolist() == [2, 2, INF]
    for part in scaling:
        part[:] = 7
    assert normalizer([4, 9, 50]).tolist() == [1, 2, 50]


def test_the_scaling_has_the_shape_of_each_observation():
    normalizer = rlm.Normalizer({"arm": {"pose": (2, 1)}, "time": ()}, center=False, clip=None)
    normalizer.update({"arm": {"pose": [[[0], [1]], [[4], [7]]]}, "time": [1, 9]})
    pose, time = normalizer.scaling["arm"]["pose"], normalizer.scaling["time"]
    assert [part.tolist() for part in pose] == [[[0], [0]], [[2], [3]], [[INF], [INF]]]
    assert [(type(part), part.tolist()) for part in time] == [(np.ndarray, n) for n in (0, 4, INF)]
