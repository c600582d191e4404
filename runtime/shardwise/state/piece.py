"""One rank's part of a tensor, in the form that `torch.distributed.checkpoint` saves and loads.

That package takes a plain tensor for one that every rank holds whole. A shard has to be a tensor
subclass with the methods of its private `_Checkpointable` protocol.
"""

import copy
from typing import Any

import torch

from shardwise.state.layout import Box
from shardwise.tensor import checkpointing, torch_private


class Piece(torch.Tensor):
    """Has the shape of the whole tensor and the values of one box of it, on the CPU.

    A piece that is `blank` stands for optimiser state that does not exist yet. It is saved as None,
    and takes memory only if a checkpoint has values to load into it.
    """

    _box: Box | None
    _held: torch.Tensor | None
    _writes: bool

    @staticmethod
    def __new__(
        cls: type["Piece"],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        box: Box | None,
        values: torch.Tensor | None,
        writes: bool,
    ) -> "Piece":
        """`values` is None for a blank. Of the ranks that hold one box, only one `writes`."""
        piece = torch_private.make_wrapper(cls, shape, dtype=dtype, device=torch.device("cpu"))
        piece._box, piece._held, piece._writes = box, values, writes
        return piece

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.new_empty.default:
            # `async_save` copies a subclass by making an empty one and copying its attributes.
            return Piece(tuple(args[1]), args[0].dtype, None, None, writes=False)
        raise RuntimeError(
            f"{func} cannot run on a value of sharded_state_dict, which is only for "
            "torch.distributed.checkpoint. Use full_state_dict for plain tensors."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Piece({self.dtype}{list(self.shape)}, {self._box})"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Piece, (tuple(self.shape), self.dtype, self._box, self._held, self._writes)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Piece":
        return Piece(*copy.deepcopy(self.__reduce_ex__(None)[1], memo))

    # The checkpoint package takes a second to import, so it is imported when it calls us.

    def __create_write_items__(self, fqn: str, value: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        if not self._writes:
            return []
        if self._held is None:
            index = metadata.MetadataIndex(fqn)
            return [planner.WriteItem(index, planner.WriteItemType.BYTE_IO)]
        return [checkpointing.write_item(fqn, self, *self.__create_chunk_list__())]

    def __create_chunk_list__(self) -> list[Any]:
        return (
            [] if self._box is None else [checkpointing.chunk(self._box.offsets, self._box.sizes)]
        )

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor | None:
        # Only a read of values, and not the write of a blank, names an offset.
        if self._held is None and self._box is not None and index.offset is not None:
            self._held = torch.zeros(self._box.sizes, dtype=self.dtype, device="cpu")
        return self._held


def held(piece: Piece) -> tuple[Box | None, torch.Tensor | None]:
    """The piece's box, and its values if it has any."""
    return piece._box, piece._held
