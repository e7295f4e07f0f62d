"""The Lightning recipe, against numpy and the means of Lightning's own logger."""

import sys

import numpy as np
import pytest

from tests.recipes.page import job, logged
from tests.support import free_port, need, needs_process_groups, run_together

need("lightning")
training = need("tests.jobs.recipe_lightning")

# Its advice on workers and logging intervals does not apply to runs this small.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


def assert_describes(row, name, x):
    got = [row[f"{name}/x"], row[f"{name}/max_x"], row[f"{name}/loss"]]
    assert got == pytest.approx([x.mean(), x.max(), np.square(x).mean()])


def assert_fitted_resumed_and_tested(folder, steps_per_epoch):
    rows = logged(folder, "run/fit.csv")
    assert [row["iteration"] for row in rows] == [0, 1, 2, 3]
    for epoch, row in enumerate(rows):
        assert row["step"] == steps_per_epoch * (epoch + 1)
        assert row["time/steps_per_second"] * row["time/interval"] == pytest.approx(steps_per_epoch)
        assert_describes(row, "train", np.arange(28) + 100 * epoch)
        assert_describes(row, "val_0", np.arange(16) + 100 * epoch)
    (test_row,) = logged(folder, "run/test.csv")
    assert_describes(test_row, "test_0", np.arange(8))
    assert "train/loss" not in test_row
    assert test_row["iteration"] == 0
    return rows, test_row


def assert_equals_lightnings_own(folder, rows, test_row):
    own_rows = logged(folder, "own/4_epochs/metrics.csv") + logged(folder, "own/test/metrics.csv")

    def own(name):
        return pytest.approx([row[name] for row in own_rows if name in row])

    assert [row["train/loss"] for row in rows[1:]] == own("train")
    assert [row["val_0/loss"] for row in rows[1:]] == own("val")
    assert [test_row["test_0/loss"]] == own("test")


def test_on_one_device(tmp_path):
    training.fit_resume_and_test(1, lambda: "auto")
    rows, test_row = assert_fitted_resumed_and_tested(tmp_path, steps_per_epoch=3)
    assert_equals_lightnings_own(tmp_path, rows, test_row)


@pytest.fixture
def given_a_port(monkeypatch):
    """Lightning then does not open one to find a free one."""
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))


@pytest.mark.distributed
@needs_process_groups
@pytest.mark.usefixtures("given_a_port")
def test_on_two_processes(tmp_path):
    command = sys.executable, "-m", "tests.jobs.recipe_lightning", tmp_path
    for code, _, err in run_together([(*command, rank) for rank in range(2)]):
        assert code == 0, err
    rows, test_row = assert_fitted_resumed_and_tested(tmp_path, steps_per_epoch=2)
    assert_equals_lightnings_own(tmp_path, rows, test_row)


@pytest.mark.distributed
@needs_process_groups
@pytest.mark.timeout(360)
@pytest.mark.usefixtures("given_a_port")
def test_on_two_spawned_processes(tmp_path):
    job("lightning")
    rows, test_row = assert_fitted_resumed_and_tested(tmp_path, steps_per_epoch=2)
    assert_equals_lightnings_own(tmp_path, rows, test_row)


def test_validation_within_an_epoch_and_a_resume_from_it(tmp_path):
    def fit(checkpoint):
        trainer = training.new_trainer(1, val_check_interval=4)
        trainer.fit(
            training.Model(), training.loader(28), training.loader(16), ckpt_path=checkpoint
        )
        return logged(tmp_path, "run/fit.csv")

    rows = fit(None)
    assert [(row["step"], "val_0/x" in row) for row in rows] == [(4, True), (8, True), (10, False)]
    for row, x in zip(rows, np.split(np.arange(28), [12, 24])):
        assert_describes(row, "train", x)
    resumed = fit("run/epoch=0.ckpt")
    assert resumed[0] == rows[0]
    assert [row["step"] for row in resumed] == [4, 8, 10]


def test_steps_that_return_a_tensor_or_nothing_and_batches_that_are_lists(tmp_path):
    class Bare(training.Model):
        def training_step(self, batch, index):
            return None if index == 0 else batch[0].mean() + 0 * self.weight

    torch = need("torch")
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.arange(8.0)), 3)
    training.new_trainer(1, limit_val_batches=0).fit(Bare(), data)
    assert [row["train/loss"] for row in logged(tmp_path, "run/fit.csv")] == [5]


def test_each_loader_of_validate_has_its_own_columns(tmp_path):
    class TwoLoaders(training.Model):
        def validation_step(self, batch, index, dataloader_idx):
            return self.step("val", batch)

    trainer = training.new_trainer(1)
    trainer.validate(TwoLoaders(), [training.loader(4), training.loader(7)], verbose=False)
    (row,) = logged(tmp_path, "run/validate.csv")
    assert_describes(row, "val_0", np.arange(4))
    assert_describes(row, "val_1", np.arange(7))
