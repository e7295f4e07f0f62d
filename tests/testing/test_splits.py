"""`check_split` passes right code, and catches the usual wrong ones on few ranks."""

import collections
import dataclasses
import math
import re
import statistics
import sys
import types

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.testing import check_split
from tests.support import INF, NAN, need, need_installed, run, torchrun

Pair = collections.namedtuple("Pair", "rewards shape")
ROWS = [0, 0, 0]  # The fewest that can be split unevenly.


def tokens(rows):
    random = np.random.default_rng(0)
    lengths = random.integers(1, 7, rows)
    return {"loss": random.normal(size=(rows, 6)), "mask": np.arange(6) < lengths[:, None]}


def own_losses(part):
    return part["loss"][part["mask"]]


def mean_over_ranks(own, comm):
    """The mean of what each rank with rows has computed."""
    return statistics.fmean(value for value in comm.allgather(own) if value is not None)


def if_any(function, values):
    return float(function(values)) if len(values) else None


def mean_of_means(part, comm):
    return mean_over_ranks(if_any(np.mean, part["loss"]), comm)


def tokens_weighted_by_sequences(part, comm):
    rows = len(part["loss"])
    total = rows * (if_any(np.mean, own_losses(part)) or 0.0)
    return sum(comm.allgather(total)) / sum(comm.allgather(rows))


def averaged_deviations(part, comm):
    return mean_over_ranks(if_any(np.std, own_losses(part)), comm)


def averaged_maxima(part, comm):
    return mean_over_ranks(if_any(np.max, own_losses(part)), comm)


def skips_when_empty(part, comm):
    if not len(part["loss"]):
        return NAN
    return rlm.nanmean(own_losses(part), comm)


def nan_when_empty(part, comm):
    losses = own_losses(part)
    mean = float(losses.mean()) if len(losses) else NAN
    return sum(comm.allgather(mean * len(losses))) / sum(comm.allgather(len(losses)))


def right(part, comm):
    rules = {"spread": rlm.Stats(), "rows": rlm.Concat(), "tokens": rlm.Sum()}
    metrics = rlm.Metrics(rules, comm=comm)
    losses = part["loss"]
    metrics.add({"loss": losses, "max_loss": losses, "spread": losses}, weight=part["mask"])
    metrics.add({"rows": losses[:, 0], "tokens": part["mask"], "phase": "train"})
    return {"row": metrics.reduce(), "moments": rlm.nanmoments(own_losses(part), comm)}


def failure(fn, batch, **options):
    with pytest.raises(AssertionError) as caught:
        check_split(fn, batch, **options)
    return str(caught.value)


def splits_tried(rows, **options):
    """The numbers of rows that the ranks got, as rank 0 saw them, without the whole batch."""
    seen = []

    def note(part, comm):
        parts = comm.allgather(part)
        assert rlm.flatten_lists(parts) == list(range(rows))
        if comm.rank == 0 and comm.size > 1:
            seen.append(tuple(map(len, parts)))
        return 0

    check_split(note, list(range(rows)), **options)
    return seen


@pytest.mark.timeout(30)  # A group's own time-out is 60 seconds.
@pytest.mark.parametrize("rows", [4, 9, 64])
@pytest.mark.parametrize(
    "wrong",
    [
        mean_of_means,
        tokens_weighted_by_sequences,
        averaged_deviations,
        averaged_maxima,
        skips_when_empty,
        nan_when_empty,
    ],
)
def test_wrong_code_is_caught_on_two_or_three_ranks(wrong, rows):
    batch = tokens(rows)
    assert re.match(r"On [23] ranks with \[", failure(wrong, batch))


@pytest.mark.parametrize("rows", [3, pytest.param(64, marks=pytest.mark.slow)])
def test_right_code_passes(rows):
    check_split(right, tokens(rows))


@pytest.mark.parametrize("needs_rows", [skips_when_empty, nan_when_empty])
def test_min_rows_spares_code_whose_ranks_are_never_empty(needs_rows):
    check_split(needs_rows, tokens(9), min_rows=1)


@pytest.mark.parametrize(
    ("rows", "min_rows"), [(3, 0), (7, 2), (19, 0), pytest.param(1000, 3, marks=pytest.mark.slow)]
)
def test_the_splits_are_few_repeatable_and_simplest_first(rows, min_rows):
    seen = splits_tried(rows, min_rows=min_rows)
    assert seen == splits_tried(rows, min_rows=min_rows)
    assert len(set(seen)) == len(seen) <= 80
    sizes = [len(split) for split in seen]
    assert sizes == sorted(sizes)
    assert set(sizes) == {size for size in (2, 3, 4, 5) if size * min_rows <= rows}
    assert max(seen[0]) - min(seen[0]) <= 1
    assert min(map(min, seen)) == min_rows


