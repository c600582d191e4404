"""shardwise on plain NCCL, in a program that names its GPU everywhere and never selects it."""

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from suites.gpus.backends import NCCL
from suites.runtime.embeddings.programs import MIXED_PLAN, mixed_batch, mixed_model
from suites.runtime.params.twins import Twins, mlp

pytestmark = pytest.mark.ranks(2, backend=NCCL, init=False, only=True)


@pytest.fixture
def gpu(rank):
    dist.init_process_group("nccl")
    yield torch.device("cuda", rank)
    assert torch.cuda.current_device() == 0
    dist.destroy_process_group()


@pytest.mark.parametrize("offload", [False, True])
def test_a_module_trains_and_resumes(gpu, offload, shared_tmp_path):
    twins = Twins(lambda: mlp(4, 5, 2), ["0"], device=gpu, cpu_offload=offload)
    model, optimizer = twins.model, torch.optim.Adam(twins.model.parameters())
    twins.train()
    sw.save(shared_tmp_path, model, optimizer)
    sw.load(shared_tmp_path, model, optimizer)
    sw.load_sharded_state_dict(model, sw.sharded_state_dict(model, optimizer), optimizer)
    sw.load_full_state_dict(model, sw.full_state_dict(model, rank0_only=True))
    twins.backward()
    twins.check()
    expected = torch.nn.utils.get_total_norm([each.grad for each in twins.plain.parameters()])
    torch.testing.assert_close(sw.clip_grad_norm_(model, 1e6).cpu(), expected)


@pytest.mark.parametrize("offload", [False, True])
def test_a_scaled_step_is_the_plain_one(gpu, offload):
    twins = Twins(lambda: mlp(4, 5, 2), device=gpu, cpu_offload=offload)
    scaler = torch.amp.GradScaler("cuda")
    scaler.scale(twins.model(twins.batch(0).to(gpu)).sum()).backward()
    scaler.step(torch.optim.SGD(twins.model.parameters(), 0.1))
    scaler.update()
    twins.plain(twins.batch(0)).sum().backward()
    torch.optim.SGD(twins.plain.parameters(), 0.1).step()
    twins.check()


def test_one_ranks_bad_input_raises_on_all(gpu, rank):
    with pytest.raises(ValueError, match="strategy='zero3' is unknown"):
        sw.shard_module(mlp(4, 2).to(gpu), strategy="zero3" if rank else "full_shard")
    trained = sw.shard_embeddings(mixed_model(), MIXED_PLAN, device=gpu)
    with pytest.raises(TypeError, match="The batch is a dict"):
        trained({} if rank else mixed_batch(0))
    torch.testing.assert_close(sw.full_state_dict(trained), mixed_model().state_dict())
