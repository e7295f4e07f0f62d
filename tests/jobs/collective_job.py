"""The scenario on a real engine: python -m tests.jobs.collective_job ENGINE [ARGUMENTS]."""

import copy
import functools
import os
import pickle
import signal
import sys
import time

import numpy as np
import pytest

import rlmetrics as rlm
from rlmetrics.testing import check_communicator
from tests.support import Clock, Counting, assert_same, scenario, through_json


def check(comm):
    check_communicator(comm)
    counting, clock = Counting(comm), Clock()
    metrics = rlm.Metrics(scenario.RULES, comm=counting, clock=clock)
    for interval in range(2):
        scenario.record(metrics, comm.rank, comm.size, interval)
        metrics.load_state_dict(through_json(metrics.state_dict()))
        clock.now += scenario.SECONDS
        result = metrics.reduce()
        assert_same(result, scenario.expected(comm.size, interval), 1e-12)
        assert (
            len(set(comm.allgather(pickle.dumps(through_json(metrics.state_dict()["shared"])))))
            == 1
        )
        assert counting.calls == interval + 1

    culprit = comm.rank == 1
    metrics.add({"x": {"y": 1}} if culprit else {"x": comm.rank})
    with pytest.raises(ValueError, match="'x' is a number on rank 0 but a dict on rank 1"):
        metrics.reduce()
    if culprit:
        metrics.drain()
    assert metrics.reduce()["x"] == np.mean([r for r in range(comm.size) if r != 1])
    with pytest.raises(TypeError, match="rank 1: Tower 0: 'loss'"):
        rlm.reduce_towers([{"loss": 1j if culprit else 1}], comm=comm)
    with pytest.raises(ValueError, match="rank 1 is in nanmean"):
        rlm.nanmean([1], comm) if culprit else metrics.reduce()

    large = np.arange(400_000 * culprit) / 3
    assert_same(
        rlm.reduce_towers([{"td_error": large}], comm=comm)["td_error"], np.arange(400_000) / 3, 0
    )
    os.write(1, f"passed {comm.rank}/{comm.size}\n".encode())


def check_pickle(comm):
    """Rank 0's pickle takes the rank of whichever process loads it, and its values count once."""
    metrics = rlm.Metrics({"x": rlm.Sum()}, comm=comm)
    metrics.add({"x": 1})
    stored = comm.allgather(pickle.dumps(metrics))[0]
    twin = pickle.loads(stored)
    assert (twin.state_dict()["rank"], twin.reduce()) == (comm.rank, {"x": 1})
    return stored


def on_mpi():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    check(world.Dup())
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(rlm.Metrics(comm=world.Dup()))
    between = world.Split(world.rank % 2).Create_intercomm(0, world, 1 - world.rank % 2)
    with pytest.raises(ValueError, match=r"intercommunicator.*Merge"):
        rlm.Metrics(comm=between)
    assert rlm.nanmean([world.rank], between.Merge()) == (world.size - 1) / 2


def on_torch():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    check(rlm.TorchComm())
    with torch.inference_mode():
        rewards = rlm.allgather_flat(torch.ones(dist.get_rank()), rlm.TorchComm())
    assert torch.stack(rewards).tolist() == [1, 1, 1]
    stored = check_pickle(rlm.TorchComm(dist.group.WORLD))
    for build in (rlm.Metrics, functools.partial(rlm.Checkpoints, "unused", print)):
        with pytest.raises(TypeError, match=r"TorchComm\(group\)"):
            build(comm=dist.group.WORLD)
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="not a member"):
            rlm.TorchComm(group)
    else:
        check(rlm.TorchComm(group))
        metrics = rlm.Metrics(comm=rlm.TorchComm(group))
        with pytest.raises(TypeError, match="state_dict"):
            pickle.dumps(metrics)
        assert copy.deepcopy(metrics).reduce() == {}
    dist.barrier()
    dist.destroy_process_group()
    without_a_group = pickle.loads(stored)
    assert without_a_group.peek(local=True) == {"x": 1}
    with pytest.raises(ValueError, match="init_process_group"):
        without_a_group.reduce()


def on_other_back_ends():
    """Gloo stands in for the back ends of devices that are not here, registered as XLA's is."""
    from unittest import mock

    import torch
    import torch.distributed as dist

    def create(store, rank, size, timeout):
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    groups = {}
    for device in ("xla", "mps", "xpu"):
        dist.Backend.register_backend(f"on_{device}", create, devices=[device])
        groups[device] = dist.new_group(backend=f"{device}:on_{device}")
    for device in ("xla", "mps"):  # There is no torch.xla, and torch.mps has no current_device.
        with pytest.raises(ValueError, match=rf"which {device} device.*backend=.gloo"):
            rlm.TorchComm(groups[device])
    assert rlm.nanmean([1, 4], rlm.TorchComm(dist.new_group(backend="gloo"))) == 2.5
    with mock.patch.object(torch.xpu, "current_device", return_value=3):
        assert rlm.TorchComm(groups["xpu"])._membership.device == "xpu:3"
    print("passed", flush=True)
    os._exit(0)  # torch 2.3 can deadlock if it destroys a gloo group just after a collective.


def on_jax(address, rank):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    check(rlm.JaxComm())
    check_pickle(rlm.JaxComm())
    own = jax.numpy.arange(2) + 2 * int(rank)
    for setting in (jax.disable_jit(), jax.transfer_guard("disallow")):
        with setting:
            assert rlm.JaxComm().allgather(rank) == ["0", "1"]
            items = rlm.allgather_flat(own, rlm.JaxComm())
        assert list(map(int, items)) == [0, 1, 2, 3]


def on_jax_with_a_preemption(address, rank):
    """JAX puts a native handler of SIGTERM on top of Python's, which a reduce must leave there."""
    import jax
    from jax.experimental import multihost_utils

    signal.signal(signal.SIGTERM, lambda number, frame: None)
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    comm = rlm.JaxComm()
    rlm.Metrics(comm=comm).reduce()
    if comm.rank == 1:
        signal.raise_signal(signal.SIGTERM)
    for step in range(200):
        if multihost_utils.reached_preemption_sync_point(step):
            print("preempted")
            return
        comm.allgather(step)
        time.sleep(0.05)


def on_torch_with_a_death(address, rank):
    import torch.distributed as dist

    class Doomed(rlm.TorchComm):
        def allgather(self, obj):
            os.kill(os.getpid(), signal.SIGKILL)

    dist.init_process_group("gloo", f"tcp://{address}", world_size=2, rank=int(rank))
    dist.barrier()
    metrics = rlm.Metrics(comm=Doomed() if rank == "1" else rlm.TorchComm())
    metrics.add({"x": [1, 3]})
    with pytest.raises(RuntimeError):
        metrics.reduce()
    alone = rlm.Metrics()
    alone.merge(metrics.drain())
    print(alone.reduce(), flush=True)
    os._exit(0)  # At a normal exit, the threads of a broken gloo group may abort the process.


if __name__ == "__main__":
    globals()[f"on_{sys.argv[1]}"](*sys.argv[2:])
