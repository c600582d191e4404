"""A small training job, and the unsharded run of it that the parallel ones must equal."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

STEPS = 3


def make_model(device, hidden=7):
    """The same on every rank. Its odd sizes split unevenly, and leave some ranks empty shards."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 3))
    return model.double().to(device)


def make_optimizer(model):
    # Adam would hide a gradient of the wrong scale, such as a sum in place of a mean.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loss(model, device, step, rank):
    """The loss on the batch that `rank` has at `step`."""
    generator = torch.Generator().manual_seed(step * 10_000 + rank)
    batch = torch.randn(4, 8, dtype=torch.float64, generator=generator).to(device)
    return nn.functional.mse_loss(model(batch[:, :5]), batch[:, 5:])


def train(model, device, ranks, steps=range(STEPS), optimizer=None):
    """Minimise the mean loss on the batches of `ranks`."""
    optimizer = optimizer or make_optimizer(model)
    for step in steps:
        optimizer.zero_grad()
        (sum(loss(model, device, step, rank) for rank in ranks) / len(ranks)).backward()
        optimizer.step()
    return model


def unsharded(world_size, hidden=7):
    """The model after one process trained it, on the CPU, on every rank's batches."""
    return train(make_model("cpu", hidden), "cpu", range(world_size))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def assert_same_weights(model, expected):
    weights = {name: whole(value) for name, value in model.state_dict().items()}
    torch.testing.assert_close(weights, expected.state_dict())
