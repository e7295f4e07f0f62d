"""Ctrl-C and signal handlers at every moment of a call: no row is lost, and none is doubled."""

import contextlib
import itertools
import json
import os
import random
import threading
import time

import pytest

import rlmetrics as rlm
from tests.support import need, needs_signals, through_json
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


@pytest.fixture(params=[40, pytest.param(1, marks=pytest.mark.slow)], ids=["some", "most"])
def moments(request):
    """Gives an even spread of moments. The longer a call is, the wider its stride."""
    return lambda stride: itertools.count(0, stride * request.param + 1)


@pytest.mark.parametrize(("case", "stride"), [("log", 1), ("write", 1), ("resumed", 16)])
def test_ctrl_c_at_any_moment(tmp_path, moments, case, stride):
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


def test_a_handler_that_saves_at_any_moment_gets_every_row_or_an_error(tmp_path, moments):
    outcomes = set()
    for moment in moments(2):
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
def test_a_handler_whose_error_escapes_costs_no_row(tmp_path, moments, call, arguments):
    refused = 0
    for moment in moments(2):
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
@pytest.mark.slow
@pytest.mark.timeout(120, method="thread")  # The default method needs SIGALRM for itself.
def test_real_timer_signals(tmp_path):
    rng = random.Random(0)
    rounds = 2000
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


def test_a_handler_that_raises_an_error_of_its_own_costs_no_row(tmp_path, moments):
    seen = set()
    for moment in moments(1):
        folder = tmp_path / str(moment)
        _, logger = about_to_log(folder)
        if not interrupt_at(moment, logger.write, {"x": 2}, 1, error=ZeroDivisionError):
            break
        logger.close()
        seen.add(tuple(values(folder)))
    assert seen == {(1,), (1, 2)}


# A call from inside another, as by a signal handler, never hangs on another thread.


def started(call, outcomes):
    def attempt():
        try:
            call()
            outcomes.append("worked")
        except RuntimeError:
            outcomes.append("refused")

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    return thread


def cross(interrupted, other, handler):
    """Inside `interrupted(hook)`, let a thread get stuck in `other`, and then call `handler`."""
    handled, others, threads = [], [], []

    def hook():
        if not threads:
            threads.append(None)
            threads.append(started(other, others))
            time.sleep(0.03)
            handler()

    first = started(lambda: interrupted(hook), handled)
    first.join(20)
    threads[1].join(20)
    assert others == ["worked"], "it hangs"
    assert handled in (["worked"], ["refused"])


def adding(metrics):
    class Hooked(dict):
        def items(self):
            self.hook()
            return super().items()

    def add(hook):
        tree = Hooked(x=1)
        tree.hook = hook
        metrics.add(tree)

    return add


@pytest.mark.parametrize(
    "call",
    [
        lambda logger, state: logger.log(2),
        lambda logger, state: logger.write({}, 2),
        lambda logger, state: logger.rewind(2),
        lambda logger, state: logger.close(),
        lambda logger, state: logger.state_dict(),
        lambda logger, state: logger.load_state_dict(state),
        lambda logger, state: logger.__getstate__(),
    ],
)
def test_a_handler_inside_add_while_another_thread_logs(call):
    metrics = rlm.Metrics()
    logger = rlm.Logger(metrics, [])
    state = logger.state_dict()
    cross(adding(metrics), lambda: logger.log(1), lambda: call(logger, state))


def test_a_handler_inside_a_sinks_own_call_while_another_thread_logs(tmp_path, monkeypatch):
    def write(hook):
        monkeypatch.setattr("os.fstat", lambda *arguments: hook() or fstat(*arguments))
        sink({}, 1)

    fstat = os.fstat
    sink = rlm.JSONL(tmp_path / "a")
    logger = rlm.Logger(rlm.Metrics(), [sink])
    cross(write, lambda: logger.log(1), logger.state_dict)


@pytest.mark.parametrize("inside", ["add", "log"])
@pytest.mark.parametrize("call", ["save", "rewind"])
def test_a_handler_that_saves_while_another_thread_does(tmp_path, inside, call):
    def log(hook):
        hooks.append(hook)
        logger.log(1)

    metrics, hooks = rlm.Metrics(), []
    logger = rlm.Logger(metrics, [lambda row, step: hooks[0]()])
    checkpoints = rlm.Checkpoints(tmp_path, lambda path: path.write_text(str(logger.state_dict())))
    checkpoints.save(0)
    interrupted = log if inside == "log" else adding(metrics)
    cross(interrupted, lambda: checkpoints.save(1), lambda: getattr(checkpoints, call)(1))
    assert checkpoints.save(2) == checkpoints.latest()
