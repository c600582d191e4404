"""Locate a bug in a tiny Hugging Face Llama, under FSDP2 with tensor parallelism.

    pip install transformers
    torchrun --nproc-per-node=4 examples/compare_llama.py          # agrees
    torchrun --nproc-per-node=4 examples/compare_llama.py --bug    # names layer 2's down_proj

The model has random weights, so nothing is downloaded.
"""

import argparse
import copy
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import rankwise

TENSOR_RANKS = 2
CONFIG = LlamaConfig(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    use_cache=False,
)


def parallelize(model, mesh, bug):
    for index, layer in enumerate(model.model.layers):
        plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
        plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
        if bug and index == 2:
            # Each rank goes on with its own addend, as if somebody had removed an all-reduce.
            plan["mlp.down_proj"] = RowwiseParallel(output_layouts=Partial())
        parallelize_module(layer, mesh["tensor"], plan)
        fully_shard(layer, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])


def train(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    for tokens in batches:
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def check(device, bug=False):
    copies = dist.get_world_size() // TENSOR_RANKS
    mesh = init_device_mesh(device.type, (copies, TENSOR_RANKS), mesh_dim_names=("data", "tensor"))
    torch.manual_seed(0)
    reference = LlamaForCausalLM(CONFIG).to(device)
    batches = torch.randint(CONFIG.vocab_size, (2, 2 * copies, 16)).to(device)
    model = copy.deepcopy(reference)
    parallelize(model, mesh, bug)

    with rankwise.compare(model, reference):
        train(model, batches.chunk(copies, dim=1)[mesh["data"].get_local_rank()])
        train(reference, batches)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bug", action="store_true", help="leave out one all-reduce")
    arguments = parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", 1)) % TENSOR_RANKS:
        parser.error("start it with torchrun, on an even number of ranks")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    check(device, arguments.bug)
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks agree with one, over two steps")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
