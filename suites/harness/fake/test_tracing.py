"""torch.compile and FX keep caches, locks and patches that belong to the whole process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = pytest.mark.ranks(2, backend="threads", timeout=120)


@torch.compile(backend="eager", fullgraph=True)
def add_rank(x):
    return x + dist.get_rank()


# More ranks than Dynamo allows a function recompilations.
@pytest.mark.ranks(10, backend="threads", timeout=120)
def test_each_rank_compiles_with_its_own_rank(rank):
    for _ in range(2):
        assert add_rank(torch.zeros(1)) == rank
        dist.barrier()


def test_collectives_compile_into_one_graph(world_size):
    @torch.compile(backend="eager", fullgraph=True)
    def sum_twice(x):
        dist.all_reduce(x)
        return functional.all_reduce(x, "sum", dist.group.WORLD)

    assert sum_twice(torch.ones(1)) == world_size**2


def test_a_rank_can_wait_in_the_middle_of_compiling(world_size):
    def backend(graph, _inputs):
        dist.barrier()
        return graph

    assert torch.compile(lambda x: x + 1, backend=backend)(torch.zeros(1)) == 1
    dist.barrier()
    assert not torch.compiler.is_compiling()


class Waits(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        dist.barrier()
        dist.barrier()
        return self.layer(x)


def test_a_rank_that_waits_while_tracing_leaves_the_others_modules_alone(rank):
    module, x = Waits(), torch.ones(2)
    if rank == 0:
        graph = torch.fx.symbolic_trace(module)
        assert [node.op for node in graph.graph.nodes] == ["placeholder", "call_module", "output"]
    else:
        torch.testing.assert_close(module(x), module.layer.weight @ x + module.layer.bias)


def test_collectives_can_be_traced_as_they_run(world_size):
    def total(x):
        return functional.wait_tensor(functional.all_reduce(x, "sum", dist.group.WORLD))

    graph = make_fx(total)(torch.ones(1))
    assert graph(torch.full((1,), 3.0)) == 3 * world_size