def test_each_rank_is_empty_in_some_split_and_has_one_row_in_another():
    seen = splits_tried(1000)
    for size in (2, 3, 4, 5):
        for rank in range(size):
            assert {0, 1} <= {split[rank] for split in seen if len(split) == size}


@pytest.mark.parametrize(
    ("whole", "split", "words"),
    [
        (1.0, 2.0, "the result is 2.0 on rank 1, but 1.0 in"),
        ({"a": {"b": 1, "c": 1}, "d": 1}, {"d": 2, "a": {"c": 3, "b": 1}}, "'a/c' is 3 on"),
        ({"a": 1}, {}, "'a' is missing on rank 1, but 1 in"),
        ({}, {"a": None}, "'a' is None on rank 1, but missing in"),
        ({1: 0}, {"1": 0}, "'1' is missing"),
        ({"a": "x"}, {"a": "y"}, "'a' is 'y' on rank 1, but 'x' in"),
        ({"a": NAN}, {"a": None}, "'a' is None on rank 1, but nan in"),
        ({"a": 1}, {"a": {"b": 1}}, "'a' is a dict with the keys ['b'] on"),
        (1.0, NAN, "is nan on rank 1"),
        (INF, -INF, "is -inf on rank 1"),
        (np.eye(2), np.ones((2, 2)), "the result at [0, 1] is 1.0 on rank 1, but 0.0 in"),
        ([1, 1], [1], "[1] of shape (1,) on rank 1, but [1, 1] of shape (2,) in"),
        (np.ones(1), 1.0, "of shape (1,) in"),
        ([1.0, None], [1.0, 2.0], "'1' is 2.0 on rank 1, but None in"),
        ([{"a": 1}, "x"], [{"a": 2}, "x"], "'0/a' is 2"),
        (np.array(["a", "b"]), np.array(["a", "c"]), "'1' is 'c'"),
        (Pair(1, 2), Pair(1, 3), "'shape' is 3"),
    ],
)
def test_the_message_gives_the_rows_the_key_and_both_values(whole, split, words):
    message = failure(lambda part, comm: split if comm.rank == 1 else whole, ROWS)
    assert message.startswith("On 2 ranks with [1, 2] rows, ")
    assert words in message
    check_split(lambda part, comm: [whole, 0], ROWS)


def test_the_message_names_each_key_that_differs_on_any_split_once():
    def two_wrong(part, comm):
        return {
            "mean": mean_of_means(part, comm),
            "right": rlm.nanmean(part["loss"], comm),
            "max": np.full(50, averaged_maxima(part, comm)),
        }

    first, second = failure(two_wrong, tokens(4)).splitlines()
    assert re.match(r"On 2 ranks with \[2, 2\] rows, 'max' at \[0\]", first)
    assert re.match(r"On 2 ranks with \[1, 3\] rows, 'mean'", second)


def test_the_message_ends_after_a_screenful_or_at_a_rank_that_raises():
    lines = failure(lambda part, comm: dict.fromkeys(range(500), comm.size), ROWS).splitlines()
    assert len(lines) == 21
    assert "'19' is 2" in lines[19]
    first, last = failure(lambda part, comm: {"x": 1 / len(part)}, ROWS).splitlines()
    assert "'x' is 1.0" in first
    assert "ZeroDivisionError" in last


@pytest.mark.parametrize(
    "wrap", [int, np.int32, lambda n: np.full(2, n), lambda n: (n, 0.5), lambda n: n + 2**70]
)
def test_integers_are_compared_exactly(wrap):
    assert failure(lambda part, comm: wrap(200_000 + (comm.size > 1)), ROWS)
    check_split(lambda part, comm: wrap(200_000), ROWS)


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        ([], {}),
        ([1.0], {}),
        ([1.0, 7.0], {}),
        ([NAN] * 5, {}),
        ([1.0, 2.0, 4.0, 9.0], {"min_rows": 2}),
        ([1.0, 2.0, 4.0, 9.0], {"multiple_of": 2}),
        (list(range(8)), {"multiple_of": 2, "min_rows": 3}),
    ],
)
def test_a_check_that_could_not_fail_is_refused(batch, options):
    with pytest.raises(ValueError, match="tested nothing"):
        check_split(lambda part, comm: rlm.nanmean([rlm.nanmean(part)], comm), batch, **options)


