"""Global arrays on real processes: python -m tests.jobs.global_job ENGINE [ARGUMENTS]."""

import collections
import functools
import os
import sys

import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import NAN, Counting, CutOffComm, assert_same

TABLE = np.arange(24, dtype=np.float32).reshape(4, 6)
TABLE[1, 2] = NAN
MASK = np.arange(24).reshape(4, 6) % 5 > 0
VIEWS = {"stats": rlm.Stats(), "sum": rlm.Sum(), "columns": rlm.Mean(axis=0)}


def logged(comm, calls, rule=VIEWS):
    metrics = rlm.Metrics({"*": rule}, comm=comm)
    for value, weight in calls:
        metrics.add({"x": value}, weight=weight)
    return metrics.reduce(), metrics.skipped_nans


def check_counts_once(comm, spread, splits_rows):
    """`spread` makes a global array. One process with the whole of it is the oracle."""
    array, other = spread(TABLE), TABLE[:1] + 100
    for weight, whole in [(None, None), (3, 3), (spread(MASK), MASK), (MASK[:, :1], MASK[:, :1])]:
        calls = [(array, weight)] + [(other, 2)] * (comm.rank == 0)
        assert_same(logged(comm, calls), logged(None, [(TABLE, whole), (other, 2)]))
    assert_same(
        logged(comm, [(collections.deque([array, array]), None)]),
        logged(None, [([TABLE, TABLE], None)]),
    )
    check_moments_count_once(comm, spread)
    check_gathering(comm, array)
    assert_same(rlm.reduce_towers([{"x": array}], comm=comm), {"x": rlm.nanmean(TABLE)})
    normalizer = rlm.Normalizer(6, comm=comm)
    if splits_rows:
        with pytest.raises(ValueError, match="whole observations"):
            normalizer.update(array)
        for reducer in (rlm.Concat(), rlm.Window(3, rlm.Mean(axis=0))):
            with pytest.raises(ValueError, match="whole rows"):
                logged(comm, [(array, None)], reducer)
        return
    normalizer.update(array)
    normalizer.sync()
    assert normalizer.moments.count.tolist() == [4, 4, 3, 4, 4, 4]
    assert_same(normalizer.moments.mean, np.nanmean(TABLE, axis=0, dtype=float))
    assert_same(logged(comm, [(array, None)], rlm.Concat())[0], {"x": TABLE})


def check_moments_count_once(comm, spread):
    array = spread(TABLE)
    assert_same(rlm.nanmean(array, comm), float(np.nanmean(TABLE, dtype=float)))
    holds_all = is_read_whole(array)
    counts = np.arange(24).reshape(4, 6) % 3
    on_every_rank = [(weight, weight) for weight in (None, 3, MASK, MASK[:, :1])]
    for weight, whole in [*on_every_rank, (spread(MASK), MASK), (spread(counts), counts)]:
        assert_same(rlm.nanmean(array, comm, weight=weight), rlm.nanmean(TABLE, weight=whole))
        # With ddof=1, values that counted twice would give another deviation.
        options = {"ddof": 1, "weight": weight}
        assert_same(rlm.nanmoments(array, comm, **options), rlm.nanmoments(TABLE, weight=whole))
        if holds_all:
            wanted = rlm.standardize(TABLE, ddof=1, weight=whole)
            assert_same(rlm.standardize(array, comm, **options), wanted)
            ids = np.array([0, 1, 1, 0])
            wanted = rlm.standardize(TABLE, weight=whole, groups=ids, ddof=1)
            assert_same(rlm.standardize(array, comm, groups=ids, **options), wanted)
        else:
            with pytest.raises(TypeError, match="pass this rank's own shard"):
                rlm.standardize(array, comm, **options)
    with pytest.raises(ValueError, match="not negative"):
        rlm.nanmoments(array, comm, weight=spread(np.where(TABLE == 23, -1, 1)))


def check_gathering(comm, array):
    """Each rank sends all of a global array, so it must hold all of it."""
    if not is_read_whole(array):
        for items in (array, [array]):
            with pytest.raises(TypeError, match=r"rank 0: .*(needs all of it|cannot be pickled)"):
                rlm.allgather_flat(items, comm)
        return
    assert_same(np.array(rlm.allgather_flat(array)), TABLE)
    assert_same(np.array(rlm.allgather_flat(array, comm)), np.concatenate([TABLE] * comm.size))
    assert_same(np.array(rlm.allgather_flat([array], comm)), np.stack([TABLE] * comm.size))


def is_read_whole(array):
    try:
        rlm.Moments.of(array)
    except TypeError:
        return False
    return True


def check_the_cases(comm, values, total):
    """`values` is 0 to 7 in shards, and `total` their replicated sum."""
    metrics = rlm.Metrics({"total": rlm.Lifetime(), "values": rlm.Stats()}, comm=comm)
    metrics.add({"total": total, "values": values}, weight=total)
    assert metrics.peek(local=True)["values"]["count"] == 8 // comm.size
    result = metrics.reduce()
    assert (result["total"], result["values"]["mean"], result["values"]["count"]) == (28, 3.5, 8)
    assert logged(None, [(total, None)], rlm.Sum())[0] == {"x": 28}
    assert rlm.standardize(total, comm) == 0
    assert rlm.all_tower_reduce(("x",), total) == 28
    with pytest.raises(ValueError, match="none of them is in the communicator"):
        rlm.Metrics().add({"x": values})
    with pytest.raises(TypeError, match="needs all of it"):
        rlm.standardize(values, comm)
    with pytest.raises(ValueError, match="Shard weight as the values are"):
        metrics.add({"x": np.ones(8)}, weight=values)
    with pytest.raises(ValueError, match="Shard weight as the values are"):
        rlm.nanmean(np.ones(8), comm, weight=values)
    with pytest.raises(TypeError, match="weight is sharded over processes"):
        rlm.standardize(np.ones(8), comm, weight=values)
    # Each rank's own values count, under a weight that is replicated.
    assert rlm.nanmoments(comm.rank, comm, weight=total).n == comm.size
    assert_same(rlm.standardize([total, 2 * total], comm, ddof=1), np.array([-1, 1]) / 2**0.5)


