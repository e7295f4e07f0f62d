"""A Lightning callback that pools what each step returns, on one device or several with DDP.

Pass `callbacks=[Log(folder)]` to a `Trainer`. The script fits a line, and resumes if run again.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.data import extract_batch_size
from torch.utils.data import DataLoader, TensorDataset

import rlmetrics as rlm


class Log(lightning.Callback):
    """Writes fit.csv, validate.csv and test.csv, with columns such as train/loss and val_0/loss.

    The training batches so far become a row before each validation and each checkpoint, and at the
    end of each epoch. `rules` are for those rows. An evaluation has a row of its own.

    A batch weighs as much as its first tensor is long. As in Lightning's own means, the samples
    that `DistributedSampler` repeats count again. A checkpoint that is saved on an exception lacks
    the batches that ranks other than 0 have had since the last row.
    """

    def __init__(self, folder, rules=None):
        self.folder = Path(folder)
        self.rules = rules
        self.logger = None
        self.has_batches = False

    def setup(self, trainer, module, stage):
        self.comm = rlm.TorchComm() if trainer.world_size > 1 else rlm.LocalComm()
        self.sink = rlm.CSV(self.folder / f"{stage.value}.csv")
        self.evaluation = rlm.Metrics(comm=self.comm)
        self.has_batches = False
        # A second `fit` of one trainer goes on from the first.
        self.state = self.logger.state_dict() if self.logger and trainer.global_step else None

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.state = checkpoint.get("log")

    def on_train_start(self, trainer, module):
        self.metrics = rlm.Metrics(self.rules, comm=self.comm)
        self.logger = rlm.Logger(self.metrics, [self.sink], start=trainer.global_step)
        if self.state:
            self.logger.load_state_dict(self.state)
        else:
            self.logger.rewind(trainer.global_step or -1)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if batch is None:
            return
        if "loss" in outputs:  # Lightning has divided it.
            outputs = {**outputs, "loss": outputs["loss"] * trainer.accumulate_grad_batches}
        add(self.metrics, "train", outputs, batch)
        self.has_batches = True

    def log_batches(self, trainer, module):
        if self.has_batches:
            self.has_batches = False
            self.logger.log(trainer.global_step)

    on_validation_start = on_train_epoch_end = log_batches

    def on_save_checkpoint(self, trainer, module, checkpoint):
        if not trainer.interrupted:  # Or the other ranks might never join in.
            self.log_batches(trainer, module)  # Right after `log`, rank 0's state serves all.
        checkpoint["log"] = self.logger.state_dict() if self.logger else None

    def on_train_end(self, trainer, module):
        self.logger.close()

    def on_validation_batch_end(self, trainer, module, outputs, batch, index, dataloader_idx=0):
        add(self.evaluation, f"val_{dataloader_idx}", outputs, batch)

    def on_test_batch_end(self, trainer, module, outputs, batch, index, dataloader_idx=0):
        add(self.evaluation, f"test_{dataloader_idx}", outputs, batch)

    def write_evaluation(self, trainer, module):
        results = self.evaluation.reduce()
        if results and trainer.is_global_zero and not trainer.sanity_checking:
            write = self.logger.write if trainer.state.fn == "fit" else self.sink
            write(results, trainer.global_step)

    on_validation_end = on_test_end = write_evaluation


def add(metrics, name, outputs, batch):
    if outputs is not None:
        metrics.add({name: outputs}, weight=extract_batch_size(batch))


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        x, y = batch
        error = self.layer(x) - y
        return {"loss": error.square().mean(), "max_error": error.detach().abs()}

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--folder", type=Path, default="runs/lightning")
    args = parser.parse_args()
    x = torch.linspace(-1, 1, 100)[:, None]
    batches = DataLoader(TensorDataset(x, 3 * x + 1), batch_size=16)

    callbacks = [Log(args.folder), ModelCheckpoint(args.folder, save_last=True)]
    trainer = lightning.Trainer(max_epochs=args.epochs, callbacks=callbacks, logger=False)
    trainer.fit(Line(), batches, batches, ckpt_path="last")


if __name__ == "__main__":
    main()
