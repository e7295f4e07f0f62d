"""The races on what trainers really pass to `add`. The final reduce is always included."""

import csv
import tempfile
from pathlib import Path

import numpy as np
import torch
from stable_baselines3.common import logger as sb3_logger

import rlmetrics as rlm
from tests.benchmarks.harness import Race

RANDOM = np.random.default_rng(0)
KEYS = [f"key_{index}" for index in range(20)]
SB3 = "Stable-Baselines3 `record_mean`"


def add_all(trees, weight=None, rules=None):
    metrics = rlm.Metrics(rules)
    for tree in trees:
        metrics.add(tree, weight=weight)
    return metrics.reduce()


def record_all(trees):
    logger = sb3_logger.Logger(None, [])
    for tree in trees:
        for key, value in tree.items():
            logger.record_mean(key, value)
    return dict(logger.name_to_value)


def padding_mask(sequences, tokens):
    """True for the tokens of each sequence, which fill from a quarter of its row to all of it."""
    lengths = RANDOM.integers(tokens // 4, tokens + 1, (sequences, 1))
    return np.arange(tokens) < lengths


def five_arrays(shape):
    return {key: RANDOM.normal(1, 1, shape).astype(np.float32) for key in KEYS[:5]}


def masked_race(work, shape, calls, target):
    tree = five_arrays(shape)
    mask = padding_mask(*shape)

    def theirs():
        means = [[array[mask].mean() for array in tree.values()] for _ in range(calls)]
        return dict(zip(tree, np.mean(means, axis=0, dtype=float).tolist()))

    def ours():
        return add_all([tree] * calls, weight=mask)

    return Race(work, "numpy's `x[mask].mean()`", ours, theirs, tolerance=1e-5, target=target)


def masked_tensors_race():
    tree = {key: torch.from_numpy(array) for key, array in five_arrays((8, 512)).items()}
    mask = torch.from_numpy(padding_mask(8, 512)).long()

    def theirs():
        means = []
        for _ in range(300):
            is_token = mask.bool()
            means.append([tensor[is_token].mean().item() for tensor in tree.values()])
        return dict(zip(tree, np.mean(means, axis=0).tolist()))

    def ours():
        return add_all([tree] * 300, weight=mask)

    work = "the small ones as CPU tensors, under an int64 mask"
    return Race(work, "the same in torch", ours, theirs, tolerance=1e-5, target="1.1 / 2")


def floats_or_zeros_race():
    rows = RANDOM.normal(size=(10_000, 20)).tolist()
    trees = [{key: value if value > 0 else 0 for key, value in zip(KEYS, row)} for row in rows]
    work = "20 keys, each a float or the int 0 by chance"
    return Race(work, SB3, lambda: add_all(trees), lambda: record_all(trees), target="1.2 / 2")


def mix_race():
    """An update's results and an env step's, in turn."""
    trees = []
    for index, row in enumerate(RANDOM.random((5000, 8)).tolist()):
        losses = {"policy": row[0], "value": np.float32(row[1]), "entropy": row[2]}
        trees.append({"loss": losses, "kl": np.float64(row[3]), "max_ratio": row[4], "lr": 3e-4})
        trees.append({"reward": row[5], "success": row[6] > 0.5, "length": index % 99, "steps": 8})
    flat_trees = [rlm.flatten_tree(tree) for tree in trees]
    others = ("max_ratio", "lr", "steps")

    def means_among(results):
        return {name: float(value) for name, value in results.items() if name not in others}

    def ours():
        results = add_all(trees, rules={"steps": rlm.Lifetime(), "lr": rlm.Last()})
        return means_among(rlm.flatten_tree(results))

    def theirs():
        return means_among(record_all(flat_trees))

    work = "a trainer's mix of types, nesting and reducers, in two dicts in turn"
    return Race(work, f"{SB3}, flat", ours, theirs, tolerance=1e-4, target="0.65 / 1")


def logging_race():
    rows = RANDOM.normal(size=(50, 100, 20)).tolist()
    intervals = [[dict(zip(KEYS, row)) for row in interval] for interval in rows]

    def ours(path):
        metrics = rlm.Metrics()
        with rlm.Logger(metrics, [rlm.CSV(path)]) as logger:
            for step, trees in enumerate(intervals):
                for tree in trees:
                    metrics.add(tree)
                logger.log(step)

    def theirs(path):
        logger = sb3_logger.Logger(None, [sb3_logger.CSVOutputFormat(str(path))])
        for step, trees in enumerate(intervals):
            for tree in trees:
                for key, value in tree.items():
                    logger.record_mean(key, value)
            logger.dump(step)
        logger.close()

    def last_row_of(write):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "progress.csv")
            write(path)
            *_, row = csv.DictReader(path.read_text().splitlines())
        return {key: float(row[key]) for key in KEYS}

    return Race(
        "100 adds of 20 floats, then `log` to a CSV",
        f"{SB3} and `dump`",
        lambda: last_row_of(ours),
        lambda: last_row_of(theirs),
        target="0.7 / 1",
    )


def trainers():
    work = "5 float32 arrays of 8 by 512 under one padding mask of bools"
    yield masked_race(work, (8, 512), calls=300, target="0.4 / 1")
    yield masked_race("the same, of 512 by 4,096", (512, 4096), calls=2, target="0.5 / 1")
    yield masked_tensors_race()
    yield floats_or_zeros_race()
    yield mix_race()
    yield logging_race()
