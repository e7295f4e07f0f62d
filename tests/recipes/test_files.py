"""The recipes for what goes in a run's files."""

import json
from pathlib import Path

import numpy as np
import pytest

import rlmetrics as rlm
from rlmetrics.testing import run_ranks
from tests.recipes.page import logged, recipe
from tests.support import need


def test_hyperparameters_keep_their_types():
    config = {"seed": 3, "layers": [64, 32], "optimizer": {"name": "adam", "rate": 3e-4}}
    recipe("Hyperparameters", config={**config, "data": Path("prompts")})
    assert json.loads(Path("run/config.json").read_text()) == {**config, "data": "prompts"}


@pytest.mark.filterwarnings("error")
def test_a_vector_becomes_columns_without_a_warning(tmp_path):
    torques = np.random.default_rng(0).normal(size=(5, 2))

    def rank(comm):
        given = {"torques": np.split(torques, [1])[comm.rank], "joints": ["hip", "knee"]}
        with recipe("A vector as columns", comm=comm, **given)["logger"] as logger:
            logger.log(1)
            logger.log(2)

    run_ranks(rank, 2)
    row, empty_row = logged(tmp_path)
    assert [row["torque/hip"], row["torque/knee"]] == pytest.approx(torques.mean(0))
    assert row["torque"] == pytest.approx(torques.mean())
    assert "torque" not in empty_row


def test_an_evaluation_joins_the_row_of_its_step():
    need("pandas")
    metrics = rlm.Metrics()
    with rlm.Logger(metrics, [rlm.CSV("run/progress.csv")]) as logger:
        for step in (10, 20):
            metrics.add({"loss": 1 / step})
            logger.log(step)
        logger.write({"eval": 7, "phase": "late"}, 10)
    table = recipe("Merging the rows of one step")["table"]
    assert table["loss"].to_dict() == {10: 0.1, 20: 0.05}
    assert table.loc[10, ["eval", "phase"]].tolist() == [7, "late"]
    assert table["eval"].count() == 1
