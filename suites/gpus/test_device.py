"""Devices, streams, generators and memory behave as CUDA's do."""

import copy
import io
import pickle
import threading

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.usefixtures("races")


def test_a_tensor_is_on_the_device_that_was_named(second_gpu):
    x = torch.arange(3.0, device=second_gpu) * 2
    assert (x.is_cuda, x.device, x.type()) == (True, second_gpu, "torch.cuda.FloatTensor")
    assert repr(x) == "tensor([0., 2., 4.], device='cuda:1')"
    assert x.cuda(0).cpu().tolist() == [0, 2, 4]
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.accelerator.device_count() == torch.cuda.device_count()


def test_each_thread_has_its_own_current_device(second_gpu):
    seen = []
    with torch.cuda.device(second_gpu):
        thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_device()))
        thread.start()
        thread.join()
        assert torch.ones(1, device="cuda").device == second_gpu
        assert torch.accelerator.current_device_index() == 1
    assert (seen, torch.cuda.current_device()) == ([0], 0)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize("op", [torch.add, torch.mm, lambda a, b: torch.cat([a, b])])
def test_devices_do_not_mix(second_gpu, op, other):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        op(torch.ones(2, 2, device="cuda:0"), torch.ones(2, 2, device=other))


def test_scalars_and_indices_may_come_from_the_cpu():
    x = torch.arange(4.0, device="cuda")
    assert (x * torch.tensor(2.0))[torch.tensor([1, 3])].tolist() == [2, 6]
    with pytest.raises(RuntimeError, match="device"):
        x.cpu()[torch.tensor([1], device="cuda")]
    with pytest.raises(RuntimeError, match="same device"):
        x.index_select(0, torch.tensor([1]))
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        x.numpy()


@pytest.mark.parametrize(
    "use",
    [torch.cuda.set_device, lambda i: torch.ones(1, device=i), lambda i: torch.ones(1).cuda(i)],
)
def test_a_device_that_is_not_there_is_refused(use):
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        use(torch.cuda.device_count())


def test_streams_nest_and_belong_to_a_device(second_gpu):
    default, side = torch.cuda.current_stream(), torch.cuda.Stream(second_gpu, priority=-1)
    assert isinstance(side, torch.cuda.Stream) and isinstance(side, torch.Stream)
    assert (side.device, side.priority, default.cuda_stream) == (second_gpu, -1, 0)
    assert len({default, torch.cuda.default_stream(), side, torch.cuda.Stream()}) == 3
    with torch.cuda.stream(side):
        assert (torch.cuda.current_stream(), torch.cuda.current_device()) == (side, 1)
        assert torch.accelerator.current_stream().stream_id == side.stream_id
        assert torch.cuda.current_stream(0) == default
    with torch.Stream() as generic:
        assert torch.cuda.current_stream().stream_id == generic.stream_id != 0
    assert torch.cuda.current_stream() == default


