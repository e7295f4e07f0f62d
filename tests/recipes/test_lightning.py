"""The Lightning callback, against numpy and the means of Lightning's own logger."""

import signal
import sys

import numpy as np
import pytest

from tests.recipes.page import logged
from tests.support import ROOT, free_port, need, needs_process_groups, run, run_together

torch = need("torch")
lightning = need("lightning")
training = need("tests.jobs.lightning_fit")

# Its advice on workers and logging intervals does not apply to runs this small.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]

# Rows of (step, loss), for 3 epochs of 4 steps whose loss is the epoch.
EPOCHS = [(4, 0), (8, 1), (12, 2)]
CUT_AT_6 = [(4, 0), (6, 1), (8, 1), (12, 2)]


def rows_with(name, folder, file="run/fit.csv"):
    return [row for row in logged(folder, file) if name in row]


def assert_describes(row, name, x):
    got = [row[f"{name}/x"], row[f"{name}/max_x"], row[f"{name}/loss"]]
    assert got == pytest.approx([x.mean(), x.max(), np.square(x).mean()])


def assert_fitted_resumed_and_tested(folder, steps_per_epoch):
    rows = rows_with("train/loss", folder)
    validations = rows_with("val_0/loss", folder)
    assert [row["iteration"] for row in rows] == [0, 1, 2, 3]
    for epoch, (row, validation) in enumerate(zip(rows, validations, strict=True)):
        assert row["step"] == validation["step"] == steps_per_epoch * (epoch + 1)
        assert row["time/steps_per_second"] * row["time/interval"] == pytest.approx(steps_per_epoch)
        assert row["train/samples"] == 28 * (epoch + 1)
        assert_describes(row, "train", np.arange(28) + 100 * epoch)
        assert_describes(validation, "val_0", np.arange(16) + 100 * epoch)
    (test_row,) = logged(folder, "run/test.csv")
    assert_describes(test_row, "test_0", np.arange(8))

    def own(name, version):
        own_rows = rows_with(name, folder, f"run/own/{version}/metrics.csv")
        return pytest.approx([row[name] for row in own_rows])

    assert [row["train/loss"] for row in rows[1:]] == own("train", "4_epochs")
    assert [row["val_0/loss"] for row in validations[1:]] == own("val", "4_epochs")
    assert [test_row["test_0/loss"]] == own("test", "test")


def assert_losses(folder, wanted, devices=1):
    """Each batch of each device is in one row, and in the total."""
    rows = rows_with("train/loss", folder, "fit.csv")
    assert [(row["step"], row["train/loss"]) for row in rows] == wanted
    assert [row["train/samples"] for row in rows] == [devices * step for step, _ in wanted]
    assert {row["train/rank"] for row in rows} == {(devices - 1) / 2}
    assert [row["iteration"] for row in rows] == list(range(len(rows)))


def test_on_one_device(tmp_path):
    training.fit_resume_and_test(1, lambda: "auto")
    assert_fitted_resumed_and_tested(tmp_path, steps_per_epoch=3)


@pytest.mark.parametrize(("step", "wanted"), [(4, EPOCHS), (6, CUT_AT_6)])
@pytest.mark.parametrize("gap", [[], [None]], ids=["whole", "None batch"])
def test_a_resume_from_the_last_step_of_an_epoch_or_from_its_middle(step, wanted, gap, tmp_path):
    batch = torch.zeros(3)
    batches = torch.utils.data.DataLoader([*gap, batch, batch, batch, batch], None)
    training.resume_from_step(step, 1, lambda: "auto", batches)
    assert_losses(tmp_path / f"from_{step}", wanted)


@pytest.fixture
def given_a_port(monkeypatch):
    """Lightning then does not open one to find a free one."""
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))


@pytest.mark.distributed
@needs_process_groups
@pytest.mark.usefixtures("given_a_port")
def test_on_two_processes(tmp_path):
    command = sys.executable, "-m", "tests.jobs.lightning_fit", tmp_path
    for code, _, err in run_together([(*command, rank) for rank in range(2)]):
        assert code == 0, err
    assert_fitted_resumed_and_tested(tmp_path, steps_per_epoch=2)
    assert_losses(tmp_path / "from_4", EPOCHS, devices=2)
    assert_losses(tmp_path / "from_6", CUT_AT_6, devices=2)
    assert_losses(tmp_path / "stopped", EPOCHS, devices=2)
    assert (tmp_path / "stopped/step=6.ckpt").exists()


@pytest.mark.distributed
@needs_process_groups
@pytest.mark.timeout(360)
@pytest.mark.usefixtures("given_a_port")
def test_on_two_spawned_processes(tmp_path):
    command = sys.executable, "-m", "tests.jobs.lightning_fit", tmp_path
    run(*command, env={"PYTHONPATH": str(ROOT)}, timeout=300)
    assert_fitted_resumed_and_tested(tmp_path, steps_per_epoch=2)


