"""torch's DTensor, and the tensor parallelism built on it."""

import itertools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from suites.upstream import training

pytestmark = pytest.mark.ranks(1, 3)


@pytest.fixture
def mesh(rank_device, world_size):
    return init_device_mesh(rank_device.type, (world_size,))


def split_hidden_layer(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def test_redistribution_keeps_the_values(mesh, rank_device):
    plain = torch.arange(35.0).reshape(5, 7)
    for source, target in itertools.permutations([Shard(0), Shard(1), Replicate()], 2):
        moved = distribute_tensor(plain.to(rank_device), mesh, [source]).redistribute(
            placements=[target]
        )
        assert moved.to_local().device == rank_device
        assert torch.equal(training.whole(moved), plain), (source, target)


def test_a_sharded_batch_trains_like_the_unsharded_model(mesh, rank_device):
    model = distribute_module(
        training.make_model(rank_device),
        mesh,
        input_fn=lambda module, inputs, mesh: distribute_tensor(inputs[0], mesh, [Shard(0)]),
        output_fn=lambda module, output, mesh: output.full_tensor(),
    )

    training.train(model, rank_device, [0])

    training.assert_same_weights(model, training.unsharded(1))


def test_tensor_parallel_trains_like_the_unsharded_model(mesh, world_size, rank_device):
    hidden = 2 * world_size
    model = split_hidden_layer(training.make_model(rank_device, hidden), mesh)

    training.train(model, rank_device, [0])

    assert model[0].weight.to_local().shape == (2, 5)
    training.assert_same_weights(model, training.unsharded(1, hidden))


@pytest.mark.ranks(4, only=True)
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module .* returned a view")
def test_tensor_parallel_inside_fsdp(rank_device):
    mesh = init_device_mesh(rank_device.type, (2, 2), mesh_dim_names=("data", "tensor"))
    model = split_hidden_layer(training.make_model(rank_device, hidden=8), mesh["tensor"])
    fully_shard(model, mesh=mesh["data"])

    training.train(model, rank_device, [mesh["data"].get_local_rank()])

    training.assert_same_weights(model, training.unsharded(2, hidden=8))
