"""`update_rows` writes a delta to the right shards, all of it or none."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import shardwise as sw
from suites.runtime.embeddings.programs import MIXED_PLAN, SHARDINGS, mixed_model, seeded

# A bag for each row, so that the output shows all of every table.
EVERY_ROW = sw.JaggedBatch(
    [f"{name}_ids" for name in SHARDINGS], torch.arange(11).repeat(3), torch.ones(33).long()
)


def serve(world_size=3):
    return sw.shard_for_serving(mixed_model(), MIXED_PLAN, world_size=world_size)


@settings(seeded, max_examples=40)
@given(
    st.sampled_from(SHARDINGS),
    st.integers(1, 7),
    st.lists(st.integers(0, 10), max_size=15),
    st.sampled_from([torch.int32, torch.int64]),
    st.booleans(),
)
def test_a_delta_is_a_write_of_each_row_in_turn(name, world_size, ids, dtype, through_graph):
    bags, served = mixed_model(), serve(world_size)
    graph = sw.trace(served)
    rows = torch.arange(5.0 * len(ids), requires_grad=True).view(len(ids), 5)
    sw.update_rows(graph if through_graph else served, name, tensor(ids, dtype=dtype), rows)
    for row, values in zip(ids, rows.detach(), strict=True):
        bags.tables[name].weight.detach()[row] = values
    assert_close(graph(EVERY_ROW), bags(EVERY_ROW))
    assert_close(served(EVERY_ROW), bags(EVERY_ROW))


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"ids": tensor([0, 11])}, ValueError, "table 'row_wise' got id 11"),
        ({"ids": tensor([0, -1])}, ValueError, "table 'row_wise' got id -1"),
        ({"ids": tensor([0.0, 1.0])}, TypeError, "ids for table 'row_wise' has dtype"),
        ({"rows": torch.ones(2, 4)}, ValueError, r"shape \[2, 4\]. Pass \[2, 5\]"),
        ({"rows": torch.ones(1, 5)}, ValueError, r"shape \[1, 5\]. Pass \[2, 5\]"),
        ({"rows": torch.ones(2, 5).long()}, TypeError, "torch.int64"),
        ({"rows": torch.ones(2, 5).to_sparse()}, TypeError, "sparse_coo"),
        ({"rows": torch.ones(2, 5, device="meta")}, TypeError, "on meta"),
        ({"rows": None}, TypeError, "is a NoneType"),
        ({"table_name": "rows"}, ValueError, "No table is named 'rows'.*'row_wise'"),
        ({"graph": mixed_model()}, TypeError, "EmbeddingBags, which has no served tables"),
    ],
)
def test_a_bad_delta_writes_nothing(changes, kind, message):
    graph = sw.trace(serve())
    good = {"table_name": "row_wise", "ids": tensor([0, 10]), "rows": torch.ones(2, 5)}
    with pytest.raises(kind, match=message):
        sw.update_rows(**{"graph": graph, **good, **changes})
    assert_close(graph.state_dict(), serve().state_dict(), rtol=0, atol=0)


class InterruptSecondWrite(TorchFunctionMode):
    writes = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.writes += func is torch.Tensor.index_copy_
        if func is torch.Tensor.index_copy_ and self.writes == 2:
            raise KeyboardInterrupt
        return func(*args, **(kwargs or {}))


def test_an_interrupted_delta_is_undone():
    served = serve()
    with pytest.raises(KeyboardInterrupt), InterruptSecondWrite():
        sw.update_rows(served, "column_wise", tensor([0, 10]), torch.ones(2, 5))
    assert_close(served.state_dict(), serve().state_dict(), rtol=0, atol=0)


def test_weights_made_in_inference_mode_can_be_updated_outside_it():
    served = serve()
    with torch.inference_mode():
        served.load_state_dict(copy.deepcopy(served.state_dict()), assign=True)
    sw.update_rows(served, "table_wise", [3], torch.ones(1, 5))
    assert served(EVERY_ROW)["table_wise_ids"][3].tolist() == [1] * 5
