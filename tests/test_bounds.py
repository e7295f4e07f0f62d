"""Memory and payloads stay flat. tests/benchmarks/memory.py does the same with a million adds."""

from unittest import mock

import pytest

from rlmetrics._engine import tape
from tests.benchmarks.memory import changing_keys, measure, same_key
from tests.engines.scenario import RULES


@pytest.mark.parametrize("calls", [same_key, changing_keys])
@pytest.mark.parametrize("name", [name for name in RULES if name != "quantiles"])
def test_only_concat_grows(name, calls):
    adds = 400 if name in ("concat", "rows") else 2000
    with mock.patch.object(tape, "_BLOCK", 1000):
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
