"""The oracle: a sharded model beside the unsharded one, which sees every rank's batch."""

import copy
import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._pytree import tree_map_only

import shardwise as sw
from suites.runtime.devices import gpu

STRATEGIES = ["full_shard", "shard_grad_op", "no_shard"]


def line():
    """A mesh of all ranks."""
    return init_device_mesh("cpu", (dist.get_world_size(),))


def forms():
    """The arguments of `shard_module` with a mesh, and without."""
    return [{"mesh": line()}, {}]


def local(tensor):
    """This rank's values of a parameter or gradient, in either form."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, sw.ShardedTensor) else tensor


def mlp(*widths):
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers))


def squares(model, inputs, rank):
    return model(inputs).square().mean()


def my_rows(whole, strategy="full_shard", mesh=None):
    """This rank's shard, by `torch.chunk`."""
    if strategy == "no_shard":
        return whole
    position, ranks = dist.get_rank(), dist.get_world_size()
    if mesh is not None:
        position, ranks = mesh.get_coordinate()[-1], mesh.shape[-1]
    whole = torch.atleast_1d(whole)
    chunks = whole.chunk(ranks)
    return chunks[position] if position < len(chunks) else whole[:0]


def inputs_to_the_gpu(module, args, kwargs):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(gpu()), (args, kwargs))


class Twins:
    """`units` names the inner modules to shard, in order; the root is sharded last.

    The unsharded model is on the CPU. Given no device, the other takes the same inputs, and
    computes on the rank's GPU if the run has GPUs.
    """

    def __init__(self, build, units=(), *, width=4, loss=squares, **options):
        torch.default_generator.manual_seed(0)  # torch.manual_seed also formats the stack
        self.plain = build()
        self.model = copy.deepcopy(self.plain)
        self.strategy = options.get("strategy", "full_shard")
        if "device" not in options and gpu():
            options["device"] = gpu()
            self.model.register_forward_pre_hook(inputs_to_the_gpu, with_kwargs=True)
        self.device = options.get("device", "cpu")
        self.mesh = options.get("mesh")
        self.width, self.loss, self.batches = width, loss, 0
        for name in (*units, ""):
            sw.shard_module(self.model.get_submodule(name), **options)

    def batch(self, rank):
        generator = torch.Generator().manual_seed(1000 * self.batches + rank)
        return torch.randn(3, self.width, generator=generator)

    def backward(self):
        """One backward of each model, on new batches."""
        self.batches += 1
        rank, ranks = dist.get_rank(), dist.get_world_size()
        losses = [self.loss(self.plain, self.batch(r), r) for r in range(ranks)]
        if (mean := sum(losses) / ranks).requires_grad:
            mean.backward()
        loss = self.loss(self.model, self.batch(rank).to(self.device), rank)
        torch.testing.assert_close(loss.cpu(), losses[rank])
        loss.backward()

    def pairs(self):
        ours, theirs = dict(self.model.named_parameters()), dict(self.plain.named_parameters())
        assert list(ours) == list(theirs)
        return [(name, ours[name], theirs[name]) for name in ours]

    def check(self):
        """Shards and their gradients are those of the unsharded model."""
        for name, shard, whole in self.pairs():
            assert isinstance(shard, nn.Parameter)
            self._compare(name, shard, whole)
            assert (shard.grad is None) == (whole.grad is None), name
            if whole.grad is not None:
                assert shard.grad.device == shard.device
                self._compare(f"gradient of {name}", shard.grad, whole.grad.to_dense())

    def train(self, steps=2):
        optimizers = [
            torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
            for model in (self.model, self.plain)
        ]
        for _ in range(steps):
            self.backward()
            self.check()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        self.check()

    def _compare(self, label, shard, whole):
        assert isinstance(shard, sw.ShardedTensor) == (self.mesh is not None), label
        expected = whole.detach()
        if self.mesh is None:
            expected = my_rows(expected, self.strategy)
        else:
            assert shard.shape == whole.shape, label
            if whole.dim():
                expected = my_rows(expected, self.strategy, self.mesh)
        torch.testing.assert_close(local(shard).cpu(), expected, msg=lambda m: f"{label}: {m}")
