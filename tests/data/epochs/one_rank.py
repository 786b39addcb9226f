"""One of two processes of test_loaders.py. It writes the ids that it got in each epoch."""

import functools
import json
import os
import sys
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.data.epochs.support import ids
from tests.platforms import HAS_FORK
from torchferry.data import Batches


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.epochs = torch.nn.Parameter(torch.ones(())), [[], []]

    def training_step(self, batch):
        self.epochs[self.current_epoch] += ids([batch])
        return (self.weight * batch["id"]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def main(folder):
    rank = int(os.environ["RANK"])
    torch.manual_seed(rank)  # so the ranks draw different seeds
    make = functools.partial(Batches, folder, shuffle=True, window=30, pad=0)
    early = make(8, shard=True)
    dist.init_process_group("gloo", (folder.parent / "store").as_uri(), world_size=2, rank=rank)
    loaders = {
        "made early": early,
        "budget": make(budget={"tokens": 40}, shard=True),
        "workers": DataLoader(make(8, shard=True), None, num_workers=2 if HAS_FORK else 1),
    }
    report = {name: [ids(loader), ids(loader)] for name, loader in loaders.items()}

    model = Model()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
    trainer.fit(model, make(8, shard=True))
    report["lightning"] = model.epochs

    config = accelerate.DataLoaderConfiguration(dispatch_batches=False)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    # An even number of batches, since Accelerate would repeat one to make it so.
    loader = accelerator.prepare(DataLoader(make(9, shard=False), 1, collate_fn=lambda b: b[0]))
    report["accelerate"] = [ids(loader), ids(loader)]
    try:
        make(8)
    except ValueError as error:
        report["refusal"] = str(error)
    (folder.parent / f"{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
