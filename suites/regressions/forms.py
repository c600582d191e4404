"""The two forms of `shard_module`, in each of which a case must hold."""

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

FORMS = ("mesh", "plain")

in_both_forms = pytest.mark.parametrize("form", FORMS)


def mesh_for(form):
    """The `mesh=` of a form. Without one, parameters are plain tensors."""
    return init_device_mesh("cpu", (dist.get_world_size(),)) if form == "mesh" else None
