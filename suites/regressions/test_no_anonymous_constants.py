"""No anonymous constants in the graph.

Row-wise routing built its block sizes with `torch.tensor(...)` in `forward`. FX stored them as
`_tensor_constant0`, a name that weight updates cannot find.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import rankwise
import shardwise as sw

ROWS, DIM = 7, 4
SHARDINGS = ("table_wise", "row_wise", "column_wise")


def model(device):
    tables = [
        sw.Table(name, rows=ROWS, dim=DIM, features=[f"{name}_ids"], pooling="mean")
        for name in SHARDINGS
    ]
    processors = {"row_wise_ids": sw.PositionWeights(2)}
    return sw.EmbeddingBags(tables, processors=processors, device=device)


def every_row():
    keys = [f"{name}_ids" for name in SHARDINGS]
    return sw.JaggedBatch(keys, torch.arange(ROWS).repeat(3), torch.tensor([3, 0, 4] * 3))


class TensorsMadeFromPython(TorchFunctionMode):
    """Each of these is a copy to the device on every call."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor):
            self.made.append(args)
        return func(*args, **(kwargs or {}))


class TestNoAnonymousConstants(rankwise.RankTestCase):
    ranks = (1, 2, 3, 4)

    def serve(self, bags):
        plan = {name: name for name in SHARDINGS}
        return sw.shard_for_serving(bags, plan, world_size=self.world_size)

    def checked_graph(self, served):
        # Taken first, as FX adds its constants to the graph's own state dict.
        keys = list(served.state_dict())
        graph = sw.trace(served)
        read = [node.target for node in graph.graph.find_nodes(op="get_attr")]
        anonymous = [target for target in read if target not in keys]
        self.assertExpectedInline(f"anonymous: {anonymous}", """anonymous: []""")
        self.assertEqual(set(read), {key for key in keys if ".tables." in key})
        self.assertEqual(list(graph.state_dict()), keys)
        return graph

    def test_a_graph_traced_on_meta_needs_only_the_state_dict(self):
        graph, bags = self.checked_graph(self.serve(model("meta"))), model(self.rank_device)
        graph.load_state_dict(self.serve(bags).state_dict(), assign=True)
        assert_close(graph(every_row()), bags(every_row()))

    def test_a_delta_reaches_the_output(self):
        bags = model(self.rank_device)
        graph = self.checked_graph(self.serve(bags))
        ids = torch.tensor([6, 0, 3])
        for name in SHARDINGS:
            rows = torch.randn(len(ids), DIM, device=self.rank_device)
            sw.update_rows(graph, name, ids, rows)
            bags.tables[name].weight.detach()[ids] = rows
            assert_close(graph(every_row()), bags(every_row()))

    def test_no_call_builds_block_sizes(self):
        served, batch = self.serve(model(self.rank_device)), every_row()
        graph = self.checked_graph(served)
        with TensorsMadeFromPython() as mode:
            served(batch)
            graph(batch)
        self.assertEqual(mode.made, [])

    def test_rank_0_reads_only_named_state(self):
        graph = self.checked_graph(self.serve(model(self.rank_device)))
        targets = [node.target for node in graph.graph.nodes if isinstance(node.target, str)]
        self.assertExpectedInline(
            "\n".join(target for target in targets if target.startswith("ranks.0.")),
            """\
ranks.0.tables.table_wise.weight
ranks.0.tables.row_wise.weight
ranks.0.processors.row_wise_ids
ranks.0.tables.column_wise.weight""",
        )
