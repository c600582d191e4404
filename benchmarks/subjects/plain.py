import os

import torch


def test():
    weight = torch.ones(4, requires_grad=True)
    if os.environ["PROGRAM"] == "optimiser":
        torch.optim.SGD([weight])  # which imports torch._dynamo, as DDP does
    assert weight.tolist() == [1] * 4
