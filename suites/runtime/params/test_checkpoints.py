"""State dicts, and checkpoints that resume at another rank count."""

import copy
import functools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import shardwise as sw
from shardwise.state import Layout, set_layout
from suites.runtime.devices import gpu
from suites.runtime.params.twins import Twins

STORED = Path(__file__).parent / "stored"

OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01, amsgrad=True),
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "sgd": functools.partial(torch.optim.SGD, lr=0.1),
}


class Awkward(nn.Module):
    """A tie, a weight of one row, a scalar, a buffer, and layers that never step."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.idle = (nn.Linear(17, 17) for _ in range(3))
        self.second.weight = self.first.weight
        self.second.bias.requires_grad_(False)
        self.head = nn.Linear(17, 1)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("shift", torch.randn(17))

    def forward(self, x):
        return self.head(self.second(self.first(x + self.shift).tanh())) * self.scale


def awkward(**options):
    return Twins(Awkward, ["first", "second", "head"], width=17, **options)


def run_steps(model, optimizer, steps, rank=0, ranks=1):
    """The batch of 12 is divided among the ranks. Returns the loss on all of it at each step."""
    losses = []
    for step in steps:
        batch = torch.randn(12, 17, generator=torch.Generator().manual_seed(step))
        with torch.no_grad():
            losses.append(model(batch).square().mean().cpu())
        model(batch.chunk(ranks)[rank]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.8
    return losses


def resume(model, optimizer, folder, group=None):
    state = sw.sharded_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=folder, process_group=group)
    sw.load_sharded_state_dict(model, state, optimizer)


def load(model, optimizer, folder):
    sw.load(folder, model, optimizer)


@pytest.mark.ranks(4, only=True)
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_saved_at_4_ranks_resumes_at_3_or_1_on_the_same_curve(make, rank, shared_tmp_path):
    twins = awkward()
    expected = run_steps(twins.plain, make(twins.plain.parameters()), range(5))
    optimizer = make(twins.model.parameters())
    curve = run_steps(twins.model, optimizer, range(2), rank, 4)
    dcp.save(sw.sharded_state_dict(twins.model, optimizer), checkpoint_id=shared_tmp_path)

    # Rank 0 goes on alone and unsharded, and the other three go on together.
    group, _ = dist.new_subgroups_by_enumeration([[0], [1, 2, 3]])
    model = awkward(group=group, strategy="full_shard" if rank else "no_shard").model
    model.shift.zero_()
    optimizer = make(model.parameters())
    resume(model, optimizer, shared_tmp_path, group)
    curve += run_steps(model, optimizer, range(2, 5), group.rank(), group.size())
    torch.testing.assert_close(curve, expected)


@pytest.mark.ranks(1, 4, device="accelerator")
def test_full_state_dicts(rank, rank_device):
    for strategy, offload in [("full_shard", False), ("shard_grad_op", True), ("no_shard", True)]:
        twins = awkward(strategy=strategy, device=rank_device, cpu_offload=offload)
        first = sw.full_state_dict(twins.model)
        on_rank0 = sw.full_state_dict(twins.model, rank0_only=True)
        expected = copy.deepcopy(twins.plain.state_dict())
        assert list(first) == list(expected)
        assert {type(value) for value in first.values()} == {torch.Tensor}
        for state in (first, on_rank0):
            twins.train(1)
            torch.testing.assert_close(first, expected, rtol=0, atol=0)
            torch.testing.assert_close(on_rank0, {} if rank else expected, rtol=0, atol=0)
            sw.load_full_state_dict(twins.model, state)
            twins.plain.load_state_dict(expected)
            twins.check()


@pytest.mark.ranks(3, device="accelerator")
def test_a_state_is_a_snapshot_that_can_be_rolled_back_to(rank_device, shared_tmp_path):
    twins = awkward(device=rank_device)
    optimizer = torch.optim.Adam(twins.model.parameters())
    state = sw.sharded_state_dict(twins.model, optimizer)
    assert not optimizer.state
    dcp.save(state, checkpoint_id=shared_tmp_path)
    for roll_back in (
        lambda: sw.load_sharded_state_dict(twins.model, state, optimizer),
        lambda: resume(twins.model, optimizer, shared_tmp_path),
    ):
        twins.model(twins.batch(0).to(rank_device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        roll_back()
        twins.check()
        assert not optimizer.state


@pytest.mark.ranks(2, backend="gloo")
def test_saving_in_the_background(shared_tmp_path):
    twins = awkward()
    optimizer = torch.optim.Adam(twins.model.parameters())
    state = sw.sharded_state_dict(twins.model, optimizer)
    dcp.async_save(state, checkpoint_id=shared_tmp_path).result()
    run_steps(twins.model, optimizer, range(1))
    resume(twins.model, optimizer, shared_tmp_path)
    twins.check()


@pytest.mark.ranks(3)
def test_a_checkpoint_converts_to_the_unsharded_state(rank, shared_tmp_path, tmp_path):
    twins = awkward()
    expected = copy.deepcopy(twins.plain.state_dict())
    twins.model.shift += rank  # rank 0's buffers are the ones saved
    dcp.save(sw.sharded_state_dict(twins.model), checkpoint_id=shared_tmp_path)
    dcp_to_torch_save(shared_tmp_path, tmp_path / "whole.pt")
    torch.testing.assert_close(torch.load(tmp_path / "whole.pt")["model"], expected, rtol=0, atol=0)


class Mixed(nn.Module):
    """A table that is sharded by some other owner, a unit, and a plain parameter."""

    def __init__(self, how):
        super().__init__()
        ranks = dist.get_world_size()
        self.whole = torch.arange(30.0).view(5, 6)
        self.layout = {
            "table": Layout.on_rank((5, 6), ranks - 1),
            "rows": Layout.split((5, 6), 0, [len(c) for c in torch.ones(5).tensor_split(ranks)]),
            "columns": Layout.split((5, 6), 1, [len(c) for c in torch.ones(6).tensor_split(ranks)]),
        }[how]
        self.table = nn.Parameter(self.mine(self.whole))
        set_layout(self.table, self.layout)
        self.unit = sw.shard_module(nn.Linear(2, 3))
        self.plain = nn.Parameter(torch.ones(2))

    def mine(self, whole):
        return self.layout.box.of(whole).clone() if self.layout.box else torch.empty(0, 6)

    def give_gradient(self, whole):
        if self.layout.box:
            half = self.mine(whole / 2).to_sparse(1)
            # Uncoalesced, as an embedding's is.
            indices, values = half.indices().repeat(1, 2), half.values().repeat(2, 1)
            self.table.grad = torch.sparse_coo_tensor(
                indices, values, half.shape, check_invariants=True
            )

    def forward(self, x):
        return self.unit(x * self.plain)


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # from within torch's Adagrad
@pytest.mark.parametrize("kind", [torch.optim.SparseAdam, torch.optim.Adagrad])
def test_sparse_optimisers_resume_under_another_layout(kind, shared_tmp_path):
    whole = nn.Parameter(torch.arange(30.0).view(5, 6))
    oracle = kind([whole], lr=0.1)
    for step, how in enumerate(["table", "rows", "columns", "table"]):
        model = Mixed(how)
        optimizer = kind([model.table], lr=0.1)
        if step:
            resume(model, optimizer, shared_tmp_path / str(step - 1))
        gradient = (whole.detach() - 10).cos()
        model.give_gradient(gradient)
        whole.grad = gradient.to_sparse(1)
        optimizer.step()
        oracle.step()
        torch.testing.assert_close(sw.full_state_dict(model)["table"], whole.detach())
        dcp.save(sw.sharded_state_dict(model, optimizer), checkpoint_id=shared_tmp_path / str(step))


@pytest.mark.ranks(3)
def test_parameters_of_other_owners_are_left_alone_and_clipped():
    for how in ("table", "rows", "columns"):
        model = Mixed(how)
        model.give_gradient(model.whole)
        model.plain.grad = torch.full([2], 30.0)
        norm = torch.cat([model.whole.flatten(), model.plain.grad]).norm()
        torch.testing.assert_close(sw.clip_grad_norm_(model, 1.0), norm)
        if model.layout.box:
            torch.testing.assert_close(model.table.grad.to_dense(), model.mine(model.whole) / norm)
        sw.shard_module(model)
        assert torch.equal(model.table, model.mine(model.whole))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(
    ("version", "open_"), [(1, resume), (1, load), (2, load)], ids=["1-dcp", "1", "2"]
)
def test_a_stored_checkpoint_opens(version, open_):
    """Saved at 2 ranks after the step below. Never regenerate one: add one for a new version."""
    plain = nn.Linear(2, 3)
    plain.load_state_dict({"weight": torch.arange(6.0).view(3, 2), "bias": torch.ones(3)})
    plain.bias.requires_grad_(False)
    oracle = torch.optim.Adam(plain.parameters(), lr=0.5)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.tensor([1.0, -2.0], device=model.weight.device)).square().sum().backward()
        optimizer.step()

    step(plain, oracle)
    model = nn.Linear(2, 3)
    model.bias.requires_grad_(False)
    optimizer = torch.optim.Adam(sw.shard_module(model, device=gpu()).parameters())
    open_(model, optimizer, STORED / f"version{version}")
    step(plain, oracle)
    step(model, optimizer)
    torch.testing.assert_close(sw.full_state_dict(model), plain.state_dict())