@pytest.fixture
def ctrl_c_restored():
    """Lightning ignores Ctrl-C after the first."""
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.usefixtures("ctrl_c_restored")
@pytest.mark.parametrize(
    ("hook", "step", "checkpoint"),
    [
        ("on_train_batch_start", 6, "step=4"),
        ("on_train_batch_start", 6, "step=6"),
        ("validation_step", 8, "step=8"),
    ],
)
def test_a_resume_after_ctrl_c(hook, step, checkpoint, tmp_path):
    def interrupt(*arguments):
        if model.global_step == step:
            raise KeyboardInterrupt
        return getattr(type(model), hook)(model, *arguments)

    def fit(model, checkpoint):
        trainer = training.new_trainer(3, saving={"filename": "{step}", "save_on_exception": True})
        trainer.fit(model, training.loader(12), training.loader(3), ckpt_path=checkpoint)

    model = training.LossIsEpoch()
    setattr(model, hook, interrupt)
    with pytest.raises(SystemExit):
        fit(model, None)
    fit(training.LossIsEpoch(), f"run/{checkpoint}.ckpt")
    assert_losses(tmp_path / "run", EPOCHS)
    assert [row["step"] for row in rows_with("val_0/loss", tmp_path)] == [4, 8, 12]


def test_validation_within_an_epoch_and_a_resume_from_it(tmp_path):
    def fit(checkpoint):
        trainer = training.new_trainer(1, val_check_interval=4)
        trainer.fit(
            training.Model(), training.loader(28), training.loader(16), ckpt_path=checkpoint
        )
        return logged(tmp_path, "run/fit.csv")

    rows = fit(None)
    assert [row["step"] for row in rows] == [4, 4, 8, 8, 10]
    for row, x in zip(rows[::2], np.split(np.arange(28), [12, 24])):
        assert_describes(row, "train", x)
    resumed = fit("run/epoch=0.ckpt")
    assert resumed[:2] == rows[:2]
    assert [row["step"] for row in resumed] == [4, 4, 8, 8, 10]


@pytest.mark.parametrize("from_a_file", [False, True])
def test_a_finished_run_is_tested_and_then_extended(from_a_file, tmp_path):
    model = training.LossIsEpoch()
    trainer = training.new_trainer(2)
    trainer.fit(model, training.loader(12))
    trainer.test(model, training.loader(3), verbose=False)
    trainer.save_checkpoint("final.ckpt")
    if from_a_file:
        training.new_trainer(3).fit(model, training.loader(12), ckpt_path="final.ckpt")
    else:
        trainer.fit_loop.max_epochs = 3
        trainer.fit(model, training.loader(12))
    assert_losses(tmp_path / "run", EPOCHS)


def test_a_second_run_in_one_folder_sets_the_first_aside(tmp_path):
    for epochs in (3, 2):
        training.new_trainer(epochs).fit(training.LossIsEpoch(), training.loader(12))
    assert_losses(tmp_path / "run", EPOCHS[:2])


def test_a_checkpoint_that_was_saved_without_the_callback(tmp_path):
    training.new_trainer(3).fit(training.LossIsEpoch(), training.loader(12))
    checkpoint = torch.load("run/epoch=0.ckpt")
    del checkpoint["log"]
    torch.save(checkpoint, "bare.ckpt")
    training.new_trainer(3).fit(training.LossIsEpoch(), training.loader(12), ckpt_path="bare.ckpt")
    rows = logged(tmp_path, "run/fit.csv")
    assert [(row["step"], row["train/loss"]) for row in rows] == EPOCHS
    assert rows[1]["time/steps_per_second"] * rows[1]["time/interval"] == pytest.approx(4)


def test_steps_that_return_a_tensor_or_nothing_and_batches_that_are_lists(tmp_path):
    class Bare(training.Model):
        def training_step(self, batch, index):
            return None if index == 0 else batch[0].mean() + 0 * self.weight

        def validation_step(self, batch, index):
            return None

    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.arange(8.0)), 3)
    training.new_trainer(1).fit(Bare(), data, data)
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


@needs_process_groups
def test_the_script_fits_its_line_and_resumes(tmp_path):
    script = ROOT / "docs/examples" / "lightning_callback.py"
    for epochs in (2, 5):
        run(sys.executable, script, "--epochs", epochs, "--folder", tmp_path)
    rows = rows_with("iteration", tmp_path, "fit.csv")
    assert [row["step"] for row in rows] == [7, 14, 21, 28, 35]
    assert rows[0]["time/steps_per_second"] > 0
    assert rows[-1]["train/max_error"] < rows[0]["train/max_error"] / 4
    assert not list(tmp_path.glob("*.dropped"))
