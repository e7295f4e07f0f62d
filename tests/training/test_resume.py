"""What the logs hold after a state is loaded, and after a Logger is copied."""

import contextlib
import copy
import io
import json
import os
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.support import (
    NAN,
    ROOT,
    Clock,
    CutOffComm,
    need,
    needs_fork,
    needs_process_groups,
    pickled,
    through_json,
)
from tests.support.logs import DISK_FULL, Recorder, no_room, read_csv, read_events, read_jsonl


def rows_of(path):
    return [tuple(row.values()) for row in read_jsonl(path)]


def logger_of(*sinks):
    return rlm.Logger(rlm.Metrics(), sinks)


steps = st.lists(st.integers(0, 4), max_size=4)


@settings(max_examples=settings().max_examples // 3)
@given(steps, steps, steps, st.booleans())
def test_a_resumed_log_has_the_saved_rows_and_then_the_held_ones(
    tmp_path_factory, written, held, abandoned, twice
):
    reader = need("tensorboard.backend.event_processing.event_accumulator").EventAccumulator
    folder = tmp_path_factory.mktemp("resume")
    sinks = [
        (rlm.CSV, folder / "a.csv"),
        (rlm.JSONL, folder / "a.jsonl"),
        (rlm.TensorBoard, folder),
    ]
    rows = [(step, x) for x, step in enumerate([4, *written, *held, 0])]
    logger = logger_of(*(kind(path) for kind, path in sinks))
    for step, x in rows[:-1]:
        with no_room() if x > len(written) else contextlib.nullcontext():
            logger.write({"x": x}, step)
    state = through_json(logger.state_dict())
    for step in abandoned:
        logger.write({"x": -1}, step)
    for _ in range(1 + twice):
        logger = logger_of(*(kind(path) for kind, path in reversed(sinks)))
        logger.load_state_dict(state)
        state = through_json(logger.state_dict())
    logger.write({"x": rows[-1][1]}, 0)
    assert rows_of(folder / "a.jsonl") == rows
    assert (folder / "a.csv").read_text().split()[1:] == [f"{step},{x}" for step, x in rows]
    assert [(e.step, e.value) for e in reader(str(folder)).Reload().Scalars("x")] == rows


def test_held_rows_go_by_class_and_file_name_or_else_by_order(tmp_path):
    full = Recorder()
    first = logger_of(Recorder(), rlm.JSONL(tmp_path / "a"), rlm.JSONL(tmp_path / "b"), full)
    first.write({}, 0)
    full.error = DISK_FULL
    with no_room():
        first.write({"nan": NAN, "q": np.ones(1), "path": Path("p"), "image": range}, 1)
    recorders = Recorder(), Recorder()
    second = logger_of(rlm.Console(io.StringIO()), *recorders, rlm.JSONL(tmp_path / "moved/a"))
    state = json.loads(json.dumps(first.state_dict(), sort_keys=True))
    with pytest.raises(ValueError, match=r"lacks: \['JSONL b'\].*strict=False"):
        second.load_state_dict(state)
    assert second.state_dict()["extra"]["last_row_step"] == -1
    second.load_state_dict(state, strict=False)
    second.close()
    assert [sink.events for sink in recorders] == [["close"], ["rewind 0", 1, "close"]]
    assert rows_of(tmp_path / "moved/a") == [(1, None, [1], "p", str(range))]


def test_other_ranks_leave_the_held_rows_to_rank_0(tmp_path):
    first = logger_of(rlm.JSONL(tmp_path / "a"))
    with no_room():
        first.write({}, 1)
    with rlm.Logger(rlm.Metrics(comm=CutOffComm(1, 2)), [rlm.JSONL(tmp_path / "a")]) as second:
        second.load_state_dict(first.state_dict())
    assert os.listdir(tmp_path) == []


def test_a_log_that_was_edited_since_the_save_goes_back_by_step(tmp_path):
    logger = logger_of(rlm.JSONL(tmp_path / "a"))
    for step in (1, 2):
        logger.write({}, step)
    state = logger.state_dict()
    (tmp_path / "a").write_text('{"step": 2}\n{"step": 3}\n{"step": 4}\n')
    logger.load_state_dict(state)
    logger.write({}, 3)
    assert rows_of(tmp_path / "a") == [(2,), (3,)]


def test_two_loggers_may_share_a_sink_through_a_full_disk(tmp_path):
    sink = rlm.JSONL(tmp_path / "a")
    with logger_of(sink) as first, logger_of(sink) as second:
        with no_room():
            first.write({}, 1)
        second.write({}, 2)
    assert rows_of(tmp_path / "a") == [(2,), (1,)]


def test_a_subclass_of_a_file_sink_is_honoured(tmp_path):
    class Picky(rlm.JSONL):
        def __call__(self, row, step):
            calls.append(row["x"])
            if row["x"] == 2:
                raise KeyError("bug")
            if row["x"] != 3:
                super().__call__(row, step)

        def rewind(self, step):
            rewinds.append(step)
            super().rewind(step)

    logger, calls, rewinds = logger_of(Picky(tmp_path / "a")), [], []
    logger.write({"x": 1}, 1)
    with pytest.raises(KeyError, match="bug"):
        logger.write({"x": 2}, 1)
    logger.write({"x": 3}, 1)
    state = logger.state_dict()
    logger.write({"x": 4}, 1)
    logger.load_state_dict(state)
    logger.write({"x": 5}, 1)
    assert (rewinds, rows_of(tmp_path / "a")) == ([1], [(1, 1), (1, 5)])
    assert sorted(set(calls)) == [1, 2, 3, 4, 5]


def test_a_row_that_a_format_can_never_take_blocks_no_other(tmp_path):
    need("tensorboard")
    with logger_of(rlm.TensorBoard(tmp_path)) as logger:
        with pytest.raises(ValueError, match="range"):
            logger.write({"x": 1}, 2**70)
        logger.write({"x": 1}, 1)
    assert len(os.listdir(tmp_path)) == 1


def test_a_stored_state_with_held_rows(tmp_path):
    # a.jsonl had x = 1 at step 5. It had yet to take x = 2 and NaN at steps 5 and 6.
    (tmp_path / "a.jsonl").write_text('{"step": 5, "x": 1}\n{"step": 5, "x": 2}\n')
    state = json.loads((ROOT / "tests/fixtures/state_format_1_held_rows.json").read_text())
    with logger_of(rlm.JSONL(tmp_path / "a.jsonl")) as logger:
        logger.load_state_dict(state)
    assert rows_of(tmp_path / "a.jsonl") == [(5, 1), (5, 2), (6, None)]


each_way = pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, pickled],
    ids=["copy", "pickle"],
)


