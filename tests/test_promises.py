"""Programs written against a release keep working, and what they stored still opens.

A folder of fixtures that is named for a commit was made by it, and the others by c45ea1c. None is
ever made again. Beside each test is what the stored object had been given. The tests of each class
read some more of them.
"""

import inspect
import json
import pickle
import shutil
import time

import numpy as np
import pytest

import rlmetrics as rlm
from rlmetrics import testing
from tests.stored_subclasses import Count, Range, Rounded, Scaled, Total
from tests.support import INF, NAN, ROOT, Clock, CutOffComm, assert_same, need

FIXTURES = ROOT / "tests/fixtures"
SECOND_RELEASE = FIXTURES / "release_4d14783"
THIRD_RELEASE = FIXTURES / "release_c25ddc9"
FORMAT_1 = json.loads((FIXTURES / "state_format_1.json").read_text())
SIGNATURES = {
    "c45ea1c": json.loads((FIXTURES / "signatures_format_1.json").read_text()),
    "4d14783": json.loads((SECOND_RELEASE / "signatures.json").read_text()),
    "c25ddc9": json.loads((THIRD_RELEASE / "signatures.json").read_text()),
}
# On Windows before Python 3.13, `time.monotonic` ticks too slowly for a timer.
# A Logger with no `start` no longer takes the run to begin at step 0.
CORRECTED_DEFAULTS = {"Metrics": {"clock": repr(time.perf_counter)}, "Logger": {"start": "None"}}


def stored(name):
    return pickle.loads((FIXTURES / f"pickles_format_1/{name}.pickle").read_bytes())


def unpickled(release, name):
    data = (release / f"{name}.pickle").read_bytes()
    if b"numpy._core" in data and np.lib.NumpyVersion(np.__version__) < "1.26.1":
        pytest.skip("this numpy cannot open the arrays that numpy 2 pickled")
    return pickle.loads(data)


