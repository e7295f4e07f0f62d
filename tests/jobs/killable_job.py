"""A deterministic MPI run that resumes: python -m tests.jobs.killable_job FOLDER [KILL AT]."""

import builtins
import io
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import rlmetrics as rlm
from tests.support.interrupts import handler_at

folder, comm = Path(sys.argv[1]), MPI.COMM_WORLD
kill, kill_step = (sys.argv[2], int(sys.argv[3])) if len(sys.argv) > 2 else (None, None)
step = 0


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_if(point):
    if (kill, kill_step) == (point, step):
        die()


class FileInHalves(io.FileIO):
    def write(self, data):
        half = super().write(data[: len(data) // 2])
        die_if(f"mid{Path(self.name).suffix}")
        return half + super().write(data[half:])


def open_in_halves(path, mode="r", *arguments, real_open=open, **options):
    if mode in ("ab", "wb"):
        return FileInHalves(path, mode)
    return real_open(path, mode, *arguments, **options)


def replace(source, target, replace=os.replace):
    die_if(f"renaming{target.suffix}")
    replace(source, target)


def write(path):
    states = {"step": step, "logger": logger.state_dict(), "normalizer": normalizer.state_dict()}
    with open(path, "wb") as file:
        file.write(json.dumps(states).encode())


builtins.open = open_in_halves
os.replace = replace
rules = {
    "return": rlm.Window(7),
    "steps": rlm.Lifetime(),
    "loss": rlm.Ema(0.5),
    "phase": rlm.Last(),
}
metrics, normalizer = rlm.Metrics(rules, comm=comm), rlm.Normalizer((), comm=comm)
sinks = [rlm.CSV(folder / "log.csv"), rlm.JSONL(folder / "log.jsonl")]
checkpoints = rlm.Checkpoints(folder, write, suffix=".ckpt", comm=comm)

logger = rlm.Logger(metrics, sinks)


def train():
    global step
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
    logger.close()


if kill == f"random{comm.rank}":
    handler_at(kill_step, die, train)
else:
    train()