def on_jax(address, rank):
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    comm, mesh = rlm.JaxComm(), Mesh(np.reshape(jax.devices(), (2, 2)), ("host", "chip"))

    def spread(spec, array):
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    both = ("host", "chip")
    for spec in [(), (both,), ("chip",), ("host", "chip"), (None, "host"), ("chip", "host")]:
        check_counts_once(comm, functools.partial(spread, spec), spec[1:] == ("host",))
    values = spread((both,), np.arange(8))
    check_the_cases(comm, values, jax.jit(jax.numpy.sum)(values))

    # Unready, and donated right after the call.
    slow = jax.jit(lambda x, big: x + (big @ big @ big).sum().astype(x.dtype))
    metrics, big = rlm.Metrics({"*": rlm.Sum()}, comm=comm), spread((), np.zeros((900, 900)))
    donate = jax.jit(lambda x: x * 0, donate_argnums=0)
    for _ in range(3):
        late = slow(values, big)
        tree = {"values": late, "total": late.sum(), "own": jax.numpy.ones(())}
        with jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else mesh:
            metrics.add(tree)
        donate(late)
    assert metrics.reduce() == {"values": 84, "total": 84, "own": 6}
    print("passed")


def on_torch():
    import torch
    import torch.distributed as dist
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.device_mesh import init_device_mesh

    if torch.__version__ >= "2.5":
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    else:
        from torch.distributed._tensor import DTensor, Replicate, Shard, distribute_tensor
        from torch.distributed._tensor.placement_types import _Partial as Partial

    dist.init_process_group("gloo")
    comm, line, grid = rlm.TorchComm(), *(init_device_mesh("cpu", s) for s in [(4,), (2, 2)])

    def spread(mesh, placements, array):
        return distribute_tensor(torch.tensor(array), mesh, placements)

    for mesh, placements in [
        *((line, [placement]) for placement in (Replicate(), Shard(0))),
        *((grid, pair) for pair in [(Shard(0), Shard(0)), (Replicate(), Shard(0))]),
        (grid, (Shard(0), Shard(1))),
    ]:
        for each in (comm, Counting(comm)):  # The second cannot say which processes it has.
            splits_rows = Shard(1) in placements
            check_counts_once(each, functools.partial(spread, mesh, placements), splits_rows)
    values = spread(line, [Shard(0)], np.arange(8))
    check_the_cases(comm, values, values.sum().redistribute(placements=[Replicate()]))
    uneven = spread(line, [Shard(0)], np.arange(5))  # The last rank's shard is empty.
    assert_same(logged(comm, [(uneven, 2)]), logged(None, [(np.arange(5), 2)]))

    three, parallel = spread(grid, [Replicate()] * 2, 3.0), rlm.TorchComm(grid.get_group(0))
    assert logged(parallel, [(three, None)], rlm.Sum())[0] == {"x": 3}
    assert logged(Counting(parallel), [(three, None)], rlm.Sum())[0] == {"x": 3}
    batch = spread(grid, [Shard(0), Replicate()], np.arange(8))
    assert logged(parallel, [(batch, None)], rlm.Sum())[0] == {"x": 28}
    for other, words in [
        (rlm.TorchComm(grid.get_group(1)), "none of them"),
        (CutOffComm(0, 2), "tell"),
    ]:
        with pytest.raises(ValueError, match=words):
            rlm.Metrics(comm=other).add({"x": batch})
    with pytest.raises(TypeError, match=r"'x'.*DTensor.*full_tensor"):
        logged(comm, [(DTensor.from_local(torch.ones(()), line, [Partial()]), None)])

    with pytest.raises(TypeError, match="full_tensor"):
        rlm.allgather_flat(DTensor.from_local(torch.ones(2), line, [Partial()]), comm)

    assert rlm.allgather_flat(functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)) == [
        4,
        4,
    ]
    under_way = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    assert type(under_way).__name__ == "AsyncCollectiveTensor"
    assert logged(None, [(under_way, None)], rlm.Sum())[0] == {"x": 8}
    assert rlm.Moments.of(functional.all_reduce(torch.ones(()), "sum", dist.group.WORLD)).mean == 4

    metrics = rlm.Metrics({"x": rlm.Sum()}, comm=comm)
    for value in (torch.tensor(0.0), torch.tensor(0.0), three):  # After the fast path has learnt.
        metrics.add({"x": value})
    assert metrics.reduce() == {"x": 3}
    os.write(1, b"passed\n")
    dist.barrier()
    dist.destroy_process_group()


def on_nccl():
    from concurrent.futures import ThreadPoolExecutor

    import torch
    import torch.distributed as dist

    from tests.jobs.collective_job import check

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    comm = rlm.TorchComm()
    if comm.size > 1:
        check(comm)
    metrics = rlm.Metrics({"x": rlm.Sum()}, comm=comm)
    metrics.add({"x": torch.ones(3, device="cuda")})
    with ThreadPoolExecutor(1) as pool:  # A new thread's current device is the first.
        assert pool.submit(metrics.reduce).result() == {"x": 3 * comm.size}
    os.write(1, b"passed\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[f"on_{sys.argv[1]}"](*sys.argv[2:])
