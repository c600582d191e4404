"""Every way of waiting for another rank must hand over, and none may invent a deadlock."""

import functools
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from time import sleep

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.distributed_c10d import _get_default_store
from torch.utils.checkpoint import checkpoint

import rankwise

on_both = pytest.mark.ranks(2, backend=["threads", "gloo"], only=True, timeout=60)
on_threads = pytest.mark.ranks(2, backend="threads", only=True, timeout=60)

# Far longer than the tests' own limit: these pass only if no real time is spent on it.
LONG = timedelta(minutes=20)


@on_both
def test_polling_for_another_ranks_file_ends(rank, shared_tmp_path):
    (shared_tmp_path / str(rank)).touch()
    while not (shared_tmp_path / str(1 - rank)).exists():
        time.sleep(0.001)
    (shared_tmp_path / f"again {rank}").touch()
    while not (shared_tmp_path / f"again {1 - rank}").exists():
        sleep(0)
    assert len(list(shared_tmp_path.iterdir())) == 4


@on_both
def test_polling_outlasts_a_rank_that_really_sleeps(rank):
    total, start = torch.ones(3), time.monotonic()
    if rank:
        time.sleep(0.02)
        assert time.monotonic() - start >= 0.02
    work = dist.all_reduce(total[:1], async_op=True)
    while not work.is_completed():
        pass
    future = dist.all_reduce(total[1:], async_op=True).get_future()
    while not future.done():
        pass
    assert total.tolist() == [2, 2, 2]


@on_both
def test_futures_of_two_groups_can_be_taken_in_opposite_orders(rank):
    groups = [dist.new_group(), dist.new_group()][:: 1 if rank else -1]
    futures = [
        dist.all_reduce(torch.ones(1), group=group, async_op=True)
        .get_future()
        .then(lambda future: future.value()[0].item())
        for group in groups
    ]
    assert torch.futures.wait_all(futures) == [2, 2]


@on_both
def test_a_callback_runs_while_its_rank_waits_on_an_event():
    called = threading.Event()
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    future.add_done_callback(lambda _: called.set())
    assert called.wait(30)


@on_both
def test_a_barrier_completes_earlier_async_calls():
    total = torch.ones(1)
    work = dist.all_reduce(total, async_op=True)
    dist.barrier()
    assert total == 2
    work.wait()


@on_both
def test_ddp_does_not_wait_for_a_bucket_until_backward_ends(rank):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    source = torch.ones(2, requires_grad=True)
    hidden = source * rank
    if rank == 0:
        # This runs after DDP has started its all-reduce, which rank 1 joins only once it has.
        source.register_hook(lambda gradient: dist.send(gradient, 1))
    loss = model(hidden).sum()
    if rank == 1:
        dist.recv(torch.empty(2), 0)
    loss.backward()
    assert model.module.weight.grad.tolist() == [[0.5, 0.5]]


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        return self.last(checkpoint(self.first, x, use_reentrant=True))


@pytest.mark.ranks(2, backend="threads", only=True, timeout=60)
@pytest.mark.parametrize("variant", ["plain", "static graph", "hook"])
def test_ddp_that_finishes_inside_a_nested_backward(rank, variant):
    torch.manual_seed(0)
    reference = Recomputed()
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(
        Recomputed(), bucket_cap_mb=1e-6, static_graph=variant == "static graph"
    )
    if variant == "hook":
        model.register_comm_hook(None, default_hooks.allreduce_hook)
    for _ in range(3):
        model(torch.full((2,), 2.0 * rank, requires_grad=True)).sum().backward()
        reference(torch.ones(2, requires_grad=True)).sum().backward()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad)


@on_threads
def test_timeouts_expire_as_soon_as_nothing_else_can_happen(rank):
    total, store = torch.ones(1), _get_default_store()
    if rank == 0:
        work = dist.all_reduce(total, async_op=True)
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(LONG)
        with pytest.raises(dist.DistStoreError, match="absent"):
            store.wait(["absent"], LONG)
        store.set("go", "")
        work.wait(LONG)
    else:
        store.wait(["go"])
        dist.all_reduce(total)
    assert total == 2


@pytest.mark.ranks(2, backend="threads", only=True, check=False)
def test_a_groups_short_timeout_expires(rank):
    group = dist.new_group(timeout=timedelta(seconds=1))
    if rank == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting"):
            dist.barrier(group)


def test_a_groups_long_timeout_does_not_hide_a_deadlock():
    def leave_early():
        group = dist.new_group(timeout=timedelta(minutes=2))
        if dist.get_rank() == 0:
            dist.barrier(group)

    with pytest.raises(rankwise.RankFailure) as caught:
        rankwise.run(leave_early, backend="threads")
    assert (caught.value.kind, list(caught.value.blamed)) == ("deadlock", [1])


@pytest.mark.ranks(4, backend="threads", only=True, check=False, timeout=60)
def test_monitored_barrier_names_the_absent_ranks(rank):
    if rank in (0, 2):
        with pytest.raises(RuntimeError, match="Ranks 1, 3 failed to pass monitoredBarrier"):
            dist.monitored_barrier(timeout=LONG, wait_all_ranks=True)


