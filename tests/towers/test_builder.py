"""The drop-in, where it differs from RLlib's class on purpose."""

import collections
import copy
import operator
import pickle

import attrs
import numpy as np
import pytest
import tree
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.support import INF, NAN, assert_same, need, shared_error

Pair = collections.namedtuple("Pair", "min_a b")

# A builder with the one step {"y": 1.0}.
PICKLED_BY_4D14783 = (
    b"ccopy_reg\n_reconstructor\np0\n(crlmetrics.towers.builder\nLearnerInfoBuilder\np1"
    b"\nc__builtin__\nobject\np2\nNtp3\nRp4\n(dp5\nVnum_devices\np6\nI1\nsVis_finalized\np7\nI"
    b"00\nsV_comm\np8\ng0\n(crlmetrics.comm.protocol\nLocalComm\np9\ng2\nNtp10\nRp11\nsV_ste"
    b"ps\np12\n(dp13\nVdefault_policy\np14\n(lp15\n(dp16\nVy\np17\nF1.0\nsassV_examples\np18\n"
    b"(dp19\ng14\ng16\nssb."
)


@attrs.define
class Box:
    max_a: float


def towers(*results, **others):
    return {**{f"tower_{index}": result for index, result in enumerate(results)}, **others}


def build(*steps, devices=1, **options):
    builder = rlm.LearnerInfoBuilder(devices, **options)
    for step in steps:
        builder.add_learn_on_batch_results(step)
    return builder.finalize().get(rlm.DEFAULT_POLICY_ID)


def test_arrays_keep_their_shape_across_steps_but_not_across_towers():
    a, b = {"x": np.array([1.0, NAN]), "max_x": np.arange(2)}, {"x": np.array([3.0, 5.0])}
    assert_same(build(a, b), {"x": np.array([2.0, 5.0]), "max_x": 1})
    assert_same(build(towers(a, b), devices=2), {"x": 3.0, "max_x": 1})
    assert build(b, {"x": np.ones(1)}) == {"x": 3}


def test_without_keep_shapes_an_array_gives_one_number():
    step = {"learner_stats": {"alpha_value": np.array([0.97])}, "td_error": np.ones(2)}
    wanted = {"learner_stats": {"alpha_value": 0.97}, "td_error": np.ones(4)}
    assert_same(build(step, step, keep_shapes=False), wanted)
    assert_same(build(step, step)["learner_stats"], {"alpha_value": np.array([0.97])})
    steps = [{"x": np.array([1.0, NAN])}, {"x": np.array([3.0, 5.0])}]
    results = run_ranks(lambda comm: build(steps[comm.rank], comm=comm, keep_shapes=False), 2)
    assert_same(results, [{"x": 3.0}] * 2)


def test_a_builder_pickled_before_keep_shapes_keeps_them():
    builder = pickle.loads(PICKLED_BY_4D14783)
    builder.add_learn_on_batch_results({"x": np.array([3.0])})
    assert_same(builder.finalize(), {"default_policy": {"x": np.array([3.0]), "y": 1.0}})


def test_a_tensordict_is_a_step_a_tower_or_the_steps_of_all_policies():
    torch, tensordict = need("torch"), need("tensordict")

    def scalars(loss):
        stats = {"max_q": torch.tensor(loss)}
        return tensordict.TensorDict({"loss": torch.tensor(loss), "phase": "a", "s": stats}, [])

    first, second = scalars(1.0), scalars(3.0)
    wanted = {"loss": 2.0, "phase": "a", "s": {"max_q": 3.0}}
    assert_same(build(first, second), wanted)
    assert_same(build(towers(first, second), devices=2), wanted)
    assert_same(build(tensordict.TensorDict(towers(first, second), []), devices=2), wanted)
    builder = rlm.LearnerInfoBuilder()
    for step in (first, second):
        builder.add_learn_on_batch_results_multi_agent(tensordict.TensorDict({"p": step}, []))
    assert_same(builder.finalize(), {"p": wanted})


