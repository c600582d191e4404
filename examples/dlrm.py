"""Train a small DLRM-style model on 2 ranks, serve it at 4 through FX, and keep it up to date.

    python examples/dlrm.py
    torchrun --standalone --nproc-per-node=2 examples/dlrm.py

Each stage is checked: training against the unsharded model, and serving against the trainer.
"""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shardwise as sw

DIM, SAMPLES, SERVING_RANKS = 8, 32, 4
TABLES = [
    sw.Table("items", rows=200, dim=DIM, features=["clicked", "candidate"], pooling="mean"),
    sw.Table("users", rows=100, dim=DIM, features=["user"]),
    sw.Table("regions", rows=10, dim=DIM, features=["region"]),
]
ROWS = {feature: table.rows for table in TABLES for feature in table.features}
PLAN = {"items": "row_wise", "users": "column_wise", "regions": "table_wise"}


def embeddings(device=None):
    return sw.EmbeddingBags(TABLES, processors={"clicked": sw.PositionWeights(4)}, device=device)


class Dlrm(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = embeddings()
        self.bottom = nn.Sequential(nn.Linear(3, DIM), nn.ReLU())
        pairs = (len(ROWS) + 1) * len(ROWS) // 2
        self.top = nn.Sequential(nn.Linear(DIM + pairs, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, numbers, batch):
        dense = self.bottom(numbers)
        vectors = torch.stack([dense, *self.bags(batch).values()], dim=1)
        left, right = torch.triu_indices(len(ROWS) + 1, len(ROWS) + 1, offset=1)
        interactions = (vectors @ vectors.mT)[:, left, right] / DIM
        return self.top(torch.cat([dense, interactions], dim=1)).squeeze(1)


def make_data(step, rank):
    """Made-up samples, in which users click when the first number is positive."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    lengths = {feature: torch.ones(SAMPLES, dtype=torch.int64) for feature in ROWS}
    lengths["clicked"] = torch.randint(7, (SAMPLES,), generator=generator)
    ids = [torch.randint(ROWS[f], (int(lengths[f].sum()),), generator=generator) for f in ROWS]
    batch = sw.JaggedBatch(list(ROWS), torch.cat(ids), torch.cat(list(lengths.values())))
    numbers = torch.randn(SAMPLES, 3, generator=generator)
    return numbers, batch, (numbers[:, 0] > 0).float()


def loss_of(model, step, rank):
    numbers, batch, labels = make_data(step, rank)
    return nn.functional.binary_cross_entropy_with_logits(model(numbers, batch), labels)


def train(model, unsharded, steps):
    """Step both models, and return the mean loss of each step."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    optimisers = [torch.optim.SGD(m.parameters(), lr=0.5) for m in (model, unsharded)]
    means = []
    for step in steps:
        loss = loss_of(model, step, rank)
        loss.backward()
        expected = torch.stack([loss_of(unsharded, step, other) for other in range(ranks)])
        expected.mean().backward()
        assert_close(loss, expected[rank])
        means.append(expected.mean().item())
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    return means


def serve(state):
    """Trace without weights, as a build step would, and then load them."""
    graph = sw.trace(sw.shard_for_serving(embeddings("meta"), PLAN, world_size=SERVING_RANKS))
    bags = embeddings("meta")
    bags.load_state_dict(state, assign=True)
    shards = sw.shard_for_serving(bags, PLAN, world_size=SERVING_RANKS).state_dict()
    graph.load_state_dict(shards, assign=True)
    return graph


def apply_delta(graph, old, new):
    """Send only the rows that changed, and return how many they were."""
    sent = 0
    for table in TABLES:
        before, after = (state[f"tables.{table.name}.weight"] for state in (old, new))
        ids = (before != after).any(dim=1).nonzero().squeeze(1)
        sw.update_rows(graph, table.name, ids, after[ids])
        sent += len(ids)
    # Processors are small, so each rank's copy is replaced whole.
    for rank in range(SERVING_RANKS):
        processor = graph.get_submodule(f"ranks.{rank}.processors.clicked")
        processor.load_state_dict({"weight": new["processors.clicked.weight"]})
    return sent


def main():
    torch.manual_seed(0)
    unsharded = Dlrm()
    model = copy.deepcopy(unsharded)
    model.bags = sw.shard_embeddings(model.bags, PLAN)
    sw.shard_module(model)
    losses = train(model, unsharded, range(60))

    # A real server is a process of its own. Here every rank plays one.
    _, request, _ = make_data(step=99, rank=0)
    published = sw.full_state_dict(model.bags)
    graph = serve(published)
    assert_close(graph(request), model.bags(request))

    losses += train(model, unsharded, range(60, 61))
    sent = apply_delta(graph, published, sw.full_state_dict(model.bags))
    assert_close(graph(request), model.bags(request))

    if dist.get_rank() == 0:
        total = sum(table.rows for table in TABLES)
        print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}, as the unsharded model's.")
        print(f"After a delta of {sent} of {total} rows, the graph matches the trainer.")
    return losses, sent


if __name__ == "__main__":
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        main()
        dist.destroy_process_group()
    else:
        import rankwise

        rankwise.run(main, ranks=2)
