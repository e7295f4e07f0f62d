"""Memory and payloads stay flat. tests/benchmarks/memory.py does the same with more adds."""

import pickle
from unittest import mock

import pytest

import rlmetrics as rlm
from rlmetrics._engine import collector, ledger
from tests.benchmarks.memory import changing_keys, measure, same_key
from tests.support import IN_CI, Clock
from tests.support.scenario import RULES


@pytest.mark.parametrize(
    ("name", "calls"),
    [(name, same_key) for name in RULES if name != "quantiles"]
    + [
        (name, changing_keys) for name in RULES if name == "mean" or (IN_CI and name != "quantiles")
    ],
)
def test_only_concat_grows(name, calls):
    adds = 400 if name in ("concat", "rows") else 2000
    with mock.patch.object(collector, "_LEAST_LIMIT", 32_000):
        few, many = (measure(RULES[name], calls, count) for count in (adds, 10 * adds))
    if name == "concat":
        assert many[1] > 3 * few[1]
    else:
        assert many[0] < 1.3 * few[0] + 20_000
        assert many[1] < 1.3 * few[1]


def test_quantiles_stop_growing():
    few, many = (measure(RULES["quantiles"], same_key, adds) for adds in (20_000, 200_000))
    assert many[0] < 1.3 * few[0]
    assert many[1] < 1.3 * few[1]


def test_a_new_worker_for_every_task_leaves_the_driver_flat():
    def bytes_held(tasks):
        driver = rlm.Metrics(rules, clock=clock)
        for task in range(tasks):
            worker = rlm.Metrics(rules, clock=clock)
            worker.add({"window": task, "rate": 1})
            clock.now += 5 if task == 0 else 0
            driver.merge(worker.drain())
        held = len(
            pickle.dumps([driver._Metrics__state.collector.fold()[-1].seconds, driver.state_dict()])
        )
        assert driver.reduce() == {"window": tasks - 3, "rate": tasks / 5}
        return held

    clock, rules = Clock(), {"window": RULES["window"], "rate": RULES["rate"]}
    with mock.patch.object(ledger, "_MOST_WORKERS", 4):
        assert bytes_held(1000) < 1.3 * bytes_held(100)