def test_events_measure_time_only_when_asked_to(second_gpu):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    assert start.query()
    start.record()
    torch.cuda._sleep(200_000_000)
    end.record()
    with pytest.raises(RuntimeError, match="must be completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) > 0
    untimed = torch.cuda.current_stream().record_event()
    assert isinstance(untimed, torch.cuda.Event)
    with pytest.raises((RuntimeError, ValueError), match="enable_timing"):
        start.elapsed_time(untimed)
    with pytest.raises(RuntimeError, match="does not match recording stream's device"):
        start.record(torch.cuda.current_stream(second_gpu))


def test_sync_debug_mode_finds_a_hidden_synchronisation():
    x = torch.ones(2, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        x.add_(1)
        x[x > 5] = 0
        x.long().histc(4, 0, 4)
        for synchronizing in (x.sum().item, x.nonzero, x.cpu, x.histc, lambda: x[x > 0]):
            with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
                synchronizing()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_each_device_draws_from_a_generator_of_its_own(second_gpu):
    torch.manual_seed(5)
    on_host = torch.get_rng_state()
    first, second = torch.rand(8, device="cuda"), torch.rand(8, device="cuda")
    torch.nn.functional.dropout(first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.rand(8, device=second_gpu).cpu(), first.cpu())
    assert torch.equal(torch.get_rng_state(), on_host)
    assert torch.cuda.initial_seed() == 5
    own = torch.Generator("cuda").manual_seed(5)
    assert torch.equal(torch.rand(8, device="cuda", generator=own), first)


def test_a_generators_state_is_a_seed_and_an_offset():
    torch.cuda.manual_seed(7)
    torch.randperm(5, device="cuda")
    state = torch.cuda.get_rng_state()
    seed, offset = state.view(torch.int64).tolist()
    assert seed == 7 and offset > 0 and offset % 4 == 0
    drawn = torch.randn(8, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.randn(8, device="cuda"), drawn)


def test_a_generator_serves_one_kind_of_device():
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        torch.rand(2, device="cuda", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator"):
        torch.rand(2, generator=torch.Generator("cuda"))


def test_memory_is_counted_for_each_device_in_blocks_of_512_bytes(second_gpu):
    before = [torch.cuda.memory_allocated(index) for index in (0, 1)]
    torch.cuda.reset_peak_memory_stats(1)
    kept = torch.empty(1000, dtype=torch.uint8, device=second_gpu)
    torch.empty(4096, dtype=torch.uint8, device=second_gpu)
    assert torch.cuda.memory_allocated(0) == before[0]
    assert torch.accelerator.memory_allocated(1) == before[1] + 1024
    assert torch.cuda.max_memory_allocated(1) == before[1] + 1024 + 4096
    assert torch.cuda.memory_reserved(1) >= torch.cuda.memory_allocated(1)
    assert "Allocated memory" in torch.cuda.memory_summary(1)
    free, total = torch.cuda.mem_get_info(1)
    assert 0 < free < total == torch.cuda.get_device_properties(1).total_memory
    del kept
    assert torch.cuda.memory_allocated(1) == before[1]


def test_memory_runs_out_at_the_fraction_that_was_set():
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.001)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            torch.empty(total // 500, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_storage_is_freed_and_regrown_under_its_views(second_gpu):
    x = torch.arange(256.0, device=second_gpu)
    tail, storage, before = x[128:], x.untyped_storage(), torch.cuda.memory_allocated(1)
    storage.resize_(2048)
    assert tail[0].item() == 128
    storage.resize_(0)
    assert torch.cuda.memory_allocated(1) == before - 1024
    storage.resize_(1024)
    x.fill_(3)
    assert (tail.sum().item(), storage.device) == (384, second_gpu)


def test_an_output_grows_to_fit(second_gpu):
    x, out = torch.arange(4.0, device=second_gpu), torch.empty(0, device=second_gpu)
    assert torch.add(x, x, out=out) is out
    assert (out.tolist(), out.untyped_storage().device) == ([0, 2, 4, 6], second_gpu)
    assert x.resize_(1000)[:4].tolist() == [0, 1, 2, 3]


def test_pinned_memory_is_known_through_its_views():
    assert torch.ones(4).pin_memory()[1:].is_pinned()
    assert torch.empty(4, pin_memory=True).is_pinned()
    assert not torch.ones(4).is_pinned()
    assert torch.ones(4, device="cuda").to("cpu", non_blocking=True).is_pinned()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_pins_its_batches(workers):
    data = TensorDataset(torch.arange(8.0))
    context = "fork" if workers else None
    loader = DataLoader(
        data, 2, pin_memory=True, num_workers=workers, multiprocessing_context=context
    )
    total = torch.zeros((), device="cuda")
    for (batch,) in loader:
        assert batch.is_pinned()
        total += batch.cuda(non_blocking=True).sum()
    assert total.item() == 28


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_cannot_use_a_gpu():
    torch.ones(1, device="cuda")
    loader = DataLoader(
        [torch.ones(1)],
        num_workers=1,
        collate_fn=lambda rows: rows[0].cuda().cpu(),
        multiprocessing_context="fork",
    )
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        list(loader)


@pytest.mark.filterwarnings("ignore:The torch.cuda.*DtypeTensor constructors")
def test_the_old_tensor_types_work():
    x = torch.cuda.LongTensor([1, 2])
    assert_close(x, torch.tensor([1, 2], device="cuda"))
    assert isinstance(x, torch.cuda.LongTensor) and not isinstance(x.cpu(), torch.cuda.LongTensor)
    assert torch.cuda.FloatTensor(2, 3).shape == (2, 3)
    assert_close(x.cpu().type(torch.cuda.HalfTensor), x.half())


def test_a_profile_of_cuda_has_the_operators(capfd):
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profile:
        torch.ones(2, device="cuda").erfc()
    assert [event.name for event in profile.events()].count("aten::erfc") == 1
    assert "Failed" not in capfd.readouterr().err


@pytest.mark.parametrize("zipped", [True, False])
def test_saved_tensors_come_back_on_their_device(second_gpu, zipped):
    x = torch.arange(6.0, device=second_gpu)
    file = io.BytesIO()
    torch.save([x, x[2:]], file, _use_new_zipfile_serialization=zipped)
    for where, device in [(None, "cuda:1"), ("cpu", "cpu"), ({"cuda:1": "cuda:0"}, "cuda:0")]:
        file.seek(0)
        whole, part = torch.load(file, map_location=where, weights_only=zipped)
        assert_close(whole, x.to(device))
        assert part.data_ptr() == whole[2:].data_ptr()


def test_copies_stay_on_the_device(second_gpu):
    x = torch.arange(6.0, device=second_gpu)
    assert_close(copy.deepcopy(x), x)
    assert_close(pickle.loads(pickle.dumps(x)), x)
