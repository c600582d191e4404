"""A rank looks like torchrun's: its variables, `init=False`, `nodes` and `start`."""

import os
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.backends import NCCL
from rankwise.launch.gpu_share import with_share_of_gpus
from rankwise.rank.messages import Layout, Placement
from rankwise.rank.world import gpu_of

BOTH = ["gloo", "threads"]
# What torchrun 2.13 gives the last rank of `--nnodes=2 --nproc-per-node=2`.
OF_TORCHRUN = {
    "RANK": "3",
    "WORLD_SIZE": "4",
    "LOCAL_RANK": "1",
    "LOCAL_WORLD_SIZE": "2",
    "GROUP_RANK": "1",
    "GROUP_WORLD_SIZE": "2",
    "ROLE_NAME": "default",
    "ROLE_RANK": "3",
    "ROLE_WORLD_SIZE": "4",
    "TORCHELASTIC_RESTART_COUNT": "0",
    "TORCHELASTIC_MAX_RESTARTS": "0",
}


def count_ranks():
    total = torch.ones(1)
    dist.all_reduce(total)
    return total.item()


def gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def failure_of(function, **arguments):
    with pytest.raises(rankwise.RankFailure) as caught:
        rankwise.run(function, timeout=60, **arguments)
    return caught.value


@pytest.mark.ranks(4, nodes=2, backend=BOTH, only=True)
def test_ranks_are_split_in_order_over_pretend_nodes():
    environments = gather(dict(os.environ))
    assert {name: environments[3][name] for name in OF_TORCHRUN} == OF_TORCHRUN
    assert [each["GROUP_RANK"] + each["LOCAL_RANK"] for each in environments] == [
        *("00", "01", "10", "11")
    ]
    assert len({each["TORCHELASTIC_RUN_ID"] for each in environments}) == 1
    assert dist.is_torchelastic_launched()
    assert not {"MASTER_ADDR", "MASTER_PORT"} & os.environ.keys()

    names = gather(socket.gethostname())
    assert names[0] == names[1] != names[2] == names[3]
    address = socket.getaddrinfo(socket.gethostname(), 0, flags=socket.AI_NUMERICHOST)[0][4][0]
    assert address == f"127.0.0.{int(os.environ['GROUP_RANK']) + 1}"


@pytest.mark.ranks(2, nodes=1, backend=BOTH)
def test_one_node_keeps_the_name_of_the_machine():
    assert socket.gethostname() == os.uname().nodename


@pytest.mark.ranks(1, 3, init=False, backend=BOTH)
def test_a_test_makes_its_own_group_time_and_again(world_size):
    assert os.environ["MASTER_ADDR"] == "127.0.0.1"
    for method in (None, None, f"tcp://localhost:{os.environ['MASTER_PORT']}"):
        assert not dist.is_initialized()
        place = {"rank": int(os.environ["RANK"]), "world_size": world_size} if method else {}
        dist.init_process_group("gloo", init_method=method, **place)
        assert count_ranks() == world_size
        dist.destroy_process_group()


@pytest.mark.ranks(2, init=False, backend=BOTH, only=True)
def test_the_port_is_reserved_and_has_a_store_as_under_torchrun(rank):
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    with pytest.raises(OSError, match="in use"):
        socket.create_server(address)
    store = dist.TCPStore(*address, timeout=timedelta(seconds=60))
    store.set(f"from {rank}", str(rank))
    assert store.get(f"from {1 - rank}") == str(1 - rank).encode()


class TestCaseOnNodes(rankwise.RankTestCase):
    ranks, only, nodes, init = (2, 3), True, 2, False

    def test_a_size_that_does_not_divide_is_left_out(self):
        dist.init_process_group("gloo")
        self.assertEqual(gather(os.environ["GROUP_RANK"]), ["0", "1"])


class Helpers:
    def start(self):
        return count_ranks()


class TestCaseWithOtherUsesForTheNames(rankwise.RankTestCase, Helpers):
    init = "xavier"

    def setUp(self):
        self.graph = {"a": "b"}

    @property
    def nodes(self):
        return list(self.graph)

    def test_they_are_no_settings(self):
        self.assertEqual(self.start(), self.world_size)


@pytest.mark.parametrize("backend", BOTH)
def test_the_calls_of_a_group_that_the_test_made_get_verdicts(backend):
    def disagrees():
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1 + (dist.get_rank() == 2)))

    def rank_1_never_comes():
        if os.environ["RANK"] != "1":
            dist.init_process_group("gloo")

    for function, verdict in ((disagrees, ("mismatch", 2)), (rank_1_never_comes, ("deadlock", 1))):
        failure = failure_of(function, ranks=3, init=False, backend=backend)
        assert (failure.kind, *failure.blamed) == verdict, failure


def test_a_second_group_and_a_missing_address_point_to_init():
    def without_an_address():
        dist.destroy_process_group()
        dist.init_process_group("gloo")

    def twice():
        dist.init_process_group("gloo")
        dist.init_process_group("gloo")

    for function in (without_an_address, twice, lambda: os.environ["MASTER_PORT"]):
        assert "pass init=False" in str(failure_of(function))
    assert "pass init=False" not in str(failure_of(twice, init=False))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ranks": 3, "nodes": 2}, "3 ranks cannot be split evenly over 2 nodes"),
        ({"nodes": 0}, "nodes=0 is not a number of nodes"),
        ({"start": "forkserver"}, "'forkserver' is not a way to start ranks. Use fork or spawn"),
        ({"start": "spawn", "backend": "threads"}, "thread ranks share one. Use gloo"),
        ({"init": "no"}, "init='no' is not a switch"),
    ],
)
def test_what_cannot_be_launched_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        rankwise.run(count_ranks, **arguments)


@pytest.mark.parametrize(
    ("visible", "init", "nodes", "expected"),
    [
        (None, True, 1, [None] * 4),
        (None, False, 1, ["1,2,4,5"] * 4),
        (None, True, 2, ["1,2", "1,2", "4,5", "4,5"]),
        ("7,GPU-a, GPU-b,0,3,1", False, 2, ["GPU-a,GPU-b", "GPU-a,GPU-b", "3,1", "3,1"]),
    ],
)
def test_local_rank_picks_a_real_gpu_that_is_leased(monkeypatch, visible, init, nodes, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    leased, layout = (1, 2, 4, 5), Layout(4, NCCL, "cuda", init, nodes)
    for rank in range(4):
        placement = with_share_of_gpus(Placement(layout, rank, None, leased, {}), leased)
        assert placement.environment.get("CUDA_VISIBLE_DEVICES") == expected[rank]
        ordinal = rank % (4 // nodes) if expected[rank] else leased[rank]
        assert gpu_of(placement, rank) == ordinal
