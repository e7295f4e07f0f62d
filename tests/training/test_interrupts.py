"""Ctrl-C and signal handlers at every moment of a call: no row is lost, and none is doubled."""

import contextlib
import itertools
import json
import random

import pytest

import rlmetrics as rlm
from tests.support import IN_CI, need, needs_signals, through_json
from tests.support.interrupts import ctrl_c_after, handler_at, interrupt_at
from tests.support.logs import read_csv, read_jsonl

Event = need("tensorboard.compat.proto.event_pb2").Event

# An interrupt between `open` and `with` leaves the file to the collector. One inside a generator
# that is being discarded goes nowhere.
pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


class Doubling(rlm.CSV):
    def __call__(self, row, step):
        super().__call__({**row, "twice": 2 * row["x"]}, step)


def build(folder):
    metrics = rlm.Metrics({"x": rlm.Sum()})
    sinks = [Doubling(folder / "log.csv"), rlm.JSONL(folder / "log.jsonl"), rlm.TensorBoard(folder)]
    return metrics, rlm.Logger(metrics, sinks)


def about_to_log(folder):
    """A logger that has written a 1, and whose metrics hold a 2."""
    metrics, logger = build(folder)
    logger.write({"x": 1}, 1)
    metrics.add({"x": 2})
    return metrics, logger


def values(folder):
    """The x of each row, which must be the same in all three logs."""
    table = [int(row["x"]) for row in read_csv(folder / "log.csv")]
    lines = [row["x"] for row in read_jsonl(folder / "log.jsonl")]
    data, events = b"".join(path.read_bytes() for path in sorted(folder.glob("*tfevents*"))), []
    while data:
        size = int.from_bytes(data[:8], "little")
        events += Event.FromString(data[12 : 12 + size]).summary.value
        data = data[16 + size :]
    assert table == lines == [event.simple_value for event in events if event.tag == "x"]
    return table


def moments(stride):
    """An even spread of moments. In CI it is all of them, except in the longest calls."""
    return itertools.count(0, 1 + stride // 10 if IN_CI else 3 * stride + 2)


@pytest.mark.parametrize(("case", "stride"), [("log", 5), ("write", 2), ("resumed", 29)])
def test_ctrl_c_at_any_moment(tmp_path, case, stride):
    for moment in moments(stride):
        folder = tmp_path / str(moment)
        metrics, logger = build(folder)
        metrics.add({"x": 1})
        logger.log(1)
        if case == "resumed":
            state = logger.state_dict()
            logger.write({"x": 9}, 1)
            metrics, logger = build(folder)
            logger.load_state_dict(state)
            metrics.add({"late": 0})
        if case == "write":
            struck = interrupt_at(moment, logger.write, {"x": 2}, 1)
            logger.write({"x": 3}, 1)
            assert values(folder) in ([1, 2, 3], [1, 3])
        else:
            metrics.add({"x": 2})
            struck = interrupt_at(moment, logger.log, 1)
            if left := metrics.reduce().get("x"):
                logger.write({"x": left}, 1)
            logger.close()
            assert values(folder) == [1, 2], moment
        if not struck:
            break
    assert moment > 200


def test_a_handler_that_saves_at_any_moment_gets_every_row_or_an_error(tmp_path):
    outcomes = set()
    for moment in moments(7):
        folder, states = tmp_path / str(moment), []
        metrics, logger = about_to_log(folder)

        def save(logger=logger, states=states):
            with contextlib.suppress(RuntimeError):
                states.append(through_json(logger.state_dict()))

        if not handler_at(moment, save, logger.log, 1):
            break
        assert values(folder) == [1, 2]
        outcomes.add(len(states))
        for state in states:
            metrics, logger = build(folder)
            logger.load_state_dict(state)
            logger.write({"x": metrics.reduce().get("x", 0)}, 1)
            assert values(folder) in ([1, 2], [1, 2, 0]), moment
    assert outcomes == {0, 1}


@pytest.mark.parametrize(
    ("call", "arguments"), [("write", ({"x": 4}, 1)), ("rewind", (1,)), ("close", ())]
)
def test_a_handler_whose_error_escapes_costs_no_row(tmp_path, call, arguments):
    refused = 0
    for moment in moments(7):
        folder, worked = tmp_path / str(moment), []
        metrics, logger = about_to_log(folder)

        def handler(logger=logger, worked=worked):
            getattr(logger, call)(*arguments)
            worked.append(4 if call == "write" else 0)

        try:
            if not handler_at(moment, handler, logger.log, 1):
                break
        except RuntimeError:
            refused += 1
        except ValueError:
            assert (call, worked) == ("close", [0])
        logger.close()
        assert sum(values(folder)) + metrics.reduce().get("x", 0) == 3 + sum(worked), moment
    assert refused


@needs_signals
@pytest.mark.timeout(120, method="thread")  # The default method needs SIGALRM for itself.
def test_real_timer_signals(tmp_path):
    rng = random.Random(0)
    rounds = 5000 if IN_CI else 300
    finished = 0
    for batch in range(rounds // 20):
        metrics, logger = build(tmp_path / str(batch))
        for step in range(20):
            metrics.add({"x": 1})
            with ctrl_c_after(rng.uniform(1e-6, 1e-3)):
                logger.log(step)
                finished += 1
        metrics.add({"x": 1})
        logger.log(20)
        assert sum(values(tmp_path / str(batch))) == 21
    assert finished < rounds


def test_a_save_from_inside_a_save_is_refused(tmp_path):
    def write(path):
        path.write_text("weights")
        with pytest.raises(RuntimeError, match="signal handler"):
            checkpoints.save(2)

    checkpoints = rlm.Checkpoints(tmp_path, write)
    assert checkpoints.save(1) == checkpoints.latest()


def test_a_sink_may_write_and_save_from_inside_log(tmp_path):
    def evaluate(row, step):
        if "iteration" in row:
            logger.write({"x": 2}, step)
            checkpoints.save(step)

    def write(path):
        path.write_text(json.dumps(logger.state_dict()))

    path, metrics = tmp_path / "log.jsonl", rlm.Metrics()
    logger = rlm.Logger(metrics, [evaluate, rlm.JSONL(path)])
    checkpoints = rlm.Checkpoints(tmp_path, write)
    metrics.add({"x": 1})
    logger.log(5)
    logger.write({"x": 9}, 5)
    logger.load_state_dict(json.loads(checkpoints.latest().read_text()))
    logger.write({"x": 3}, 6)
    assert [row["x"] for row in read_jsonl(path)] == [1, 2, 3]
