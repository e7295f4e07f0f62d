"""The recipe by which the survivors of a dead rank go on."""

import sys

import pytest

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.recipes.page import logged, recipe
from tests.support import Clock, need_installed, needs_process_groups, run_together

RULES = {"steps": rlm.Lifetime(), "return": rlm.Window(6)}
NEW_STEPS = [[], [3], [4, 6, 7]]  # Of each survivor: 20 in all.


class Failing:
    """A communicator that can be told to fail, after the others have this rank's payload."""

    def __init__(self, comm):
        self.comm = comm
        self.rank = comm.rank
        self.size = comm.size
        self.fails = False

    def allgather(self, obj):
        gathered = self.comm.allgather(obj)
        if self.fails:
            raise ConnectionError("a rank has died")
        return gathered


def rows_of_survivors(dead, finishing=()):
    """Four ranks log 3,000 steps. The next `log` ends only on the ranks in `finishing`."""
    survivors = [rank for rank in range(4) if rank != dead]
    new_comms = dict(zip(survivors, rlm.ThreadComm.group(3)))

    def rank(old_comm):
        comm = Failing(old_comm)
        sinks = [rlm.CSV("run/progress.csv")]
        metrics = rlm.Metrics(RULES, comm=comm)
        logger = rlm.Logger(metrics, sinks)
        metrics.add({"steps": 750, "return": 100 * comm.rank}, step=comm.rank)
        logger.log(3000)

        new_steps = [500] if comm.rank == dead else NEW_STEPS[survivors.index(comm.rank)]
        for steps in new_steps:
            metrics.add({"steps": steps, "return": steps, "loss": steps}, step=3000 + steps)
        if comm.rank in finishing:
            logger.log(3020)
        else:
            comm.fails = True
            with pytest.raises(ConnectionError):
                logger.log(3020)
        old_comm.allgather("every rank is past that log")
        if comm.rank == dead:
            return None

        regroup = recipe("Going on in a smaller group", rules=RULES, sinks=sinks)["regroup"]
        metrics, logger = regroup(metrics, logger, new_comms[comm.rank], 3020)
        metrics.add({"steps": 1})
        with logger:
            return logger.log(3023)

    rows = run_ranks(rank, 4)
    return [rows[rank] for rank in survivors]


@pytest.mark.parametrize("dead", [0, 1, 3])
def test_survivors_keep_the_totals_and_their_new_values(dead, tmp_path):
    last_rows = rows_of_survivors(dead)
    assert [row["steps"] for row in last_rows] == [3023] * 3
    rows = logged(tmp_path)
    assert [row["steps"] for row in rows] == [3000, 3020, 3023]
    assert [row["iteration"] for row in rows] == [0, 1, 2]
    assert rows[1]["loss"] == 5
    assert rows[1]["return"] == rows[2]["return"] == pytest.approx((200 + 300 + 20) / 6)


@pytest.mark.parametrize(("dead", "finishing"), [(1, [0]), (1, [2]), (0, [1, 3])])
def test_a_log_that_ended_on_some_survivors_counts_once(dead, finishing, tmp_path):
    assert [row["steps"] for row in rows_of_survivors(dead, finishing)] == [3523] * 3
    assert logged(tmp_path)[-1]["return"] == pytest.approx((300 + 20 + 500) / 6)


def test_the_last_row_of_a_dead_rank_0_is_set_aside_if_no_survivor_has_it(tmp_path):
    rows_of_survivors(dead=0, finishing=[0])
    assert [row["steps"] for row in logged(tmp_path)] == [3000, 3020, 3023]


def test_a_rate_is_over_the_whole_interval(tmp_path):
    rules = {"frames": rlm.Rate()}
    sinks = [rlm.CSV("run/progress.csv")]
    clock = Clock()
    metrics = rlm.Metrics(rules, clock=clock)
    logger = rlm.Logger(metrics, sinks)
    metrics.add({"frames": 5000})
    clock.now = 1000
    regroup = recipe("Going on in a smaller group", rules=rules, sinks=sinks)["regroup"]
    regroup(metrics, logger, rlm.LocalComm(), 1)
    assert logged(tmp_path)[0]["frames"] == 5


@pytest.mark.distributed
@needs_process_groups
def test_two_gloo_ranks_outlive_rank_0(tmp_path):
    need_installed("torch")
    command = sys.executable, "-m", "tests.jobs.recipe_survivors"
    dead, *survivors = run_together([(*command, rank, tmp_path) for rank in range(3)])
    assert dead[0] == 9
    for code, _, err in survivors:
        assert code == 0, err
    assert [row["steps"] for row in logged(tmp_path)] == [3000, 3020]
