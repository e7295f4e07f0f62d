import functools
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.stored_subclasses import Count
from tests.support import (
    NAN,
    Clock,
    Counting,
    CutOffComm,
    assert_same,
    need,
    pickled,
    scenario,
    shared_error,
    through_json,
)

RULES = {"steps": rlm.Lifetime(), "return": rlm.Window(4), "rate": rlm.Rate()}


def busy_metrics():
    metrics = rlm.Metrics(scenario.RULES, clock=Clock())
    scenario.record(metrics, 0, 2, 0)
    metrics.reduce()
    scenario.record(metrics, 1, 2, 0)
    metrics.add({"text": "é", "none": None})
    return metrics


def test_a_state_survives_json_pickle_and_torch():
    torch = need("torch")
    state, file = busy_metrics().state_dict(), io.BytesIO()
    torch.save(state, file)
    by_torch = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert state == by_torch == pickled(state) == through_json(state)
    restored = rlm.Metrics(scenario.RULES, clock=Clock())
    restored.load_state_dict(by_torch)
    assert_same(restored.reduce(), busy_metrics().reduce(), tolerance=0)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_run_saved_on_two_ranks_resumes_on_any_number(size):
    def before(comm):
        metrics = rlm.Metrics(RULES, comm=comm)
        metrics.add({"steps": 50, "return": [100, 1 + comm.rank, 3 + comm.rank]})
        metrics.reduce()
        return through_json(metrics.state_dict())

    def after(comm):
        metrics = rlm.Metrics(RULES, comm=comm)
        metrics.load_state_dict(state)
        standing = metrics.reduce()
        metrics.add({"steps": 100 // size, "return": [] if comm.rank else 11})
        return standing, metrics.reduce()

    state = run_ranks(before, 2)[0]
    wanted = {"steps": 100, "return": 2.5}, {"steps": 200, "return": 5}
    assert run_ranks(after, size) == [wanted] * size


def saved_between_logs(sync=False, then=()):
    """Rank 0's state, of a total of 100 to which two ranks have added 10 each."""

    def rank(comm):
        metrics = rlm.Metrics(RULES, comm=comm)
        metrics.add({"steps": 50})
        metrics.reduce()
        metrics.add({"steps": 10})
        if sync:
            metrics.sync()
        metrics.add(dict.fromkeys(then, 1))
        return through_json(metrics.state_dict())

    return run_ranks(rank, 2)[0]


@pytest.mark.parametrize("seat", [CutOffComm(0, 1), CutOffComm(1, 2), CutOffComm(1, 3)])
@pytest.mark.parametrize("options", [{}, {"sync": True, "then": ["steps"]}])
def test_a_lifetime_that_would_lack_values_for_good_is_refused(seat, options):
    metrics = rlm.Metrics(RULES, comm=seat)
    metrics.add({"loss": 1})
    with pytest.raises(ValueError, match=r"'steps'.*sync.*strict=False"):
        metrics.load_state_dict(saved_between_logs(**options))
    assert metrics.peek(local=True) == {"loss": 1}


@pytest.mark.parametrize(
    ("seat", "strict", "steps"),
    [
        (CutOffComm(0, 1), False, 110),
        (CutOffComm(1, 2), False, 100),
        (CutOffComm(0, 2), True, 110),
        (CutOffComm(2, 3), True, 100),
    ],
)
def test_unpooled_values_return_on_their_rank_alone(seat, strict, steps):
    metrics = rlm.Metrics(RULES, comm=seat)
    metrics.load_state_dict(saved_between_logs(), strict=strict)
    assert metrics.peek(local=True) == {"steps": steps}


def test_a_state_that_lacks_some_of_one_interval_warns():
    metrics = rlm.Metrics(RULES)
    with pytest.warns(UserWarning, match="one interval") as caught:
        metrics.load_state_dict(saved_between_logs(sync=True, then=["loss"]))
    assert caught[0].filename == __file__
    assert metrics.reduce() == {"steps": 120, "loss": 1}


@pytest.mark.parametrize("size", [1, 2, 4])
def test_after_a_sync_rank_0s_state_resumes_on_any_number_of_ranks(size):
    def before(comm):
        clock = Clock()
        metrics = rlm.Metrics(scenario.RULES, comm=comm, clock=clock)
        scenario.record(metrics, comm.rank, 3, 0)
        clock.now = scenario.SECONDS * (comm.rank == 1)
        metrics.sync()
        return through_json(metrics.state_dict()), metrics.reduce(), metrics.skipped_nans

    def after(state, comm):
        metrics = rlm.Metrics(scenario.RULES, comm=comm, clock=Clock())
        metrics.load_state_dict(state)
        return through_json(metrics.state_dict()), metrics.reduce(), metrics.skipped_nans

    state, unbroken, nans = run_ranks(before, 3)[0]
    assert_same(unbroken, scenario.expected(3, 0))
    for ranks in (size, 1):  # The resumed run saves at once, and is resumed in its turn.
        state, *resumed = run_ranks(functools.partial(after, state), ranks)[0]
        assert_same(resumed, [unbroken, nans])


def test_a_sync_is_one_allgather_and_keeps_all_values_if_it_fails():
    def rank(comm):
        counting = Counting(comm)
        metrics = rlm.Metrics(comm=counting)
        metrics.add({"x": comm.rank, "y": "text" if comm.rank else 1})
        with pytest.raises(ValueError, match=r"'y'.*rank 0"):
            metrics.sync()
        return counting.calls, metrics.peek(local=True)["x"]

    assert run_ranks(rank, 2) == [(1, 0), (1, 1)]


def test_without_strict_only_the_keys_whose_reducer_has_changed_are_dropped():
    saver = rlm.Metrics(RULES)
    saver.add({"steps": 5, "return": 1})
    saver.reduce()
    saver.add({"steps": 5, "return": [NAN, 3], "loss": 2})
    metrics = rlm.Metrics({**RULES, "return": rlm.Window(50)})
    with pytest.raises(ValueError, match=r"'return'.*strict=False"):
        metrics.load_state_dict(saver.state_dict())
    metrics.load_state_dict(saver.state_dict(), strict=False)
    assert (metrics.reduce(), metrics.skipped_nans) == ({"steps": 10, "loss": 2}, {})


@pytest.mark.parametrize("depth", [200, 1000, 100_000])
def test_a_state_that_nests_too_deep_is_refused(depth):
    class Deep(Count):
        def result(self, partial):
            return 0

        def merge(self, left, right):
            return deep

    deep = functools.reduce(lambda inner, _: [inner], range(depth), [])
    metrics = rlm.Metrics({"x": Deep(0)})
    state = metrics.state_dict()
    with pytest.raises(ValueError, match="damaged"):
        metrics.load_state_dict({**state, "local": deep})
    metrics.add({"x": 1})
    with pytest.raises(ValueError, match=r"'x'.*128 levels"):
        metrics.state_dict()


def test_if_only_some_ranks_load_the_next_collective_raises():
    state = rlm.Metrics().state_dict()

    def rank(comm):
        metrics = rlm.Metrics(comm=comm)
        if comm.rank == 0:
            metrics.load_state_dict(state)
        try:
            metrics.reduce()
        finally:
            metrics.load_state_dict(state)
            assert metrics.reduce() == {}

    assert "load_state_dict" in str(shared_error(rank, 2))


def test_if_only_some_ranks_reset_the_next_collective_raises():
    def rank(comm):
        metrics = rlm.Metrics(RULES, comm=comm)
        metrics.add({"steps": 1})
        metrics.reduce()
        if comm.rank:
            metrics.reset()
        metrics.reduce()

    assert "reset" in str(shared_error(rank, 2))


def test_downtime_is_not_counted():
    clock = Clock()
    saver, loader = rlm.Metrics(RULES, clock=clock), rlm.Metrics(RULES, clock=clock)
    saver.add({"rate": 30})
    clock.now = 1
    state = saver.state_dict()
    clock.now = 1000
    loader.load_state_dict(state)
    clock.now = 1002
    assert loader.reduce() == {"rate": 10}


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda state: {"format": 3}, ValueError, "format 3.*newer"),
        (lambda state: {}, ValueError, "lacks"),
        (lambda state: json.dumps(state), TypeError, "state_dict"),
        (lambda state: {**state, "local": object()}, ValueError, "damaged"),
        (lambda state: rlm.Normalizer(1).state_dict(), ValueError, "Normalizer"),
        (lambda state: state, ValueError, r"'all/window'.*Window\(5.*Window\(6"),
    ],
)
def test_a_refused_state_changes_nothing(change, error, cause):
    metrics = rlm.Metrics({**scenario.RULES, "window": rlm.Window(6)}, clock=Clock())
    metrics.add({"window": 1})
    before = metrics.state_dict()
    with pytest.raises(error, match=cause):
        metrics.load_state_dict(change(busy_metrics().state_dict()))
    assert metrics.state_dict() == before


