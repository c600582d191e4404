"""Decoding and launching, on the arguments that torch itself passes. Nothing is patched."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.dispatch import calls, internals, operators
from rankwise.dispatch.hooks import Chain, Stage
from rankwise.verdict.operation import Operation

A, B, C = (torch.ones(size) for size in (2, 3, 4))
MAX = dist.ReduceOp.MAX
GROUP_TYPE = "__torch__.torch.classes.c10d.ProcessGroup"


class Caught(Exception):
    pass


class Catching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            raise Caught(func.name().removeprefix("c10d::"), args)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def group():
    """Rank 0 of 4, on a backend that carries nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield dist.group.WORLD
    dist.destroy_process_group()


def catch(make_call):
    with pytest.raises(Caught) as caught, Catching():
        make_call()
    name, args = caught.value.args
    return operators.find_operators()[name], args


def by_identity(operation):
    return operation._replace(
        inputs=[id(tensor) for tensor in operation.inputs],
        outputs=[id(tensor) for tensor in operation.outputs],
    )


def with_max(options):
    options.reduceOp = MAX
    return options


CALLS = [
    (lambda g: g.allreduce([A], MAX), Operation("all_reduce", [A], reduce_op="MAX")),
    (lambda g: g.allreduce_coalesced([A, B]), Operation("all_reduce_coalesced", [A, B], (), "SUM")),
    (lambda g: g.allgather([[B, C]], [A]), Operation("all_gather", [A], [B, C])),
    (
        lambda g: g.allgather_coalesced([[B], [C]], [A]),
        Operation("all_gather_coalesced", [A], [B, C]),
    ),
    (lambda g: g._allgather_base(C, A), Operation("all_gather_into_tensor", [A], [C])),
    (
        lambda g: g.allgather_into_tensor_coalesced([C], [A]),
        Operation("all_gather_into_tensor_coalesced", [A], [C]),
    ),
    (lambda g: g.alltoall([B], [A]), Operation("all_to_all", [A], [B])),
    (
        lambda g: g.alltoall_base(B, A, [1, 2], [2, 0]),
        Operation("all_to_all_single", [A], [B], input_splits=[2, 0], output_splits=[1, 2]),
    ),
    (lambda g: g.barrier(), Operation("barrier")),
    (lambda g: g.broadcast(A, 3), Operation("broadcast", [A], root=3)),
    (lambda g: g.gather([B, C], A, 0), Operation("gather", [A], [B, C], root=0)),
    (lambda g: g.monitored_barrier(), Operation("monitored_barrier")),
    (lambda g: g.recv([A], 2, 7), Operation("recv", [A], peer=2, tag=7)),
    (lambda g: g.recv_anysource([A], 7), Operation("recv", [A], tag=7)),
    (lambda g: g.reduce(A, 3, MAX), Operation("reduce", [A], reduce_op="MAX", root=3)),
    (lambda g: g.reduce_scatter(A, [B, C], MAX), Operation("reduce_scatter", [B, C], [A], "MAX")),
    (
        lambda g: g._reduce_scatter_base(A, C, with_max(dist.ReduceScatterOptions())),
        Operation("reduce_scatter_tensor", [C], [A], "MAX"),
    ),
    (
        lambda g: g.reduce_scatter_tensor_coalesced([A], [C]),
        Operation("reduce_scatter_tensor_coalesced", [C], [A], "SUM"),
    ),
    (lambda g: g.scatter(A, [B, C], 0), Operation("scatter", [B, C], [A], root=0)),
    (lambda g: g.send([A], 2, 7), Operation("send", [A], peer=2, tag=7)),
]


@pytest.mark.parametrize(("make_call", "expected"), CALLS, ids=[each.op for _, each in CALLS])
def test_each_operator_is_read(group, make_call, expected):
    operator, args = catch(lambda: make_call(group))
    call = calls.OperatorCall(operator, internals.CPU_KEYS, args, None)
    assert by_identity(call.operation) == by_identity(expected)
    assert call.group is group


def test_the_table_has_every_operator_of_this_torch():
    assert set(operators.find_operators()) - set(operators.TABLE) == set()
    assert set(operators.TABLE) - set(operators.find_operators()) <= {"gather_into_tensor_"}


def test_an_operator_that_takes_a_group_is_found_though_the_table_lacks_it():
    library = torch.library.Library("rankwise_future", "DEF")
    library.define(f"shuffle_(Tensor tensor, {GROUP_TYPE} group) -> ()")
    library.define("check(Tensor tensor) -> ()")
    found = operators.find_operators("rankwise_future")
    assert list(found) == ["shuffle_"]
    assert found["shuffle_"].read((A, None)) == Operation("unknown")


def test_a_renamed_parameter_is_refused():
    row = operators.Row("broadcast", "tensors", root="source")
    with pytest.raises(AttributeError, match="c10d::broadcast_ has no parameter 'source'"):
        operators.Operator(torch.ops.c10d.broadcast_.default, row)


def test_other_arguments_are_given_by_name(group):
    operator, args = catch(lambda: group.broadcast(A, 3))
    call = calls.OperatorCall(operator, internals.CPU_KEYS, args[:4], None)
    assert call.argument("root_rank", None) == 3
    assert call.argument("timeout", "left out") == "left out"
    assert call.argument("tag", "not a parameter") == "not a parameter"


def kernel_with(hook, operator):
    chain = Chain(lambda call: call.launch())
    chain.add(Stage.FOLLOW, hook)
    return calls.kernel_for(operator, chain)


def test_a_restated_call_is_launched_and_the_caller_gets_its_own_tensors_back(group):
    def restate(proceed, call):
        call.ticket = 5
        other = call.restated(call.keys, ([B], *call.args[1:]))
        seen.append((call.caller.f_code.co_name, other.ticket, proceed(other), other.result[0]))
        return other.work

    seen = []
    operator, args = catch(lambda: group.allreduce([A]))
    tensors, boxed = kernel_with(restate, operator)(internals.CPU_KEYS, *args)
    ((caller, ticket, work, launched),) = seen
    assert caller.startswith("test_a_restated_call")
    assert ticket == 5
    assert launched[0] is B
    assert tensors[0] is A
    assert dist.Work.unbox(boxed) is work


def test_a_call_on_meta_tensors_passes_no_hook(group, monkeypatch):
    operator, args = catch(lambda: group.allreduce([A.to("meta")]))
    monkeypatch.setattr(operator, "redispatch", lambda keys, *args: "left to torch")
    kernel = kernel_with(lambda proceed, call: pytest.fail("a hook ran"), operator)
    assert kernel(torch._C.DispatchKeySet(internals.META), *args) == "left to torch"
