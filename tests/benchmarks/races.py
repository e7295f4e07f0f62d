"""The work that rlmetrics and each peer are given. The final reduce is always included."""

import collections
import functools
import pickle
import statistics

import bottleneck
import elements
import numpy as np
import torch
import torchmetrics
from ray.rllib.utils.metrics import learner_info
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from stable_baselines3.common import logger as sb3_logger

import rlmetrics as rlm
from tests.benchmarks.devices import devices
from tests.benchmarks.harness import Race
from tests.benchmarks.moments import masked_moments
from tests.benchmarks.trainers import SB3, add_all, record_all, trainers
from tests.benchmarks.training import training

RANDOM = np.random.default_rng(0)
KEYS = [f"key_{index}" for index in range(100)]


def dicts(count=10_000, convert=float):
    return [dict(zip(KEYS, map(convert, row))) for row in RANDOM.normal(size=(count, 20))]


def beside_sb3(work, trees, **options):
    return Race(work, SB3, lambda: add_all(trees), lambda: record_all(trees), **options)


def nested_race():
    flat = dicts()
    nested = [{f"g{g}": {k: t[k] for k in KEYS[5 * g : 5 * g + 5]} for g in range(4)} for t in flat]

    def ours():
        return {k: v for group in add_all(nested, weight=32).values() for k, v in group.items()}

    work = "the same in 4 sub-dicts, with a weight"
    return Race(work, f"{SB3}, flat", ours, lambda: record_all(flat), target="1.1 / 1.3")


def tensor_race():
    trees = dicts(convert=lambda value: torch.tensor(value, dtype=torch.float32))

    def theirs():
        logger = sb3_logger.Logger(None, [])
        for tree in trees:
            for key, value in tree.items():
                logger.record_mean(key, value.item())
        return dict(logger.name_to_value)

    work, peer = "the same as 0-d torch tensors", "`record_mean(t.item())`"
    return Race(work, peer, lambda: add_all(trees), theirs, target="0.75 / 0.9")


def builder_race():
    names = [f"{('min_', 'max_', '', '', '')[index % 5]}stat{index}" for index in range(50)]

    def tower():
        stats = dict(zip(names, RANDOM.normal(size=50).tolist()))
        return {"learner_stats": stats, "td_error": RANDOM.normal(size=32).astype(np.float32)}

    steps = [{f"tower_{index}": tower() for index in range(8)} for _ in range(30)]

    def build(kind):
        builder = kind(num_devices=8)
        for step in steps:
            builder.add_learn_on_batch_results(dict(step))
        return builder.finalize()

    sides = (functools.partial(build, module.LearnerInfoBuilder) for module in (rlm, learner_info))
    work = "LearnerInfoBuilder: 8 towers, 50 stats and td_error, 30 steps"
    return Race(work, "RLlib's", *sides, target="10 / 16")


def moments_race(library, peer, target=""):
    values = RANDOM.normal(size=4_000_000)
    values[RANDOM.random(len(values)) < 0.01] = np.nan

    def ours():
        moments = rlm.Moments.of(values)
        return [moments.mean, moments.std(), moments.min, moments.max]

    def theirs():
        return [getattr(library, f"nan{name}")(values) for name in ("mean", "std", "min", "max")]

    return Race(
        "mean, deviation, min and max of 4M float64, 1% NaN", peer, ours, theirs, target=target
    )


def merge_race(work, keys, count, reducer, options, read=(None, None), **race_options):
    """Each of 256 workers sends `count` values for each key. `read` makes the answers alike."""
    ours_sent, theirs_sent = [], []
    for _ in range(256):
        metrics, logger = rlm.Metrics({"*": reducer}), MetricsLogger()
        for row in RANDOM.lognormal(size=(count, keys)).tolist():
            metrics.add(dict(zip(KEYS, row)))
            for key, value in zip(KEYS, row):
                logger.log_value(key, value, **options)
        ours_sent.append(pickle.dumps(metrics.drain()))
        theirs_sent.append(pickle.dumps(logger.reduce()))

    def ours():
        driver = rlm.Metrics({"*": reducer})
        driver.merge(*map(pickle.loads, ours_sent))
        return driver.reduce()

    def theirs():
        driver = MetricsLogger(root=True)
        driver.aggregate(list(map(pickle.loads, theirs_sent)))
        return driver.reduce(compile=True)

    def reading(side, convert):
        return lambda: {key: convert(value) if convert else value for key, value in side().items()}

    sides = map(reading, (ours, theirs), read)
    return Race(work, "RLlib `MetricsLogger.aggregate`", *sides, **race_options)


