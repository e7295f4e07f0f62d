from concurrent.futures import ThreadPoolExecutor

import pytest

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.jobs import collective_job


def test_the_job_of_real_processes_runs_on_threads(capfd):
    run_ranks(collective_job.check, 3)
    assert sorted(capfd.readouterr().out.splitlines()) == [f"passed {rank}/3" for rank in range(3)]


def test_rounds_do_not_mix():
    results = run_ranks(lambda comm: [comm.allgather((n, comm.rank)) for n in range(300)], 4)
    assert results == [[[(n, rank) for rank in range(4)] for n in range(300)]] * 4


def test_a_missing_peer_times_out_and_the_group_can_try_again():
    comms = rlm.ThreadComm.group(2, timeout=0.5)
    metrics = [rlm.Metrics(comm=comm) for comm in comms]
    metrics[0].add({"x": 1})
    with pytest.raises(TimeoutError, match=r"ranks \[1\]"):
        metrics[0].reduce()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(rlm.Metrics.reduce, metrics)) == [{"x": 1}] * 2


def test_bad_groups():
    with pytest.raises(ValueError, match="size"):
        rlm.ThreadComm.group(0)
    with pytest.raises(TypeError, match="timeout"):
        rlm.ThreadComm.group(1, timeout="long")
