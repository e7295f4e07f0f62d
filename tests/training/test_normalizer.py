import copy
import multiprocessing
import pickle
import warnings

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
    needs_fork,
    pickled,
    shared_error,
    through_json,
)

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


def play(worker):
    """Take in one observation, and return what `drain` gives and what it warns of."""
    worker.update(9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return worker.drain(), [str(warning.message) for warning in caught]


def play_in_a_fork(driver):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(play(driver)), daemon=True)
    child.start()
    assert receiver.poll(60)
    result = receiver.recv()
    child.join(60)
    return result


each_kind_of_copy = pytest.mark.parametrize(
    "play_in_a_copy",
    [
        pytest.param(lambda driver: play(pickled(driver)), id="pickle"),
        pytest.param(lambda driver: play(copy.deepcopy(driver)), id="deep copy"),
        pytest.param(lambda driver: play(copy.copy(driver)), id="copy"),
        pytest.param(
            play_in_a_fork,
            id="fork",
            marks=[
                needs_fork,
                pytest.mark.filterwarnings("ignore:.*fork"),
            ],
        ),
    ],
)


@each_kind_of_copy
@pytest.mark.parametrize("driver_was_unpickled", [False, True])
def test_a_copy_warns_when_it_drains_inherited_values_with_its_own(
    play_in_a_copy, driver_was_unpickled
):
    driver = rlm.Normalizer(())
    if driver_was_unpickled:
        driver = pickled(driver)
    driver.update([1, 2])
    drained, (message,) = play_in_a_copy(driver)
    assert drained.count == 3
    assert "Call drain() or sync() on the original before you copy it" in message
    assert play(driver)[1] == []


@each_kind_of_copy
def test_copies_of_a_drained_driver_count_everything_once(play_in_a_copy):
    driver = rlm.Normalizer(())
    driver.update([1, 2])
    for _ in range(3):
        driver.drain()
        drained, messages = zip(*[play_in_a_copy(driver) for _ in range(4)])
        driver.merge(*drained)
        assert not any(messages)
    assert driver.moments.count == 2 + 3 * 4


@pytest.mark.parametrize(
    "clear",
    [
        rlm.Normalizer.drain,
        rlm.Normalizer.sync,
        lambda worker: worker.load_state_dict(worker.state_dict()),
    ],
)
def test_a_copy_that_has_dealt_with_its_inherited_values_does_not_warn(clear):
    driver = rlm.Normalizer(())
    driver.update(1)
    worker = pickled(driver)
    clear(worker)
    worker.update([1, 2])
    assert play(worker)[1] == []


def test_workers_that_travel_and_adopt_do_not_warn():
    driver, worker = rlm.Normalizer(()), rlm.Normalizer(())
    driver.update([1, 2])
    for _ in range(3):
        worker = pickled(worker)
        worker.adopt(pickled(driver.moments))
        worker.update(5)
        worker = pickled(worker)
        driver.merge(worker.drain())
    assert driver.moments.count == 5


@pytest.mark.parametrize(
    "add",
    [lambda worker: worker.update({"a": 9}), lambda worker: worker.merge({"a": rlm.Moments.of(9)})],
)
def test_a_copy_that_is_sent_back_warns_at_the_driver_once(add):
    driver = rlm.Normalizer({"a": ()})
    driver.update({"a": [1, 2]})
    worker = pickled(driver)
    worker.adopt(driver.moments)
    add(worker)
    returned = pickled(worker)
    with pytest.warns(UserWarning, match="discard the result") as caught:
        returned.drain()
    assert [warning.filename for warning in caught] == [__file__]
    returned.update({"a": [1, 2, 3]})
    assert returned.drain()["a"].count == 3


def test_a_pickle_leaves_out_what_a_call_has_cached():
    normalizer = rlm.Normalizer(2)
    normalizer.update([[1, 10], [3, 30]])
    before = pickle.dumps(normalizer)
    assert normalizer([3, 10]).tolist() == [1, -1]
    assert pickle.dumps(normalizer) == before


def test_state():
    saver = rlm.Normalizer(2)
    saver.update([[1, NAN], [3, NAN]])
    saver.sync()
    saver.update([5, NAN])
    state = through_json(saver.state_dict())
    same, other = rlm.Normalizer(2), rlm.Normalizer(2, comm=CutOffComm(1, 2))
    same.load_state_dict(state)
    with pytest.warns(UserWarning, match="right after sync"):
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
