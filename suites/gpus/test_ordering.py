"""What orders work on streams, and what does not.

Each program has a fault and its fix, and returns a value that is 1 when all went in order. Its
first stream is held up, so on a real GPU the fault gives another value. On a virtual one it is a race.
"""

import io

import pytest
import torch

from rankwise.devices import virtual
from rankwise.verdict.race import Cause

SIZE = 1024
PROGRAMS = []


def program(cause):
    def add(function):
        PROGRAMS.append(pytest.param(function, cause, id=function.__name__))
        return function

    return add


def hold_up():
    torch.cuda._sleep(200_000_000)


def ready(value, **options):
    tensor = torch.full((SIZE,), float(value), **{"device": "cuda", **options})
    torch.cuda.synchronize()
    return tensor


def written_late(order):
    """Reads on the default stream what a side stream writes, after `order(side)`."""
    x, side = ready(0), torch.cuda.Stream()
    with torch.cuda.stream(side):
        hold_up()
        x.fill_(1)
    order(side)
    return x.clone()


@program(Cause.STREAMS)
def wait_stream(fixed):
    return written_late(lambda side: fixed and torch.cuda.current_stream().wait_stream(side))


@program(Cause.STREAMS)
def waiting_the_wrong_way(fixed):
    main = torch.cuda.current_stream()
    return written_late(lambda side: main.wait_stream(side) if fixed else side.wait_stream(main))


@program(Cause.STREAMS)
def waiting_through_a_third_stream(fixed):
    def order(side):
        third = torch.cuda.Stream()
        if fixed:
            third.wait_stream(side)
        torch.cuda.current_stream().wait_stream(third)

    return written_late(order)


@program(Cause.STREAMS)
def synchronizing_one_stream(fixed):
    return written_late(lambda side: (side if fixed else torch.cuda.Stream()).synchronize())


@program(Cause.STREAMS)
def item_waits_for_its_own_stream(fixed):
    one = ready(1)

    def order(side):
        with torch.cuda.stream(side if fixed else None):
            one[0].item()

    return written_late(order)


@program(Cause.STREAMS)
def polling(fixed):
    def order(side):
        event = side.record_event()
        while fixed and not event.query():
            pass

    return written_late(order)


@program(Cause.STREAMS)
def an_event_recorded_too_soon(fixed):
    x, side, event = ready(0), torch.cuda.Stream(), torch.cuda.Event()
    with torch.cuda.stream(side):
        event.record()
        hold_up()
        x.fill_(1)
        if fixed:
            event.record()
    event.wait()
    return x.clone()


@program(Cause.STREAMS)
def overwriting_what_is_still_read(fixed):
    x, seen, side = ready(1), ready(0), torch.cuda.Stream()
    with torch.cuda.stream(side):
        hold_up()
        seen.copy_(x)
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    x.fill_(2)
    return seen


@program(Cause.STREAMS)
def interleaved_views(fixed):
    x, side = ready(0), torch.cuda.Stream()
    with torch.cuda.stream(side):
        hold_up()
        x[::2].fill_(2)
    odd = x[1::2] if fixed else x[2::4]
    odd.fill_(1)
    return odd


@program(Cause.STREAMS)
def growing_copies_the_values(fixed):
    x, side = ready(0), torch.cuda.Stream()
    x.record_stream(side)
    with torch.cuda.stream(side):
        hold_up()
        x.fill_(1)
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    return x.resize_(2 * SIZE)[:SIZE]


@program(Cause.STREAMS)
def batch_norm_writes_its_statistics(fixed):
    norm, side = torch.nn.BatchNorm1d(SIZE, momentum=1).cuda(), torch.cuda.Stream()
    rows = ready(1).expand(2, SIZE)
    with torch.cuda.stream(side), torch.no_grad():
        hold_up()
        norm(rows)
    if fixed:
        torch.cuda.current_stream().wait_stream(side)
    return norm.running_mean.clone()


