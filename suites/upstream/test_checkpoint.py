"""torch's distributed checkpoints."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import rankwise
from suites.upstream import training

pytestmark = pytest.mark.ranks(1, 3)


@pytest.fixture
def start_job(rank_device, world_size):
    mesh = init_device_mesh(rank_device.type, (world_size,))

    def start():
        model = fully_shard(training.make_model(rank_device), mesh=mesh)
        return model, training.make_optimizer(model)

    return start


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def test_a_resumed_job_ends_like_an_unbroken_one(
    start_job, rank, world_size, rank_device, shared_tmp_path
):
    model, optimizer = start_job()
    training.train(model, rank_device, [rank], range(1), optimizer)
    dcp.save(state_of(model, optimizer), checkpoint_id=shared_tmp_path)

    model, optimizer = start_job()
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=shared_tmp_path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    training.train(model, rank_device, [rank], range(1, training.STEPS), optimizer)

    training.assert_same_weights(model, training.unsharded(world_size))


# The save communicates from a thread of its own, which thread ranks give no group.
@pytest.mark.ranks(2, backend="gloo")
def test_an_async_save_holds_the_weights_from_when_it_began(
    start_job, rank, world_size, rank_device, shared_tmp_path
):
    model, _ = start_job()
    training.train(model, rank_device, [rank])

    saving = dcp.async_save(model.state_dict(), checkpoint_id=shared_tmp_path)
    for parameter in model.parameters():
        parameter.detach().zero_()
    saving.result()

    plain = training.make_model("cpu")
    dcp.load(plain.state_dict(), checkpoint_id=shared_tmp_path)
    training.assert_same_weights(plain, training.unsharded(world_size))


@pytest.fixture
@rankwise.once
def log_of_resumes(tmp_path):
    """It outlives the sweep, and so can say what all its restarts found."""
    log = tmp_path / "resumes"
    yield log
    found = set(log.read_text().splitlines())
    # The old checkpoint is lost, or worse: it loads with no error, as parts of two steps.
    assert {"steps [1, 1]", "unreadable", "steps [2, 1]"} <= found


# On threads, rank 0 would die too, and not go on to write its part.
@pytest.mark.ranks(2, backend="gloo", only=True)
@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint", "ignore:torch.distributed is")
def test_a_kill_while_saving_over_an_older_checkpoint_tears_it(
    rank, rank_attempt, shared_tmp_path, log_of_resumes
):
    if rank_attempt == 0:
        dcp.save({f"part{rank}": torch.tensor(1)}, checkpoint_id=shared_tmp_path)
        with rankwise.inject("kill", rank=1):
            dcp.save({f"part{rank}": torch.tensor(2)}, checkpoint_id=shared_tmp_path)
    elif rank == 0:
        state = {"part0": torch.tensor(0), "part1": torch.tensor(0)}
        try:
            dcp.load(state, checkpoint_id=shared_tmp_path, no_dist=True)
            found = f"steps {[int(part) for part in state.values()]}"
        except dcp.CheckpointException:
            found = "unreadable"
        with log_of_resumes.open("a") as log:
            print(found, file=log)