def touch(path):
    path.touch()


@each_way
def test_a_copy_keeps_values_and_time_but_no_held_row_or_rewind(tmp_path, duplicate):
    need("tensorboard")
    clock, folder = Clock(), tmp_path / "run"
    metrics = rlm.Metrics(clock=clock)
    sinks = [rlm.JSONL(folder / "a"), rlm.CSV(folder / "b"), rlm.TensorBoard(folder), rlm.Console()]
    logger = rlm.Logger(metrics, sinks, start=0)
    logger.write({}, 1)
    with no_room():
        logger.write({}, 2)
    state = logger.state_dict()
    logger.write({}, 3)
    logger.load_state_dict(state)
    metrics.add({"x": 1})
    clock.now = 4
    before = {path: path.read_bytes() for path in folder.iterdir()}
    own_metrics, own, checkpoints = duplicate((metrics, logger, rlm.Checkpoints(folder, touch)))
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    own_metrics.add({"x": 3})
    row = own.log(8)
    own.close()
    assert (row["x"], row["time/elapsed"], row["time/steps_per_second"]) == (2, 4, 2)
    assert [row[0] for row in rows_of(folder / "a")] == [1, 2, 3, 8]
    assert checkpoints.save(8).exists()
    assert logger.log(9)["x"] == 1
    assert [row[0] for row in rows_of(folder / "a")] == [1, 2, 9]