def freed_while_read(protect):
    torch.cuda.empty_cache()
    seen, x, side = ready(0), ready(1), torch.cuda.Stream()
    with torch.cuda.stream(side):
        hold_up()
        seen.copy_(x)
    protect(x, side)
    del x
    torch.full((SIZE,), 2.0, device="cuda")
    return seen


@program(Cause.FREED)
def record_stream(fixed):
    return freed_while_read(lambda x, side: fixed and x.record_stream(side))


@program(Cause.FREED)
def freeing_a_storage(fixed):
    def free(x, side):
        x.untyped_storage().resize_(0)
        if fixed:  # in time, as nothing has been put in that memory yet
            torch.cuda.current_stream().wait_stream(side)

    return freed_while_read(free)


@program(Cause.RECYCLED)
def filling_new_memory_from_a_side_stream(fixed):
    torch.cuda.empty_cache()
    seen, old, side = ready(0), ready(1), torch.cuda.Stream()
    hold_up()
    seen.copy_(old)
    del old
    new = torch.empty(SIZE, device="cuda")
    if fixed:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        new.fill_(2)
    torch.cuda.synchronize()
    return seen


def downloaded(read, fixed):
    x, on_host = ready(1), ready(0, device="cpu", pin_memory=True)
    hold_up()
    on_host.copy_(x, non_blocking=True)
    if fixed:
        torch.cuda.current_stream().synchronize()
    return torch.tensor(read(on_host))


@program(Cause.DOWNLOAD)
def computing_with_a_download(fixed):
    return downloaded(lambda on_host: on_host[5:].mean().item(), fixed)


@program(Cause.DOWNLOAD)
def listing_a_download(fixed):
    return downloaded(torch.Tensor.tolist, fixed)


@program(Cause.DOWNLOAD)
def handing_a_download_to_numpy(fixed):
    return downloaded(torch.Tensor.numpy, fixed)


@program(Cause.DOWNLOAD)
def saving_a_download(fixed):
    def save_and_load(on_host):
        file = io.BytesIO()
        torch.save(on_host, file)
        return torch.load(io.BytesIO(file.getvalue())).tolist()

    return downloaded(save_and_load, fixed)


@program(Cause.UPLOAD)
def refilling_a_pinned_source(fixed):
    x, source = ready(0), ready(1, device="cpu", pin_memory=True)
    hold_up()
    x.copy_(source, non_blocking=True)
    copied = torch.cuda.current_stream().record_event()
    assert source.sum() == SIZE  # Reading it is no fault.
    if fixed:
        copied.synchronize()
    source.copy_(torch.zeros(SIZE))
    return x


@program(Cause.UPLOAD)
def refilling_through_numpy(fixed):
    first, second, source = ready(0), ready(0), ready(0, device="cpu", pin_memory=True)
    array = source.numpy()
    for value, target in ((1, first), (2, second)):
        array[:] = value
        hold_up()
        target.copy_(source, non_blocking=True)
        if fixed:
            torch.cuda.synchronize()
    return first


@program(Cause.UPLOAD)
def pageable_memory_is_copied_at_once(fixed):
    x, source = ready(0), ready(1, device="cpu", pin_memory=not fixed)
    hold_up()
    x.copy_(source, non_blocking=True)
    source.zero_()
    return x


def went_in_order(function, fixed):
    result = function(fixed)
    torch.cuda.synchronize()
    return bool((result == 1).all())


@pytest.mark.parametrize(("function", "cause"), PROGRAMS)
def test_the_fix_works_and_the_fault_shows(races, function, cause):
    # This also loads the kernels, which on a real GPU may synchronise.
    assert went_in_order(function, fixed=True)
    assert races == []
    in_order = went_in_order(function, fixed=False)
    if virtual.installed():
        assert [race.cause for race in races] == [cause]
        races.clear()
    else:
        assert not in_order


def test_a_copy_between_devices_orders_both_current_streams(races, second_gpu):
    x, there = ready(0), ready(0, device=second_gpu)
    torch.cuda.synchronize(second_gpu)
    hold_up()
    there.copy_(x.fill_(1), non_blocking=True)
    assert there.min().item() == 1
