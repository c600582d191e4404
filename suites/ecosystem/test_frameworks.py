"""Frameworks that keep their rank in a global. Each imports inside the rank, as lazy code does."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

pytestmark = [
    pytest.mark.ranks(2, backend=["gloo", "threads"]),
    pytest.mark.filterwarnings("ignore"),
]
ROWS = list(range(8))


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, x):
        self.seen += x.flatten().int().tolist()
        return {"loss": super().forward(x.reshape(-1, 1).float()).sum()}


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_trained_as_one(model):
    first, second = gathered((model.seen, model.weight.item()))
    assert sorted(first[0] + second[0]) == ROWS
    assert first[1] == second[1]


def test_accelerate(rank):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    wrapped, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(ROWS, 2))
    everyones = []
    for batch in loader:
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(batch)["loss"])
            optimizer.step()
        everyones += accelerator.gather_for_metrics(batch).tolist()
    assert (accelerator.process_index, everyones) == (rank, ROWS)
    assert_trained_as_one(model)


def test_transformers_trainer(shared_tmp_path):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        str(shared_tmp_path),
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    model = Model()
    Trainer(model, arguments, train_dataset=[{"x": torch.tensor([row])} for row in ROWS]).train()
    assert_trained_as_one(model)


def test_lightning_fabric(rank, monkeypatch):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import TorchElasticEnvironment
    from lightning.fabric.utilities.rank_zero import rank_zero_only

    monkeypatch.setenv("GROUP_RANK", "0")
    fabric = Fabric(
        accelerator="cpu", strategy="ddp", devices=2, plugins=[TorchElasticEnvironment()]
    )
    fabric.launch()
    model = Model()
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for batch in fabric.setup_dataloaders(DataLoader(ROWS, 2)):
        fabric.backward(wrapped(batch)["loss"])
        optimizer.step()
    assert_trained_as_one(model)
    assert gathered(rank_zero_only(lambda: "ran")()) == ["ran", None]


def test_torchmetrics(rank):
    from torchmetrics import MeanMetric

    metric = MeanMetric()
    metric.update(torch.tensor(ROWS[rank::2], dtype=torch.float32))
    assert metric.compute().item() == 3.5
