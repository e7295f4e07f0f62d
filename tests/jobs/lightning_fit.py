"""Runs with the Lightning callback, on two processes.

`lightning_fit.py FOLDER` spawns them for each call, as "ddp_spawn" does. With a RANK after that, it
is one of two that a launcher has started, as under "ddp".
"""

import os
import sys
import tempfile

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

import rlmetrics as rlm
from docs.examples.lightning_callback import Log

RULES = {"samples": rlm.Lifetime()}


class MeetInFile(DDPStrategy):
    """DDP whose two processes meet in a file, since torch's store listens on every interface."""

    def __init__(self, folder, start_method):
        super().__init__(start_method=start_method)
        self.meeting = f"file://{folder}/meeting"

    def setup_distributed(self):
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group(
                "gloo", self.meeting, rank=self.local_rank, world_size=2
            )
        super().setup_distributed()


class Model(lightning.LightningModule):
    """Each step shifts its samples by 100 for each epoch, and also logs by Lightning's means."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("shift", torch.zeros(()))

    def on_train_epoch_start(self):
        self.shift.fill_(100 * self.current_epoch)

    def step(self, name, batch):
        x = batch["x"] + self.shift
        loss = x.square().mean() + 0 * self.weight
        self.log(name, loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(x))
        return {"loss": loss, "x": x, "max_x": x, "samples": len(x)}

    def training_step(self, batch, index):
        return self.step("train", batch)

    def validation_step(self, batch, index):
        return self.step("val", batch)

    def test_step(self, batch, index):
        return self.step("test", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class LossIsEpoch(Model):
    """It ignores its batches, since a loader starts over after a resume within an epoch."""

    def training_step(self, batch, index):
        loss = self.current_epoch + 0 * self.weight
        return {"loss": loss, "rank": self.global_rank, "samples": 1}


def loader(samples):
    """The numbers below `samples`, in batches that are dicts, the last of them smaller."""
    return DataLoader([{"x": float(x)} for x in range(samples)], batch_size=3)


def new_trainer(epochs, folder="run", *, saving=None, **options):
    saving = saving or {"filename": "{epoch}"}
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[Log(folder, RULES), ModelCheckpoint(folder, save_top_k=-1, **saving)],
        logger=CSVLogger(folder, "own", version=f"{epochs}_epochs"),
        plugins=[LightningEnvironment()],  # Or Lightning would start MPI, to look for a cluster.
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit_resume_and_test(devices, new_strategy):
    """Fit 2 epochs, go back to the first and fit up to 4, and test the best, which is the first."""
    saving = {"filename": "{epoch}", "monitor": "val"}
    options = {"devices": devices, "accumulate_grad_batches": 4, "saving": saving}
    trainer = new_trainer(2, strategy=new_strategy(), **options)
    trainer.fit(Model(), loader(28), loader(16))

    model = Model()
    trainer = new_trainer(4, strategy=new_strategy(), **options)
    trainer.fit(model, loader(28), loader(16), ckpt_path="run/epoch=0.ckpt")
    trainer.logger = CSVLogger("run", "own", version="test")  # A spawned one starts its file anew.
    trainer.test(model, loader(8), ckpt_path="best", verbose=False)
    return trainer


def resume_from_step(step, devices, new_strategy, batches=None):
    """Fit 3 epochs of 4 steps with a checkpoint every `step`, and again from the first of those."""
    folder = f"from_{step}"
    options = {"devices": devices, "saving": {"filename": "{step}", "every_n_train_steps": step}}
    for checkpoint in (None, f"{folder}/step={step}.ckpt"):
        trainer = new_trainer(3, folder, strategy=new_strategy(), **options)
        trainer.fit(LossIsEpoch(), batches or loader(12 * devices), ckpt_path=checkpoint)


class Interrupted(LossIsEpoch):
    def on_train_batch_start(self, batch, index):
        if self.global_step == 6:
            raise KeyboardInterrupt


def resume_after_ctrl_c(new_strategy):
    """Stop both devices at step 6, and go on from the first epoch's checkpoint."""
    options = {"devices": 2, "saving": {"filename": "{step}", "save_on_exception": True}}
    trainer = new_trainer(3, "stopped", strategy=new_strategy(), **options)
    with pytest.raises(SystemExit):
        trainer.fit(Interrupted(), loader(24))
    trainer = new_trainer(3, "stopped", strategy=new_strategy(), **options)
    trainer.fit(LossIsEpoch(), loader(24), ckpt_path="stopped/step=4.ckpt")


def spawned():
    return MeetInFile(tempfile.mkdtemp(dir=os.getcwd()), "spawn")


def launched():
    return MeetInFile(os.getcwd(), "popen")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    if len(sys.argv) == 2:
        trainer = fit_resume_and_test(2, spawned)
        trainer.save_checkpoint("parent.ckpt")  # From a process that ran none of the hooks.
    else:
        os.environ["LOCAL_RANK"] = sys.argv[2]
        fit_resume_and_test(2, launched)
        for step in (4, 6):
            resume_from_step(step, 2, launched)
        resume_after_ctrl_c(launched)
        torch.distributed.barrier()
