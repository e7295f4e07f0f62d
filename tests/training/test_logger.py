import copy
import dataclasses
import errno
import json
import pathlib
import sys
import types

import numpy as np
import pytest

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.support import (
    NAN,
    Clock,
    Counting,
    CutOffComm,
    assert_same,
    need,
    pickled,
    shared_error,
    through_json,
)
from tests.support.logs import DISK_FULL, Recorder, read_csv, read_jsonl


def test_every_rank_gets_the_row_and_rank_0_writes_it():
    def rank(comm):
        clock, sink = Clock(), Recorder()
        metrics = rlm.Metrics(comm=comm, clock=clock)
        with rlm.Logger(metrics, [sink], start=0) as logger:
            metrics.add({"p": {"loss": [comm.rank, NAN]}})
            logger.write({"eval": 1}, 5)
            clock.now = 1 + comm.rank
            return logger.log(10 + 10 * comm.rank), sink.events

    (row, written), (other_row, other_written) = run_ranks(rank, 2)
    assert row == other_row
    assert (written, other_written) == ([5, 20, "close"], ["close"])
    if sys.platform != "win32":
        assert 10**7 < row.pop("memory/cpu_peak_bytes") < 10**11
    times = {"time/elapsed": 2, "time/interval": 2, "time/steps_per_second": 10}
    assert row == {"p/loss": 0.5, "iteration": 0, **times, "nans/p/loss": 2}


def test_a_metric_of_the_same_name_wins():
    metrics = rlm.Metrics(clock=Clock())
    metrics.add({"iteration": 7, "time": {"elapsed": 8}})
    row = rlm.Logger(metrics, []).log(1)
    assert_same(
        [row["iteration"], row["time/elapsed"], row["time/steps_per_second"]], [7.0, 8.0, NAN]
    )


def test_gpu_memory_where_torch_uses_cuda(monkeypatch):
    peaks = [100, 0, 23]
    cuda = types.SimpleNamespace(
        is_initialized=lambda: True, device_count=lambda: 3, max_memory_allocated=peaks.__getitem__
    )
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    assert rlm.Logger(rlm.Metrics(), []).log(1)["memory/gpu_peak_bytes"] == 123
    peaks.clear()  # Now it raises, as under another allocator.
    assert "memory/gpu_peak_bytes" not in rlm.Logger(rlm.Metrics(), []).log(1)


def test_a_resume_keeps_speed_and_time_and_rewinds_before_its_first_row():
    clock, sink = Clock(), Recorder()
    first = rlm.Logger(rlm.Metrics(clock=clock), [])
    clock.now = 10
    first.log(1000)
    first.write({"eval": 1}, 1050)
    state = through_json(first.state_dict())
    clock.now = 5000
    second = rlm.Logger(rlm.Metrics(clock=clock), [sink, lambda row, step: None])
    second.load_state_dict(state)
    assert sink.events == []
    clock.now += 2
    row = second.log(1100)
    second.log(1200)
    assert (row["time/steps_per_second"], row["time/elapsed"], row["iteration"]) == (50, 12, 1)
    assert sink.events == ["rewind 1050", 1100, 1200]


def test_a_state_from_before_any_row_rewinds_them_all():
    sink = Recorder()
    logger = rlm.Logger(rlm.Metrics(), [sink])
    logger.load_state_dict(logger.state_dict())
    logger.log(0)
    assert sink.events == ["rewind -1", 0]


def test_a_failed_log_keeps_the_values():
    def bad_step(comm):
        metrics = rlm.Metrics(comm=comm)
        logger = rlm.Logger(metrics, [])
        metrics.add({"x": comm.rank})
        try:
            logger.log([1, "2"][comm.rank])
        finally:
            assert logger.log(1)["x"] == 0.5

    assert "rank 1: step" in str(shared_error(bad_step, 2))
    metrics = rlm.Metrics({"?": rlm.Stats()})
    metrics.add({"r": 1, "r/mean": 2})
    with pytest.raises(ValueError, match="'r/mean'"):
        rlm.Logger(metrics, []).log(1)
    assert metrics.reduce()["r/mean"] == 2