@pytest.mark.parametrize("result", [{}, [], "", {"a": None, "b": [np.empty((0, 2)), NAN]}])
def test_results_without_a_value_are_refused(result):
    with pytest.raises(ValueError, match="NaN or empty"):
        check_split(lambda part, comm: result, ROWS)


@settings(max_examples=4)
@given(
    size=st.integers(2, 5),
    groups=st.integers(5, 9),
    min_rows=st.integers(0, 4),
    seed=st.integers(0, 99),
)
def test_groups_stay_whole_and_wrong_code_is_still_caught(size, groups, min_rows, seed):
    scores = np.random.default_rng(seed).normal(size=(groups, size))

    def best(part, comm):
        assert len(part) >= min_rows
        mean = rlm.nanmean(part.reshape(-1, size).max(axis=1), comm)
        assert mean == pytest.approx(scores.max(axis=1).mean())
        return mean

    options = {"multiple_of": size, "min_rows": min_rows}
    check_split(best, scores.ravel(), **options)
    assert failure(lambda p, comm: rlm.nanmean([rlm.nanmean(p)], comm), scores.ravel(), **options)


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}])
@pytest.mark.parametrize("place", ["batch", "row", "array of objects", "result"])
def test_what_nests_1000_deep_is_refused(wrap, place):
    deep = [1, 2, 3]
    for _ in range(1000):
        deep = wrap(deep)
    objects = np.empty(3, object)
    objects[0] = deep
    batch = {"batch": deep, "row": [deep] * 3, "array of objects": objects, "result": ROWS}[place]
    with pytest.raises(ValueError, match="deep"):
        check_split(lambda part, comm: deep if place == "result" else 0, batch)


def test_tolerances():
    def off_by(error):
        return lambda part, comm: 100.0 + error * (comm.size - 1) / 4

    check_split(off_by(1e-4), ROWS)
    assert failure(off_by(1e-2), ROWS)
    check_split(off_by(1e-2), ROWS, rtol=1e-3)
    check_split(off_by(1e-2), ROWS, rtol=0, atol=0.1)
    assert failure(off_by(1e-9), ROWS, rtol=0, atol=0)


@pytest.mark.timeout(30)
def test_a_rank_that_raises_or_skips_a_collective_fails_at_once():
    def divides_by_its_rows(part, comm):
        return sum(comm.allgather(len(part) * (sum(part) / len(part))))

    with pytest.raises(AssertionError, match=r"\[0, 2\] rows, rank 0 raised ZeroDiv") as caught:
        check_split(divides_by_its_rows, [1, 2])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert "[0, 4] rows, a rank skipped a collective" in failure(skips_when_empty, tokens(4))


def test_an_error_on_the_whole_batch_is_raised_as_it_is():
    with pytest.raises(KeyError):
        check_split(lambda part, comm: part["missing"], {"x": [1]})


@dataclasses.dataclass(frozen=True)
class Rollout:
    rewards: object
    advantages: object = None


@attrs.frozen
class Frozen:
    rewards: object