def test_numpy_scalars_come_back_as_python_numbers():
    step = {"loss": np.float32(0.5), "max_n": np.uint8(3), "min_done": np.True_}
    assert_same(build(step, {"late": np.float16(1)}), {**build(towers(step)), "late": 1.0})
    assert list(map(type, build(step).values())) == [float, int, int]


def test_all_tower_reduce_skips_none_and_refuses_strings_beside_numbers():
    assert rlm.all_tower_reduce(("a",), None, None) is None
    assert rlm.all_tower_reduce(("a",), "x", "y", None) == "y"
    with pytest.raises(TypeError, match="'a'"):
        rlm.all_tower_reduce(("a",), 1, "y")


def test_each_step_counts_once():
    steps = towers({"x": 1.0}, {"x": NAN}), towers({"x": 4.0}, {"x": 6.0})
    assert build(*steps, devices=2) == {"x": 3}


def test_keys_may_differ_and_none_is_skipped():
    first = towers({"a": None, "b": None, "n": None}, {"a": 4, "b": {"c": 1}}, a=None)
    result = build(first, towers(None, {"late": 2}), {"b": None}, devices=2)
    assert result == {"a": 4, "b": {"c": 1}, "n": None, "late": 2}


def test_strings_keep_their_last_value():
    assert build(towers({"s": "a"}, {"s": "b"}), {"s": "c"}, {"s": None}, devices=2) == {"s": "c"}


def test_td_error_may_be_a_scalar_a_list_or_none():
    steps = towers({"td_error": 1}, {"td_error": [2, 3]}), {"td_error": None}, {"td_error": [4]}
    assert_same(build(*steps, devices=2), {"td_error": np.array([1, 2, 3, 4])})


def test_tensors():
    torch = need("torch")
    x = torch.tensor([1.0, 3.0], requires_grad=True)
    result = build(towers({"x": x[0], "td_error": x}, {"x": x[1]}, extra=x), devices=2)
    assert_same(result, {"x": 2.0, "td_error": np.array([1.0, 3]), "extra": np.array([1.0, 3])})


def test_structures_keep_their_type():
    first = {"list": [1, None], "tuple": (1, {"a": 1}), "pair": Pair(1, 1), "box": Box(1), "e": []}
    second = {"list": [3, 5, 7], "tuple": (3, {}), "pair": Pair(3, 3), "box": Box(3)}
    wanted = {"list": [2, 5, 7], "tuple": (2, {"a": 1}), "pair": Pair(1, 2), "box": Box(3), "e": []}
    for result in (build(first, second), build(towers(first, second), devices=2)):
        assert result == wanted
        assert type(result["pair"]) is Pair
        assert type(result["box"]) is Box


class Ints(tuple):
    def __new__(cls, items):
        return super().__new__(cls, map(operator.index, items))


@pytest.mark.parametrize(
    "sequence",
    [
        lambda a, b: range(a, b + 1, b - a),
        lambda *ints: need("torch").Size(ints),
        lambda *ints: Ints(ints),
    ],
    ids=["range", "torch.Size", "a user's"],
)
def test_a_sequence_that_cannot_hold_means_is_reduced_as_a_tuple_is(sequence):
    first, second = {"shape": sequence(1, 4)}, {"shape": sequence(2, 6)}
    assert_same(build(first), {"shape": (1.0, 4.0)})
    assert_same(build(first, second), {"shape": (1.5, 5.0)})
    assert_same(build(towers(first, second), devices=2), {"shape": (1.5, 5.0)})


