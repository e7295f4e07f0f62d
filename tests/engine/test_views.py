"""A dict of reducers as a rule."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from tests.stored_subclasses import Count
from tests.support import NAN, Clock, assert_same, shared_error, through_json
from tests.support.scenario import RULES

VIEWS = {"new": rlm.Stats(), "recent": rlm.Window(2), "best": rlm.Lifetime(rlm.Max())}
ALL = {**RULES, "own": Count(0)}
leaves = st.integers(-9, 9) | st.just(NAN) | st.lists(st.floats(-9, 9, width=16), max_size=3)


@given(st.sets(st.sampled_from(sorted(ALL)), min_size=1), st.lists(st.lists(leaves), max_size=3))
def test_each_view_gives_what_it_would_alone(names, intervals):
    clock, rules = Clock(), {name: ALL[name] for name in sorted(names)}
    viewed, alone = rlm.Metrics({"x": rules}, clock=clock), rlm.Metrics(rules, clock=clock)
    for interval in intervals:
        for step, leaf in enumerate(interval):
            viewed.add({"x": leaf}, weight=step % 3, step=-step)
            alone.add(dict.fromkeys(rules, leaf), weight=step % 3, step=-step)
        clock.now += 2
        assert_same(viewed.reduce().get("x", {}), alone.reduce())
        assert viewed.skipped_nans.get("x") == max(alone.skipped_nans.values(), default=None)


def test_only_standing_views_outlive_the_interval_and_strings_go_by_no_rule():
    metrics = rlm.Metrics({"*": VIEWS})
    metrics.add({"return": [7, 35, NAN], "phase": "eval", "none": None})
    assert "'return': {'new': Stats(ddof=0), 'recent': Window(2" in repr(metrics)
    first = metrics.reduce()
    assert (first["phase"], first["none"], metrics.skipped_nans) == ("eval", None, {"return": 1})
    assert_same(metrics.reduce(), {"return": {"recent": 21.0, "best": 35.0}})


@pytest.mark.parametrize("order", [1, -1])
def test_a_key_with_the_name_of_a_view_is_refused(order):
    first, second = [{"return": 1}, {"return/best": 1}][::order]
    metrics = rlm.Metrics({"/return": VIEWS})
    metrics.add(first)
    with pytest.raises(ValueError, match="name 'return/best'"):
        metrics.add(second)

    def rank(comm):
        rlm.reduce_towers([[first, second][comm.rank]], rules={"/return": VIEWS}, comm=comm)

    assert "'return/best'" in str(shared_error(rank, 2))


def test_a_state_is_checked_view_by_view():
    saver = rlm.Metrics({"r": {"best": VIEWS["best"]}})
    saver.add({"r": 9})
    saver.reduce()
    state, more = through_json(saver.state_dict()), rlm.Metrics({"r": VIEWS})
    more.load_state_dict(state)
    more.add({"r": 1})
    assert [more.reduce()["r"][view] for view in ("best",)] + [more.peek()["r"]["recent"]] == [9, 1]
    for rule in ({"best": rlm.Lifetime()}, {"other": VIEWS["best"]}, VIEWS["best"]):
        with pytest.raises(ValueError, match=r"rules.*'r/best'"):
            rlm.Metrics({"r": rule}).load_state_dict(state)


def test_ranks_must_have_the_same_views():
    def rank(comm):
        rule = dict(list(VIEWS.items())[comm.rank :])
        rlm.reduce_towers([{"r": 1}], rules={"r": rule}, comm=comm)

    assert re.search("'r'.*'new'.*rank 0", str(shared_error(rank, 2)))


@pytest.mark.parametrize(
    ("rule", "error", "words"),
    [
        ({}, ValueError, "at least one"),
        ({1: rlm.Max()}, TypeError, "strings"),
        ({"a": {"b": rlm.Max()}}, TypeError, "'a'.*reducer"),
        ({"a": rlm.Max}, TypeError, r"Max\(\)"),
    ],
)
def test_bad_dicts(rule, error, words):
    with pytest.raises(error, match=words):
        rlm.Metrics({"r*": rule})
