"""The races on the moments of a padded batch of tokens."""

import numpy as np

import rlmetrics as rlm
from tests.benchmarks.harness import Race
from tests.benchmarks.trainers import RANDOM, padding_mask

SHAPE = 512, 4096
PEER = "numpy's float64 mean and deviation of `x[mask != 0]`"


def masked_race(work, values, mask, target=""):
    def ours():
        _, mean, std = rlm.nanmoments(values, weight=mask)
        return mean, std

    def theirs():
        tokens = values[mask != 0]
        return tokens.mean(dtype=np.float64), tokens.std(dtype=np.float64, ddof=1)

    return Race(work, PEER, ours, theirs, target=target)


def masked_moments():
    values = RANDOM.normal(1, 1, SHAPE).astype(np.float32)
    mask = padding_mask(*SHAPE)
    work = "`nanmoments` of 512 \N{MULTIPLICATION SIGN} 4,096 float32 under a padding mask of bools"
    yield masked_race(work, values, mask, target="0.7 / 1.3")
    yield masked_race("the same, of int64", values, mask.astype(np.int64), target="0.7 / 1.3")
    yield masked_race("the same, of bools, as views `[:, 1:]`", values[:, 1:], mask[:, 1:])
