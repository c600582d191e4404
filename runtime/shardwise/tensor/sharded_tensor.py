"""The public tensor, and the ways to make one."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.distributed.device_mesh import DeviceMesh

from shardwise.tensor import aliasing, checkpointing, torch_private
from shardwise.tensor.agreement import agreed_spec
from shardwise.tensor.dispatch import dispatch
from shardwise.tensor.gradients import FromLocal, Redistribute, ToLocal
from shardwise.tensor.grid import Grid
from shardwise.tensor.moves import from_first_rank
from shardwise.tensor.placements import PARTIAL, Placement, Placements, Shard, checked, reduced
from shardwise.tensor.spec import Spec, contiguous_stride
from shardwise.tensor.torch_private import not_compiled
from shardwise.tensor.wrapper import Wrapper, wrap

# What a compiled graph is specialised on, besides shapes: also the offset, by which torch rebuilds
# an output that is a view of an input, and whether there is a mirror.
_Context = tuple[Grid, Placements, int, bool]


class ShardedTensor(Wrapper):
    """One tensor, whose values are spread over the ranks of a mesh.

    Every rank of the mesh runs the same ops on it, in the same order. A plain tensor among an
    op's operands counts as replicated.
    """

    __torch_function__ = torch_private.NO_TORCH_FUNCTION
    __torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> "ShardedTensor":
        raise TypeError("Make a ShardedTensor with distribute() or ShardedTensor.from_local().")

    @classmethod
    @not_compiled
    def from_local(
        cls,
        local: torch.Tensor,
        mesh: DeviceMesh,
        placements: Sequence[Placement],
        *,
        shape: Sequence[int] | None = None,
    ) -> "ShardedTensor":
        """Join each rank's piece into one tensor. Uneven pieces need the whole `shape`."""
        grid = Grid.of(mesh)
        advice = "Pass the same dtype and placements on every rank, and shape= for uneven shards."
        spec = agreed_spec(grid, lambda: _joined_spec(local, grid, placements, shape), advice)
        local = local.resolve_conj().resolve_neg()
        # Autograd would not notice a write to the one that spoils what it saved of the other.
        joined: ShardedTensor = FromLocal.apply(
            local.clone() if _recorded(local) else local, cls, spec
        )
        return joined

    @property
    def placements(self) -> Placements:
        """How the tensor lies along each dimension of its mesh."""
        return self._spec.placements

    @not_compiled
    def to_local(self) -> torch.Tensor:
        """This rank's piece. It shares our memory, unless autograd is recording a result."""
        local: torch.Tensor = ToLocal.apply(self, _recorded(self) and not self.is_leaf)
        return local

    @not_compiled
    def full_tensor(self) -> torch.Tensor:
        """A copy of the whole tensor, as a plain one, on every rank."""
        return self.redistribute(self._spec.replicated).to_local()

    @not_compiled
    def redistribute(self, placements: Sequence[Placement]) -> "ShardedTensor":
        """A copy that has other placements on the same mesh."""
        target = _checked(placements, self._spec.grid, self._spec.shape, self.dtype)
        copy: ShardedTensor = Redistribute.apply(self, target)
        return copy

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # Torch's own setter would take the new shape and leave us the old values.
        if not isinstance(value, ShardedTensor):
            raise TypeError(
                f"Cannot set a ShardedTensor's data to a {type(value).__name__}. "
                "Assign a ShardedTensor, or use copy_()."
            )
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        aliasing.become(self, value)

    def __repr__(self) -> str:  # type: ignore[override]
        # No values: showing them takes a collective, and often one rank prints alone.
        spec = self._spec
        return (
            f"ShardedTensor(shape={spec.shape}, dtype={spec.dtype}, device='{spec.device}', "
            f"placements={list(spec.placements)})"
        )

    def __format__(self, format_spec: str) -> str:
        # Torch shows only a plain scalar as a number, so f"{loss:.3f}" would raise.
        if format_spec and self.dim() == 0:
            return format(self.detach().item(), format_spec)
        return object.__format__(self, format_spec)

    def tolist(self) -> Any:
        """The whole tensor's values, on every rank."""
        return self.full_tensor().tolist()

    def _refuse_raw_memory(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "This needs a tensor's own memory, and a ShardedTensor's is spread over the ranks. "
            "Use its full_tensor() or to_local()."
        )

    # These bypass dispatch, and most would follow a null pointer.
    __dlpack__ = __dlpack_device__ = _refuse_raw_memory
    numpy = apply_ = map_ = map2_ = share_memory_ = _refuse_raw_memory

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        advice = "Save its full_tensor() or to_local()."
        if self._spec.grid.has_batches:
            advice = "Save the module with shardwise.save, or save its full_state_dict."
        raise TypeError(
            f"A ShardedTensor cannot be pickled, as it belongs to running ranks. {advice}"
        )

    # These three are how torch.distributed.checkpoint saves and loads a tensor in pieces.

    def __create_write_items__(self, name: str, value: object) -> list[Any]:
        return [checkpointing.write_item(name, self, c) for c in self.__create_chunk_list__()]

    def __create_chunk_list__(self) -> list[Any]:
        if PARTIAL in self.placements or self._link is not None:
            raise ValueError(
                "A pending sum or a gathered view has no pieces of its own to save or load. "
                "Use a copy that redistribute() has given Shard or Replicate placements."
            )
        # An empty piece may start where another rank's does, and would be taken for its replica.
        if self.numel() and not self._local.numel():
            return []
        return [checkpointing.chunk(self._spec.local_offsets(), self._spec.local_shape())]

    def __get_tensor_shard__(self, index: object) -> torch.Tensor:
        return self._local

    # The rest is how torch.compile takes a tensor subclass apart and puts it together.

    @not_compiled
    def __tensor_flatten__(self) -> tuple[list[str], _Context]:
        aliasing.read(self)
        spec = self._spec
        return ["_local"], (spec.grid, spec.placements, spec.offset, self._link is not None)

    @staticmethod
    @not_compiled
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor],
        context: _Context,
        shape: Sequence[int],
        stride: Sequence[int],
    ) -> "ShardedTensor":
        local, (grid, placements, offset, mirrored) = inner["_local"], context
        shape, stride = tuple(map(int, shape)), tuple(map(int, stride))
        spec = Spec(grid, placements, shape, stride, offset, local.dtype, local.device)
        tensor = wrap(ShardedTensor, local, spec)
        if mirrored and torch_private.is_traced(local):
            tensor._link = aliasing.OutsideGraph()
        return tensor

    def __coerce_tangent_metadata__(self) -> "ShardedTensor":
        return self.redistribute(reduced(self.placements))

    def __coerce_same_metadata_as_tangent__(
        self, context: _Context, expected_type: type | None = None
    ) -> torch.Tensor:
        return (
            self.full_tensor() if expected_type is torch.Tensor else self.redistribute(context[1])
        )


