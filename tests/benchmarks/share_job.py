"""Run ppo.py with a stopwatch around each call that it makes into rlmetrics."""

import argparse
import contextlib
import functools
import io
import tempfile
import time
from pathlib import Path

import torch

import rlmetrics as rlm
from docs.examples import ppo

spent = 0.0


def watch(owner, name):
    function = getattr(owner, name)

    @functools.wraps(function)
    def watched(*args, **kwargs):
        global spent
        start = time.perf_counter()
        result = function(*args, **kwargs)
        spent += time.perf_counter() - start
        return result

    setattr(owner, name, watched)


if __name__ == "__main__":
    watch(rlm, "standardize")
    watch(rlm.Metrics, "add")
    watch(rlm.Episodes, "step")
    watch(rlm.Logger, "log")
    watch(rlm.Every, "__call__")
    watch(rlm.Checkpoints, "save")
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # The first optimizer spends seconds on imports.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        ppo.train(
            argparse.Namespace(steps=40_960, save_every=10_000, keep="last", folder=Path(folder))
        )
        total = time.perf_counter() - start
    print(f"ppo.py spends {spent / total:.1%} of its {total:.1f} s of training in rlmetrics.")
