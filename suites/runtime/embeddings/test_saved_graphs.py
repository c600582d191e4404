"""A saved graph opens in a new process, and in every later release."""

import pickle
import pickletools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import shardwise as sw
from shardwise.serving import stored
from suites.runtime.embeddings.programs import MIXED_PLAN, mixed_batch, mixed_model

# Each was written by `torch.save(sample_graph(), path)` in the release that it is named after.
# Never write one again: add a file when graphs begin to use a new name.
SAVED = sorted((Path(__file__).parent / "saved").glob("*.pt"))

SERVE = """
import sys, torch
graph = torch.load(sys.argv[1], weights_only=False)
import shardwise as sw
sw.update_rows(graph, "row_wise", torch.arange(11), torch.ones(11, 5))
torch.save(graph(sw.JaggedBatch(*torch.load(sys.argv[2]))), sys.argv[3])
"""


def sample_graph():
    """Uses every stored name. Row i of each table is [i, 10 i]; position weights are 1 and 2."""
    plan = {"class": "table_wise", "rows": "row_wise", "type": "column_wise"}
    tables = [
        sw.Table(name, rows=4, dim=2, features=[name], pooling="mean" if name == "rows" else "sum")
        for name in plan
    ]
    # A processor that is not ours, and that any release can import: it gives |id - position|.
    tables.append(sw.Table("other", rows=4, dim=2, features=["other"]))
    plan["other"] = "row_wise"
    processors = {"rows": sw.PositionWeights(2), "other": torch.nn.L1Loss(reduction="none")}
    bags = sw.EmbeddingBags(tables, processors=processors)
    state = {
        f"tables.{name}.weight": torch.tensor([[i, 10.0 * i] for i in range(4)]) for name in plan
    }
    bags.load_state_dict({**state, "processors.rows.weight": torch.tensor([1.0, 2.0])})
    return sw.trace(sw.shard_for_serving(bags, plan, world_size=2))


def names_in(graph):
    """Every name of shardwise's that loading `graph` would import."""
    names = set()
    for opcode, argument, _ in pickletools.genops(pickle.dumps(graph, protocol=2)):
        if opcode.name == "GLOBAL":
            names.add(argument.replace(" ", "."))
        elif isinstance(argument, str):
            names.update(map(".".join, re.findall(r"from (\S+) import (\w+)", argument)))
    return {name for name in names if name.startswith("shardwise")}


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.name)
def test_a_graph_from_an_earlier_release_serves_and_takes_updates(path):
    graph = torch.load(path, weights_only=False)
    before = {"class": [[4, 40]], "rows": [[3.5, 35]], "type": [[4, 40]]}
    after = {"class": [[6, 17]], "rows": [[5.5, 12]], "type": [[6, 17]]}
    if path.name != "0.1.0.pt":
        before["other"], after["other"] = [[7, 70]], [[11, 24]]
    batch = sw.JaggedBatch(list(before), [1, 3] * len(before), [2] * len(before))
    pooled = {feature: output.tolist() for feature, output in graph(batch).items()}
    assert pooled == before
    for name in pooled:
        sw.update_rows(graph, name, torch.tensor([3]), torch.tensor([[5.0, 7.0]]))
    pooled = {feature: output.tolist() for feature, output in graph(batch).items()}
    assert pooled == after


def test_graphs_hold_only_kept_names_and_the_saved_ones_cover_them_all():
    kept = {
        f"{stored.__name__}.{name}"
        for name, value in vars(stored).items()
        if getattr(value, "__module__", None) == stored.__name__
    }
    kept.add("shardwise.PositionWeights")
    assert names_in(sample_graph()) <= kept
    assert set().union(*(names_in(torch.load(path, weights_only=False)) for path in SAVED)) == kept


def test_a_new_process_gives_the_same_output(tmp_path, pytestconfig):
    bags, batch = mixed_model(), mixed_batch(0)
    graph, request, answer = (tmp_path / name for name in ("graph", "request", "answer"))
    torch.save(sw.trace(sw.shard_for_serving(bags, MIXED_PLAN, world_size=3)), graph)
    torch.save((batch.keys, batch.values, batch.lengths), request)
    # From the root, where the class of the model's own processor can be imported.
    command = [sys.executable, "-c", SERVE, graph, request, answer]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
    bags.tables["row_wise"].weight.detach().fill_(1)
    assert_close(torch.load(answer), bags(batch))
