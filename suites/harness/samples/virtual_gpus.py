"""What virtual GPUs do beyond CUDA's rules. It runs in a session that has two of them."""

import linecache
import multiprocessing
import pickle
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.devices import virtual
from rankwise.devices.virtual import kernels, plans
from rankwise.verdict.race import Cause

HOST = -1


@pytest.fixture(autouse=True)
def races():
    found = []
    virtual.reset()
    virtual.report_races(found.append)
    yield found
    assert found == []


def take(races):
    (race,) = races
    races.clear()
    return race


def source(access):
    return linecache.getline(*access.place[:2]).strip()


def ready(*shape):
    tensor = torch.zeros(shape, device="cuda")
    torch.cuda.synchronize()
    return tensor


def on_side(action):
    with torch.cuda.stream(torch.cuda.Stream()):
        action()


def test_a_race_names_both_lines_once_and_gives_the_fix(races):
    side, bucket, sums = torch.cuda.Stream(), ready(4), []
    for step in range(3):
        bucket.fill_(step)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            sums.append(bucket.sum())
    race = pickle.loads(pickle.dumps(take(races)))
    name = f"stream {side.stream_id}"
    assert race.summary == f"wrote a tensor on the default stream while {name} may still read it"
    assert race.fix == "torch.cuda.current_stream().wait_stream(side)"
    assert [(a.stream, a.writes, a.tensor, source(a)) for a in (race.earlier, race.now)] == [
        (name, False, "float32[4]", "sums.append(bucket.sum())"),
        ("default stream", True, "float32[4]", "bucket.fill_(step)"),
    ]


def test_a_race_inside_a_library_names_the_line_that_called_it(races):
    layer, x = torch.nn.Linear(2, 2).cuda(), ready(2)
    on_side(x.zero_)
    layer(x)
    now = take(races).now
    assert (source(now), now.inner[0]) == ("layer(x)", torch.nn.modules.linear.__file__)


def test_views_race_exactly_when_they_share_a_byte(races):
    def views(x):
        halves = x.view(torch.int16)
        yield from (x, x.T, x[:2], x[2:], x[:, :3], x[:, 3:], x[::2, ::2], x[1::2, 1::3])
        yield from (x.diagonal(), x[1, 1], x[:0], halves[:, ::2], halves[:, 1::2])

    count = len(list(views(torch.zeros(4, 6))))
    for first, second in torch.cartesian_prod(*[torch.arange(count)] * 2).tolist():
        marked = list(views(torch.zeros(4, 6)))
        marked[first].fill_(-1 if marked[first].dtype == torch.int16 else 1.1)
        virtual.reset()
        ours = list(views(ready(4, 6)))
        on_side(ours[first].zero_)
        ours[second].clone()
        assert bool(races) == bool(marked[second].any()), (first, second)
        races.clear()


def test_a_loop_over_a_buffer_is_remembered_whole(races):
    x = ready(5000)
    on_side(lambda: [element.zero_() for element in x])
    x[0].clone()
    assert take(races).cause is Cause.STREAMS


def test_a_partial_write_does_not_hide_an_earlier_one(races):
    x = ready(4)
    on_side(lambda: (x.zero_(), x[:2].zero_(), x.sum()))
    x[3].clone()
    assert take(races).earlier.writes


@pytest.mark.parametrize("which", ["earlier", "later"])
def test_an_unchecked_access_races_with_nothing(races, which):
    x = ready(4)
    unchecked = virtual.unchecked()(x.zero_)
    on_side(unchecked if which == "earlier" else x.zero_)
    (unchecked if which == "later" else x.zero_)()
    assert races == []
    on_side(x.zero_)
    assert take(races).cause is Cause.STREAMS


def test_a_reset_forgets_what_was_under_way():
    x = ready(4)
    torch.cuda.set_stream(torch.cuda.Stream())
    x.zero_()
    torch.cuda.set_device(1)
    virtual.reset()
    assert torch.cuda.current_stream() == torch.cuda.default_stream(0)
    x.zero_()


def test_thread_ranks_have_their_own_order_and_memory(races):
    contexts, running = virtual.RankContexts(), [HOST]

    def switch(rank):
        contexts.leave(running.pop())
        contexts.enter(rank)
        running.append(rank)

    switch(0)
    x = ready(128)
    on_side(x.zero_)
    switch(1)
    torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() == 0
    switch(0)
    assert torch.cuda.memory_allocated() == 512
    x.zero_()
    switch(HOST)
    assert take(races).cause is Cause.STREAMS


def backward_thread():
    virtual.reset()
    x, threads = torch.ones(2, device="cuda:1", requires_grad=True), []
    x.register_hook(lambda grad: threads.append(threading.current_thread()))
    (x * 2).sum().backward()
    assert threads == [threading.current_thread()]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_backward_stays_on_its_thread_and_works_in_a_fork():
    backward_thread()
    child = multiprocessing.get_context("fork").Process(target=backward_thread)
    child.start()
    child.join()
    assert child.exitcode == 0


class Collective:
    """Sets a tensor to 1 on a stream of its own, but only once it is waited for."""

    def __init__(self, tensor, stream=None):
        self.stream = stream or virtual.private_stream(tensor.device, "the group's stream")
        self.stream.wait_stream(torch.cuda.current_stream())
        view = virtual.host_view(tensor)
        self.job = virtual.enqueue(
            "all_reduce",
            self.stream,
            writes=[tensor],
            wait=lambda: view.fill_(1),
            poll=lambda: False,
        )
        self.event = self.stream.record_event()


