"""Describe one rank's box of a tensor to `torch.distributed.checkpoint`.

That package takes a second to import, so it is imported when it calls us.
"""

from collections.abc import Sequence
from typing import Any

import torch


def chunk(offsets: Sequence[int], sizes: Sequence[int]) -> Any:
    from torch.distributed.checkpoint import metadata

    return metadata.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


def write_item(name: str, whole: torch.Tensor, chunk: Any) -> Any:
    """A request to store `chunk`, of a tensor that has the shape and dtype of `whole`."""
    from torch.distributed.checkpoint import metadata, planner

    data = planner.TensorWriteData(chunk, metadata.TensorProperties(whole.dtype), whole.shape)
    index = metadata.MetadataIndex(name, chunk.offsets)
    return planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)
