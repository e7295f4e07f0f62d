"""A deterministic MPI run that resumes: python -m tests.training.killable_job FOLDER [KILL AT]."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import rlmetrics as rlm
from rlmetrics.sinks import _files as files

folder, comm = Path(sys.argv[1]), MPI.COMM_WORLD
kill, kill_step = (sys.argv[2], int(sys.argv[3])) if len(sys.argv) > 2 else (None, None)
step = 0


def die_if(point):
    if (kill, kill_step) == (point, step):
        os.kill(os.getpid(), signal.SIGKILL)


def append_in_halves(path, data, append=files.append):
    append(path, data[: len(data) // 2])
    die_if(f"mid{path.suffix}")
    append(path, data[len(data) // 2 :])


def read_in_halves(path, spans, read=files._read):
    for data in read(path, spans):
        yield data[: len(data) // 2]
        die_if("mid.dropped")
        yield data[len(data) // 2 :]


def replace(source, target, replace=os.replace):
    die_if(f"renaming{target.suffix}")
    replace(source, target)


def write(path):
    states = {"step": step, "logger": logger.state_dict(), "normalizer": normalizer.state_dict()}
    files.append(path, json.dumps(states).encode())


files.append, files._read, os.replace = append_in_halves, read_in_halves, replace
rules = {
    "return": rlm.Window(7),
    "steps": rlm.Lifetime(),
    "loss": rlm.Ema(0.5),
    "phase": rlm.Last(),
}
metrics, normalizer = rlm.Metrics(rules, comm=comm), rlm.Normalizer((), comm=comm)
sinks = [rlm.CSV(folder / "log.csv"), rlm.JSONL(folder / "log.jsonl")]
checkpoints = rlm.Checkpoints(folder, write, suffix=".ckpt", comm=comm)

with rlm.Logger(metrics, sinks) as logger:
    if latest := checkpoints.latest():
        saved = json.loads(latest.read_text())
        step = saved["step"]
        logger.load_state_dict(saved["logger"])
        normalizer.load_state_dict(saved["normalizer"])
    else:
        logger.rewind(-1)
    should_log, should_save = rlm.Every(2, start=step), rlm.Every(6, start=step)
    while step < 20:
        step += 1
        values = np.random.default_rng([comm.rank, step]).normal(size=1 + comm.rank)
        normalizer.update(values)
        metrics.add({"return": values, "steps": 1, "loss": normalizer(values)}, step=step)
        if step >= 10:
            metrics.add({"phase": f'late,\n"{step}"'})
        if comm.rank == 1:
            die_if("rank1")
        if should_log(step):
            normalizer.sync()
            logger.log(step)
        if should_save(step):
            checkpoints.save(step)
