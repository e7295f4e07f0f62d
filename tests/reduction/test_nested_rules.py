"""A rule that is nested like the data reaches no leaf, and gets a warning that says so."""

import re
import warnings

import pytest

import rlmetrics as rlm
from rlmetrics.testing import run_ranks

TOWERS = [{"perf": {"tokens": 1}}, {"perf": {"tokens": 3}}]


def by_metrics(towers, rules):
    metrics = rlm.Metrics(rules)
    for tower in towers:
        metrics.add(tower)
    return metrics.reduce()


def by_towers(towers, rules):
    return rlm.reduce_towers(towers, rules=rules)


@pytest.mark.parametrize("reduce", [by_metrics, by_towers])
@pytest.mark.parametrize(
    ("rules", "better"),
    [
        ({"perf": rlm.Sum()}, "perf/**"),
        ({"/perf": rlm.Sum()}, "/perf/**"),
        ({"perf": {"tokens": rlm.Sum()}}, "perf/tokens"),
        ({"perf": {"total": rlm.Sum()}}, "perf/**"),
    ],
)
def test_the_warning_suggests_a_pattern_that_works(reduce, rules, better):
    with pytest.warns(UserWarning, match=re.escape(f"write {better!r}.")) as caught:
        assert reduce(TOWERS, rules) == {"perf": {"tokens": 2.0}}
    assert [warning.filename for warning in caught] == [__file__]
    assert reduce(TOWERS, {better: rlm.Sum()}) == {"perf": {"tokens": 4}}


def test_a_dict_is_found_at_any_depth():
    with pytest.warns(UserWarning, match=r"'gpu/tokens'.*'perf/\*\*'"):
        by_towers([{"train": {"perf": {"gpu": {"tokens": 1}}}}], {"perf": rlm.Sum()})


@pytest.mark.parametrize("reduce", [by_metrics, by_towers])
@pytest.mark.parametrize(
    ("tower", "rules"),
    [
        ({"perf/tokens": 1}, {"perf": rlm.Sum()}),
        ({"perf": {"tokens": 1}}, {"per?": rlm.Sum(), "[p]erf": rlm.Sum(), "*f": rlm.Sum()}),
        ({"perf": {"tokens": 1}}, {"perf": rlm.Sum(), "tokens": rlm.Max()}),
        ({"perf": {"name": "a"}}, {"perf": rlm.Sum()}),
        ({"perf": {"tokens": 1}, "eval": {"perf": 2}}, {"perf": rlm.Sum()}),
        ({"perf": 1}, {"perf": {"tokens": rlm.Sum()}}),
        ({"other": {"tokens": 1}}, {"perf": rlm.Sum()}),
    ],
    ids=["flat", "wildcards", "other rule", "string", "has a leaf", "views", "absent"],
)
def test_a_rule_that_may_be_meant_as_it_is_gets_none(reduce, tower, rules):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reduce([tower], rules)
    assert not caught


def test_a_metrics_warns_once_and_reduce_towers_each_time():
    rules = {"perf": rlm.Sum()}
    metrics = rlm.Metrics(rules)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tower in TOWERS:
            metrics.add(tower)
            metrics.peek()
            rlm.Logger(metrics, []).log(1)
        assert len(caught) == 1
        by_towers(TOWERS, rules)
        by_towers(TOWERS, rules)
        assert len(caught) == 3


def test_as_an_error_it_is_raised_on_all_ranks_and_costs_no_value():
    def work(comm):
        metrics = rlm.Metrics({"perf": rlm.Sum()}, comm=comm)
        if comm.rank == 1:
            metrics.add(TOWERS[1])
        with pytest.raises(UserWarning, match="matches a dict"):
            metrics.reduce()
        return metrics.reduce()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert run_ranks(work, 2) == [TOWERS[1]] * 2