def test_a_pickle_names_no_private_module(tmp_path):
    need("tensorboard")
    sinks = [rlm.CSV(tmp_path / "a"), rlm.JSONL(tmp_path / "b"), rlm.TensorBoard(tmp_path)]
    logger = logger_of(*sinks, rlm.Console(sys.stdout, total_steps=9))
    logger.log(1)
    logger.load_state_dict(logger.state_dict())
    logger.log(2)
    with no_room():
        logger.log(3)
    checkpoints = rlm.Checkpoints(tmp_path, touch)
    checkpoints.save(1)
    stored = pickle.dumps([logger, checkpoints], 2)
    modules = set(re.findall(rb"c((?:rlmetrics|pathlib)[\w.]*)\n", stored))
    assert b"rlmetrics.sinks.csv" in modules
    assert not [name for name in modules if b"._" in name or b"pathlib" in name]


@needs_process_groups
def test_a_pickle_with_a_torch_communicator_loads_where_there_is_no_group(tmp_path):
    distributed = need("torch.distributed")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        comm = rlm.TorchComm()
        logger = rlm.Logger(rlm.Metrics(comm=comm), [rlm.JSONL(tmp_path / "a")])
        logger.write({}, 1)
        stored = pickle.dumps([logger, rlm.Checkpoints(tmp_path, touch, comm=comm)])
    finally:
        distributed.destroy_process_group()
    copies = pickled(copy.deepcopy(pickle.loads(stored)))
    assert [type(each) for each in copies] == [rlm.Logger, rlm.Checkpoints]


def test_a_deep_copy_shares_a_communicator_that_cannot_be_pickled(tmp_path):
    def rank(comm):
        logger = rlm.Logger(rlm.Metrics(comm=comm), [])
        checkpoints = rlm.Checkpoints(tmp_path, touch, comm=comm)
        for each in (logger, checkpoints):
            with pytest.raises(TypeError, match="state_dict"):
                pickle.dumps(each)
        return copy.deepcopy(checkpoints).save(copy.deepcopy(logger).log(1)["iteration"])

    assert run_ranks(rank, 2) == [tmp_path / "model-000000000000", None]


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
def test_a_forked_child_leaves_the_held_rows_to_its_parent(tmp_path):
    with logger_of(rlm.JSONL(tmp_path / "a")) as logger:
        logger.write({}, 0)
        with no_room():
            logger.write({}, 1)
        if not (child := os.fork()):
            try:
                logger.write({}, 2)
                logger.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    assert rows_of(tmp_path / "a") == [(0,), (2,), (1,)]


def test_a_damaged_state_changes_nothing():
    logger = rlm.Logger(rlm.Metrics(clock=Clock()), [Recorder()])
    damaged = logger.state_dict()
    damaged["shared"]["iteration"] = 7
    logger.log(1)
    before = logger.state_dict()
    for state, cause in ((damaged, "damaged"), (rlm.Metrics().state_dict(), "not of a Logger")):
        with pytest.raises(ValueError, match=cause):
            logger.load_state_dict(state)
    assert logger.state_dict() == before


def counting_games(comm, *sinks):
    metrics = rlm.Metrics({"games": rlm.Lifetime()}, comm=comm)
    return metrics, rlm.Logger(metrics, sinks)


def saved_between_two_logs(*, sync):
    """Rank 0's state, after two ranks have logged 100 games and then played 10 each."""

    def rank(comm):
        metrics, logger = counting_games(comm)
        metrics.add({"games": 50})
        logger.log(1)
        metrics.add({"games": 10, "loss": comm.rank})
        if sync:
            metrics.sync()
        return through_json(logger.state_dict())

    return run_ranks(rank, 2)[0]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_after_a_sync_a_save_between_two_logs_resumes_on_any_number_of_ranks(ranks):
    def rank(comm):
        _, logger = counting_games(comm)
        logger.load_state_dict(state)
        row = logger.log(2)
        return row["games"], row["loss"], row["iteration"]

    state = saved_between_two_logs(sync=True)
    assert run_ranks(rank, ranks) == [(120, 0.5, 1)] * ranks


