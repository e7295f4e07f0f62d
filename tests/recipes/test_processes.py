"""The recipes that need processes of their own."""

import json
import sys
from pathlib import Path

import pytest

import rlmetrics as rlm
from tests.recipes.page import job, logged
from tests.support import need_installed, needs_process_groups, run_together

pytestmark = needs_process_groups


@pytest.mark.distributed
def test_tensor_parallel_replicas_count_once(tmp_path):
    need_installed("torch")
    command = sys.executable, "-m", "tests.jobs.recipe_replicas"
    rlm.CSV("run/progress.csv")({"tokens": 1}, 1000)  # Of an earlier run.
    for code, out, err in run_together([(*command, rank, tmp_path) for rank in range(4)]):
        assert (code, out.split()) == (0, ["400", "800"]), err
    assert [(row["tokens"], row["reward"]) for row in logged(tmp_path)] == [(400, 4), (800, 4)]


@pytest.mark.distributed
def test_a_sharded_checkpoint_of_two_ranks_resumes_on_one(tmp_path):
    need_installed("torch")
    command = sys.executable, "-m", "tests.jobs.recipe_dcp", tmp_path
    for size in (2, 1):
        for code, _, err in run_together([(*command, rank, size) for rank in range(size)]):
            assert code == 0, err
    rows = [(row["step"], row.get("tokens", row.get("eval"))) for row in logged(tmp_path)]
    assert rows == [(1, 200), (1, 1), (2, 320), (2, 1), (2, -1), (3, 330)]


def stored_by(tracker):
    need_installed(tracker)
    # Also set here, so that no edit of a recipe can make a test reach out.
    local = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    job("tracker", tracker, **local, MLFLOW_DISABLE_TELEMETRY="true")
    return json.loads(Path("stored.json").read_text())


@pytest.mark.slow
def test_wandb_keeps_late_rows_and_those_after_a_resume():
    records = stored_by("wandb")
    assert {"pattern": "*", "axis": "global_step"} in records
    rows = [record for record in records if "global_step" in record]
    got = [(row["global_step"], row.get("loss", row.get("eval"))) for row in rows]
    assert got == [(10, 10), (20, 20), (30, 30), (15, 1.5), (20, -20)]
    assert (rows[0]["won %"], rows[0]["phase"]) == (1, "train")


@pytest.mark.slow
def test_mlflow_keeps_late_rows_and_those_after_a_resume():
    history = stored_by("mlflow")
    assert history["loss"] == [[10, 10], [20, -20], [20, 20], [30, 30]]
    assert history["eval"] == [[15, 1.5]]
    assert history["won _"] == [[10, 1], [20, 1], [30, 1]]
    assert history["reward/_/data"] == [[15, 2]]
    assert history["_/_./a/_"] == [[15, 3]]
    assert not {"phase", "unset", "returns"} & history.keys()
