"""Right programs: the transformer, trained under a plan of parallelism, beside its reference."""

import copy
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import rankwise
import shardwise as sw
from suites.harness.numerics.transformer import Shape, Transformer, cut_by_hand, loss_of

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, foreach=False),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=1e-3, foreach=False),
}


@dataclass(frozen=True)
class Plan:
    shape: Shape = field(default_factory=Shape)
    mesh: tuple = (1, 2, 1)  # replicas, shards, and the ranks of tensor parallelism
    data: str = "by hand"  # or ddp, fsdp2, shardwise, shardwise mesh
    tensor: str = "by hand"  # or dtensor
    precision: str = "float32"  # or another dtype, autocast, mixed
    optimizer: str = "sgd"
    rows: int = 2  # in each micro-batch of each rank
    micro_batches: tuple = (1, 1)  # of the model, and of the reference
    strided: bool = False  # ranks take every n-th row, as DistributedSampler gives them
    reentrant: bool | None = None
    frozen: tuple = ()
    steps: int = 1  # with none, the block compares an evaluation
    earlier_steps: int = 0  # before the block
    seed: int = 0

    @property
    def ranks(self):
        return self.mesh[0] * self.mesh[1] * self.mesh[2]


class Program:
    """One rank's part. A planted bug changes the model, or replaces a method."""

    def __init__(self, plan, device="cpu"):
        self.plan, self.device = plan, torch.device(device)
        torch.manual_seed(plan.seed)
        dtype = getattr(torch, plan.precision, None)
        self.reference = Transformer(plan.shape).to(self.device)
        if isinstance(dtype, torch.dtype):
            self.reference.to(dtype)
        for name, parameter in self.reference.named_parameters():
            parameter.requires_grad_(not any(part in name for part in plan.frozen))
        self.inner = self.model = copy.deepcopy(self.reference)
        self.inner.reentrant = plan.reentrant

        replicas, shards, tensor_ranks = plan.mesh
        self.copies = replicas * shards
        self.copy = dist.get_rank() // tensor_ranks
        steps = plan.earlier_steps + max(plan.steps, 1)
        size = (steps, self.copies * plan.rows * plan.micro_batches[0], plan.shape.length)
        self.batches = torch.randint(plan.shape.vocabulary, size).to(self.device)

        hybrid = plan.data in ("fsdp2", "shardwise mesh") and replicas > 1
        sizes = plan.mesh if hybrid else (self.copies, tensor_ranks)
        names = ("replica", "data", "tensor")[-len(sizes) :]
        mesh = init_device_mesh(self.device.type, sizes, mesh_dim_names=names)
        self.data_group, self.tensor_group = mesh.get_group("data"), mesh.get_group("tensor")
        if tensor_ranks > 1 and plan.tensor == "dtensor":
            self.cut_with_dtensor(mesh["tensor"])
        elif tensor_ranks > 1:
            cut_by_hand(self.inner, self.tensor_group)
        self.data_mesh = mesh[names[:-1]]

    def cut_with_dtensor(self, mesh):
        styles = {name: ColwiseParallel() for name in ("attention.q", "attention.k", "attention.v")}
        styles |= {"attention.out": RowwiseParallel()}
        styles |= {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
        for block in self.inner.blocks.values():
            parallelize_module(block, mesh, styles)

    def wrap(self):
        compute = torch.bfloat16 if self.plan.precision == "mixed" else None
        units = [*self.inner.blocks.values(), self.inner]
        if self.plan.data == "ddp":
            self.model = DistributedDataParallel(self.inner, process_group=self.data_group)
        for unit in units if self.plan.data == "fsdp2" else ():
            fully_shard(unit, mesh=self.data_mesh, mp_policy=MixedPrecisionPolicy(compute))
        for unit in units if self.plan.data == "shardwise" else ():
            sw.shard_module(unit, group=self.data_group, param_dtype=compute)
        for unit in units if self.plan.data == "shardwise mesh" else ():
            sw.shard_module(unit, mesh=self.data_mesh, param_dtype=compute)

    def my_rows(self, batch):
        if self.plan.strided:
            return batch[self.copy :: self.copies]
        return batch.chunk(self.copies)[self.copy]

    def autocast(self):
        enabled = self.plan.precision == "autocast"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled)

    def backward(self, model, rows, micro_batches):
        for tokens in rows.tensor_split(min(micro_batches, len(rows))):
            with self.autocast():
                loss = loss_of(model(tokens), tokens)
            (loss * len(tokens) / len(rows)).backward()

    def average(self, parameter):
        dist.all_reduce(parameter.grad, group=self.data_group)
        parameter.grad /= self.copies

    def make_optimizer(self, model):
        return OPTIMIZERS[self.plan.optimizer](model.parameters())

    def update(self, model, optimizer):
        optimizer.step()
        optimizer.zero_grad()

    def train(self, batch, optimizer):
        self.backward(self.model, self.my_rows(batch), self.plan.micro_batches[0])
        for parameter in self.model.parameters() if self.plan.data == "by hand" else ():
            if parameter.grad is not None:
                self.average(parameter)
        self.update(self.model, optimizer)

    def evaluate(self, batch):
        self.inner.reentrant = None  # torch warns of a checkpoint with no gradients
        with torch.no_grad(), self.autocast():
            self.model(self.my_rows(batch))
            self.reference(batch)

    def run(self, rtol=None):
        self.wrap()
        ours, theirs = self.make_optimizer(self.model), self.make_optimizer(self.reference)

        def train_both(batches):
            for batch in batches:
                self.train(batch, ours)
                self.backward(self.reference, batch, self.plan.micro_batches[1])
                self.update(self.reference, theirs)

        train_both(self.batches[: self.plan.earlier_steps])
        with rankwise.compare(self.model, self.reference, rtol):
            if self.plan.steps:
                train_both(self.batches[self.plan.earlier_steps :])
            else:
                self.evaluate(self.batches[-1])
