"""Turns a served model into an FX graph that can be saved."""

import copy
from itertools import chain

from torch import fx, nn

from shardwise.serving.served import ServedEmbeddings
from shardwise.serving.stored import ServedGraph


class _ProcessorsAsLeaves(fx.Tracer):
    """Processors are the only modules called. Left whole, they may branch on their inputs."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def trace(served: nn.Module) -> fx.GraphModule:
    """A graph that is called like `served`, has its state keys, and shares its tensors."""
    if not isinstance(served, ServedEmbeddings):
        raise TypeError(
            f"trace got a {type(served).__name__}. Pass what shard_for_serving returned."
        )
    # Saving a graph also saves the paths of its tracer's class and of its nodes' types, which are
    # private. This copy knows neither.
    graph = fx.Graph()
    graph.output(graph.graph_copy(_ProcessorsAsLeaves().trace(served), {}))
    for node in graph.nodes:
        node.type = None

    # Given the graph at once, GraphModule would keep only what the graph reads, in bare modules
    # that do not know where their shards belong.
    module = ServedGraph(served, fx.Graph(), class_name="ServedGraph")
    # The modules are the graph's own, so that `load_state_dict(assign=True)` changes no other.
    tensors = {id(tensor): tensor for tensor in chain(served.parameters(), served.buffers())}
    module.ranks = copy.deepcopy(served.ranks, tensors)
    module.graph = graph
    return module
