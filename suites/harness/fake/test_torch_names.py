"""Canaries for what thread ranks find in torch by name, where a miss would raise no error."""

import importlib
import inspect
import re

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

import rankwise
from rankwise import fake
from rankwise.fake import internal_state
from rankwise.support import Unsupported


def test_two_ranks_registries_of_groups_share_nothing():
    torchs = dist.distributed_c10d._World()
    first, second = internal_state.new_registries(2)
    names = [name for name in dir(torchs) if not name.startswith("__") and name != "pg_config_info"]
    containers = [name for name in names if isinstance(getattr(torchs, name), dict | list | set)]

    assert "pg_map" in containers
    for name in containers:
        assert not getattr(first, name), name
        assert len({id(getattr(each, name)) for each in (torchs, first, second)}) == 3, name
    before = torchs.group_count
    first.group_count += 5
    first.default_pg = "a group"
    assert (second.group_count, torchs.group_count) == (0, before)
    assert second.default_pg is torchs.default_pg is None


def test_the_globals_that_torchs_modes_assign_to_are_found():
    found = {name for names in internal_state.global_variables().values() for name in names}
    assert found >= {
        "_current_level",
        "_stance",
        "_rng_tracker",
        "CURRENT_DEVICE",
        "_is_in_torch_dispatch_mode",
        "_global_forward_hooks",
    }
    dispatcher = importlib.import_module("torch.distributed.tensor").DTensor._op_dispatcher
    assert "_custom_op_handlers" in vars(dispatcher)


def test_a_mesh_still_hashes_the_attribute_that_carries_its_rank():
    assert re.search(r"self\._thread_id,", inspect.getsource(dist.device_mesh.DeviceMesh))


def test_compiled_code_is_kept_apart_wherever_torch_can_do_that():
    eval_frame = importlib.import_module("torch._dynamo.eval_frame")
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    assert hasattr(eval_frame, "set_eval_frame_isolate_recompiles_id") == can_isolate


def test_compiling_and_tracing_are_noticed():
    seen = []

    def backend(graph, _inputs):
        seen.append(internal_state.compiling())
        return graph

    def traced(x):
        seen.append(internal_state.tracing())
        return x

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    make_fx(traced)(torch.ones(1))
    assert [*seen, internal_state.tracing()] == [True, True, False]


def test_torch_has_no_complaint_about_many_ranks_in_one_process(capfd):
    rankwise.run(dist.barrier, ranks=2, backend="threads")
    assert capfd.readouterr().err == ""


def test_a_missing_name_is_one_plain_error(monkeypatch):
    monkeypatch.setattr(internal_state, "_MODULES_WITH_STATE", ("torch._gone",))
    monkeypatch.setattr(
        internal_state, "global_variables", internal_state.global_variables.__wrapped__
    )
    version = re.escape(torch.__version__)
    with pytest.raises(Unsupported, match=rf"thread ranks with torch {version}: .*torch\._gone"):
        fake.prepare()
