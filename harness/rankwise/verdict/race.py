"""Two accesses to the same bytes, one of them a write, that nothing orders."""

from dataclasses import dataclass
from enum import Enum, auto

Place = tuple[str, int, str]  # file, line, function


@dataclass(frozen=True)
class Access:
    """One use of a tensor by a kernel, a collective or the host."""

    stream: str  # "default stream", "stream 1", a group's name for its own, or "host"
    device: int | None  # None for the host
    writes: bool
    tensor: str  # "float32[4]"
    operator: str  # "fill_", "all_reduce"
    place: Place | None  # the user's line, or else the innermost; None with no Python on the stack
    inner: Place | None  # the innermost line, which may be a library's


class Cause(Enum):
    """What is missing between two accesses."""

    STREAMS = auto()  # a wait of one stream for another
    COLLECTIVE = auto()  # a wait for a collective, on the stream that uses its tensor
    FREED = auto()  # record_stream, on a tensor that another stream used and that was then freed
    RECYCLED = auto()  # a wait for the stream from whose pool a new tensor's memory came
    DOWNLOAD = auto()  # a synchronisation, before the host uses the target of a non-blocking copy
    UPLOAD = auto()  # a synchronisation, before the host overwrites the source of one


@dataclass(frozen=True)
class Race:
    """A race within one rank."""

    cause: Cause
    earlier: Access
    now: Access

    @property
    def summary(self) -> str:
        """What the rank did, to follow "rank 0 "."""
        did = "wrote" if self.now.writes else "read"
        may = "write" if self.earlier.writes else "read"
        now, earlier = self._name(self.now), self._name(self.earlier)
        if self.cause in (Cause.FREED, Cause.RECYCLED):
            return (
                f"wrote a new tensor on {now}, which may have the memory of a freed one "
                f"that {earlier} may still {may}"
            )
        if self.cause is Cause.COLLECTIVE:
            earlier = self.earlier.operator
        return f"{did} a tensor on {now} while {earlier} may still {may} it"

    @property
    def fix(self) -> str:
        """How to order the two, to follow "order them: "."""
        earlier = self._in_code(self.earlier)
        wait = f"torch.cuda.current_stream().wait_stream({earlier})"
        match self.cause:
            case Cause.STREAMS | Cause.RECYCLED:
                return wait
            case Cause.COLLECTIVE:
                return f"work.wait() on {self._name(self.now)}, before the tensor is used there"
            case Cause.FREED if self.earlier.stream == NCCL_STREAM:
                return "work.wait(), before the tensor is freed"
            case Cause.FREED:
                return f"tensor.record_stream({earlier}), or {wait}, before the tensor is freed"
            case Cause.DOWNLOAD | Cause.UPLOAD:
                return f"{earlier}.synchronize(), or copy without non_blocking=True"

    def _name(self, access: Access) -> str:
        name = f"the {access.stream}" if access.stream in _WITH_ARTICLE else access.stream
        return f"{name} of cuda:{access.device}" if self._spans_devices else name

    def _in_code(self, access: Access) -> str:
        if access.stream != DEFAULT_STREAM:
            return "side"
        return f"torch.cuda.default_stream({access.device if self._spans_devices else ''})"

    @property
    def _spans_devices(self) -> bool:
        return len({self.earlier.device, self.now.device} - {None}) > 1


DEFAULT_STREAM = "default stream"
HOST = "host"
NCCL_STREAM = "NCCL's stream"
_WITH_ARTICLE = (DEFAULT_STREAM, HOST)
