import errno
import sys
import types
import warnings

import numpy as np
import pytest

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.support import NAN, Clock, Seat, assert_same, shared_error, through_json


class Recorder:
    def __init__(self, error=None):
        self.events, self.error = [], error

    def __call__(self, row, step):
        if self.error:
            raise self.error
        self.events.append(step)

    def rewind(self, step):
        if self.error:
            raise self.error
        self.events.append(f"rewind {step}")

    def close(self):
        self.events.append("close")


DISK_FULL = OSError(errno.ENOSPC, "No space left on device")


def test_every_rank_gets_the_row_and_rank_0_writes_it():
    def rank(comm):
        clock, sink = Clock(), Recorder()
        metrics = rlm.Metrics(comm=comm, clock=clock)
        with rlm.Logger(metrics, [sink]) as logger:
            metrics.add({"p": {"loss": [comm.rank, NAN]}})
            logger.write({"eval": 1}, 5)
            clock.now = 1 + comm.rank
            return logger.log(10 + 10 * comm.rank), sink.events

    (row, written), (other_row, other_written) = run_ranks(rank, 2)
    assert row == other_row
    assert (written, other_written) == ([5, 20, "close"], ["close"])
    assert 10**7 < row.pop("memory/cpu_peak_bytes") < 10**11
    times = {"time/elapsed": 2, "time/interval": 2, "time/steps_per_second": 10}
    assert row == {"p/loss": 0.5, "iteration": 0, **times, "nans/p/loss": 2}


def test_a_metric_of_the_same_name_wins():
    metrics = rlm.Metrics(clock=Clock())
    metrics.add({"iteration": 7, "time": {"elapsed": 8}})
    row = rlm.Logger(metrics, []).log(1)
    assert_same([row["iteration"], row["time/elapsed"], row["time/steps_per_second"]], [7, 8, NAN])


def test_gpu_memory_where_torch_uses_cuda(monkeypatch):
    cuda = types.SimpleNamespace(is_initialized=lambda: True, max_memory_allocated=lambda: 123)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    assert rlm.Logger(rlm.Metrics(), []).log(1)["memory/gpu_peak_bytes"] == 123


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
    metrics = rlm.Metrics({"r": rlm.Stats()})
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
    with pytest.warns(UserWarning, match="No space left") as caught:  # noqa: PT031
        for step in range(1002):
            logger.write({}, step)
    assert "the oldest 2 are lost" in str(caught[-1].message)
    with pytest.raises(OSError, match="1000 unwritten rows") as raised:
        logger.close()
    assert (raised.value.errno, full.events, healthy.events[-1]) == (
        errno.ENOSPC,
        ["close"],
        "close",
    )
    full.error = None
    logger.close()
    assert full.events[1:-1] == list(range(2, 1002))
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


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"])
def test_a_forgotten_communicator_warns(monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    with pytest.warns(UserWarning, match="every rank will write"):
        rlm.Logger(rlm.Metrics(), [])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rlm.Logger(rlm.Metrics(comm=rlm.LocalComm()), [])
        rlm.Logger(rlm.Metrics(comm=Seat(0, 4)), [])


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
    path.write_text("step;a\n")
    with rlm.Logger(rlm.Metrics(), [rlm.CSV(path)]) as logger:
        with pytest.raises(ValueError, match="semicolons"):
            logger.write({"a": 1}, 1)
        path.write_text("step,a\n")
        logger.write({"a": 2}, 2)
    assert path.read_text() == "step,a\n1,1\n2,2\n"
