"""What a `Program` asks of the kernel that runs the way from one state to the next."""

from typing import NamedTuple, Protocol

from torch import Tensor

from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.compiler.cost import Cost, Estimator
from rnnfuse.scan.graph import Node


class Settings(NamedTuple):
    """All that the preparation of a kernel may depend on. Never the length."""

    backend: str
    batch: int
    reverse: bool
    has_lengths: bool
    recompute: bool
    allows_tf32: bool


class Computed(NamedTuple):
    final: list[Tensor]  # the graph's states, after the last step
    sequences: list[Tensor]  # the kernel's `returned`, for every step


class Description(NamedTuple):
    place: str  # the precision, the device and the backend
    contents: str
    source: str


class NeedsLoop(Exception):
    """With this call's values, only the loop gives the right result or the right error."""


class PreparedKernel(Protocol):
    """A `Kernel` for one choice of `Settings`, which runs at any length."""

    is_bounded: bool  # whether inference needs no temporaries that grow with the length

    def __call__(self, given: Arguments, known: dict[Node, Tensor], fills: bool) -> Computed:
        """`known` has the first states and the `operands`, those that vary with time first.

        Padding comes out as zeros, or with `fills` as a real step's values.
        """

    def explain(self, given: Arguments) -> Description: ...


class Kernel(Protocol):
    """A `CellKernel`, a `NestKernel` or a `TritonNestKernel`."""

    operands: list[Node]  # what PyTorch computes for it
    returned: list[Node]  # what it gives for every step
    batch_first: set[Node]  # those of them whose first axis is the batch
    works_in_place: bool  # whether it reads the inputs and writes the outputs as they are
    reads_results: bool  # whether the host looks at what it has computed
    values_per_step: int  # that it holds for one sequence

    def cost(self, estimator: Estimator) -> Cost: ...

    def prepare(self, settings: Settings) -> PreparedKernel: ...
