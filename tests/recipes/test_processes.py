"""The recipes that need processes of their own."""

import json
import sys
from pathlib import Path

import pytest

from tests.recipes.page import job, logged
from tests.support import need_installed, needs_process_groups, run_together

pytestmark = needs_process_groups


@pytest.mark.distributed
def test_tensor_parallel_replicas_count_once(tmp_path):
    need_installed("torch")
    command = sys.executable, "-m", "tests.jobs.recipe_replicas"
    for code, out, err in run_together([(*command, rank, tmp_path) for rank in range(4)]):
        assert (code, out.split()) == (0, ["400", "800"]), err
    assert [(row["tokens"], row["reward"]) for row in logged(tmp_path)] == [(400, 4), (800, 4)]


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
    assert not {"phase", "unset", "returns"} & history.keys()
