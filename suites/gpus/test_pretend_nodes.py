"""Each pretend node has virtual GPUs of its own."""

import linecache
import os
import warnings

import pytest
import torch
import torch.distributed as dist

from rankwise.devices import virtual

pytestmark = pytest.mark.skipif(not virtual.installed(), reason="real GPUs are shared out")


@pytest.mark.ranks(2, nodes=2, init=False, backend="gloo", only=True)
@pytest.mark.parametrize("selects", [True, False])
@pytest.mark.parametrize("variable", ["LOCAL_RANK", "RANK"])
def test_the_line_that_takes_rank_for_its_gpu_gets_a_warning(rank, variable, selects, second_gpu):
    index = int(os.environ[variable])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if selects:
            torch.cuda.set_device(index)
        dist.init_process_group("nccl")
        total = torch.ones(1, device=index)
        dist.all_reduce(total)
    assert total.item() == 2
    ours = [each for each in caught if "Use LOCAL_RANK" in str(each.message)]
    lines = [linecache.getline(each.filename, each.lineno).strip() for each in ours]
    at_fault = "torch.cuda.set_device(index)" if selects else "dist.all_reduce(total)"
    assert lines == ([at_fault] if (variable, rank) == ("RANK", 1) else [])
