"""Pinned memory and the upload stream. No device here is asynchronous, so the order is checked."""

import contextlib
from unittest import mock

import pytest
import torch
from expecttest import assert_expected_inline

from shardwise.comm import Pending
from shardwise.params.offload import Uploader
from suites.runtime.params.twins import Twins, mlp


@pytest.mark.ranks(1, device="accelerator")
def test_shards_and_gradients_are_pinned_for_cuda_alone(rank_device):
    twins = Twins(lambda: mlp(4, 4), device=rank_device, cpu_offload=True)
    twins.backward()
    for parameter in twins.model.parameters():
        assert parameter.is_pinned() == parameter.grad.is_pinned() == (rank_device.type == "cuda")


def test_compute_waits_for_the_upload_stream_before_it_uses_what_was_made_there():
    log = []

    def logs(text, result=None):
        return lambda *args, **kwargs: log.append(text) or result

    @contextlib.contextmanager
    def on(stream):
        log.append("on the upload stream:")
        yield
        log.append("back on compute")

    gathered = mock.Mock(record_stream=logs("keep the memory until compute is done"))
    compute = mock.Mock(wait_stream=logs("compute waits for the upload stream"))
    event = mock.Mock(synchronize=logs("the host waits for the event"))
    uploader = Uploader.__new__(Uploader)
    uploader._device = torch.device("cuda")
    uploader._api = mock.Mock(stream=on, current_stream=lambda device: compute)
    uploader._stream = mock.Mock(record_event=logs("  record an event", event))

    gather = logs("  start the gather", Pending([], logs("  wait for the gather", gathered)))
    pending = uploader.start([mock.Mock(to=logs("  upload a shard"))], gather)
    log.append("(other units compute)")
    assert pending.wait() is gathered
    assert_expected_inline(
        "\n".join(log),
        """\
on the upload stream:
  upload a shard
  record an event
  start the gather
back on compute
(other units compute)
the host waits for the event
on the upload stream:
  wait for the gather
back on compute
compute waits for the upload stream
keep the memory until compute is done""",
    )
