"""The loop that opens docs/training.md is stopped, and run again in the same folder."""

import itertools
import json
from unittest import mock

import numpy as np
import pytest

import rlmetrics as rlm
from tests.docs.test_docs import blocks
from tests.support import ROOT, need_installed
from tests.support.logs import column, read_csv


def run_the_loop():
    _, code = blocks(ROOT / "docs/training.md")[0]
    exec(compile(code, "<training.md>", "exec"), {})


def stop_the_loop(cls, method, calls):
    """Run it, with Ctrl-C in place of the method once that has been called so often."""
    real = getattr(cls, method)
    count = itertools.count()

    def stopping(*arguments):
        if next(count) == calls:
            raise KeyboardInterrupt
        return real(*arguments)

    with mock.patch.object(cls, method, stopping), pytest.raises(KeyboardInterrupt):
        run_the_loop()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "method", "calls", "kept", "abandoned"),
    [
        (rlm.Checkpoints, "save", 0, 0, 2),
        (rlm.Checkpoints, "save", 2, 4, 2),
        (rlm.Logger, "write", 1, 2, 1),
        (rlm.Normalizer, "update", 600, 4, 0),
    ],
    ids=["before any checkpoint", "before a later one", "in an evaluation", "between two logs"],
)
def test_a_stopped_run_goes_on(cls, method, calls, kept, abandoned, tmp_path, monkeypatch):
    need_installed("gymnasium")
    monkeypatch.chdir(tmp_path)
    log = tmp_path / "run/progress.csv"
    stop_the_loop(cls, method, calls)
    before = read_csv(log)
    assert len(before) == kept + abandoned
    run_the_loop()

    rows = read_csv(log)
    assert rows[:kept] == before[:kept]
    dropped = [row for path in log.parent.glob("*.dropped*") for row in read_csv(path)]
    assert dropped == before[kept:]

    training = rows[::2]
    evaluations = rows[1::2]
    steps = [1000, 2000, 3000, 4000]
    assert column(training, "step").tolist() == column(evaluations, "step").tolist() == steps
    assert column(training, "iteration").tolist() == [0, 1, 2, 3]
    seconds = column(training, "time/interval")
    np.testing.assert_allclose(column(training, "time/steps_per_second"), 1000 / seconds)
    np.testing.assert_allclose(column(training, "time/elapsed"), seconds.cumsum())
    assert (column(training, "episode/return") > 5).all()
    assert (column(evaluations, "eval/episode/return") > 5).all()

    # The filter has seen each step's observation once, and none of an evaluation.
    saved = json.loads(max(log.parent.glob("*.json")).read_text())
    normalizer = rlm.Normalizer(4)
    normalizer.load_state_dict(saved["filter"])
    assert (saved["step"], normalizer.moments.count.tolist()) == (4000, [4000] * 4)
