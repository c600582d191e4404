"""Turn one rank's bad input into an error on every rank, so that none waits for it in vain."""

import builtins
import contextlib
import hashlib
import pickle
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist


def transport_device(group: dist.ProcessGroup | None = None) -> torch.device:
    """A device whose tensors the group can carry: the CPU, if it can."""
    types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in types:
        return torch.device("cpu")
    # With no `device_id`, this is the current GPU, as for torch's own object collectives.
    return (group or dist.group.WORLD).bound_device_id or torch.device(types[0])  # type: ignore[union-attr]


def on_gpu(devices: Iterable[torch.device]) -> contextlib.AbstractContextManager[object]:
    """Make the first GPU among `devices` current in a block, so that votes travel on it."""
    for device in devices:
        if device.type == "cuda" and device.index in range(torch.cuda.device_count()):
            return torch.cuda.device(device)
    return contextlib.nullcontext()


@contextlib.contextmanager
def all_or_none(group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """Run checks on every rank. If they raise on any, raise on all. Costs one tiny all-reduce.

    The body must not communicate. A rank that failed raises its own exception; the others raise
    the message of the first rank that failed, as the nearest built-in type.
    """
    try:
        yield
    except Exception as error:
        _share_first(error, group)
        raise
    if (failure := _share_first(None, group)) is not None:
        raise failure


def require_same(value: object, what: str, group: dist.ProcessGroup | None = None) -> None:
    """Raise ValueError on every rank unless all pass an equal, picklable value."""
    # Equal digests settle it in one tiny collective. Unequal ones prove nothing, as equal values
    # may pickle differently.
    digest = int.from_bytes(hashlib.sha256(pickle.dumps(value)).digest()[:7], "big")
    bounds = torch.tensor([digest, -digest], device=transport_device(group))
    dist.all_reduce(bounds, dist.ReduceOp.MIN, group=group)
    if not bounds.sum():
        return
    first = [value]
    dist.broadcast_object_list(first, group=group, group_src=0, device=bounds.device)
    with all_or_none(group):
        if value != first[0]:
            theirs, ours = _first_difference(first[0], value)
            raise ValueError(
                f"Ranks disagree on {what}: rank 0 has {theirs}, but rank {dist.get_rank(group)} "
                f"has {ours}. Pass the same on every rank."
            )


def checksum(tensor: torch.Tensor) -> int:
    """A number by which ranks can compare a tensor's values without sending them."""
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return zlib.crc32(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data)


def _first_difference(left: object, right: object) -> tuple[object, object]:
    if isinstance(left, list) and isinstance(right, list):
        pairs = zip([*left, "no more"], [*right, "no more"], strict=False)
        return next(pair for pair in pairs if pair[0] != pair[1])
    return left, right


def _share_first(error: Exception | None, group: dist.ProcessGroup | None) -> Exception | None:
    rank, nobody = dist.get_rank(group), dist.get_world_size(group)
    vote = torch.tensor([nobody if error is None else rank], device=transport_device(group))
    dist.all_reduce(vote, dist.ReduceOp.MIN, group=group)
    if (first := int(vote.item())) == nobody:
        return None
    # Text travels, and not the exception, which may not survive pickling.
    report: list[Any] = [None, None]
    if error is not None:
        kinds = (TypeError, KeyError, IndexError, ValueError, FileNotFoundError, OSError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
        report = [kind.__name__, str(error)]
    dist.broadcast_object_list(report, group=group, group_src=first, device=vote.device)
    failure: Exception = getattr(builtins, report[0])(f"On rank {first}: {report[1]}")
    return failure