def test_a_job_is_waited_for_only_when_its_bytes_are_needed():
    x, y, other = ready(2), ready(2), ready(2)
    first = Collective(x)
    second = Collective(y, first.stream)
    second.event.wait()
    other.add_(1)
    assert not torch.cuda.current_stream().query()
    assert (second.job.predecessors(), first.job.is_over) == ([first.job], False)
    doubled = x * 2
    assert (first.job.is_over, second.job.is_over) == (True, False)
    assert doubled.tolist() == [2, 2]


@pytest.mark.parametrize(
    "synchronize",
    [
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().synchronize(),
        lambda x: torch.cuda.current_stream().record_event().synchronize(),
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: torch.ones(1).cuda(),
        lambda x: x.nonzero(),
    ],
)
def test_the_host_waits_for_the_jobs_before_a_synchronisation(synchronize):
    other = ready(2)
    collective = Collective(ready(2))
    collective.event.wait()
    synchronize(other)
    assert collective.job.is_over


def test_what_a_wait_raises_reaches_the_caller():
    x = ready(2)
    virtual.enqueue("recv", torch.cuda.current_stream(), writes=[x], wait=sys.exit)
    with pytest.raises(SystemExit):
        x.sum()


def test_a_collectives_tensor_is_safe_only_on_the_stream_that_waited(races):
    x = ready(2)
    Collective(x).event.wait()
    x.sum()
    assert races == []
    on_side(x.sum)
    race = take(races)
    assert race.cause is Cause.COLLECTIVE
    assert race.summary.endswith("while all_reduce may still write it")


def test_a_private_streams_id_is_used_again_only_after_it_and_its_test_are_gone():
    kept, dropped = (virtual.private_stream(0, name) for name in ("kept", "dropped"))
    free = dropped.stream_id
    del dropped
    assert virtual.private_stream(0, "same test").stream_id not in (kept.stream_id, free)
    virtual.reset()
    assert virtual.private_stream(0, "next test").stream_id == free


def test_a_host_view_outlives_the_allocation():
    x = torch.arange(6.0, device="cuda")
    view, before = virtual.host_view(x[1::2]), torch.cuda.memory_allocated()
    x.untyped_storage().resize_(0)
    assert (view.tolist(), torch.cuda.memory_allocated()) == ([1, 3, 5], before - 512)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        x.sum()


def test_a_dispatch_mode_sees_nothing_of_ours(races):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **(kwargs or {}))

    x, seen = ready(2), []
    on_side(x.zero_)
    with Log():
        x.erfc_()
        virtual.host_view(x)
        x.untyped_storage().resize_(0)
    assert (seen, take(races).now.operator) == (["aten.erfc_.default"], "erfc_")


def test_somebodys_operator_runs_its_cpu_kernel(races):
    library = torch.library.Library("somebody", "DEF")
    library.define("fill(Tensor(a!) x) -> ()")
    library.impl("fill", lambda x: x.numpy().fill(7), "CPU")
    x = ready(2)
    on_side(lambda: torch.ops.somebody.fill(x))
    assert x.tolist() == [7, 7]
    assert take(races).earlier.operator == "somebody::fill"


def build_an_extension():
    from torch.utils.cpp_extension import CUDAExtension

    CUDAExtension("kernel", ["kernel.cu"])


def launch_a_triton_kernel():
    triton = pytest.importorskip("triton")

    @triton.jit
    def kernel():
        pass

    kernel[(1,)]()


@pytest.mark.parametrize(
    ("what", "action"),
    [
        ("CUDA graphs", lambda: torch.cuda.CUDAGraph()),
        ("CUDA graphs", lambda: torch.cuda.make_graphed_callables(torch.sin, (ready(2),))),
        (r"CUDA C\+\+", lambda: torch.cuda._compile_kernel("", "kernel")),
        (r"CUDA C\+\+", build_an_extension),
        (r"CUDA C\+\+", lambda: torch.cudnn_grid_sampler(ready(1, 1, 2, 2), ready(1, 2, 2, 2))),
        ("Triton", launch_a_triton_kernel),
        ("Memory pools", lambda: torch.cuda.MemPool()),
        ("Memory snapshots", lambda: torch.cuda.memory_snapshot()),
        ("between processes", lambda: ForkingPickler.dumps(ready(2))),
        ("compressed", lambda: ready(2, 2).to_sparse_csr()),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_what_needs_a_real_gpu_says_so(what, action):
    with pytest.raises(NotImplementedError, match=what) as caught:
        action()
    assert "virtual GPUs" in str(caught.value)


def test_the_default_compiler_says_that_it_generates_nothing(races):
    x = ready(2)
    on_side(x.zero_)
    with pytest.warns(UserWarning, match='as "aot_eager"'):
        assert torch.compile(lambda x: x + 1, mode="reduce-overhead")(x).tolist() == [1, 1]
    assert take(races).now.operator == "add"


def test_the_number_of_devices_is_fixed():
    with pytest.raises(RuntimeError, match="already has 2 virtual GPUs"):
        virtual.install(3, is_users=bool)


def test_every_operator_and_argument_that_is_named_exists():
    known = set(torch._C._dispatch_get_all_op_names())
    tables = kernels.ON_DEVICE, kernels.ABOVE_AUTOGRAD, kernels.SECOND_WAYS
    assert {f"aten::{name}" for table in tables for name in table} - known == set()
    named = plans.METADATA | plans.SPARSE_METADATA | plans.ALLOCATING | plans.SYNCING
    assert named - {name.partition(".")[0] for name in known} == set()
    for name, argument in plans.ROLES:
        schemas = torch._C._jit_get_schemas_for_operator(name)
        assert argument in {each.name for schema in schemas for each in schema.arguments}, name