def use_store(store):
    rank = dist.get_rank()
    store.set(f"from {rank}", f"hello {rank}")
    store.append("log", "x" * (rank + 1))
    store.add("count", rank + 1)
    seen = [store.get(f"from {1 - rank}")]
    dist.barrier()
    seen += [store.add("count", 0), store.multi_get(["log", "from 0"]), store.check(["no"])]
    seen += [store.num_keys() >= 4, store.clone().get("log")]
    own = f"own {rank}"
    seen += [store.compare_set(own, *pair) for pair in [("a", "b"), ("", "c"), ("d", "e")]]
    seen += [store.compare_set(own, "c", "f"), store.delete_key(own), store.delete_key(own)]
    dist.barrier()
    return seen


def use_default_store():
    return use_store(_get_default_store())


def use_file_store(path):
    return use_store(dist.PrefixStore("test", dist.FileStore(str(path), 2)))


def use_tcp_store():
    port = [0]
    if dist.get_rank() == 0:
        store = dist.TCPStore("127.0.0.1", 0, 2, True, wait_for_workers=False)
        port = [store.port]
    dist.broadcast_object_list(port)
    if dist.get_rank() == 1:
        store = dist.TCPStore("127.0.0.1", port[0], 2)
    return use_store(store)


def test_stores_behave_as_on_gloo(tmp_path):
    expected = rankwise.run(use_default_store, backend="gloo")
    options = {"backend": "threads", "timeout": 60}
    assert rankwise.run(use_default_store, **options) == expected
    assert rankwise.run(use_tcp_store, **options) == expected
    on_file = rankwise.run(use_file_store, tmp_path / "store", **options)
    assert [seen[:4] for seen in on_file] == [seen[:4] for seen in expected]


def test_a_store_wait_that_nothing_can_end_is_a_deadlock():
    with pytest.raises(rankwise.RankFailure) as caught:
        rankwise.run(lambda: _get_default_store().get("absent"), backend="threads", timeout=60)
    assert caught.value.kind == "deadlock"


@on_both
def test_new_group_waits_for_its_members(rank, shared_tmp_path):
    if rank == 1:
        time.sleep(0.01)
        (shared_tmp_path / "arrived").touch()
    group = dist.new_group(backend="gloo")
    assert (shared_tmp_path / "arrived").exists()
    assert dist.get_backend(group) == "gloo"
    dist.monitored_barrier(group)


@on_both
@pytest.mark.parametrize("meeting", ["init_method", "store"])
def test_a_test_can_replace_the_default_group(rank, shared_tmp_path, meeting):
    for attempt in range(2):
        dist.destroy_process_group()
        assert not dist.is_initialized()
        path = f"{shared_tmp_path}/{attempt}"
        where = dist.FileStore(path, 2) if meeting == "store" else f"file://{path}"
        with rankwise.unchecked():
            dist.init_process_group("gloo", rank=1 - rank, world_size=2, **{meeting: where})
        ranks = [None, None]
        dist.all_gather_object(ranks, rank, dist.new_group())
        assert (ranks, dist.get_rank()) == ([1, 0], 1 - rank)


@on_threads
def test_a_thread_that_a_rank_starts_knows_its_rank_but_cannot_communicate(rank):
    work = dist.all_reduce(torch.ones(1), async_op=True)
    future = work.get_future()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(dist.get_rank).result() == rank
        for use in (future.wait, work.wait, dist.barrier, dist.new_group):
            with pytest.raises(RuntimeError, match="only a rank's own thread"):
                pool.submit(use).result()
    work.wait()


@on_threads
def test_a_background_checkpoint_fails_clearly(shared_tmp_path):
    saving = dcp.async_save({"x": torch.ones(1)}, checkpoint_id=shared_tmp_path)
    with pytest.raises(BaseException, match="only a rank's own thread"):
        saving.result()


@on_both
def test_a_forked_child_can_sleep_and_knows_its_rank(rank):
    def child():
        time.sleep(0.001)
        raise SystemExit(10 + dist.get_rank())

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 10 + rank


SHARED = {}


@on_threads
def test_another_ranks_group_is_refused(rank):
    SHARED[rank] = dist.group.WORLD
    dist.barrier()
    with pytest.raises(RuntimeError, match=f"belongs to rank {1 - rank}"):
        dist.barrier(SHARED[1 - rank])


@on_both
def test_a_module_that_sleeps_while_two_ranks_import_it(rank, shared_tmp_path, monkeypatch):
    name = f"slow_{shared_tmp_path.stat().st_ino}"
    if rank == 0:
        (shared_tmp_path / f"{name}.py").write_text("import time\ntime.sleep(0.01)\nREADY = True")
    monkeypatch.syspath_prepend(shared_tmp_path)
    dist.barrier()
    assert __import__(name).READY


class Totals:
    @functools.cached_property
    def ranks(self):
        dist.all_reduce(total := torch.ones(1))
        return total.item()


@on_both
def test_a_collective_in_a_cached_property():
    assert Totals().ranks == 2
