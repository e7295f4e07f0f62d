"""Train with the Lightning recipe on two processes, resume from an earlier epoch, and go on."""

import tempfile

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

from tests.recipes.page import recipe

Log = recipe("Lightning")["Log"]


class Spawn(DDPStrategy):
    """`"ddp_spawn"`, but meeting in a file, since torch's store listens on every interface."""

    def __init__(self, folder):
        super().__init__(start_method="spawn")
        self.meeting = f"file://{folder}/meeting"

    def setup_distributed(self):
        torch.distributed.init_process_group(
            "gloo", self.meeting, rank=self.local_rank, world_size=2
        )
        super().setup_distributed()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, index):
        x = batch[0] + 100 * self.current_epoch
        self.log("own", x.mean(), on_step=False, on_epoch=True, sync_dist=True, batch_size=len(x))
        return {"loss": x.square().mean() + 0 * self.weight, "x": x, "max_x": x}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(epochs, checkpoint):
    data = torch.utils.data.TensorDataset(torch.arange(14.0, dtype=torch.float64))
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=Spawn(folder),
            max_epochs=epochs,
            callbacks=[Log(), ModelCheckpoint("run", "{epoch}", save_top_k=-1)],
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(data, 3), ckpt_path=checkpoint)
    return float(trainer.callback_metrics["own"])


if __name__ == "__main__":
    fit(2, None)
    print(fit(3, "run/epoch=0.ckpt"))