class Bunch(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


STRUCTURES = {
    "alone": (lambda rewards: rewards, lambda part: part),
    "dict": (lambda rewards: {"r": rewards, "id": list("abcde")}, lambda part: part["r"]),
    "ordered": (lambda rewards: collections.OrderedDict(r=rewards), lambda part: part["r"]),
    "default": (lambda rewards: collections.defaultdict(list, r=rewards), lambda part: part["r"]),
    "keywords": (lambda rewards: Bunch(r=rewards), lambda part: part.r),
    "proxy": (lambda rewards: types.MappingProxyType({"r": rewards}), lambda part: part["r"]),
    "named tuple": (lambda rewards: Pair(rewards, np.ones((5, 2))), lambda part: part.rewards),
    "dataclass": (Rollout, lambda part: part.rewards),
    "attrs": (Frozen, lambda part: part.rewards),
    "nested": (
        lambda rewards: {"a": Pair(Rollout(rewards), rewards)},
        lambda part: part["a"].rewards.rewards,
    ),
}
ARRAYS = {
    "list": list,
    "subclass of list": type("Rewards", (list,), {}),
    "numpy": np.array,
    "torch": lambda values: need("torch").tensor(values, requires_grad=True) * 1,
    "jax": lambda values: need("jax.numpy").array(values),
}


@pytest.mark.parametrize("array", ARRAYS)
@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_part_has_the_structure_and_types_of_the_batch(structure, array):
    wrap, unwrap = STRUCTURES[structure]
    rewards = ARRAYS[array]([1.0, 2.0, 4.0, 8.0, 16.0])
    batch = wrap(rewards)

    def pooled(part, comm):
        assert type(part) is type(batch)
        assert type(unwrap(part)) is type(rewards)
        return rlm.nanmean(unwrap(part), comm)

    check_split(pooled, batch, min_rows=2)
    message = failure(lambda part, comm: unwrap(part), batch)
    assert "[1., 2.] of shape (2,) on rank 0" in message


def test_a_tensordict_is_cut_by_its_batch():
    torch = need("torch")
    batch = need("tensordict").TensorDict({"next": {"reward": torch.arange(4.0)}}, batch_size=[4])

    def pooled(part, comm):
        return rlm.allgather_flat(part["next", "reward"], comm), sum(comm.allgather(len(part)))

    check_split(pooled, batch, min_rows=1)


@pytest.mark.distributed
def test_only_comm_joins_the_ranks_and_torch_distributed_does_not():
    need_installed("torch")
    assert "passed" in run(*torchrun(1, "-m", "tests.jobs.split_job"))


def test_a_list_is_cut_by_its_items_whatever_they_are():
    episodes = [{"rewards": [1, 2]}, {"rewards": []}, ("a", np.ones(2)), None, "text"]
    check_split(lambda part, comm: rlm.allgather_flat(part, comm), episodes)


def test_an_item_may_refer_back_to_itself():
    episode = {"return": 1.0}
    episode["steps"] = [{"episode": episode}]
    check_split(
        lambda part, comm: rlm.nanmean([item["return"] for item in part], comm), [episode] * 3
    )


def test_code_may_change_its_part_in_place():
    batch = {"x": np.arange(4.0), "episodes": [{"return": index} for index in range(4)]}

    def destructive(part, comm):
        part["x"] += 1
        returns = [episode.pop("return") for episode in part["episodes"]]
        return rlm.nanmean(part.pop("x"), comm), rlm.nanmean(returns, comm)

    check_split(destructive, batch)
    assert batch["x"].tolist() == [0, 1, 2, 3]
    assert batch["episodes"][3] == {"return": 3}


def test_a_result_that_is_reused_is_compared_as_it_was():
    reused = np.zeros(1)

    def overwrite(part, comm):
        reused[0] = comm.size
        return reused

    assert "is 2.0 on rank 0, but 1.0 in" in failure(overwrite, ROWS)


async def never_runs(part, comm):
    return 0


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"batch": ([1], [2])}, TypeError, "'batch' is a plain tuple"),
        ({"batch": {"a": (1, 2)}}, TypeError, "'batch/a' is a plain tuple"),
        ({"batch": {"a": [1], "b": 0.99}}, TypeError, "'batch/b' must be a list"),
        ({"batch": np.array(1.0)}, TypeError, "an array with rows"),
        ({"batch": "text"}, TypeError, "'batch' must be"),
        ({"batch": None}, TypeError, "'batch' must be"),
        ({"batch": {"a": [1], "b": np.ones(2)}}, ValueError, "1 rows but 'batch/b' has 2"),
        ({"batch": {}}, ValueError, "must hold a list or an array"),
        ({"min_rows": 2}, ValueError, "3 rows, too few"),
        ({"multiple_of": 2}, ValueError, "3 rows, which is no multiple_of=2"),
        ({"multiple_of": 0}, ValueError, "multiple_of"),
        ({"multiple_of": 1.5}, ValueError, "multiple_of"),
        ({"min_rows": -1}, ValueError, "min_rows"),
        ({"rtol": -1}, ValueError, "rtol"),
        ({"atol": math.nan}, ValueError, "atol"),
        ({"fn": None}, TypeError, "fn must be callable"),
        ({"fn": never_runs}, TypeError, "coroutine"),
        ({"fn": lambda part, comm: None}, TypeError, "returned None"),
        ({"fn": lambda part, comm: {"a": object()}}, TypeError, "'a' must be a real number"),
    ],
)
def test_what_cannot_be_checked_is_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        check_split(**{"fn": lambda part, comm: 0, "batch": [1, 2, 3], **arguments})


def test_it_loads_neither_hypothesis_nor_the_engine():
    code = (
        "import sys, rlmetrics.testing as kit; print(*sys.modules);"
        "kit.check_split(lambda part, comm: 0, [1, 2, 3]); print(*sys.modules)"
    )
    imported, used = (line.split() for line in run(sys.executable, "-c", code).splitlines())
    assert not [name for name in imported if name.startswith("rlmetrics.testing.")]
    assert not {"hypothesis", "rlmetrics.metrics", "tree"} & set(used)
