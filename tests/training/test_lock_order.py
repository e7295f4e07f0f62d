"""A call from inside another, as by a signal handler, never hangs on another thread."""

import threading
import time

import pytest

import rlmetrics as rlm
from rlmetrics._engine import lock as locks
from rlmetrics.sinks import _files as files


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(locks, "_PATIENCE", 0.02)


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
        monkeypatch.setattr(files, "append", lambda path, data: hook())
        sink({}, 1)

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


def test_a_plain_save_waits_for_a_slow_one(tmp_path):
    def write(path):
        time.sleep(0.1)
        path.touch()

    checkpoints, outcomes = rlm.Checkpoints(tmp_path, write), []
    for thread in [started(lambda: checkpoints.save(1), outcomes) for _ in range(2)]:
        thread.join(20)
    assert outcomes == ["worked"] * 2
