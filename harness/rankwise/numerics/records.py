"""What one rank recorded of one model. All ranks share these; the values stay where they are."""

import math
from dataclasses import dataclass, field
from enum import Enum

import torch

from rankwise.numerics.values import Declared


class Pass(Enum):
    """The parts of a step, in order. The values are the report's words."""

    EARLIER = "the steps before the block"  # the size of their gradients, from optimisers' state
    START = "the start"
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


@dataclass(frozen=True)
class Training:
    """The steps that an optimiser such as Adam gave a parameter before the block."""

    steps: float
    rate: float  # about the furthest that one step moves an element
    eps: float
    gathered: float = 1.0  # the total weight of the steps in its mean of squared gradients


@dataclass(frozen=True)
class Record:
    """One tensor: a leaf of a module's output, a gradient or a parameter."""

    name: str  # of the module or parameter, as the reference calls it
    slot: int | None  # where the rank keeps its values; None for a gradient that is None
    shape: tuple[int, ...]
    dtype: torch.dtype
    declared: Declared | None = None

    # Only the model's, if it may be a replica, as DDP's parameters and gradients are:
    checksum: int | None = None

    # Only the reference's:
    norm: float = 0.0
    has_nan: bool = False
    sample: int = 0  # a checksum of some elements, which with the norm tells ranks' values apart
    mask: float = math.inf  # an output's larger elements are masks, and not in `norm`

    # Only of the steps before the block:
    training: Training | None = None

    # Only an output's:
    path: str = ""  # within a nested output
    call: int = 0  # counts the calls of the module within one outermost call
    run: int = 0  # counts the outermost calls within the step
    load: int = 1  # the number of elements of the call's first input
    precision: torch.dtype = torch.float64  # the least precise dtype that the call saw
    random: bool = False  # whether random numbers were drawn since the output before it
    parameters: frozenset[str] = frozenset()  # the names of those that the module holds here

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Rule:
    """What is known of how an optimiser turns a gradient into an update."""

    rate: float = 0.0
    linear: bool = False


@dataclass
class Step:
    """Everything from one update of the parameters to the next."""

    records: dict[Pass, list[Record]] = field(default_factory=lambda: {kind: [] for kind in Pass})
    rules: dict[str, Rule] = field(default_factory=dict)
    stepped: bool = False  # an optimiser stepped
    indirect: bool = False  # but it holds other tensors, such as master weights
    moved: bool = False  # some parameter changed
    backward: bool = False
    kinks: int = 0  # the ops in its graph, such as ReLU, whose derivative jumps


@dataclass
class History:
    """The steps of one model on one rank."""

    steps: list[Step] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # a reason for each name
    compiled: bool = False
    kinked: bool = False  # it has a module such as ReLU, which shows even with no graph
    trained: bool = False  # it is known to have taken steps before the block
    # For each parameter, the norm of the last of those steps, if SGD with momentum took it.
    strides: dict[str, float] = field(default_factory=dict)
    # The error of each parameter as the last block ended, if the reference has not changed since.
    carried: dict[str, float] = field(default_factory=dict)

    @property
    def called(self) -> bool:
        return any(step.records[Pass.FORWARD] for step in self.steps)
