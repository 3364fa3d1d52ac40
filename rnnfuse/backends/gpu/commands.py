"""A *command list*: the launches and matrix products of one pass, built once for all calls.

A call supplies a list of *variables*: sizes, tensors, and `None` for a tensor that it lacks.
`native.py` runs a command list from C++ on NVIDIA's GPUs, and `replay.py` from Python elsewhere.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

if TYPE_CHECKING:
    from cuda.bindings.driver import CUlaunchConfig

Variables = list[Any]


@dataclass(frozen=True)
class Size:
    variable: int


@dataclass(frozen=True)
class Address:
    """A place in a tensor. It is null in a call that lacks the tensor."""

    variable: int
    dtype: torch.dtype
    offset: int = 0  # in bytes

    def __add__(self, elements: int) -> "Address":
        return replace(self, offset=self.offset + elements * self.dtype.itemsize)


Number = int | Size
Argument = Number | Address | None

# Every command list's first two variables. The first counts the rounds of an `EachStep`.
STEP, STEPS = Size(0), Size(1)

ALIGNMENT = 256  # of the parts of a shared allocation, as of cudaMalloc's


class Matrix(NamedTuple):
    start: Address
    leading: Number  # from one dense row to the next
    transposed: bool = False  # then those rows are its columns
    stride: int = 0  # to the next matrix of a stack


class Gemm(NamedTuple):
    """`out[m, n] = a[m, k] @ b[k, n]` for `stack` matrices, summed in float32 at least."""

    a: Matrix
    b: Matrix
    out: Matrix
    m: Number
    k: Number
    n: Number
    accumulate: bool = False
    stack: int = 1


class Loaded(NamedTuple):
    """A kernel that NVIDIA's driver has loaded, and its launch."""

    gpu: int
    function: int
    config: "CUlaunchConfig"  # each call replaces its stream


# Any other kernel is a function of its arguments and the call's variables.
Launcher = Loaded | Callable[[Sequence[Argument], Variables], None]


class Run(NamedTuple):
    kernel: Launcher
    arguments: Sequence[Argument]


class Zero(NamedTuple):
    start: Address
    elements: int


class Copy(NamedTuple):
    destination: Address
    source: Address
    elements: int


Command = Gemm | Run | Zero | Copy
C = TypeVar("C", bound=Command)


class EachStep(NamedTuple):
    commands: Sequence[Command]


class Section(NamedTuple):
    repeated: bool  # at every step
    commands: Sequence[Command]


class CommandList(NamedTuple):
    commands: Sequence[Command | EachStep]
    tf32: bool = False
    # Pairs of a variable and a number of bytes. If that does not divide its address, nothing runs.
    alignments: Sequence[tuple[int, int]] = ()

    def sections(self) -> list[Section]:
        return [
            Section(True, item.commands) if isinstance(item, EachStep) else Section(False, [item])
            for item in self.commands
        ]

    def each(self, command_type: type[C]) -> list[C]:
        commands = (command for section in self.sections() for command in section.commands)
        return [command for command in commands if isinstance(command, command_type)]


class Arena:
    """Lays out the parts of one allocation."""

    def __init__(self, variable: int) -> None:
        self.variable, self.bytes = variable, 0

    def take(self, dtype: torch.dtype, *shape: int) -> Address:
        start = Address(self.variable, dtype, self.bytes)
        self.bytes += prod(shape) * dtype.itemsize
        self.bytes += -self.bytes % ALIGNMENT
        return start


def stacked(products: Iterable[Gemm]) -> list[Gemm]:
    """Independent products, with those that lie at even distances made into one."""
    stacks: list[Gemm] = []
    for product in products:
        for index, stack in enumerate(stacks):
            if taller := _extended(stack, product):
                stacks[index] = taller
                break
        else:
            stacks.append(product)
    return stacks


def _extended(stack: Gemm, product: Gemm) -> Gemm | None:
    if (stack.m, stack.k, stack.n) != (product.m, product.k, product.n):
        return None
    matrices = []
    for first, added in ((stack.a, product.a), (stack.b, product.b), (stack.out, product.out)):
        distance = (added.start.offset - first.start.offset) // first.start.dtype.itemsize
        stride = distance if stack.stack == 1 else first.stride
        expected = first._replace(start=first.start + stride * stack.stack, stride=0)
        if stride < 0 or added != expected:
            return None
        matrices.append(first._replace(stride=stride))
    a, b, out = matrices
    return stack._replace(a=a, b=b, out=out, stack=stack.stack + 1)
