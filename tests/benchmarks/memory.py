"""Peak memory and payload size at ten times the values, and the scratch of one large call."""

import gc
import itertools
import pickle
import random
import tracemalloc

import numpy as np

import rlmetrics as rlm
from tests.benchmarks.harness import print_header, print_row
from tests.support.scenario import RULES

KEYS = [f"k{index}" for index in range(30)]


def same_key(values):
    return ({"k0": value} for value in values)


def changing_keys(values):
    """Three of 30 keys in any order, which makes 24,360 different calls."""
    chooser = random.Random(0)
    return (dict.fromkeys(chooser.sample(KEYS, 3), value) for value in values)


def measure(reducer, calls, adds):
    """The peak bytes allocated during `adds` calls and a drain, and the bytes of the payload."""
    source = random.Random(0)
    values = itertools.cycle([source.lognormvariate(0, 1) for _ in range(50_021)])
    trees = list(itertools.islice(calls(values), min(adds, 100_000)))
    rlm.reduce_towers(trees[:1], rules={"*": reducer})  # Keeps lazy imports out of the count.
    metrics = rlm.Metrics({"*": reducer})
    gc.freeze()
    tracemalloc.start()
    try:
        for step in range(adds):
            metrics.add(trees[step % len(trees)], weight=2, step=step)
            if step % 200 == 0:
                gc.collect()  # CPython keeps thousands of freed tuples, which would count as ours.
        payload = len(pickle.dumps(metrics.drain()))
        return tracemalloc.get_traced_memory()[1], payload
    finally:
        tracemalloc.stop()
        gc.unfreeze()


def scratch_bytes(reducer, array, weight):
    metrics = rlm.Metrics({"*": reducer})
    tracemalloc.start()
    try:
        metrics.add({"k0": array}, weight=weight)
        metrics.reduce()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def main():
    array = np.random.default_rng(0).standard_normal(20_000_000, np.float32)
    print_header("one add of 20M elements", "Reducer", "Peak kB", "Under a mask")
    for reducer in (rlm.Mean(), rlm.Stats(), rlm.Window(100), rlm.Quantiles(0.5)):
        peaks = [scratch_bytes(reducer, array, weight) // 1000 for weight in (None, array > 0)]
        print_row(reducer, *peaks)
    columns = "Peak kB, 2e4 adds", "2e5 adds", "Payload bytes, 2e4 adds", "2e5 adds"
    print_header("memory", "Reducer", "Calls", *columns)
    reducers = {**RULES, "per_worker": rlm.PerWorker()}
    for (name, reducer), calls in itertools.product(reducers.items(), (same_key, changing_keys)):
        if name != "concat":
            few, many = (measure(reducer, calls, adds) for adds in (20_000, 200_000))
            print_row(reducer, calls.__name__, few[0] // 1000, many[0] // 1000, few[1], many[1])
