import collections
import enum
import types

import numpy as np
import pytest

import rlmetrics as rlm

Losses = collections.namedtuple("Losses", "policy value")


def test_mappings_and_named_tuples_are_branches():
    tree = {"a": types.MappingProxyType({3: [1, 2]}), "loss": Losses(1, None)}
    assert rlm.flatten_tree(tree, sep=".") == {"a.3": [1, 2], "loss.policy": 1, "loss.value": None}


def test_keys_become_plain():
    class Name(str, enum.Enum):
        LOSS = "loss"

    assert repr(rlm.reduce_towers([{Name.LOSS: 1, np.int64(2): 1}])) == "{'loss': 1.0, 2: 1.0}"


@pytest.mark.parametrize("tree", [{"a/b": 1, "a": {"b": 2}}, {"a": {1: 1, "1": 2}}])
def test_two_paths_with_one_name(tree):
    with pytest.raises(ValueError, match="'a/"):
        rlm.flatten_tree(tree)


@pytest.mark.parametrize("reader", [rlm.flatten_tree, rlm.Metrics().add])
def test_64_levels_and_no_more(reader):
    tree = 1.0
    for _ in range(64):
        tree = {"k": tree}
    reader(tree)
    with pytest.raises(ValueError, match="64 levels"):
        reader({"j": tree})


@pytest.mark.parametrize("tree", [[1], None, {1.5: 1}, {"a": {("b",): 1}}, {True: 1}])
def test_what_is_no_tree(tree):
    with pytest.raises(TypeError, match="must be"):
        rlm.flatten_tree(tree)