@pytest.mark.parametrize("wrap", [lambda result: result, towers])
def test_the_callers_dict_is_neither_emptied_nor_aliased(wrap):
    result = {"stats": {"x": 1.0}, "td_error": np.ones(1)}
    step, builder = wrap(result), rlm.LearnerInfoBuilder()
    before = copy.deepcopy(step)
    builder.add_learn_on_batch_results(step)
    assert step == before
    result["stats"]["x"] = result["td_error"][0] = 9.0
    assert builder.finalize() == {"default_policy": {"stats": {"x": 1}, "td_error": 1}}


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        (towers({}), ValueError, "num_devices is 2"),
        (towers({}, {}, {}), ValueError, "num_devices is 2"),
        ({"tower_1": {}}, ValueError, "num_devices is 2"),
        (towers({}, 5), TypeError, "tower_1"),
        (towers({"y": 1}, {"y": "a"}), ValueError, "'y' is a number"),
        ({"x": {"y": 1}}, ValueError, "'x' is a number .* but a dict"),
        ({"td_error": np.ones((1, 2))}, ValueError, "'td_error': rows"),
        ({"y": 1j}, TypeError, "'y'"),
        ([1], TypeError, "results"),
    ],
)
def test_a_bad_step_changes_nothing(bad, error, words):
    builder, good = rlm.LearnerInfoBuilder(2), {"x": 1.0, "td_error": [1.0]}
    builder.add_learn_on_batch_results(good, "p")
    with pytest.raises(error, match=words):
        builder.add_learn_on_batch_results_multi_agent({"other": good, "p": bad})
    assert builder.finalize() == {"p": {"x": 1, "td_error": 1}}


def test_a_cycle():
    step = {}
    step["a"] = [step]
    for results in (step, towers(step)):
        with pytest.raises(ValueError, match="64 levels"):
            build(results)


def test_adding_after_finalize():
    builder = rlm.LearnerInfoBuilder()
    assert (builder.is_finalized, builder.finalize(), builder.is_finalized) == (False, {}, True)
    with pytest.raises(RuntimeError, match="finalized"):
        builder.add_learn_on_batch_results({})


def test_steps_of_all_ranks():
    steps = [[{"x": 1, "td_error": [1]}] * 3, [], [{"x": 5, "td_error": [2]}]]
    results = run_ranks(lambda comm: build(*steps[comm.rank], comm=comm), 3)
    assert_same(results, [{"x": 2.0, "td_error": np.array([1, 1, 1, 2])}] * 3)
    error = shared_error(lambda comm: build({"x": [1, "a"][comm.rank]}, comm=comm), 2)
    assert "on rank 1: 'x' is a number" in str(error)


def test_all_tower_reduce_with_dm_tree():
    results = [{"td_error": np.ones(n), "s": {"min_a": n, "b": n, "td_error": n}} for n in (1, 2)]
    wanted = {"td_error": np.ones(3), "s": {"min_a": 1, "b": 1.5, "td_error": 1.5}}
    assert_same(tree.map_structure_with_path(rlm.all_tower_reduce, *results), wanted)


numbers = st.sampled_from(
    [1.5, -2.0, 3, True, NAN, INF, -INF, np.float32(4), np.True_, 2**60 + 1, 10**400, None]
)
stats = st.dictionaries(st.sampled_from(["a", "min_a", "max_a", "td_error", 3]), numbers)


def as_arrays(result):
    return {key: None if value is None else np.array(value) for key, value in result.items()}


@given(st.lists(st.tuples(stats, stats), min_size=1, max_size=3))
def test_plain_numbers_give_what_arrays_of_one_number_give(pairs):
    got = build(*[towers(*pair) for pair in pairs], devices=2)
    wanted = build(*[towers(*map(as_arrays, pair)) for pair in pairs], devices=2)
    assert_same(got, wanted)
    assert list(got) == list(wanted)


def test_the_multi_agent_call_takes_rllibs_keyword_and_ours():
    builder = rlm.LearnerInfoBuilder()
    builder.add_learn_on_batch_results_multi_agent(all_policies_results={"p": {"x": 1}})
    builder.add_learn_on_batch_results_multi_agent(results={"p": {"x": 3}})
    for arguments in ({}, {"results": {}, "all_policies_results": {}}):
        with pytest.raises(TypeError, match="results"):
            builder.add_learn_on_batch_results_multi_agent(**arguments)
    assert builder.finalize() == {"p": {"x": 2}}


@pytest.mark.parametrize("view", [dict.values, dict.keys, dict.items])
@pytest.mark.parametrize("wrap", [lambda result: result, towers])
def test_a_view_of_a_dict_is_refused_by_name(view, wrap):
    with pytest.raises(TypeError, match="'d'"):
        build(wrap({"d": view({"a": 1.0})}))
