"""Served models and their graphs."""

import copy
import io
from dataclasses import replace

import pytest
import torch
from expecttest import assert_expected_inline
from torch import fx, nn
from torch.testing import assert_close

import shardwise as sw
from suites.runtime.devices import gpu
from suites.runtime.embeddings.programs import MIXED_PLAN, SHARDINGS, mixed_batch, mixed_model


def one_table(name="items", feature="clicks", rows=5):
    table = sw.Table(name, rows=rows, dim=2, features=[feature], pooling="mean")
    return sw.EmbeddingBags([table], processors={feature: sw.PositionWeights(2)})


def traced(bags, plan, world_size=2):
    return sw.trace(sw.shard_for_serving(bags, plan, world_size=world_size))


def listing(graph):
    """A line a call, with attribute reads and indexing folded into the arguments."""

    def text(node):
        if node.op == "get_attr":
            return node.target
        if getattr(node.target, "__name__", "") == "getitem":
            return f"{text(node.args[0])}[{node.args[1]}]"
        return node.name

    lines = []
    for node in graph.graph.nodes:
        arguments = ", ".join(map(str, fx.map_arg(node.args, text))).replace("'", "")
        if node.op == "output":
            lines.append(f"return {arguments}")
        elif node.op != "placeholder" and text(node) == node.name:
            target = getattr(node.target, "__name__", node.target)
            lines.append(f"{node.name} = {target}({arguments})")
    return "\n".join(lines)


def test_the_table_wise_graph():
    assert_expected_inline(
        listing(traced(one_table("t", "f"), {"t": "table_wise"})),
        """\
split_batch = split_batch(batch, ((f, 5),))
send = send(split_batch[0], ranks.0.tables.t.weight)
ids_and_positions = ids_and_positions(send)
ranks_0_processors_f = ranks.0.processors.f(ids_and_positions[0], ids_and_positions[1])
weigh = weigh(send, f, ranks_0_processors_f, ranks.0.tables.t.weight)
look_up = look_up(weigh, ranks.0.tables.t.weight, 0)
merge = merge(split_batch[0], [look_up], table_wise, mean, ranks.0.tables.t.weight)
return {f: merge}""",
    )


def test_the_row_wise_graph():
    assert_expected_inline(
        listing(traced(one_table("t", "f"), {"t": "row_wise"})),
        """\
split_batch = split_batch(batch, ((f, 5),))
split_rows = split_rows(split_batch[0], 3, 2)
send = send(split_rows[0], ranks.0.tables.t.weight)
ids_and_positions = ids_and_positions(send)
ranks_0_processors_f = ranks.0.processors.f(ids_and_positions[0], ids_and_positions[1])
weigh = weigh(send, f, ranks_0_processors_f, ranks.0.tables.t.weight)
look_up = look_up(weigh, ranks.0.tables.t.weight, 0)
send_1 = send(split_rows[1], ranks.1.tables.t.weight)
ids_and_positions_1 = ids_and_positions(send_1)
ranks_1_processors_f = ranks.1.processors.f(ids_and_positions_1[0], ids_and_positions_1[1])
weigh_1 = weigh(send_1, f, ranks_1_processors_f, ranks.1.tables.t.weight)
look_up_1 = look_up(weigh_1, ranks.1.tables.t.weight, 3)
merge = merge(split_batch[0], [look_up, look_up_1], row_wise, mean, ranks.0.tables.t.weight)
return {f: merge}""",
    )


def test_the_column_wise_graph_with_no_processor():
    bags = sw.EmbeddingBags([sw.Table("t", rows=5, dim=2, features=["f"])])
    assert_expected_inline(
        listing(traced(bags, {"t": "column_wise"})),
        """\
split_batch = split_batch(batch, ((f, 5),))
send = send(split_batch[0], ranks.0.tables.t.weight)
look_up = look_up(send, ranks.0.tables.t.weight, 0)
send_1 = send(split_batch[0], ranks.1.tables.t.weight)
look_up_1 = look_up(send_1, ranks.1.tables.t.weight, 0)
merge = merge(split_batch[0], [look_up, look_up_1], column_wise, sum, ranks.0.tables.t.weight)
return {f: merge}""",
    )


