"""`check_split` beside a real process group: torchrun -m tests.jobs.split_job."""

import pytest
import torch
import torch.distributed

from rlmetrics.testing import check_split

BATCH = torch.tensor([1.0, 2.0, 7.0])


def mean(losses, all_sum):
    total, count = all_sum(torch.tensor([losses.sum(), len(losses)]))
    return total / count


def by_torch(tensor):
    torch.distributed.all_reduce(tensor)
    return tensor


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    with pytest.raises(AssertionError, match="On 2 ranks"):
        check_split(lambda part, comm: mean(part, by_torch), BATCH)
    check_split(lambda part, comm: mean(part, lambda tensor: sum(comm.allgather(tensor))), BATCH)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    print("passed")