@given(st.data())
def test_damage_anywhere_is_found(data):
    node = state = busy_metrics().state_dict()
    while True:
        key = data.draw(st.sampled_from(list(node if isinstance(node, dict) else range(len(node)))))
        if not (node[key] and isinstance(node[key], dict | list)):
            break
        node = node[key]
    if data.draw(st.booleans()):
        del node[key]
    else:
        node[key] = -12345
    with pytest.raises(ValueError, match="damaged"):
        rlm.Metrics(scenario.RULES).load_state_dict(state)


def test_a_rule_for_a_new_key_may_be_added_on_resume():
    metrics = rlm.Metrics({"new": rlm.Sum(), **scenario.RULES})
    metrics.load_state_dict(busy_metrics().state_dict())
    assert metrics.reduce()["text"] == "é"


@pytest.mark.parametrize("saver_of", [[0, 1], [0, 0]])
def test_a_key_keeps_its_last_step_through_a_sync_and_a_resume(saver_of):
    def rank(comm):
        metrics = rlm.Metrics({"lr": rlm.Last()}, comm=comm)
        metrics.add({"lr": 1}, step=5)
        metrics.sync()
        metrics.load_state_dict(comm.allgather(metrics.state_dict())[saver_of[comm.rank]])
        if comm.rank == 1:
            metrics.add({"lr": 2})
        return metrics.reduce()

    assert run_ranks(rank, 2) == [{"lr": 2}] * 2


def test_rank_0_refuses_the_state_of_a_rank_that_had_handed_its_values_over():
    def rank(comm):
        metrics = rlm.Metrics({"steps": rlm.Lifetime()}, comm=comm)
        metrics.add({"steps": 10})
        metrics.sync()
        return metrics.state_dict()

    with pytest.raises(ValueError, match=r"rank 1.*sync.*strict=False"):
        rlm.Metrics({"steps": rlm.Lifetime()}).load_state_dict(run_ranks(rank, 2)[1])
