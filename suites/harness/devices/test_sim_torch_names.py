"""Canaries for what sim finds in torch by name or by layout, where a miss would raise no error."""

import re

import pytest
import torch

from rankwise.devices import sim
from rankwise.devices.sim import host_call, internals, kernels, pinning
from rankwise.support import Unsupported


def test_every_kernel_is_for_an_operator_that_exists():
    names = {name for name, _, _ in (*kernels.aten_kernels(), *pinning.cpu_kernels())}
    known = set(torch._C._dispatch_get_all_op_names())
    assert {f"aten::{name}" for name in names} - known == set()


def test_each_argument_that_may_be_on_the_host_exists():
    for name, argument in host_call._MAY_BE_ON_HOST.items():
        schemas = torch._C._jit_get_schemas_for_operator(name)
        assert argument in {each.name for schema in schemas for each in schema.arguments}, name


@pytest.mark.parametrize("move", [internals.repoint, internals.overwrite_storage])
def test_a_storage_moves_under_the_tensors_that_view_it(move):
    old, new = torch.zeros(2), torch.arange(1.0, 5.0)
    storage = internals.storage_at(old.data_ptr(), old.device, old.nbytes)
    view = torch.empty(0).set_(storage)

    move(storage, new.data_ptr(), new.nbytes)

    assert (storage.data_ptr(), storage.nbytes()) == (new.data_ptr(), new.nbytes)
    assert view.tolist() == [1.0, 2.0]


def test_a_missing_name_is_one_plain_error(monkeypatch):
    monkeypatch.delattr(torch._C, "_get_privateuse1_backend_name")
    version = re.escape(torch.__version__)
    with pytest.raises(Unsupported, match=f"sim device with torch {version}: .*_get_privateuse1"):
        sim.register()
