"""The operators of a loop-nest kernel. They describe one step of one tile.

A shape leaves the parallel axes out. An operator is `tiled` if it has a value for each member of
the tile, and otherwise one value serves them all.

    leaf        a tensor that the kernel is given, or a state
    number      a floating-point constant; `integer` is an integer one
    view        another operator, read at the `Index`es in `data`
    reshape     another operator's elements in order, under a new shape
    copy        another operator, in memory of its own
    sum, max    a `Reduction`
    assemble    zeros, with each argument added at its own `Index`es
    the rest    elementwise: the primitives of `expressions.py`, and `INTEGER_PRIMITIVES`

Booleans are 1 or 0 in floating point. Integers are exact, in 64 bits.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from rnnfuse.scan.compiler.expressions import INFIX, SELECTIONS, Pool, Value

Shape = tuple[int, ...]

# `to_float` gives a floating value, and `in_range` also reports an index that is not below a size.
INTEGER_PRIMITIVES = (
    *("int_add", "int_sub", "int_mul", "int_floor_divide", "int_remainder", "int_min", "int_max"),
    *("int_and", "int_or", "int_xor", "int_less", "int_equal", "int_where", "int_wrap"),
    *("to_int", "in_range"),
)
MAY_FAIL = ("in_range", "int_floor_divide", "int_remainder")  # where PyTorch would raise
CONSTANTS = ("number", "integer")
REDUCTIONS = ("sum", "max")


class Index(NamedTuple):
    """`offset`, plus each term's variable times its factor.

    A variable is an axis by its number, or an integer `Op` that has those axes.
    """

    offset: int = 0
    terms: tuple[tuple[Hashable, int], ...] = ()

    @classmethod
    def of(cls, variable: Hashable, factor: int = 1, offset: int = 0) -> "Index":
        return cls(offset, ((variable, factor),))

    @classmethod
    def total(cls, offset: int, parts: Iterable[tuple["Index", int]]) -> "Index":
        """The sum of other indices, each times a factor."""
        terms: dict[Hashable, int] = {}
        for index, scale in parts:
            offset += index.offset * scale
            for variable, factor in index.terms:
                terms[variable] = terms.get(variable, 0) + factor * scale
        return cls(offset, tuple(term for term in terms.items() if term[1]))

    def factor(self, variable: Hashable) -> int:
        return next((factor for other, factor in self.terms if other == variable), 0)


Indices = tuple[Index, ...]


def identity(shape: Shape) -> Indices:
    return tuple(Index.of(axis) if size > 1 else Index() for axis, size in enumerate(shape))


class Reduction(NamedTuple):
    axes: tuple[int, ...]  # they remain, with a size of 1
    over_tile: bool


class Op(Value):
    shape: Shape
    tiled: bool
    is_integer: bool
    args: tuple["Op", ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def inputs(self) -> list["Op"]:
        """Its arguments, and the integers that it indexes by."""
        maps = self.data if self.op == "assemble" else [self.data] if self.op == "view" else []
        return [*self.args, *(op for indices in maps for op in lookups(indices))]


def lookups(indices: Indices) -> list[Op]:
    return [v for index in indices for v, _ in index.terms if isinstance(v, Op)]


def memory_of(op: Op) -> Op:
    """A reshape has none of its own."""
    return memory_of(op.args[0]) if op.op == "reshape" else op


class Ops(Pool):
    """Makes operators. Equal ones are one object, so nothing is computed twice."""

    def __init__(self, is_serial: bool) -> None:
        """A step `is_serial` if it has too few values to keep a core busy, so latency decides."""
        super().__init__()
        self._is_serial = is_serial

    def compute(self, op: str, *given: Value | float) -> Value:
        """In a serial step, `where(c, a, b) * x` becomes `where(c, a * x, b * x)`.

        The result is the same, and the arithmetic no longer waits for the comparison.
        """
        if not (self._is_serial and op in INFIX):
            return super().compute(op, *given)
        args = list(map(self.lift, given))
        selections = [arg for arg in args if arg.op in SELECTIONS]
        conditions = {(each.op, *each.args[:2]) for each in selections}
        is_nested = any(side.op in SELECTIONS for each in selections for side in each.args[2:])
        if len(conditions) != 1 or is_nested:
            return super().compute(op, *args)
        then, otherwise = (
            self.compute(op, *(arg.args[side] if arg in selections else arg for arg in args))
            for side in (2, 3)
        )
        return super().compute(selections[0].op, *selections[0].args[:2], then, otherwise)

    def value(self, op: str, args: tuple[Any, ...] = (), data: Hashable = None) -> Op:
        """An elementwise one. Its arguments are constants, or all of one shape."""
        shape = max((arg.shape for arg in args), key=len, default=())
        is_integer = op == "integer" or op in INTEGER_PRIMITIVES
        return self._make(op, args, data, shape, any(arg.tiled for arg in args), is_integer)

    def _make(
        self,
        op: str,
        args: tuple[Op, ...],
        data: Hashable,
        shape: Shape,
        tiled: bool,
        is_integer: bool,
    ) -> Op:
        key = op, args, data, shape, tiled
        if key not in self:
            self.require_room()
            made = self[key] = Op(self, op, args, data)
            made.shape, made.tiled, made.is_integer = shape, tiled, is_integer
        return self[key]  # type: ignore[return-value]

    def leaf(self, name: str, shape: Shape, tiled: bool, is_integer: bool = False) -> Op:
        return self._make("leaf", (), name, shape, tiled, is_integer)

    def integer(self, number: int) -> Op:
        return self.value("integer", (), int(number))

    def to_int(self, base: Op, is_whole: bool) -> Op:
        return self.value("to_int", (base,), is_whole)

    def to_float(self, base: Op) -> Op:
        """Integers are scalars, so the conversion is done where there are fewest, or not at all."""
        if base.op == "view" and not lookups(base.data):
            return self.view(self.to_float(base.args[0]), base.shape, base.data)
        return (
            base.args[0] if base.op == "to_int" and base.data else self.value("to_float", (base,))
        )

    def view(self, base: Op, shape: Shape, indices: Indices) -> Op:
        """`indices` has one for each axis of `base`, in terms of the axes of `shape`."""
        if base.op == "view":
            base, indices = base.args[0], self.composed(base.data, shape, indices)
        if base.shape == shape and indices == identity(shape):
            return base
        tiled = base.tiled or any(op.tiled for op in lookups(indices))
        return self._make("view", (base,), indices, shape, tiled, base.is_integer)

    def composed(self, inner: Indices, shape: Shape, outer: Indices) -> Indices:
        """`inner`, with its own axes given by `outer` in terms of those of `shape`."""

        def replaced(variable: Any) -> Index:
            if isinstance(variable, Op):
                return Index.of(self.view(variable, shape, outer))
            return outer[variable]

        return tuple(
            Index.total(index.offset, ((replaced(v), factor) for v, factor in index.terms))
            for index in inner
        )

    def broadcast(self, base: Op, shape: Shape) -> Op:
        """From a constant, or from a shape of the same rank."""
        return self.view(base, shape, identity(base.shape))

    def reshape(self, base: Op, shape: Shape) -> Op:
        indices = split_indices(base.shape, shape)
        if indices is not None:
            return self.view(base, shape, indices)
        whole = self.stored(base, base.tiled) if base.op in ("view", *CONSTANTS) else base
        return self._make("reshape", (whole,), None, shape, base.tiled, base.is_integer)

    def stored(self, base: Op, tiled: bool) -> Op:
        return self._make("copy", (base,), None, base.shape, tiled, base.is_integer)

    def reduce(self, op: str, base: Op, axes: Iterable[int], over_tile: bool = False) -> Op:
        reduction = Reduction(tuple(a for a in sorted(axes) if base.shape[a] > 1), over_tile)
        if not (reduction.axes or over_tile):
            return base
        shape = tuple(1 if a in reduction.axes else size for a, size in enumerate(base.shape))
        return self._make(op, (base,), reduction, shape, base.tiled and not over_tile, False)

    def assemble(self, shape: Shape, tiled: bool, pieces: Sequence["Piece"]) -> Op:
        values, maps = tuple(p.value for p in pieces), tuple(p.indices for p in pieces)
        return self._make("assemble", values, maps, shape, tiled, values[0].is_integer)


class Piece(NamedTuple):
    """Part of a larger value: each element of `value` belongs at its `indices` there."""

    value: Op
    indices: Indices


def split_indices(old: Shape, new: Shape) -> Indices | None:
    """A reshape as a view, if it only splits axes, or adds and removes those of size 1."""
    axes = [axis for axis, size in enumerate(new) if size > 1]
    indices = []
    for size in old:
        terms = []
        while size > 1:
            axis = axes.pop(0)
            if size % new[axis]:
                return None
            size //= new[axis]
            terms.append((axis, size))
        indices.append(Index(0, tuple(terms)))
    return tuple(indices)