def test_without_a_sync_it_is_refused_whole_unless_strict_is_off():
    state = saved_between_two_logs(sync=False)
    sink = Recorder()
    _, logger = counting_games(None, sink)
    with pytest.raises(ValueError, match="strict=False"):
        logger.load_state_dict(state)
    assert (logger.log(1)["iteration"], sink.events) == (0, [1])
    logger.load_state_dict(state, strict=False)
    assert logger.log(2)["games"] == 110


def shown(value):
    """A scalar or a text of TensorBoard. The first release put no text in a code block."""
    return value.simple_value, [text.strip(b"`\n") for text in value.tensor.string_val]


def go_on(folder):
    """The run of which tests/fixtures/begun has the first five rows, as each release made them."""
    clock = Clock()
    metrics = rlm.Metrics({"steps": rlm.Lifetime(), "return": rlm.Window(3)}, clock=clock)
    events = rlm.TensorBoard(folder / "events")
    sinks = [rlm.CSV(folder / "log.csv"), rlm.JSONL(folder / "log.jsonl"), events]
    logger = rlm.Logger(metrics, sinks, start=0)
    checkpoints = rlm.Checkpoints(
        folder / "checkpoints",
        lambda path: path.write_text(json.dumps(logger.state_dict())),
        suffix=".json",
    )
    first = 1
    if latest := checkpoints.latest():
        logger.load_state_dict(json.loads(latest.read_text()))
        first = 4
    for n in range(first, 8):
        clock.now += 1
        metrics.add({"steps": 100, "return": [n, 2 * n], "loss": 1 / n, "phase": '=a, "b"\nc'})
        if n >= 2:
            metrics.add({"late": n})
        logger.log(100 * n)
        if n in (2, 3, 6):
            logger.write({"eval": {"return": 10 * n}}, 100 * n - 50)
            checkpoints.save(100 * n)
    values = [
        {"step": event.step, **{value.tag: shown(value) for value in event.summary.value}}
        for event in read_events(folder / "events")
    ]
    rows = [*read_csv(folder / "log.csv"), *read_jsonl(folder / "log.jsonl"), *values]
    assert os.listdir(folder / "checkpoints") == ["model-000000000600.json"]
    return [{name: row[name] for name in row if not name.startswith("memory/")} for row in rows]


@pytest.mark.parametrize("release", ["c45ea1c", "4d14783", "c25ddc9"])
def test_a_run_that_an_earlier_release_began_is_resumed_to_the_same_rows(tmp_path, release):
    need("tensorboard")
    begun = shutil.copytree(ROOT / "tests/fixtures/begun" / release, tmp_path / "begun")
    resumed = go_on(begun)
    assert len(resumed) == 3 * 10
    assert resumed == go_on(tmp_path / "unbroken")
    assert [row["step"] for row in read_csv(begun / "log.csv.dropped")] == ["400", "500"]


def test_the_held_rows_in_a_state_of_the_third_release():
    rows = []
    state = (ROOT / "tests/fixtures/release_c25ddc9/logger_with_held_rows.json").read_text()
    with logger_of(lambda row, step: rows.append((step, row))) as logger:
        logger.load_state_dict(json.loads(state))
    assert repr(rows) == "[(100, {'x': 1.5, 'q': array([1, 2])}), (200, {'x': inf})]"


def test_the_pickles_of_the_third_release(tmp_path, monkeypatch, capsys):
    # The logger had logged 100 steps, and then got 50 more. All paths are under "run".
    def stored(name):
        return pickle.loads((ROOT / f"tests/fixtures/release_c25ddc9/{name}.pickle").read_bytes())

    need("tensorboard")
    monkeypatch.chdir(tmp_path)
    logger, _, _ = stored("logger")
    row = logger.log(200)
    assert (row["steps"], row["iteration"], row["time/steps_per_second"]) == (150, 1, 100)
    for sink in stored("sinks"):
        sink({"steps": 7}, 300)
    assert [row["steps"] for row in read_csv("run/log.csv")] == ["150", "7"]
    assert [row["steps"] for row in read_jsonl(Path("run/log.jsonl"))] == [150, 7]
    assert [event.step for event in read_events(Path("run/events"))] == [300]
    assert "step 300 of 1,000" in capsys.readouterr().out
    assert stored("checkpoints").save(5) == Path("run/policy-000000000005.txt")
