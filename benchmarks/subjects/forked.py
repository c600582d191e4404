"""The least that fresh ranks can cost: warm forks, with no pytest or checks inside them."""

import gc
import os
import socket

import pytest
import torch._dynamo
import torch.distributed as dist

from benchmarks.subjects.programs import RANKS, perform
from rankwise.launch.forking import use_huge_pages


@pytest.fixture(scope="module", autouse=True)
def warm():
    torch._dynamo.trace_rules.clear_lru_cache()
    gc.freeze()
    use_huge_pages()


def fork_rank(rank, listener):
    pid = os.fork()
    if pid:
        return pid
    try:
        store = dist.TCPStore(
            *listener.getsockname(),
            is_master=rank == 0,
            wait_for_workers=False,
            master_listen_fd=listener.detach() if rank == 0 else None,
        )
        dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
        perform(rank)
        dist.barrier()  # so that no rank leaves while the other reads from it
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test(number):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pids = [fork_rank(rank, listener) for rank in range(RANKS)]
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * RANKS
