"""Fine-tune distilgpt2 with hybrid sharding, save it, and resume at another rank count.

    pip install transformers
    torchrun --nproc-per-node=4 examples/finetune_gpt2.py --compare --save step3
    torchrun --nproc-per-node=3 examples/finetune_gpt2.py --compare --resume step3

The model is built on 'meta', so no rank ever holds all of it. Four ranks make two replicas of two
shards each. With --compare, rank 0 then trains the unsharded model from the start, and fails if a
loss differs.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardwise as sw

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH, MAX_NORM = 12, 16, 1.0
TEXT = """A model that is too large for one device can be cut into shards. Each rank keeps a few
rows of every weight. Just before a layer runs, the ranks gather its rows, and just after, they let
them go. The backward pass gathers them once more, and then the gradients are averaged and cut up in
the same way. The optimiser never sees a whole weight, and it does not need to. If all of this is
done with care, the losses are those of the model that was never cut up at all."""
# Ranks draw their own dropout masks, so only a run without dropout can be compared.
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def sharded_model(mesh, device):
    """This rank's share of the model, with no values yet."""
    config = AutoConfig.from_pretrained(MODEL, **NO_DROPOUT)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for block in model.transformer.h:
        sw.shard_module(block, mesh=mesh)
    sw.shard_module(model, mesh=mesh)  # the rest, with the tied embedding and head
    return model.to_empty(device=device).train()


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=5e-5)


def batch_for(step, tokens):
    """The whole batch of a step, which does not depend on the number of ranks."""
    windows = tokens.unfold(0, LENGTH, 1)
    generator = torch.Generator().manual_seed(step)
    return windows[torch.randint(len(windows), (BATCH,), generator=generator)]


def train_step(model, optimizer, batch):
    loss = model(input_ids=batch, labels=batch, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def train_sharded(arguments, tokens):
    """Return the loss of each step that was taken, by its number."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    shape = (arguments.replicas, ranks // arguments.replicas)
    model = sharded_model(init_device_mesh(tokens.device.type, shape), tokens.device)
    optimizer = make_optimizer(model)

    first = 0
    if arguments.resume:
        sw.load(arguments.resume, model, optimizer)
        first = max((int(state["step"]) for state in optimizer.state.values()), default=0)
    else:
        # Hugging Face's file leaves out the head, which is tied, and has masks that we do not.
        missing, _ = sw.load(hf_hub_download(MODEL, "model.safetensors"), model, strict=False)
        assert not missing, missing

    losses = {}
    for step in range(first, first + arguments.steps):
        batch = batch_for(step, tokens).chunk(ranks)[rank]
        loss = train_step(model, optimizer, batch)
        dist.all_reduce(loss)
        losses[step] = loss.item() / ranks
        if rank == 0:
            print(
                f"step {step}: loss {losses[step]:.6f} on {shape[0]} x {shape[1]} ranks", flush=True
            )

    if arguments.save:
        sw.save(arguments.save, model, optimizer)
    return losses


def compare(losses, tokens):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **NO_DROPOUT)
    optimizer = make_optimizer(model.to(tokens.device).train())
    for step in range(max(losses, default=-1) + 1):
        loss = train_step(model, optimizer, batch_for(step, tokens))
        if step in losses:
            print(f"step {step}: loss {loss:.6f} unsharded", flush=True)
            torch.testing.assert_close(loss.new_tensor(losses[step]), loss)


def main():
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--save", type=Path, help="a folder to save a checkpoint in")
    parser.add_argument("--resume", type=Path, help="a folder to start from")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument(
        "--replicas",
        type=int,
        default=2 if ranks >= 4 else 1,
        help="how many copies of the sharded model there are: by default 2, from 4 ranks up",
    )
    parser.add_argument("--compare", action="store_true", help="check against the unsharded model")
    arguments = parser.parse_args()
    if BATCH % ranks:
        parser.error(f"the batch of {BATCH} must divide evenly: use 1, 2, 3, 4, 6 or 12 ranks")
    if arguments.replicas < 1 or ranks % arguments.replicas:
        parser.error(f"--replicas must divide the {ranks} ranks")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl")
    rank = dist.get_rank()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(TEXT), device=device)
    losses = train_sharded(arguments, tokens)
    dist.destroy_process_group()
    if arguments.compare and rank == 0:
        compare(losses, tokens)


if __name__ == "__main__":
    main()