def test_all_state_is_under_its_rank():
    assert_expected_inline(
        "\n".join(traced(mixed_model(), MIXED_PLAN).state_dict()),
        """\
ranks.0.tables.table_wise.weight
ranks.0.tables.row_wise.weight
ranks.0.tables.column_wise.weight
ranks.0.processors.row_wise_ids.weight
ranks.0.processors.column_wise_ids.slope
ranks.0.processors.column_wise_ids.offset
ranks.1.tables.row_wise.weight
ranks.1.tables.column_wise.weight
ranks.1.processors.row_wise_ids.weight
ranks.1.processors.column_wise_ids.slope
ranks.1.processors.column_wise_ids.offset""",
    )


def test_a_row_wise_mean_divides_by_the_whole_bag():
    bags = one_table(rows=4)
    bags.tables["items"].weight.detach().copy_(torch.arange(4.0).view(4, 1))
    batch = sw.JaggedBatch(["clicks"], torch.tensor([1, 3]), torch.tensor([2]))
    assert traced(bags, {"items": "row_wise"})(batch)["clicks"].tolist() == [[2, 2]]


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_no_samples_no_ids_and_ranks_that_hold_nothing(sharding):
    served = sw.shard_for_serving(one_table(rows=1), {"items": sharding}, world_size=4)
    keys = set(served.state_dict())
    graph = sw.trace(served)
    assert {node.target for node in graph.graph.find_nodes(op="get_attr")} <= keys
    for lengths in ([], [0, 0]):
        batch = sw.JaggedBatch(["clicks"], torch.tensor([]), torch.tensor(lengths))
        assert_close(graph(batch), {"clicks": torch.zeros(len(lengths), 2)})


@pytest.mark.parametrize(
    "name",
    ["items", "type", "forward", "weight", "training", "children", "class", "0", 'a "b"', "ﬁ-x"],
)
def test_any_name_without_a_dot_works(name):
    bags = one_table(name, name).eval()
    assert list(bags.state_dict()) == [f"tables.{name}.weight", f"processors.{name}.weight"]
    graph = copy.deepcopy(reopened(traced(bags, {name: "row_wise"}))).eval()
    sw.update_rows(graph, name, torch.tensor([4]), torch.ones(1, 2))
    bags.tables[name].weight.detach()[4] = 1
    batch = sw.JaggedBatch([name], torch.tensor([1, 4, 2]), torch.tensor([2, 1]))
    assert_close(graph(batch), bags(batch))


@pytest.mark.ranks(2)
def test_awkward_names_train_too():
    for name in ("items", "type", "training", "children"):
        bags = one_table(name, name)
        trained = sw.shard_embeddings(bags, {name: "row_wise"}, device=gpu()).train()
        bags.load_state_dict(sw.full_state_dict(trained))
        batch = sw.JaggedBatch([name], torch.tensor([1, 4, 2]), torch.tensor([2, 1]))
        assert_close(trained(batch), bags(batch), check_device=False)


def test_a_table_may_hide_a_method_that_converts_modules():
    bags = one_table("type")
    assert bags.get_parameter("tables.type.weight") is bags.tables["type"].weight
    assert bags.type(torch.float64).tables["type"].weight.dtype == torch.float64


class Noisy(nn.Dropout):
    def forward(self, ids, positions):
        return super().forward(torch.ones(len(ids)))


def test_a_served_model_is_an_independent_copy_for_inference():
    bags, batch = mixed_model(), mixed_batch(0)
    bags.processors["table_wise_ids"] = Noisy()
    served = sw.shard_for_serving(bags, MIXED_PLAN, world_size=1)
    assert bags.training and all(parameter.requires_grad for parameter in bags.parameters())
    expected = bags.eval()(batch)
    for tensor in bags.state_dict().values():
        tensor.zero_()
    for module in (served, sw.trace(served)):
        assert not module.training
        assert_close(module(batch), expected)
        assert not any(output.requires_grad for output in module(batch).values())


class Softmax(nn.Module):
    """Gives each id a weight that depends on all the others."""

    def forward(self, ids, positions):
        return (ids - positions).double().softmax(0)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_processor_sees_all_the_ids_of_its_feature(sharding):
    bags, batch = mixed_model(), mixed_batch(0)
    batch = replace(batch, weights=torch.rand(len(batch.values)))
    bags.processors["row_wise_ids"] = Softmax()
    served = sw.shard_for_serving(bags, {"row_wise": sharding}, world_size=3)
    for module in (served, sw.trace(served)):
        assert_close(module(batch), bags(batch))


