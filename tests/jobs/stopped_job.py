"""Runs that real signals stop at chosen moments. Each is a fork of this process, so it is cheap.

python -m tests.jobs.stopped_job runs FOLDER STOPS
python -m tests.jobs.stopped_job folders FOLDER
"""

import collections
import itertools
import json
import random
import shutil
import signal
import sys
import warnings
from pathlib import Path

import numpy as np

import rlmetrics as rlm
from tests.support.interrupts import count_points, signal_child_at

STEPS = 12


def train(folder):
    """The documented loop, with late columns, repeated steps and rows for earlier steps."""
    signals, step = [], 0
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    metrics = rlm.Metrics({"return": rlm.Window(5), "steps": rlm.Lifetime()}, clock=lambda: 0)
    sinks = [rlm.CSV(folder / "log.csv"), rlm.JSONL(folder / "log.jsonl"), rlm.TensorBoard(folder)]
    logger = rlm.Logger(metrics, sinks, derive=lambda row: {"memory/cpu_peak_bytes": 0})

    def write(path):
        path.mkdir()
        (path / "state").write_text(json.dumps({"step": step, "logger": logger.state_dict()}))

    checkpoints = rlm.Checkpoints(folder, write)
    if latest := checkpoints.latest():
        saved = json.loads((latest / "state").read_text())
        step = saved["step"]
        logger.load_state_dict(saved["logger"])
    else:
        logger.rewind(-1)
    with logger:
        while step < STEPS:
            logger.write({"eval": step / 7}, max(step - 1, 0))
            step += 1
            metrics.add({"return": np.sin([step, 2 * step]), "steps": 1}, step=step)
            if step >= 5:
                metrics.add({"phase": f'late,\n"{step}"'})
            logger.log(step)
            leaving = bool(signals)
            if step % 4 == 0 or leaving:
                checkpoints.save(step)
            if leaving:
                break


def logs(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    tags = events.Tags()
    return (
        (folder / "log.csv").read_text(),
        (folder / "log.jsonl").read_text(),
        {tag: [(e.step, repr(e.value)) for e in events.Scalars(tag)] for tag in tags["scalars"]},
        {tag: [(e.step, e.tensor_proto) for e in events.Tensors(tag)] for tag in tags["tensors"]},
    )


def runs(folder, wanted_stops):
    train(folder / "warm-up")
    length = count_points(train, folder / "unbroken")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    unbroken = logs(folder / "unbroken")
    assert len(unbroken[1].splitlines()) == 2 * len(unbroken[2]["eval"]) == 2 * STEPS
    rng, stops, run = random.Random(0), collections.Counter(), folder / "run"
    while stops.total() < int(wanted_stops):
        while True:
            number = rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
            # Many fall in the first instructions, the resume and the first rows.
            moment = int(length * rng.random() ** 2) if stops else 0
            if not signal_child_at(moment, number, train, run):
                break
            stops[number.name] += 1
        assert logs(run) == unbroken, stops
        shutil.rmtree(run)
    print(json.dumps(stops))


def folders(folder):
    """Kill a save before each call to the operating system, and then the next save likewise."""

    def checkpoints(where, text):
        def write(path):
            (path / "inner").mkdir(parents=True)
            for name in ("a", "inner/b"):
                (path / name).write_text(text)

        return rlm.Checkpoints(where, write)

    def text_of(where):
        latest = checkpoints(where, "").latest()
        (text,) = {(latest / name).read_text() for name in ("a", "inner/b")}
        return text

    def is_system_call(event, function):
        name = getattr(function, "__name__", "")
        return event == "c_call" and name in SYSTEM_CALLS

    def kills(before, step, text):
        """Each folder that a kill leaves."""
        for moment in itertools.count():
            after = shutil.copytree(before, folder / text)
            saver = checkpoints(after, text)
            killed = signal_child_at(
                moment, signal.SIGKILL, saver.save, step, is_point=is_system_call
            )
            assert text_of(after) in ((text_of(before), text) if killed else (text,))
            yield after
            checkpoints(after, "last").save(step)
            assert (text_of(after), list(after.glob(".*"))) == ("last", [])
            if step == 1:  # It was another run's.
                assert "old" in {path.read_text() for path in after.glob("*.dropped*/a")}
            shutil.rmtree(after)
            if not killed:
                return

    checkpoints(folder / "old", "old").save(1)
    seen = collections.Counter()
    for step in (1, 2):
        for left in kills(folder / "old", step, "new"):
            seen[text_of(left)] += 1
            if not list(left.glob("model-*")) and not seen["again"]:  # Between the two renames.
                seen["again"] = sum(1 for _ in kills(left, step, "newer"))
    print(json.dumps(seen))


SYSTEM_CALLS = {"open", "write", "mkdir", "rmdir", "unlink", "replace", "rename", "fsync"}

if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    {"runs": runs, "folders": folders}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
