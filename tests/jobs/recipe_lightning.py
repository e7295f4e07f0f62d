"""Fit, resume and test with the Lightning recipe, on two processes.

With no arguments it spawns them for each call, as "ddp_spawn" does. With FOLDER and RANK it is one
of two that a launcher has started, as under "ddp".
"""

import os
import sys
import tempfile

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from tests.recipes.page import recipe

Log = recipe("Lightning")["Log"]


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
        return {"loss": loss, "x": x, "max_x": x}

    def training_step(self, batch, index):
        return self.step("train", batch)

    def validation_step(self, batch, index):
        return self.step("val", batch)

    def test_step(self, batch, index):
        return self.step("test", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def loader(samples):
    """The numbers below `samples`, in batches that are dicts, the last of them smaller."""
    return DataLoader([{"x": float(x)} for x in range(samples)], batch_size=3)


def new_trainer(epochs, **options):
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[Log(), ModelCheckpoint("run", "{epoch}", monitor="val", save_top_k=-1)],
        logger=CSVLogger(".", "own", version=f"{epochs}_epochs"),
        plugins=[LightningEnvironment()],  # Or Lightning would start MPI, to look for a cluster.
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit_resume_and_test(devices, new_strategy):
    """Fit 2 epochs, go back to the first and fit up to 4, and test the best, which is the first."""
    options = {"devices": devices, "accumulate_grad_batches": 4}
    trainer = new_trainer(2, strategy=new_strategy(), **options)
    trainer.fit(Model(), loader(28), loader(16))

    model = Model()
    trainer = new_trainer(4, strategy=new_strategy(), **options)
    trainer.fit(model, loader(28), loader(16), ckpt_path="run/epoch=0.ckpt")
    trainer.logger = CSVLogger(".", "own", version="test")  # A spawned one starts its file anew.
    trainer.test(model, loader(8), ckpt_path="best", verbose=False)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        fit_resume_and_test(2, lambda: MeetInFile(tempfile.mkdtemp(dir=os.getcwd()), "spawn"))
    else:
        os.chdir(sys.argv[1])
        os.environ["LOCAL_RANK"] = sys.argv[2]
        fit_resume_and_test(2, lambda: MeetInFile(os.getcwd(), "popen"))
        torch.distributed.barrier()
