import numpy as np
import pytest

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.support import assert_same, shared_error


def test_per_sample_values_are_not_averaged():
    towers = [{"loss": 1, "td_error": [1, 2]}, {"loss": 3, "td_error": [3]}]
    wanted = {"loss": 2.0, "td_error": np.array([1, 2, 3])}
    assert_same(rlm.reduce_towers(towers), wanted)
    assert_same(run_ranks(lambda c: rlm.reduce_towers([towers[c.rank]], comm=c), 2), [wanted] * 2)
    assert rlm.reduce_towers(towers, rules={"td_error": rlm.Max()})["td_error"] == 3


def test_none_hides_nothing_and_a_late_key_is_kept():
    assert rlm.reduce_towers([{"a": None}, {"a": 4, "late": 1}]) == {"a": 4, "late": 1}


def test_weights():
    result = rlm.reduce_towers([{"a": 1, "td_error": [7]}, {"a": 5}], weights=np.array([0, 3]))
    assert_same(result, {"a": 5.0, "td_error": np.array([7])})
    assert rlm.reduce_towers([{"a": 1}, {"a": 5}], weights=[3, 1]) == {"a": 2}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"towers": {"a": 1}}, "towers"),
        ({"towers": [{"a": 1}, {"a": 1j}]}, "Tower 1: 'a'"),
        ({"towers": [{}], "weights": [1, 2]}, "weights"),
        ({"towers": [{}], "weights": [-1]}, "weight"),
        ({"towers": [], "rules": {"a": max}}, "rule for 'a'"),
    ],
)
def test_bad_input_on_one_rank_fails_all(arguments, words):
    def rank(comm):
        rlm.reduce_towers(**(arguments if comm.rank else {"towers": []}), comm=comm)

    message = str(shared_error(rank, 2))
    assert "rank 1" in message
    assert words in message
