"""Add and reduce 100 keys on 2 real ranks, which `processes.py` launches."""

import statistics
import sys
import time

import rlmetrics as rlm
from tests.benchmarks.harness import figure, print_row, times
from tests.support import assert_same

KEYS = [f"key_{index}" for index in range(100)]


def median_ms(add, reduce, barrier, rounds):
    seconds = []
    for _ in range(rounds):
        add()
        barrier()
        start = time.perf_counter()
        result = reduce()
        seconds.append(time.perf_counter() - start)
        assert_same(result, {key: index + 0.5 for index, key in enumerate(KEYS)})
    return 1000 * statistics.median(seconds)


def ours(comm, barrier):
    metrics, tree = rlm.Metrics(comm=comm), {k: float(i + comm.rank) for i, k in enumerate(KEYS)}
    return tree, median_ms(lambda: metrics.add(tree), metrics.reduce, barrier, 200)


def on_mpi():
    from mpi4py import MPI

    _, ms = ours(MPI.COMM_WORLD, MPI.COMM_WORLD.Barrier)
    if MPI.COMM_WORLD.rank == 0:
        print_row("one `reduce` of 100 keys, 2 MPI ranks", "", figure(ms), "", "")


def on_gloo():
    import torch.distributed as dist
    import torchmetrics

    dist.init_process_group("gloo")
    tree, ms = ours(rlm.TorchComm(), dist.barrier)
    means = {key: torchmetrics.MeanMetric() for key in KEYS}

    def add():
        for key, mean in means.items():
            mean.reset()
            mean.update(tree[key])

    peer = median_ms(
        add, lambda: {k: m.compute().item() for k, m in means.items()}, dist.barrier, 9
    )
    if dist.get_rank() == 0:
        work = "one `reduce` of 100 keys, 2 gloo ranks"
        print_row(work, "torchmetrics `compute`", figure(ms), figure(peer), times(peer / ms))
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[f"on_{sys.argv[1]}"]()