def reopened(graph):
    saved = io.BytesIO()
    torch.save(graph, saved)
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)


FORMS = {
    "served": lambda served: served,
    "graph": sw.trace,
    "copied": lambda served: copy.deepcopy(sw.trace(served)),
    "reopened": lambda served: reopened(reopened(sw.trace(served))),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_load_that_raises_changes_nothing(form):
    def zeros(plan=MIXED_PLAN, world_size=2):
        state = sw.shard_for_serving(mixed_model(), plan, world_size=world_size).state_dict()
        for tensor in state.values():
            tensor.zero_()
        return state

    module = FORMS[form](sw.shard_for_serving(mixed_model(), MIXED_PLAN, world_size=2))
    before, good = copy.deepcopy(module.state_dict()), zeros()
    last = list(good)[-1]
    partial = {key: value for key, value in good.items() if key != last}
    bad = {
        "size mismatch": zeros(MIXED_PLAN | {"column_wise": "row_wise"}),
        "Unexpected key": zeros(world_size=3),
        "Missing key": partial,
    }
    for message, state in bad.items():
        for assign in (False, True):
            with pytest.raises(RuntimeError, match=message):
                module.load_state_dict(state, assign=assign)
    with pytest.raises(RuntimeError, match="meta"):
        module.load_state_dict(good | {last: good[last].to("meta")})
    assert_close(module.state_dict(), before)

    assert module.load_state_dict(partial, strict=False).missing_keys == [last]
    assert_close(dict(module.state_dict()), good | {last: before[last]})
    module.load_state_dict(good)
    for tensor in good.values():  # the trial must not make the real load share them
        tensor.add_(1)
    assert not any(tensor.any() for tensor in module.state_dict().values())


@pytest.mark.ranks(1, device="accelerator")
def test_a_batch_moves_to_a_device_with_its_dtypes_and_gradient(rank_device):
    bags, weights = one_table(), torch.tensor([2.0, 3.0], requires_grad=True)
    batch = sw.JaggedBatch(["clicks"], torch.tensor([1, 4]).int(), torch.tensor([2]), weights)
    moved = batch.to(rank_device, non_blocking=True)
    for name in ("values", "lengths", "weights"):
        assert getattr(batch, name).is_cpu
        assert getattr(moved, name).device.type == rank_device.type
        assert_close(getattr(moved, name).cpu(), getattr(batch, name))
    gradients = [torch.autograd.grad(bags(b)["clicks"].sum(), weights) for b in (moved, batch)]
    assert_close(*gradients)
    listed = sw.JaggedBatch(["clicks"], [1, 4], [2]).to(rank_device)
    assert_close(bags(listed), bags(replace(batch, weights=None)))


def test_graphs_of_one_meta_model_come_alive_separately():
    skeleton = sw.shard_for_serving(mixed_model("meta"), MIXED_PLAN, world_size=2)
    pairs = [(sw.trace(skeleton), bags) for bags in (mixed_model(), mixed_model())]
    pairs[1][1].processors["row_wise_ids"].weight.detach().add_(1)
    for graph, bags in pairs:
        state = sw.shard_for_serving(bags, MIXED_PLAN, world_size=2).state_dict()
        graph.load_state_dict(state, assign=True)
    for graph, bags in pairs:
        assert_close(graph(mixed_batch(0)), bags(mixed_batch(0)))


@pytest.mark.ranks(1, device="accelerator")
def test_each_rank_computes_on_its_device_and_outputs_land_on_rank_0s(rank_device):
    for kinds in ([rank_device.type, "cpu"], ["cpu", rank_device.type]):
        bags = mixed_model()
        graph = sw.trace(sw.shard_for_serving(bags, MIXED_PLAN, world_size=2, devices=kinds))
        for key, tensor in graph.state_dict().items():
            assert tensor.device.type == kinds[int(key.split(".")[1])]
        for name in SHARDINGS:
            sw.update_rows(graph, name, torch.tensor([0, 10]), torch.ones(2, 5))
            bags.tables[name].weight.detach()[[0, 10]] = 1
        batch = mixed_batch(0)
        batch = replace(batch, weights=torch.rand(len(batch.values)))
        for given in (batch, replace(batch, values=batch.values.to(rank_device))):
            pooled = graph(given)
            assert {output.device.type for output in pooled.values()} == {kinds[0]}
            assert_close({key: output.cpu() for key, output in pooled.items()}, bags(batch))