@not_compiled
def distribute(
    tensor: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]
) -> ShardedTensor:
    """Spread the first rank's `tensor` over `mesh`, as a new leaf. All pass its shape and dtype."""
    grid = Grid.of(mesh)
    advice = "Pass the same shape, dtype and placements on every rank."
    spec = agreed_spec(grid, lambda: _spread_spec(tensor, grid, placements), advice)
    whole = tensor.detach().resolve_conj().resolve_neg()
    if grid.device_type not in ("cpu", whole.device.type) and not whole.is_meta:
        whole = whole.to(grid.device_type)
    local = spec.laid_out(from_first_rank(whole, spec), copy=False)
    sharded = wrap(ShardedTensor, local, spec.but(device=local.device))
    sharded.requires_grad_(tensor.requires_grad)
    return sharded


def _recorded(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _checked(
    placements: Sequence[Placement], grid: Grid, shape: Sequence[int], dtype: torch.dtype
) -> Placements:
    result = checked(placements, len(grid.axes), shape)
    if dtype == torch.bool and PARTIAL in result:
        raise ValueError(
            "Partial() is a pending sum, and a sum of torch.bool is not one. "
            "Cast the tensor to an integer dtype first."
        )
    return result


def _check_plain(tensor: object, function: str) -> None:
    if isinstance(tensor, ShardedTensor):
        raise TypeError(f"{function} got a ShardedTensor. To move one, use its redistribute().")
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{function} got a {type(tensor).__name__}. Pass a torch.Tensor.")
    if tensor.layout != torch.strided:
        raise TypeError(f"{function} got a {tensor.layout} tensor. Call to_dense() on it first.")


def _spread_spec(tensor: torch.Tensor, grid: Grid, placements: Sequence[Placement]) -> Spec:
    _check_plain(tensor, "distribute")
    if _recorded(tensor) and not tensor.is_leaf:
        raise ValueError(
            "distribute makes a new leaf, so no gradient would reach the ops that computed this "
            "tensor. Pass tensor.detach(), or keep the graph with ShardedTensor.from_local."
        )
    target = _checked(placements, grid, tensor.shape, tensor.dtype)
    return Spec.like(tensor, grid, target).but(stride=contiguous_stride(tensor.shape), offset=0)


def _joined_spec(
    local: torch.Tensor, grid: Grid, placements: Sequence[Placement], shape: Sequence[int] | None
) -> Spec:
    _check_plain(local, "from_local")
    target = _checked(placements, grid, local.shape, local.dtype)
    if shape is None:
        shape = list(local.shape)
        for axis, placement in zip(grid.axes, target, strict=True):
            if isinstance(placement, Shard):
                shape[placement.dim] *= axis.size
    elif (
        not isinstance(shape, Sequence)
        or len(shape) != local.dim()
        or not all(isinstance(length, int) and length >= 0 for length in shape)
    ):
        raise ValueError(
            f"Got shape={shape!r} for a piece of shape {tuple(local.shape)}. "
            f"Pass the whole tensor's {local.dim()} lengths."
        )
    spec = Spec(grid, target, tuple(shape), contiguous_stride(shape), 0, local.dtype, local.device)
    if spec.local_shape() != tuple(local.shape):
        raise ValueError(
            f"{list(target)} of shape {spec.shape} gives this rank a piece of shape "
            f"{spec.local_shape()}, but it passed {tuple(local.shape)}. Cut as torch.chunk does."
        )
    return spec
