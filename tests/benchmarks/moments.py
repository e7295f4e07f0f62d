"""The races on the moments of a padded batch of tokens, and of groups of samples."""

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


def groups_race():
    rewards = RANDOM.normal(size=8192).tolist()
    prompt_ids = (RANDOM.permutation(8192) // 8).tolist()

    def ours():
        return rlm.standardize(rewards, ddof=1, groups=prompt_ids)

    def theirs():
        samples = [{prompt: reward} for prompt, reward in zip(prompt_ids, rewards)]
        groups = rlm.reduce_towers(samples, rules={"**": rlm.Stats(ddof=1)})
        mean = np.array([groups[prompt]["mean"] for prompt in prompt_ids])
        std = np.array([groups[prompt]["std"] for prompt in prompt_ids])
        return (np.array(rewards) - mean) / np.fmax(std, 1e-8)

    work = "`standardize` of 8,192 samples in 1,024 groups"
    return Race(work, "`reduce_towers` with `Stats` for each group", ours, theirs, target="30 / 68")


def masked_moments():
    values = RANDOM.normal(1, 1, SHAPE).astype(np.float32)
    mask = padding_mask(*SHAPE)
    work = "`nanmoments` of 512 \N{MULTIPLICATION SIGN} 4,096 float32 under a padding mask of bools"
    yield masked_race(work, values, mask, target="0.7 / 1.3")
    yield masked_race("the same, of int64", values, mask.astype(np.int64), target="0.7 / 1.3")
    yield masked_race("the same, of bools, as views `[:, 1:]`", values[:, 1:], mask[:, 1:])
    yield groups_race()
