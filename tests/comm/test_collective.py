import threading

import pytest

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.support import Counting, need, shared_error

COLLECTIVES = {
    "allgather_flat": lambda comm: rlm.allgather_flat([1] * comm.rank, comm),
    "allreduce": lambda comm: rlm.Moments().allreduce(comm),
    "nanmean": lambda comm: rlm.nanmean([1], comm),
    "nanmoments": lambda comm: rlm.nanmoments([], comm),
    "standardize": lambda comm: rlm.standardize([1, 2], comm),
    "Every": lambda comm: rlm.Every(5, comm=comm)(7),
    "EverySeconds": lambda comm: rlm.EverySeconds(5, comm=comm)(),
    "reduce": lambda comm: rlm.Metrics(comm=comm).reduce(),
    "peek": lambda comm: rlm.Metrics(comm=comm).peek(),
    "reduce_towers": lambda comm: rlm.reduce_towers([{"a": 1, comm.rank: 2}], comm=comm),
    "finalize": lambda comm: rlm.LearnerInfoBuilder(comm=comm).finalize(),
    "sync": lambda comm: rlm.Normalizer({"a": 2, "b": 3}, comm=comm).sync(),
    "log": lambda comm: rlm.Logger(rlm.Metrics(comm=comm), []).log(1),
}


@pytest.mark.parametrize("name", COLLECTIVES)
@pytest.mark.parametrize("size", [1, 3])
def test_a_collective_makes_one_allgather(name, size):
    def count(comm):
        counting = Counting(comm)
        COLLECTIVES[name](counting)
        return counting.calls

    assert run_ranks(count, size) == [1] * size


def test_no_other_call_communicates(tmp_path):
    comm = Counting(rlm.LocalComm())
    metrics, normalizer = rlm.Metrics(comm=comm), rlm.Normalizer(1, comm=comm)
    normalizer.update(normalizer([1.0]))
    with metrics.timer("t"), rlm.Logger(metrics, []) as logger:
        metrics.add({"a": 1})
        logger.write({"a": 1}, 1)
        for stateful in (metrics, normalizer, logger):
            stateful.load_state_dict(stateful.state_dict())
    for worker in (metrics, normalizer):
        worker.merge(worker.drain())
    rlm.LearnerInfoBuilder(comm=comm).add_learn_on_batch_results({"a": 1})
    rlm.Checkpoints(tmp_path, lambda path: path.touch(), comm=comm).save(1)
    assert comm.calls == 0


@pytest.mark.parametrize("name", COLLECTIVES)
def test_ranks_in_different_calls_all_raise(name):
    names = [name, "sync" if name == "reduce" else "reduce"]
    error = shared_error(lambda comm: COLLECTIVES[names[comm.rank]](comm), 2)
    assert all(name in str(error) for name in names)


def test_a_rank_in_someone_elses_allgather():
    with pytest.raises(ValueError, match="rank 1 is in an allgather outside rlmetrics"):
        run_ranks(lambda comm: comm.allgather(5) if comm.rank else rlm.nanmean([1], comm), 2)


def test_allgather_flat_keeps_rank_order():
    items = [[1, [2]], [], ("x",)]
    assert (
        run_ranks(lambda comm: rlm.allgather_flat(items[comm.rank], comm), 3) == [[1, [2], "x"]] * 3
    )


@pytest.mark.parametrize("bad", [5, "text", {"a": 1}, [threading.Lock()]])
def test_items_that_cannot_travel_fail_every_rank(bad):
    error = shared_error(lambda comm: rlm.allgather_flat(bad if comm.rank else [], comm), 2)
    assert isinstance(error, TypeError)
    assert "rank 1" in str(error)


def test_any_other_error_fails_every_rank_too():
    def rank(comm):
        with pytest.raises(RuntimeError, match="rank 0: ZeroDivisionError"):
            rlm.allgather_flat((1 / n for n in [comm.rank]), comm)

    run_ranks(rank, 2)


def test_flatten_lists_names_the_bad_list():
    with pytest.raises(TypeError, match=r"lists\[1\]"):
        rlm.flatten_lists([[1], 2])


def pandas_table():
    return need("pandas").DataFrame({"a": [1, 2], "b": [3, 4]})


def arrow_table():
    return need("pyarrow").table({"a": [1, 2], "b": [3, 4]})


@pytest.mark.parametrize("build", [pandas_table, arrow_table])
def test_a_table_is_refused_as_a_dict_is(build):
    table = build()
    with pytest.raises(TypeError, match=r"items must be a list.*its rows"):
        rlm.allgather_flat(table)
    with pytest.raises(TypeError, match="lists must be a list"):
        rlm.flatten_lists(table)
    with pytest.raises(TypeError, match=r"lists\[1\] must be a list"):
        rlm.flatten_lists([[1], table])
    error = shared_error(lambda comm: rlm.allgather_flat([[], table][comm.rank], comm), 2)
    assert isinstance(error, TypeError)
    assert "rank 1" in str(error)


def test_a_series_and_a_list_of_tables_are_items():
    series = need("pandas").Series([1, 2], index=["columns", "shape"])
    assert rlm.flatten_lists([series]) == [1, 2]
    assert run_ranks(lambda comm: rlm.allgather_flat(series, comm), 2) == [[1, 2, 1, 2]] * 2
    [[table]] = run_ranks(lambda comm: rlm.allgather_flat([pandas_table()], comm), 1)
    assert table.equals(pandas_table())


def test_rows_that_know_their_columns_are_items():
    class Rows(list):
        columns = ("a", "b")

    assert rlm.allgather_flat(Rows([(1, 3), (2, 4)])) == [(1, 3), (2, 4)]


def test_torch_without_a_process_group():
    need("torch")
    with pytest.raises(ValueError, match="init_process_group"):
        rlm.TorchComm()