def headline():
    yield beside_sb3("add a flat dict of 20 floats, 10,000 times", dicts(), target="1.7 / 2")
    yield nested_race()
    yield tensor_race()
    yield builder_race()
    yield moments_race(np, "numpy's nan functions", target="2.5 / 2.9")
    work = "unpickle and merge 256 workers' partials of 100 keys"
    yield merge_race(work, 100, 4, rlm.Mean(), {"reduce": "mean"}, target="8 / 12")


def other_peers():
    trees = dicts(2000)

    def rllib():
        logger = MetricsLogger(root=True)
        for tree in trees:
            logger.log_dict(tree, reduce="mean")
        return logger.reduce(compile=True)

    def by_torchmetrics():
        means = collections.defaultdict(torchmetrics.MeanMetric)
        for tree in trees:
            for key, value in tree.items():
                means[key].update(value)
        return {key: mean.compute().item() for key, mean in means.items()}

    def by_elements():
        aggregate = elements.Agg()
        for tree in trees:
            aggregate.add(tree)
        return aggregate.result()

    def by_hand():
        lists = collections.defaultdict(list)
        for tree in trees:
            for key, value in tree.items():
                lists[key].append(value)
        return {key: statistics.fmean(values) for key, values in lists.items()}

    work, ours = "add a flat dict of 20 floats, 2,000 times", lambda: add_all(trees)
    yield Race(work, "RLlib `MetricsLogger.log_dict`", ours, rllib)
    yield Race(work, "torchmetrics `MeanMetric`", ours, by_torchmetrics, tolerance=1e-4)
    yield Race(work, "elements `Agg`", ours, by_elements)
    yield Race(work, "a hand-written list append", ours, by_hand)
    yield moments_race(bottleneck, "bottleneck")


def other_inputs():
    flat = dicts()
    yield beside_sb3("20 numpy float32 scalars", dicts(convert=np.float32), tolerance=1e-4)
    with_array = [{**tree, "array": RANDOM.normal(size=32)} for tree in flat]
    yield Race(
        "20 floats and an array of 32",
        f"{SB3}, of the array's mean",
        lambda: add_all(with_array),
        lambda: record_all({**tree, "array": tree["array"].mean()} for tree in with_array),
    )
    singles = [{key: value} for tree in flat[:2000] for key, value in tree.items()]
    yield beside_sb3("one key for each call", singles, target="0.3 / 0.5")

    def with_steps():
        metrics = rlm.Metrics()
        for step, tree in enumerate(flat):
            metrics.add(tree, step=step)
        return metrics.reduce()

    yield Race("20 floats with `step=`", SB3, with_steps, lambda: record_all(flat))
    with_max = [dict(zip(["max_q", *KEYS], tree.values())) for tree in flat]
    yield Race(
        "20 floats, of which one is a `max_*`",
        SB3,
        lambda: add_all(with_max)["key_0"],
        lambda: record_all(with_max)["key_0"],
        target="1.4 / 2",
    )
    changing = [dict(zip(map(KEYS.__getitem__, RANDOM.permutation(100)), t.values())) for t in flat]
    yield beside_sb3("another 20 of 100 keys on each call", changing, target="1.3 / 2")
    tens = [flat[start : start + 10] for start in range(0, len(flat), 10)]

    def reducing_often():
        metrics, results = rlm.Metrics(), []
        for trees in tens:
            for tree in trees:
                metrics.add(tree)
            results.append(metrics.reduce())
        return results

    yield Race(
        "a reduce every 10 adds",
        SB3,
        reducing_often,
        lambda: list(map(record_all, tens)),
        target="0.35 / 0.6",
    )
    # RLlib pools every worker's whole window, so a window of all values is the like-for-like one.
    work, window = "merge a Window of 10 keys from 256 workers of 100 values", rlm.Window(25_600)
    yield merge_race(work, 10, 100, window, {"reduce": "mean", "window": 100})
    yield merge_race(
        "merge Quantiles of 10 keys from 256 workers of 100 values",
        *(10, 100, rlm.Quantiles(0.5, 0.99), {"reduce": "percentiles", "percentiles": [50, 99]}),
        read=(lambda result: list(result.values()),) * 2,
        tolerance=0.01,
    )


GROUPS = {
    "trainers": trainers,
    "headline": headline,
    "moments": masked_moments,
    "peers": other_peers,
    "inputs": other_inputs,
    "devices": devices,
    "training": training,
}