def parameters_of(function):
    """[name, kind, the default's repr or None] for each parameter."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def breaks(old, new):
    """The ways in which a call that fits the parameters `old` may not fit `new`."""
    places = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in places:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = places.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or default not in (None, new_default):
            yield f"{name} has another kind or default"
        if kind.startswith("POSITIONAL") and place != new_place:
            yield f"{name} has moved"
    for name, (_, kind, default) in places.items():
        if default is None and not kind.startswith("VAR"):
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in SIGNATURES for name in SIGNATURES[release]]
)
def test_every_released_call_still_fits(release, name):
    first, *members = name.split(".")
    value = getattr(rlm, first, None) or getattr(testing, first)
    released = SIGNATURES[release][name]
    for member in members:
        value = getattr(value, member)
    if "parameters" in released:
        corrections = CORRECTED_DEFAULTS.get(name, {})
        old = [[key, kind, corrections.get(key, was)] for key, kind, was in released["parameters"]]
        assert not list(breaks(old, parameters_of(value)))
    if "module" in released:  # Pickles name it.
        assert value.__module__ == released["module"]
    if "value" in released:
        assert value == released["value"]


@pytest.mark.parametrize(
    "changed",
    [
        lambda a, *, c=2: 0,
        lambda b, a=1, *, c=2: 0,
        lambda a, b=9, *, c=2: 0,
        lambda a, *, b=1, c=2: 0,
        lambda a, b=1, *, c=2, d: 0,
    ],
)
def test_the_comparison_of_signatures_can_fail(changed):
    released = parameters_of(lambda a, b=1, *, c=2: 0)
    assert list(breaks(released, parameters_of(changed)))
    assert not list(breaks(released, parameters_of(lambda a, b=1, c=2, *, d=3: 0)))


def test_moments():
    # [1, 2, NaN, 6]; the rows [1, 10] and [3, NaN]; nothing; and nanmoments([1, 2, 3]).
    flat, columns, empty, named = stored("moments")
    assert (flat.count, flat.nans, flat.mean, flat.var(1), flat.max) == (3, 1, 3, 7, 6)
    assert flat.merge(empty).merge(rlm.Moments.of([7])).mean == 4
    more = columns.merge(rlm.Moments.of([[5, 20]], axis=0))
    assert (more.mean.tolist(), more.count.tolist()) == ([3, 15], [3, 2])
    assert (named.n, named.mean, named.std) == (3, 2, 1)


def every_reducer():
    return {
        **{"mean": rlm.Mean(), "rows": rlm.Mean(axis=0), "low": rlm.Min(), "high": rlm.Max()},
        **{"sum": rlm.Sum(), "last": rlm.Last(), "stats": rlm.Stats(1), "concat": rlm.Concat()},
        **{"quantiles": rlm.Quantiles(0.5), "rate": rlm.Rate(), "ema": rlm.Ema(0.5)},
        **{"window": rlm.Window(3), "tail": rlm.Window(2, rlm.Concat()), "ever": rlm.Lifetime()},
        **{"best": rlm.Lifetime(rlm.Max()), "newest": rlm.Lifetime(rlm.Last())},
        **users_reducers(),
    }


def users_reducers():
    return {
        **{"scaled": Scaled(10), "count": Count(1), "range": Range(), "rounded": Rounded(3, 1)},
        **{"total": Total("s"), "inside": rlm.Lifetime(Scaled(10))},
    }


def test_reducers():
    # The rules of `every_reducer`, after a Metrics had used them.
    def results(ours, theirs):
        clock = Clock()
        driver, worker = rlm.Metrics(ours, clock=clock), rlm.Metrics(theirs, clock=clock)
        for value in ([1, 2], [4, 9]):
            driver.add(dict.fromkeys(ours, value))
            worker.add(dict.fromkeys(ours, 3))
            driver.merge(worker.drain())
            clock.now += 1
            yield driver.reduce()

    old = list(results(stored("reducers"), every_reducer()))
    assert_same(old, list(results(every_reducer(), every_reducer())), tolerance=0)
    assert (old[1]["ever"], old[1]["range"], old[1]["inside"]) == (22, 6, pytest.approx(220 / 6))


def test_format_1_of_metrics_and_logger_loads():
    # Every key got 1 and 2 in an interval that was logged at step 100, and then 3 and NaN.
    # "sketch" also got the numbers up to 2,000. Each interval lasted 2 seconds.
    rules = {
        "mean": rlm.Mean(),
        "rows": rlm.Mean(axis=0),
        "low": rlm.Min(),
        "high": rlm.Max(),
        "sum": rlm.Sum(),
        "last": rlm.Last(),
        "stats": rlm.Stats(),
        "concat": rlm.Concat(),
        "exact": rlm.Quantiles(0.5),
        "sketch": rlm.Quantiles(0.5),
        "rate": rlm.Rate(),
        "window": rlm.Window(3),
        "lifetime": rlm.Lifetime(),
        "ema": rlm.Ema(0.5),
    }
    metrics = rlm.Metrics(rules, clock=Clock())
    logger = rlm.Logger(metrics, [])
    logger.load_state_dict(FORMAT_1["logger"])
    metrics.add({**dict.fromkeys(rules, 5), "rows": [[5, 5]]})
    row = logger.log(160)
    assert row.pop("sketch/p50") == pytest.approx(999, rel=0.01)
    wanted = {
        **{"mean": 4.0, "rows": np.array([4.0, 4.0]), "low": 3, "high": 5, "sum": 8, "last": 5},
        **{"stats/mean": 4.0, "stats/std": 1.0, "stats/min": 3, "stats/max": 5, "stats/count": 2},
        **{"concat": np.array([3, np.nan, 5]), "exact/p50": 4.0, "rate": 4.0, "window": 10 / 3},
        **{"lifetime": 11, "ema": 2.75, "tree/7/text": "é", "tree/none": None, "nans/mean": 1},
        **{"iteration": 1, "time/elapsed": 4.0, "time/steps_per_second": 30.0},
    }
    assert_same({name: row[name] for name in wanted}, wanted)


def test_format_1_of_normalizer_loads():
    normalizer = rlm.Normalizer({"scalar": (), "vector": 2})
    normalizer.load_state_dict(FORMAT_1["normalizer"])
    scalar, vector = normalizer.moments.values()
    assert_same([scalar.count, scalar.nans, scalar.mean, scalar.var(1)], [3, 1, 2.0, 1.0])
    assert_same([vector.mean, vector.max], [np.array([2.0, 2.0]), np.array([3.0, 3.0])])


def test_a_state_with_subclasses_of_built_in_reducers():
    # Every key got 1 and 2 in one interval, and 4 in the next.
    metrics = rlm.Metrics(users_reducers())
    metrics.load_state_dict(json.loads((FIXTURES / "state_format_1_subclasses.json").read_text()))
    metrics.add(dict.fromkeys(users_reducers(), 5))
    wanted = {"scaled": 45.0, "count": 2, "range": 1, "rounded": 3.7, "total": 9, "inside": 30.0}
    assert_same(metrics.reduce(), wanted)


def test_normalizer():
    # Both took [1, 10] and [3, NaN] before a sync, then [5, 30], and were called.
    plain, nested = stored("normalizers")
    assert_same(plain([3.0, 1000.0]), np.array([0.0, 5.0]))
    assert plain.drain().count.tolist() == [1, 1]
    nested.update({"arm": [7, 20]})
    nested.sync()
    assert nested.moments["arm"].mean.tolist() == [4, 20]
    assert nested({"arm": [0.0, 0.0], "id": 7})["id"] == 7


def test_episodes():
    # Two steps of rewards [1, 2]. Env 0 ended on the second, and has one episode of its two left.
    plain, terms = stored("episodes")
    ended = plain.step([5, 5], [True, True], infos=[{}, {"t": 1, "lives": 2}])
    assert ended == {1: {"return": 9, "length": 3, "truncated": False, "info": {"lives": 2}}}
    assert plain.step([3, 3], [True, True]) == {0: {"return": 3, "length": 1, "truncated": False}}
    assert plain.finished
    with pytest.raises(ValueError, match="'terms/goal'"):
        terms.step({"goal": {"far": [1, 1]}}, [False, False])
    ended = terms.step({"goal": [1, 1], "fuel": [0, -2]}, [True, True])
    assert [(r["terms"], r["length"]) for r in ended.values()] == [
        ({"goal": 1, "fuel": 0}, 1),
        ({"goal": 5, "fuel": -2}, 3),
    ]


def test_schedules():
    # Every(10) last saw step 12.
    every, first, seconds = stored("schedules")
    assert [every(19), every(20), first(1), first(2)] == [False, True, True, False]
    with pytest.raises(ValueError, match="went back"):
        every(3)
    assert seconds() is False  # It waits for 1e12 seconds.


def test_builder_console_and_communicator(capsys):
    # The builder had one step with a loss of 1 and 3 on its towers.
    builder, console, comm = stored("others")
    builder.add_learn_on_batch_results({"loss": 4})
    assert builder.finalize() == {"default_policy": {"loss": 3}}
    console({"a": 1}, 5)
    assert capsys.readouterr().out.startswith("step 5 of 10")
    assert comm.allgather(1) == [1]


def test_an_event_log_is_rewound_and_continued(tmp_path):
    # x was 1, 2 and 3 at steps 10, 20 and 30, beside a string and an array.
    reader = need("tensorboard.backend.event_processing.event_accumulator").EventAccumulator
    sink = rlm.TensorBoard(shutil.copytree(FIXTURES / "events_format_1", tmp_path / "events"))
    sink.rewind(20)
    sink({"x": 4}, 40)
    events = reader(str(tmp_path / "events")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("x")] == [(10, 1), (20, 2), (40, 4)]


def test_a_checkpoint_is_found(tmp_path):
    (tmp_path / "model-000000000100.pt").write_text("weights")
    assert rlm.Checkpoints(tmp_path, print, suffix=".pt").latest().read_text() == "weights"


def rules_with_views():
    views = {
        "new": rlm.Stats(),
        "recent": rlm.Window(3),
        "best": rlm.Lifetime(rlm.Max()),
        "scaled": Scaled(10),
    }
    return {"return": views, "lr": rlm.Last()}


def test_a_state_with_views():
    # "return" got 1, 9 and NaN in one interval. In the next, at step 7, it got 2, which was drained
    # and merged back, and then 4 and NaN.
    metrics = rlm.Metrics(rules_with_views())
    metrics.load_state_dict(json.loads((SECOND_RELEASE / "state_with_views.json").read_text()))
    assert metrics.skipped_nans == {"return": 1}
    metrics.add({"return": 6}, step=7)
    new = {"mean": 4.0, "std": (8 / 3) ** 0.5, "min": 2.0, "max": 6.0, "count": 3}
    views = {"new": new, "recent": 4.0, "best": 9.0, "scaled": 40.0}
    assert_same(metrics.reduce(), {"return": views, "lr": 0.5, "phase": "eval", "none": None})
    assert metrics.skipped_nans == {"return": 1}


def test_a_pickled_metrics_with_its_timer():
    # Every key got 1 and 2 in an interval of two seconds, and then 4 and NaN in one second.
    metrics, timer, clock, empty = unpickled(SECOND_RELEASE, "metrics")
    with timer:
        clock.now += 1
    stats = {"mean": 4.0, "std": NAN, "min": 4.0, "max": 4.0, "count": 1}
    views = {"new": {**stats, "std": 0.0}, "recent": 7 / 3, "best": 4.0, "scaled": 40.0}
    wanted = {
        **dict.fromkeys(["mean", "rows", "low", "high", "sum", "last", "best", "newest"], 4.0),
        **{"stats": stats, "concat": np.array([4, NAN]), "quantiles": {"p50": 4.0}, "rate": 2.0},
        **{"ema": 2.75, "window": 7 / 3, "tail": np.array([4, NAN]), "ever": 7.0, "scaled": 40.0},
        **{"count": 1, "range": 0.0, "rounded": 2.3, "total": 4.0, "inside": 70 / 3},
        **{"return": views, "lr": 4.0, "a": {7: "é", "none": None}, "seconds": 1.0},
    }
    assert_same(metrics.reduce(), wanted)
    assert (metrics.label, metrics.skipped_nans["mean"]) == ("mine", 1)
    assert empty.reduce() == {}


# The sinks and Checkpoints were stored with paths under "run", relative to the working folder.


def test_a_pickled_logger(tmp_path, monkeypatch, capsys):
    # It logged 100 steps after two seconds. A second later, it had 50 more and a loss of 3.
    monkeypatch.chdir(tmp_path)
    logger, metrics, clock = unpickled(SECOND_RELEASE, "logger")
    metrics.add({"steps": 50, "loss": 5})
    clock.now += 1
    row = logger.log(200)
    wanted = {"steps": 200, "loss": 4, "iteration": 1, "time/elapsed": 4, "time/interval": 2}
    assert {name: row[name] for name in wanted} == wanted
    assert (tmp_path / "run/log.csv").read_text().splitlines()[1].startswith("200,200,4.0,1,")
    assert json.loads((tmp_path / "run/log.jsonl").read_text()) == {"step": 200, **row}
    assert capsys.readouterr().out.startswith("step 200 of 1,000")


def test_pickled_sinks(tmp_path, monkeypatch, capsys):
    # Each had written one row, at step 100.
    reader = need("tensorboard.backend.event_processing.event_accumulator").EventAccumulator
    monkeypatch.chdir(tmp_path)
    for sink in unpickled(SECOND_RELEASE, "sinks"):
        sink({"x": 2}, 200)
    assert (tmp_path / "run/log.csv").read_text() == "step,x\n200,2\n"
    assert (tmp_path / "run/log.jsonl").read_text() == '{"step": 200, "x": 2}\n'
    assert capsys.readouterr().out.startswith("step 200 of 1,000")
    assert [(e.step, e.value) for e in reader("run/events").Reload().Scalars("x")] == [(200, 2)]


def test_pickled_checkpoints(tmp_path, monkeypatch):
    # It keeps two files, and writes "weights" into each.
    monkeypatch.chdir(tmp_path)
    checkpoints = unpickled(SECOND_RELEASE, "checkpoints")
    paths = [checkpoints.save(step) for step in (1, 2, 3)]
    assert [path.exists() for path in paths] == [False, True, True]
    assert checkpoints.latest().name == "policy-000000000003.txt"
    assert checkpoints.latest().read_text() == "weights"


def test_the_other_pickles_of_the_second_release():
    # The Normalizer had [1, 10] and [3, 30] before a sync, then [5, 20]. Env 1 ended on the first
    # step, with rewards of [1, 2]. The builder had one step, with an alpha of [1.0].
    normalizer, episodes, builder = unpickled(SECOND_RELEASE, "others")
    assert normalizer([3.0, 20.0]).tolist() == [0, 0]
    assert normalizer.drain().mean.tolist() == [5, 20]
    ended = episodes.step([1, 0], [True, False])
    assert ended == {0: {"return": 2, "length": 2, "truncated": False}}
    builder.add_learn_on_batch_results({"alpha": np.array([3.0])})
    assert_same(builder.finalize(), {"default_policy": {"alpha": np.array([2.0])}})


def test_an_infinite_ema_of_the_second_release_starts_afresh():
    # The intervals 1 and infinity.
    metrics = rlm.Metrics({"x": rlm.Ema(0.5)})
    state = (SECOND_RELEASE / "state_with_infinite_ema.json").read_text()
    metrics.load_state_dict(json.loads(state))
    metrics.add({"x": 3})
    assert metrics.reduce() == {"x": 3}


def from_third_release(name, rules=None, comm=None):
    """The Metrics of that name, once from its state and once from its pickle."""
    loaded = rlm.Metrics(rules, comm=comm, clock=Clock())
    loaded.load_state_dict(json.loads((THIRD_RELEASE / f"{name}.json").read_text()))
    yield loaded
    pickled = unpickled(THIRD_RELEASE, name)
    yield pickled[0] if isinstance(pickled, tuple) else pickled


def test_every_reducer_of_the_third_release():
    # Every key got 1 and 2 in one interval. In the next second it got 4 and NaN, which were drained
    # and merged back, and a worker's 6.
    stats = {"mean": 5.0, "std": 2**0.5, "min": 4.0, "max": 6.0, "count": 2}
    wanted = {
        **{"mean": 5.0, "rows": 5.0, "low": 4.0, "high": 6.0, "sum": 10.0, "last": 6, "rate": 10.0},
        **{"stats": stats, "concat": np.array([4, NAN, 6]), "quantiles": {"p50": 5.0}, "ema": 3.25},
        **{"window": 4.0, "tail": np.array([NAN, 6]), "ever": 13.0, "best": 6.0, "newest": 6},
        **{"scaled": 50.0, "count": 2, "range": 2.0, "rounded": 4.0, "total": 10.0, "inside": 32.5},
        "a": {7: "é", "none": None},
    }
    for metrics in from_third_release("metrics", every_reducer()):
        resaved = rlm.Metrics(every_reducer(), clock=Clock())
        resaved.load_state_dict(metrics.state_dict())
        assert_same([metrics.reduce(), resaved.reduce()], [wanted] * 2)
        assert metrics.skipped_nans["mean"] == 1
    assert_same(unpickled(THIRD_RELEASE, "metrics")[-1].reduce(), wanted)  # This was a copy.
    assert repr(unpickled(THIRD_RELEASE, "reducers")) == repr(every_reducer())


@pytest.mark.parametrize("more", [[], range(1000, 1500), range(-500, 4500)], ids=str)
def test_quantiles_of_the_third_release(more):
    # "few" got 3, 1, 2 and 2. "many" got the integers from -500 to 4,499 and infinity. So did
    # "ever", and later 0.5.
    quantiles = rlm.Quantiles(0, 0.25, 0.5, 1)
    rules = {"few": quantiles, "many": quantiles, "ever": rlm.Lifetime(quantiles)}
    many = [*range(-500, 4500), INF]
    given = {"few": [3, 1, 2, 2], "many": many, "ever": [*many, 0.5]}
    for metrics in from_third_release("quantiles", {**rules, "tail": rlm.Window(5, quantiles)}):
        metrics.add(dict.fromkeys(rules, more))
        result = metrics.reduce()
        assert list(result["tail"].values()) == [1, 1.5, 2, 3]
        for key in rules:
            pooled = [*given[key], *more]
            least, *inner, largest = result[key].values()
            assert (least, largest) == (min(pooled), max(pooled))
            tolerance = 0 if len(pooled) < 2048 else 0.01
            np.testing.assert_allclose(inner, np.quantile(pooled, [0.25, 0.5]), rtol=tolerance)


def test_quantiles_of_the_third_release_with_no_finite_value():
    # "none" got nothing, "low" got -inf twice, and "both" got -inf once and inf three times.
    def entry(name, below, above):
        no_values = {"array": ["float64", [0], []]}
        partial = {"tuple": [below, above, {"float": "inf"}, {"float": "-inf"}, no_values, None]}
        return {"path": [name], "reducer": "Quantiles(0.0, 1.0)", "partial": partial, "nans": 0}

    state = {
        **{"format": 1, "kind": "Metrics", "rank": 0, "size": 1, "checksum": "90c93bfbc63e00b3"},
        "shared": {"keys": [], "rounds": 0, "skipped_nans": {}},
        "local": [entry("none", 0, 0), entry("low", 2, 0), entry("both", 1, 3)],
        "extra": {"seconds": 0.0, "merged_seconds": 0.0},
    }
    metrics = rlm.Metrics({"*": rlm.Quantiles(0, 1)})
    metrics.load_state_dict(state)

    def extremes():
        return [list(result.values()) for result in metrics.peek().values()]

    assert_same(extremes(), [[NAN, NAN], [-INF, -INF], [-INF, INF]])
    metrics.add({"none": 5, "low": 5, "both": 5})
    assert extremes() == [[5, 5], [-INF, 5], [-INF, INF]]


def test_a_key_whose_reducer_has_changed_comes_in_as_its_result():
    # Each key got 2 and 8. "min_q_max" took their minimum, and the others their mean.
    rules = {"perf": rlm.Sum(), "cost": {"tokens": rlm.Sum()}}
    for metrics in from_third_release("default_rules", rules):
        names = rlm.flatten_tree(metrics.peek())
        assert list(names.values()) == [5, 5, 2, 5, 5, 5]
        metrics.add({"MaxEpRet": 6, "Returns Min": 6, "perf": {"tokens": 6}, "loss": 8})
        assert list(rlm.flatten_tree(metrics.reduce()).values()) == [6, 5, 2, 11, 5, 6]


def test_a_carried_key_whose_reducer_has_changed_comes_in_as_its_result():
    # Both keys got 1 and 3 under "**", in an interval that has ended.
    state = json.loads((THIRD_RELEASE / "carried_below_a_branch.json").read_text())
    metrics = rlm.Metrics({"perf": rlm.Lifetime(), "**": rlm.Window(3, rlm.Stats())})
    metrics.load_state_dict(state)
    metrics.add({"perf": {"x": 5}, "k": 5})
    result = metrics.reduce()
    assert (result["perf"]["x"], result["k"]["mean"]) == (2 + 5, 3)


def test_the_state_of_rank_1_of_the_third_release():
    # It had pooled 100 steps, and added 10 since.
    metrics = next(from_third_release("rank_1", {"steps": rlm.Lifetime()}, CutOffComm(1, 2)))
    assert metrics.peek(local=True) == {"steps": 110}
