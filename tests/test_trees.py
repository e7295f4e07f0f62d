import collections
import dataclasses
import enum
import types

import attrs
import numpy as np
import pytest

import rlmetrics as rlm
from tests.support import need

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


@pytest.mark.parametrize(
    "struct",
    [dataclasses.dataclass, attrs.define, lambda kind: need("flax.struct").dataclass(kind)],
    ids=["dataclass", "attrs", "flax"],
)
def test_a_struct_is_a_branch_except_to_flatten_tree(struct):
    @struct
    class Update:
        loss: object
        max_q: object

    metrics = rlm.Metrics()
    for loss in (1.0, 3.0):
        metrics.add(Update(loss, np.array([loss, 0])))
        metrics.add({"inner": Update(loss, None)})
    assert metrics.reduce() == {"loss": 2, "max_q": 3, "inner": {"loss": 2, "max_q": None}}
    assert rlm.flatten_tree({"a": Update(1, 2)}) == {"a": Update(1, 2)}
    builder = rlm.LearnerInfoBuilder()
    builder.add_learn_on_batch_results({"a": Update(1, 2)})
    (result,) = builder.finalize().values()
    assert rlm.reduce_towers([result]) == {"a": {"loss": 1, "max_q": 2}}
    with pytest.raises(TypeError, match="'a' must be a real number"):
        metrics.add({"a": Update})


@pytest.mark.parametrize("batch_size", [[], [2]])
def test_a_string_in_a_tensordict_is_a_string(batch_size):
    torch, tensordict = need("torch"), need("tensordict")
    metrics = rlm.Metrics()
    for loss in (1.0, 3.0):
        tree = {"loss": torch.full(batch_size, loss), "phase": "train", "env": {"id": "Ant"}}
        metrics.add(tensordict.TensorDict(tree, batch_size))
    assert metrics.reduce() == {"loss": 2, "phase": "train", "env": {"id": "Ant"}}


def test_a_struct_that_is_array_like_stays_a_leaf():
    @dataclasses.dataclass
    class Wrapped:
        data: list

        def __array__(self, dtype=None, copy=None):
            return np.array(self.data)

    assert rlm.reduce_towers([{"x": Wrapped([1, 3])}]) == {"x": 2}


@pytest.mark.parametrize("leaf", [[1.0, None, 3.0], ((1, None), (2, 3)), np.array([2, None])])
def test_none_in_a_list_counts_as_nan(leaf):
    metrics = rlm.Metrics()
    metrics.add({"score": leaf})
    assert (metrics.reduce(), metrics.skipped_nans) == ({"score": 2}, {"score": 1})
