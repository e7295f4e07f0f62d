"""What the logs hold after a state is loaded, and after a Logger is copied."""

import contextlib
import copy
import io
import json
import os
import pickle
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlmetrics as rlm
from rlmetrics._engine import states
from rlmetrics.testing import run_ranks
from tests.support import (
    IN_CI,
    NAN,
    ROOT,
    Clock,
    CutOffComm,
    need,
    needs_fork,
    pickled,
    through_json,
)
from tests.support.logs import DISK_FULL, Recorder, read_jsonl


@contextlib.contextmanager
def no_room():
    with (
        mock.patch("rlmetrics.sinks._files.append", side_effect=DISK_FULL),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*No space left")
        yield


def rows_of(path):
    return [tuple(row.values()) for row in read_jsonl(path)]


def logger_of(*sinks):
    return rlm.Logger(rlm.Metrics(), sinks)


steps = st.lists(st.integers(0, 4), max_size=4)


@settings(max_examples=settings().max_examples // (1 if IN_CI else 3))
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
        first.write({"nan": NAN, "q": np.ones(1), "path": Path("p"), "image": object()}, 1)
    recorders = Recorder(), Recorder()
    second = logger_of(rlm.Console(io.StringIO()), *recorders, rlm.JSONL(tmp_path / "moved/a"))
    with pytest.warns(UserWarning, match=r"lacks: \['JSONL b'\]"):
        second.load_state_dict(json.loads(json.dumps(first.state_dict(), sort_keys=True)))
    second.close()
    assert [sink.events for sink in recorders] == [["close"], ["rewind 0", 1, "close"]]
    assert rows_of(tmp_path / "moved/a") == [(1, None, [1], "p")]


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
    assert calls == [1, 2, 3, 4, 5]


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


def places(node, path=()):
    items = node.items() if isinstance(node, dict) else enumerate(node)
    for key, child in items:
        yield (*path, key)
        if isinstance(child, dict | list) and key != "metrics":
            yield from places(child, (*path, key))


@pytest.mark.parametrize(
    "junk", [..., None, "x", -1, 0.5, 10**400, [], [[]], {}, {"array": 1}], ids=type
)
def test_a_damaged_state_is_refused_or_harmless_even_under_a_good_checksum(tmp_path, junk):
    whole = json.loads((ROOT / "tests/fixtures/state_format_1_held_rows.json").read_text())
    for *parents, key in places({part: whole[part] for part in ("shared", "extra")}):
        node = state = copy.deepcopy(whole)
        for parent in parents:
            node = node[parent]
        node.pop(key) if junk is ... else node.__setitem__(key, junk)
        logger = rlm.Logger(rlm.Metrics(clock=Clock()), [rlm.JSONL(tmp_path / "a.jsonl")])
        before = logger.state_dict()
        if state != whole:
            with pytest.raises(ValueError, match="damaged"):
                logger.load_state_dict(state)
        parts = {part: state.get(part) for part in ("shared", "local", "extra")}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(unwritten rows|cannot hold)")
            try:
                logger.load_state_dict(states.seal("Logger", rlm.LocalComm(), **parts))
                error = None
            except ValueError as refusal:
                error = refusal
            if error:
                assert "damaged" in str(error)
                assert logger.state_dict() == before
            logger.log(7)
        assert rows_of(tmp_path / "a.jsonl")[-1][0] == 7
        (tmp_path / "a.jsonl").unlink()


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
    logger = rlm.Logger(metrics, sinks)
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
    episodes = rlm.Episodes(2, autoreset="next_step", limit=3, ignore=["a/*"])
    episodes.step({"term": [1, 2]}, [0, 1], infos={"x": np.ones(2)})
    normalizer = rlm.Normalizer({"a": 2})
    normalizer.update({"a": np.eye(2)})
    stored = pickle.dumps([logger, checkpoints, episodes, normalizer, normalizer.scaling], 2)
    modules = set(re.findall(rb"c((?:rlmetrics|pathlib)[\w.]*)\n", stored))
    assert b"rlmetrics.sinks.csv" in modules
    assert not [name for name in modules if b"._" in name or b"pathlib" in name]


def test_a_pickle_with_a_torch_communicator_loads_where_there_is_no_group(tmp_path):
    with mock.patch.object(rlm.TorchComm, "_find_membership", return_value=CutOffComm(0, 2)):
        comm = rlm.TorchComm()
    logger = rlm.Logger(rlm.Metrics(comm=comm), [rlm.JSONL(tmp_path / "a")])
    logger.write({}, 1)
    stored = pickle.dumps([logger, rlm.Checkpoints(tmp_path, touch, comm=comm)])
    with mock.patch.object(rlm.TorchComm, "_find_membership", side_effect=ValueError("no group")):
        pickled(copy.deepcopy(pickle.loads(stored)))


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


@each_way
def test_a_standard_stream_travels_by_name(duplicate, capsys):
    duplicate(rlm.Console(sys.stderr))({"a": 1}, 1)
    assert capsys.readouterr().err.startswith("step 1")


def test_a_console_keeps_its_speed_on_another_clock():
    console = rlm.Console(io.StringIO(), total_steps=1000)
    with mock.patch("time.monotonic", side_effect=[50, 55, 900, 905]):
        console({}, 400)
        other = pickled(console)
        other({}, 500)
    assert other._file.getvalue().split()[-2:] == ["0:00:50", "left"]


def test_a_deep_copy_of_a_console_shares_its_open_file(tmp_path):
    with open(tmp_path / "out", "w") as file:
        copy.deepcopy(rlm.Console(file))({}, 1)
    assert (tmp_path / "out").read_text() == "step 1\n\n"


def test_the_documented_loop_starts_over_if_it_died_before_its_first_save(tmp_path, monkeypatch):
    need("gymnasium")
    monkeypatch.chdir(tmp_path)
    loop = (ROOT / "docs/training.md").read_text(encoding="utf-8").split("```")[1]
    code = loop.removeprefix("python")
    with (
        mock.patch.object(rlm.Checkpoints, "save", side_effect=SystemExit),
        pytest.raises(SystemExit),
    ):
        exec(code, {})
    exec(code, {})
    lines = Path("run/progress.csv").read_text().splitlines()[1:]
    assert [line.split(",")[0] for line in lines] == ["1000", "2000", "3000", "4000"]
