"""torch's FSDP2, `fully_shard`."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from suites.upstream import training

pytestmark = pytest.mark.ranks(1, 2, 4)


def sharded_model(mesh, device, **options):
    model = training.make_model(device)
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


@pytest.mark.parametrize("reshard_after_forward", [True, False])
def test_trains_like_the_unsharded_model(rank, world_size, rank_device, reshard_after_forward):
    mesh = init_device_mesh(rank_device.type, (world_size,))
    model = sharded_model(mesh, rank_device, reshard_after_forward=reshard_after_forward)

    training.train(model, rank_device, [rank])

    training.assert_same_weights(model, training.unsharded(world_size))


@pytest.mark.ranks(1, 2, device="accelerator")
def test_offloaded_shards_rest_on_the_cpu(rank, world_size, rank_device):
    mesh = init_device_mesh(rank_device.type, (world_size,))
    model = sharded_model(mesh, rank_device, offload_policy=CPUOffloadPolicy())

    training.train(model, rank_device, [rank])

    assert {p.to_local().device.type for p in model.parameters()} == {"cpu"}
    torch.testing.assert_close(
        [training.whole(p.to(rank_device)) for p in model.parameters()],
        list(training.unsharded(world_size).parameters()),
    )


@pytest.mark.ranks(4, only=True)
def test_hybrid_sharding_on_a_square_mesh(rank, world_size, rank_device):
    mesh = init_device_mesh(rank_device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
    model = training.train(sharded_model(mesh, rank_device), rank_device, [rank])

    training.assert_same_weights(model, training.unsharded(world_size))
