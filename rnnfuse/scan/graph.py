"""A step as a graph of ATen operators, none of which writes to a tensor.

This is what `capture/` produces, and what `compiler/` and `runtime/` work from.
"""

import itertools
import operator
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, fx

from rnnfuse.scan.unfusable import MOVE_IT_OUT, Origin, Unfusable

# Operators that compute nothing, and only say which elements go where.
VIEWS = frozenset(
    {
        *("reshape", "t", "transpose", "permute", "slice", "select", "split"),
        *("split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind", "squeeze"),
        *("unsqueeze", "expand", "unfold", "diagonal", "alias", "clone", "getitem"),
    }
)
MOVES = VIEWS | {
    *("cat", "stack", "repeat", "flip", "roll"),
    *("slice_scatter", "select_scatter", "diagonal_scatter"),
}

_order = itertools.count()


class Varies(IntEnum):
    """What a value depends on, and so how often it has to be computed."""

    NEVER = 0
    WITH_INPUT = 1
    WITH_STATE = 2


class Node:
    """A tensor, or the tuple that an operator returned. Without a `target` it is a *source*."""

    def __init__(
        self,
        name: str,
        target: Callable[..., Any] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        example: object,
        origin: Origin | None,
    ) -> None:
        self.name, self.target, self.args, self.kwargs = name, target, args, kwargs
        self.origin, self.order = origin, next(_order)
        self.operands: list[Node] = []
        substitute((*args, *kwargs.values()), self.operands.append)
        self.varies: Varies = max((node.varies for node in self.operands), default=Varies.NEVER)
        self.is_tuple = not isinstance(example, Tensor)
        like = example if isinstance(example, Tensor) else torch.empty(0, device="meta")
        self.shape, self.strides = like.shape, like.stride()
        self.dtype, self.device = like.dtype, like.device
        self.is_differentiable = name != "detach" and like.is_floating_point()  # a tuple is
        self.requires_grad: bool = self.is_differentiable and any(
            node.requires_grad for node in self.operands
        )

    @classmethod
    def source(cls, name: str, example: Tensor, varies: Varies, requires_grad: bool) -> "Node":
        node = cls(name, None, (), {}, example, None)
        node.varies, node.requires_grad = varies, requires_grad and node.is_differentiable
        return node

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def empty_strides(self) -> tuple[int, ...]:
        """Those that `empty_like` would give, of the axes that have more than one element."""
        like = torch.empty_like(torch.empty_strided(self.shape, self.strides, device="meta"))
        return tuple(
            stride for size, stride in zip(self.shape, like.stride(), strict=True) if size > 1
        )

    def call(self, value_of: Callable[["Node"], object]) -> Any:
        assert self.target is not None
        kwargs = {name: substitute(value, value_of) for name, value in self.kwargs.items()}
        return self.target(*substitute(self.args, value_of), **kwargs)

    def refusal(self, problem: str, remedy: str = MOVE_IT_OUT) -> Unfusable:
        if self.target is None:
            return Unfusable(f"a tensor that the step is given {problem}", remedy)
        written = self.origin.operation if self.origin else self.name
        return Unfusable(f"`{written}` {problem}", remedy, self.origin)


@dataclass
class Graph:
    """One step: `next_states, outputs = step(states, inputs)`.

    Where `any_batch` is set, the step was traced with a prime for `batch` that divides no other
    size. A multiple of it, in a shape or an argument, stands for that multiple of a call's batch.
    """

    states: list[Node]
    inputs: list[Node]
    externals: list[Node]  # weights, other tensors that the step uses, and its Python floats
    draws: list[Node]  # random numbers, in the order of the step
    next_states: list[Node]
    outputs: list[Node]
    failures: list[Node]  # booleans, true where PyTorch would raise an error
    batch: int  # 1 for a step with no batch axis
    any_batch: bool
    # Getters of the global numbers that a custom Function's backward reads, by their Python code.
    backward_settings: dict[str, Callable[[], object]]

    def scales(self, size: object) -> bool:
        """Whether this is a size that follows the batch."""
        return self.any_batch and type(size) is int and size != 0 and size % self.batch == 0

    def shape_at(self, node: Node, batch: int) -> list[int]:
        return [size // self.batch * batch if self.scales(size) else size for size in node.shape]

    def function(
        self, given: Sequence[Node], wanted: Sequence[Node]
    ) -> Callable[..., list[Tensor]]:
        """Computes the `wanted` nodes in PyTorch. It takes the batch size, then the `given`."""
        graph = fx.Graph()
        batch = graph.placeholder("batch")
        values = {node: graph.placeholder(f"given{k}") for k, node in enumerate(given)}

        def converted(argument: Any) -> fx.node.Argument:
            if self.scales(argument):
                return graph.call_function(operator.mul, (batch, argument // self.batch))
            return values[argument] if isinstance(argument, Node) else argument

        for node in ancestry(wanted, values):
            assert node.target is not None, "a source that is not given"
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), converted)
            values[node] = graph.call_function(node.target, args, kwargs)
        graph.output([values[node] for node in wanted])
        return fx.GraphModule({}, graph).forward


def mixing_refusal(node: Node) -> Unfusable:
    remedy = "Kernels run each sequence on its own: compute across the batch outside `scan`."
    return node.refusal("mixes the sequences of the batch", remedy)


def substitute(value: object, replace: Callable[[Any], object], of_type: type = Node) -> Any:
    """An operator's argument, with each instance of `of_type` in it replaced."""
    if isinstance(value, of_type):
        return replace(value)
    if isinstance(value, (list, tuple)):
        return tuple([substitute(item, replace, of_type) for item in value])
    return value


class _Ordered(Protocol):
    order: int


T = TypeVar("T", bound=_Ordered)


def closure(roots: Iterable[T], operands: Callable[[T], Iterable[T]]) -> list[T]:
    """The roots and all that they are computed from, in the order in which they were made."""
    found, waiting = set(), list(roots)
    while waiting:
        if (item := waiting.pop()) not in found:
            found.add(item)
            waiting += operands(item)
    return sorted(found, key=lambda item: item.order)


def ancestry(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The nodes that it takes to compute `roots` from those that are `known`."""
    nodes = closure(roots, lambda node: () if node in known else node.operands)
    return [node for node in nodes if node not in known]
