"""A library that depends on rlmetrics. Each `type: ignore` marks a mistake that mypy must find.

Under --strict, an ignore that is not needed is an error too.
"""

import dataclasses
from typing import Any

import numpy as np
import numpy.typing as npt

import rlmetrics as rlm
from rlmetrics import testing


@dataclasses.dataclass
class Losses:
    policy: float


class Count(rlm.Reducer):
    def empty(self) -> int:
        return 0

    def partial(self, values: npt.NDArray[Any], weights: npt.NDArray[Any] | None) -> int:
        return len(values)

    def merge(self, left: int, right: int) -> int:
        return left + right

    def result(self, partial: int) -> int:
        return partial


def show(row: dict[str, Any], step: int) -> None:
    print(step, row)


def work(rules: dict[str, rlm.Rule]) -> rlm.Partial:
    metrics = rlm.Metrics(rules)
    metrics.add(Losses(0.5), weight=np.float32(2), step=np.int64(3))
    metrics.add({"q": [1.0, None]}, weight=np.ones(2), step=1e6)
    timer: rlm.Timer = metrics.timer("seconds")
    with timer:
        return metrics.drain()


def train(comm: rlm.Communicator, sinks: list[rlm.Sink]) -> tuple[str, float]:
    metrics = rlm.Metrics({"n": Count(), "r": {"best": rlm.Lifetime(rlm.Max())}}, comm=comm)
    metrics.merge(work({}))
    episodes = rlm.Episodes(2, autoreset="same_step")
    metrics.add(episodes.collect(np.ones(2), [True, False]))
    scaled: npt.NDArray[Any] = rlm.Normalizer(2)(np.ones(2))
    with rlm.Logger(metrics, [*sinks, show, rlm.Console()], start=np.int32(0)) as logger:
        if rlm.Every(np.int64(10))(np.int64(20)) or rlm.contains_multiple(0, 1e6, 10, "(]"):
            logger.log(np.int64(20))
    testing.check_reducer(Count(), values=[1, 2])
    return rlm.__version__, rlm.nanmean(scaled, comm) + rlm.nanmoments([1, 2]).std


def whiten(values: rlm.Values, mask: rlm.Values) -> npt.NDArray[Any]:
    pooled: rlm.NanMoments = rlm.nanmoments(values, ddof=0, weight=mask)
    middle = rlm.Moments.of(values).mean - rlm.nanmean(values, weight=mask)
    return rlm.standardize(values, ddof=1, weight=mask) * pooled.std + middle


def mistakes(metrics: rlm.Metrics, logger: rlm.Logger) -> None:
    metrics.add([1.0])  # type: ignore[arg-type]
    metrics.add({}, weight="2")  # type: ignore[arg-type]
    metrics.add({}, step="2")  # type: ignore[arg-type]
    metrics.merge([metrics.drain()])  # type: ignore[arg-type]
    metrics.peek(True)  # type: ignore[call-arg]
    logger.log("2")  # type: ignore[arg-type]
    rlm.Metrics({"x": rlm.Mean})  # type: ignore[dict-item]
    rlm.Metrics({"x": {"a": "mean"}})  # type: ignore[dict-item]
    rlm.Metrics(comm="world")  # type: ignore[arg-type]
    rlm.Logger(metrics, ["log.csv"])  # type: ignore[list-item]
    rlm.Logger(metrics, [len])  # type: ignore[list-item]
    rlm.Mean(axis=1)  # type: ignore[arg-type]
    rlm.count_multiples(0, 9, 3, "[[")  # type: ignore[arg-type]
    rlm.Episodes(2, autoreset="next")  # type: ignore[arg-type]
    rlm.nanmean({"x": 1.0})  # type: ignore[arg-type]
    rlm.nanmean([1.0]).upper()  # type: ignore[attr-defined]
    rlm.nanmean([1.0], weight={"x": 1})  # type: ignore[arg-type]
    rlm.Moments.of([1.0]).std().upper()  # type: ignore[union-attr]
