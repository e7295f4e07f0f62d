"""One job with uneven keys, an empty rank, every reducer and an error on one rank.

The expected values come from numpy on the pooled data. On 3 ranks or more the last is empty
throughout; on 2 it is empty in the second interval.
"""

import numpy as np

import rlmetrics as rlm

RULES = {
    "mean": rlm.Mean(),
    "rows": rlm.Mean(axis=0),
    "low": rlm.Min(),
    "high": rlm.Max(),
    "sum": rlm.Sum(),
    "last": rlm.Last(),
    "stats": rlm.Stats(ddof=1),
    "concat": rlm.Concat(),
    "quantiles": rlm.Quantiles(0.5, 0.9),
    "rate": rlm.Rate(),
    "window": rlm.Window(5),
    "lifetime": rlm.Lifetime(),
    "ema": rlm.Ema(0.75),
}
SECONDS = 2


def share(rank, size, interval):
    """The (step, value) pairs of one rank. Steps are distinct and interleave."""
    busy = max(size - 1, 2) if interval == 0 else size - 1
    count = 3 + 4 * rank if rank < busy else 0
    values = np.random.default_rng([rank, interval]).normal(size=count).tolist()
    return [(index * size + rank, value) for index, value in enumerate(values)]


def record(metrics, rank, size, interval):
    for step, value in share(rank, size, interval):
        tree = {**dict.fromkeys(RULES, value), "rows": [[value, 1]], "sum": 2**60 + step}
        metrics.add({"all": tree, "own": {rank: value}, "nan": np.nan}, step=step)


def expected(size, interval):
    def pooled(interval):
        return [pair for rank in range(size) for pair in share(rank, size, interval)]

    steps, values = map(np.array, zip(*pooled(interval)))
    history = [[value for _, value in sorted(pooled(i))] for i in range(interval + 1)]
    ever, means = np.concatenate(history), list(map(np.mean, history))
    extremes = {"min": values.min(), "max": values.max()}
    results = {
        "mean": values.mean(),
        "rows": np.array([values.mean(), 1]),
        "low": values.min(),
        "high": values.max(),
        "sum": sum(2**60 + step for step in steps.tolist()),
        "last": ever[-1],
        "stats": {
            "mean": values.mean(),
            "std": values.std(ddof=1),
            **extremes,
            "count": len(values),
        },
        "concat": values,
        "quantiles": dict(zip(["p50", "p90"], np.quantile(values, [0.5, 0.9]))),
        "rate": values.sum() / SECONDS,
        "window": ever[-5:].mean(),
        "lifetime": ever.sum(),
        "ema": 0.75 * means[0] + 0.25 * means[-1],
    }
    shares = {rank: share(rank, size, interval) for rank in range(size)}
    own = {rank: np.mean([v for _, v in pairs]) for rank, pairs in shares.items() if pairs}
    return {"all": results, "own": own, "nan": np.nan}