def test_a_full_disk_delays_rows_and_loses_none():
    full, healthy, rows = Recorder(DISK_FULL), Recorder(), []
    logger = rlm.Logger(rlm.Metrics(), [full, healthy])
    logger.load_state_dict(logger.state_dict())
    with pytest.warns(UserWarning, match="No space left"):
        rows += logger.log(1), logger.log(2)
    full.error = None
    logger.log(3)
    assert full.events == healthy.events == ["rewind -1", 1, 2, 3]


def test_close_raises_for_unwritten_rows_after_closing_every_sink():
    full, healthy = Recorder(DISK_FULL), Recorder()
    logger = rlm.Logger(rlm.Metrics(), [full, healthy])
    with pytest.warns(UserWarning, match="No space left"):  # noqa: PT031
        for step in range(1000):
            logger.write({}, step)
    with pytest.raises(OSError, match="1000 unwritten rows") as raised:
        logger.close()
    assert (raised.value.errno, full.events, healthy.events[-1]) == (
        errno.ENOSPC,
        ["close"],
        "close",
    )
    full.error = None
    logger.close()
    assert full.events[1:-1] == list(range(1000))
    with pytest.raises(ValueError, match="closed"):
        logger.log(2000)


def test_another_error_is_raised_once_the_other_sinks_have_the_row():
    broken, healthy = Recorder(KeyError("bug")), Recorder()
    logger = rlm.Logger(rlm.Metrics(), [broken, healthy])
    with pytest.raises(KeyError, match="bug"):
        logger.log(1)
    broken.error = None
    logger.log(2)
    assert (broken.events, healthy.events) == ([2], [1, 2])


def test_each_sink_gets_a_flat_row_of_its_own():
    rows, given = [], {"a": {"b": np.ones(1)}, "n": np.int8(1)}
    logger = rlm.Logger(
        rlm.Metrics(), [lambda row, _: row.pop("a/b").fill(9), lambda r, _: rows.append(r)]
    )
    logger.write(given, 1)
    given["a"]["b"][:] = 5
    assert repr(rows) == "[{'a/b': array([1.]), 'n': 1}]"


@pytest.mark.parametrize("sinks", [rlm.Console(), ["log.csv"], [rlm.Console]])
def test_bad_sinks(sinks):
    with pytest.raises(TypeError, match="sinks"):
        rlm.Logger(rlm.Metrics(), sinks)


def test_an_interrupt_gives_each_sink_the_row_once():
    first, second = Recorder(), Recorder()

    def interrupted(row, step):
        first(row, step)
        raise KeyboardInterrupt

    with (
        pytest.raises(KeyboardInterrupt),
        rlm.Logger(rlm.Metrics(), [interrupted, second]) as logger,
    ):
        logger.log(1)
    assert (first.events, second.events) == ([1], [1, "close"])


def test_a_row_that_no_sink_could_write_fails_every_rank():
    def rank(comm):
        metrics = rlm.Metrics(comm=comm)
        metrics.add({"step": 1, "metrics": {"step": 2}})
        rlm.Logger(metrics, []).log(1)

    assert "metrics/step" in str(shared_error(rank, 2))


