"""Where the parallel axes are in each tensor of a step.

A reshape can merge them with others, as `matmul` merges the batch with the heads. So each dimension
is a product of *factors*, each a parallel `Axis` or a plain size.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rnnfuse.scan.compiler.nests.ir import Shape
from rnnfuse.scan.graph import Graph, Node


class Axis(NamedTuple):
    number: int  # the highest is the tile's
    size: int
    is_batch: bool


Factors = tuple[Axis | int, ...]
Pattern = tuple[Factors, ...]  # of each dimension


class Choice(NamedTuple):
    axes: list[Axis]
    patterns: dict[Node, Pattern]  # of the states


def plain(shape: Iterable[int]) -> Pattern:
    return tuple((size,) if size > 1 else () for size in shape)


def axes_in(pattern: Pattern) -> list[Axis]:
    return [factor for factors in pattern for factor in factors if isinstance(factor, Axis)]


def inner_shape(pattern: Pattern) -> Shape:
    """The shape without its parallel axes. It has the same rank."""
    return tuple(math.prod(f for f in factors if isinstance(f, int)) for factors in pattern)


def regrouped(pattern: Pattern, shape: Sequence[int]) -> Pattern | None:
    """After a reshape, unless that cuts through a parallel axis."""
    waiting: list[Axis | int] = []
    for factor in (factor for factors in pattern for factor in factors):
        if isinstance(factor, int) and waiting and isinstance(waiting[-1], int):
            waiting[-1] *= factor
        else:
            waiting.append(factor)
    result = []
    for size in shape:
        factors: list[Axis | int] = []
        while size > 1:
            factor = waiting.pop(0)
            if isinstance(factor, int) and factor > size and factor % size == 0:
                waiting.insert(0, factor // size)
                factor = size
            length = factor if isinstance(factor, int) else factor.size
            if size % length:
                return None
            factors.append(factor)
            size //= length
        result.append(tuple(factors))
    return tuple(result)


def batch_only(graph: Graph) -> Choice:
    """A state's batch is its first dimension of that size."""
    choice = Choice([], {state: plain(state.shape) for state in graph.states})
    if graph.batch == 1:
        return choice
    places = {s: s.shape.index(graph.batch) for s in graph.states if graph.batch in s.shape}
    return _with_axis(choice, Axis(0, graph.batch, True), places)


def extensions(choice: Choice) -> Iterator[Choice]:
    """Each further dimension of the largest state that might be parallel too."""
    largest = max(choice.patterns, key=lambda state: state.shape.numel())
    for dim, factors in enumerate(choice.patterns[largest]):
        if factors != (size := largest.shape[dim],):
            continue
        alike = [
            s for s, pattern in choice.patterns.items() if pattern[dim : dim + 1] == (factors,)
        ]
        same_shape = [state for state in alike if state.shape == largest.shape]
        for states in dict.fromkeys(map(tuple, (alike, same_shape))):
            axis = Axis(len(choice.axes), size, False)
            yield _with_axis(choice, axis, dict.fromkeys(states, dim))


def _with_axis(choice: Choice, axis: Axis, places: dict[Node, int]) -> Choice:
    patterns = {
        state: tuple((axis,) if dim == places.get(state) else f for dim, f in enumerate(pattern))
        for state, pattern in choice.patterns.items()
    }
    return Choice([*choice.axes, axis], patterns)