def test_a_row_waits_until_its_log_is_mended(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("steps,a\n")
    with rlm.Logger(rlm.Metrics(), [rlm.CSV(path)]) as logger:
        with pytest.raises(ValueError, match="none of its columns is 'step'"):
            logger.write({"a": 1}, 1)
        path.write_text("step,a\n")
        logger.write({"a": 2}, 2)
    assert path.read_text() == "step,a\n1,1\n2,2\n"


def test_speed_counts_from_start_unless_a_state_is_loaded():
    clock = Clock()
    first = rlm.Logger(rlm.Metrics(clock=clock), [], start=1e7)
    clock.now = 2
    assert first.log(10_000_100)["time/steps_per_second"] == 50
    sink = Recorder()
    second = rlm.Logger(rlm.Metrics(clock=clock), [sink], start=np.int64(7))
    second.write({}, 3)
    second.load_state_dict(first.state_dict())
    clock.now = 3
    assert second.log(10_000_110)["time/steps_per_second"] == 10
    assert sink.events == [3, "rewind 10000100", 10_000_110]


@pytest.mark.parametrize("options", [{"start": -1}, {"start": 0.5}, {"derive": "ratio"}])
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        rlm.Logger(rlm.Metrics(), [], **options)


def test_derive_gives_the_pooled_explained_variance_in_the_same_row():
    rng = np.random.default_rng(0)
    targets = [rng.normal(0, 1, 50), rng.normal(6, 1, 200)]
    errors = [rng.normal(0, 0.9, len(part)) for part in targets]

    def derive(row):
        return {"value": {"explained": 1 - (row.pop("error/std") / row["target/std"]) ** 2}}

    def rank(comm):
        metrics, rows = rlm.Metrics({"*": rlm.Stats()}, comm=comm), []
        logger = rlm.Logger(metrics, [lambda row, step: rows.append(row)], derive=derive)
        metrics.add({"target": targets[comm.rank], "error": errors[comm.rank]})
        return logger.log(1), rows

    (row, written), (other_row, _) = run_ranks(rank, 2)
    pooled = 1 - np.var(np.concatenate(errors)) / np.var(np.concatenate(targets))
    assert row["value/explained"] == pytest.approx(pooled)
    assert "error/std" in row
    assert written == [row] == [other_row]


@pytest.mark.parametrize(
    ("bad", "error"), [(lambda row: 1 / 0, ZeroDivisionError), (lambda row: 0.5, TypeError)]
)
def test_if_derive_fails_the_values_stay(bad, error):
    metrics, sink, derives = rlm.Metrics(), Recorder(), [lambda row: None, bad]
    logger = rlm.Logger(metrics, [sink], derive=lambda row: derives.pop()(row))
    metrics.add({"x": 3})
    with pytest.raises(error, match=r"division|derive must return"):
        logger.log(1)
    row = logger.log(2)
    assert (row["x"], row["iteration"], sink.events) == (3, 0, [2])


def test_rich_values_reach_callables_and_files_get_their_text(tmp_path, capsys):
    image, rows = object(), []
    rich = {
        "path": pathlib.PurePosixPath("runs/a.pt"),
        "words": ["a", "b"],
        "scores": [np.float32(1), None, NAN],
        "ragged": [[1], [2, 3]],
        "image": image,
        "images": [image],
    }
    files = [rlm.CSV(tmp_path / "log.csv"), rlm.JSONL(tmp_path / "log.jsonl"), rlm.Console()]
    logger = rlm.Logger(rlm.Metrics(), [*files, lambda row, step: rows.append(row)])
    logger.write(rich, 1)
    assert rows == [rich]
    assert rows[0]["image"] is rows[0]["images"][0] is image
    texts = {"step": 1, "path": "runs/a.pt", "image": "<object object>"}
    lists = {
        "words": ["a", "b"],
        "scores": [1.0, None, None],
        "ragged": [[1], [2, 3]],
        "images": ["<object object>"],
    }
    assert read_jsonl(tmp_path / "log.jsonl") == [texts | lists]
    cells = {name: json.dumps(value) for name, value in lists.items()}
    assert read_csv(tmp_path / "log.csv") == [texts | cells | {"step": "1"}]
    assert 'words   ["a", "b"]' in capsys.readouterr().out


@dataclasses.dataclass
class Losses:
    value: object


def test_a_dataclass_is_a_branch_of_a_row(tmp_path):
    rows, sink = [], rlm.JSONL(tmp_path / "a")
    logger = rlm.Logger(rlm.Metrics(), [lambda row, step: rows.append(row)], derive=lambda _: given)
    given = Losses({"inner": Losses([1, None])})
    logger.write(given, 1)
    sink(given, 1)
    assert rows == [{"value/inner/value": [1, None]}]
    assert rows[0].items() <= logger.log(2).items()
    assert json.loads((tmp_path / "a").read_text()) == {"step": 1, **rows[0]}
    with pytest.raises(ValueError, match="Two paths have the name 'a/value'"):
        logger.write({"a": Losses(1), "a/value": 2}, 3)


def test_numbers_that_cannot_be_read_are_still_refused():
    itself = []
    itself.append(itself)
    for value in (np.ones(2, complex), itself):
        with pytest.raises((TypeError, ValueError), match="'bad'"):
            rlm.Logger(rlm.Metrics(), []).write({"bad": value}, 1)


def test_rewind_acts_at_once_on_rank_0_and_does_not_communicate():
    sinks = [Recorder(), Recorder()]
    for rank, sink in enumerate(sinks):
        logger = rlm.Logger(rlm.Metrics(comm=CutOffComm(rank, 2)), [sink, lambda row, step: None])
        logger.write({}, 9)
        logger.rewind(5.0)
    assert [sink.events for sink in sinks] == [[9, "rewind 5"], []]


def test_rewind_drops_later_held_rows_and_waits_for_a_full_disk():
    sink = Recorder(DISK_FULL)
    logger = rlm.Logger(rlm.Metrics(), [sink])
    with pytest.warns(UserWarning, match="No space left"):  # noqa: PT031
        logger.write({}, 1)
        logger.write({}, 3)
        logger.rewind(2)
    sink.error = None
    logger.write({}, 2)
    logger.load_state_dict(logger.state_dict())
    logger.rewind(7)
    assert sink.events == ["rewind 2", 1, 2, "rewind 2", "rewind 7"]


def test_sink_is_a_type_for_any_callable(tmp_path):
    assert all(isinstance(sink, rlm.Sink) for sink in (print, rlm.CSV(tmp_path), Recorder()))
    assert not isinstance("log.csv", rlm.Sink)


def test_with_no_start_the_first_speed_is_nan_also_through_a_state():
    clock = Clock()
    logger = rlm.Logger(rlm.Metrics(clock=clock), [])
    logger.load_state_dict(through_json(logger.state_dict()))
    speeds = []
    for step in (1_000_000, 1_001_000):
        clock.now += 1
        speeds.append(logger.log(step)["time/steps_per_second"])
    assert_same(speeds, [NAN, 1000.0])


@pytest.mark.filterwarnings("ignore:.*No space left")
def test_once_1000_rows_wait_every_rank_is_refused_and_keeps_its_values():
    def rank(comm):
        comm = Counting(comm)
        full = Recorder(DISK_FULL)
        healthy = Recorder()
        metrics = rlm.Metrics({"x": rlm.Sum()}, comm=comm)
        logger = rlm.Logger(metrics, [full, healthy])
        for step in range(999):
            logger.write({}, step)
        logger.log(999)
        for step in (1000, 1001):
            metrics.add({"x": 1})
            with pytest.raises(OSError, match="1000 unwritten rows") as raised:
                logger.log(step)
            assert raised.value.errno == errno.ENOSPC
        if comm.rank == 0:
            with pytest.raises(OSError, match="No space left"):
                logger.write({}, 1002)
        full.error = None
        return logger.log(1003)["x"], comm.calls, full.events, healthy.events

    steps = [*range(1000), 1003]
    assert run_ranks(rank, 2) == [(4, 4, steps, steps), (4, 4, [], [])]


@pytest.fixture(params=[rlm.CSV, rlm.JSONL, rlm.TensorBoard])
def used_sink(request, tmp_path):
    """Builds sinks for a log whose rows reach step 200, and end at an earlier one."""
    if request.param is rlm.TensorBoard:
        need("tensorboard")
    for step in (100, 200, 50):
        request.param(tmp_path / "log")({"x": 0}, step)
    return lambda: request.param(tmp_path / "log")


def test_a_second_run_is_refused_on_all_ranks_until_it_rewinds(tmp_path, used_sink):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def rank(comm):
        comm = Counting(comm)
        other = Recorder()
        metrics = rlm.Metrics(comm=comm)
        logger = rlm.Logger(metrics, [other, used_sink()] if comm.rank == 0 else [])
        metrics.add({"x": comm.rank})
        for _ in range(2):
            with pytest.raises(ValueError, match=r"step 200.*rewind\(-1\).*state.*another path"):
                logger.log(100)
        assert (comm.calls, other.events) == (2, [])
        if comm.rank == 0:
            assert contents() == before
        logger.rewind(-1)
        return logger.log(100)["x"]

    before = contents()
    assert run_ranks(rank, 2) == [0.5, 0.5]


def test_a_write_does_not_hide_another_run_nor_count_as_one(used_sink):
    logger = rlm.Logger(rlm.Metrics(), [used_sink()])
    logger.write({"config": 1}, 0)
    logger.write({"eval": 1}, 900)
    with pytest.raises(ValueError, match="up to step 200"):
        logger.log(100)
    assert [logger.log(step)["iteration"] for step in (200, 10)] == [0, 1]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_may_not_log_behind_its_original(used_sink, duplicate):
    logger = rlm.Logger(rlm.Metrics(), [used_sink()])
    logger.log(300)
    twin = duplicate(logger)
    logger.log(500)
    with pytest.raises(ValueError, match="up to step 500"):
        twin.log(400)
    assert twin.log(600)["iteration"] == 1


def test_a_first_log_into_a_file_that_cannot_be_continued_fails_every_rank(tmp_path):
    (tmp_path / "monitor.csv").write_text("r,l,t\n")

    def rank(comm):
        rlm.Logger(rlm.Metrics(comm=comm), [rlm.CSV(tmp_path / "monitor.csv")]).log(1)

    assert "none of its columns" in str(shared_error(rank, 2))


def test_a_sink_that_calls_back_and_then_fails_gets_its_row_again():
    def sink(row, step):
        logger.state_dict()
        recorder(row, step)

    recorder = Recorder(DISK_FULL)
    logger = rlm.Logger(rlm.Metrics(), [sink])
    with pytest.warns(UserWarning, match="No space left"):
        logger.write({}, 1)
    recorder.error = None
    logger.write({}, 2)
    assert recorder.events == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "value", "count"),
    [
        (rlm.JSONL, "x" * 2**20, 65),
        (rlm.JSONL, "é" * 2**20, 11),
        (rlm.CSV, '"' * 2**20, 33),
        (rlm.CSV, ";=" * 2**19, 43),
        (rlm.CSV, ['"' * 2**20], 22),
        (rlm.CSV, np.full(1000, 1 / 3), 3400),
        (rlm.CSV, np.zeros((2**20, *[1] * 7), int), 4),
    ],
    ids=["text", "escapes", "quotes", "apostrophes", "list", "small arrays", "brackets"],
)
def test_a_row_too_long_for_a_line_is_refused_before_any_sink_has_it(tmp_path, kind, value, count):
    def rank(comm):
        other = Recorder()
        metrics = rlm.Metrics(comm=comm)
        sinks = [other, kind(tmp_path / "log")] if comm.rank == 0 else []
        logger = rlm.Logger(metrics, sinks, derive=lambda row: huge)
        metrics.add({"x": comm.rank})
        with pytest.raises(ValueError, match="64 MiB"):
            logger.log(1)
        if comm.rank == 0:
            with pytest.raises(ValueError, match="64 MiB"):
                logger.write(huge, 1)
        return other.events, metrics.reduce()

    huge = dict.fromkeys(range(count), value)
    assert run_ranks(rank, 2) == [([], {"x": 0.5})] * 2
