"""Reverse-mode differentiation of the operators in `ir.py`.

A gradient travels as `Piece`s. It passes through a view by composing indices, so the gradient of an
embedding touches one row, and that of a product is summed straight into its weight's.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

from rnnfuse.scan.compiler.nests.ir import (
    Index,
    Indices,
    Op,
    Ops,
    Piece,
    Shape,
    identity,
    lookups,
    split_indices,
)
from rnnfuse.scan.compiler.recipe import Recipe

_order = itertools.count()


@dataclass(eq=False)
class Variable:
    """A value of the forward pass, and how its gradient reaches what it was made from."""

    value: Op
    tiled: bool  # as its gradient is. Its value may have been simplified to one that is not.
    requires_grad: bool = False
    # From its gradient to a piece of each operand's. A leaf and a view have none.
    backward: Callable[[Op], Iterable[tuple["Variable", Piece]]] | None = None
    view_of: tuple["Variable", Indices] | None = None
    order: int = field(default_factory=_order.__next__)

    @property
    def shape(self) -> Shape:
        return self.value.shape


class Recorder:
    """The differentiable form of each operator."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        # What backward may read. Forward need not: `x - x.detach()` is zero whatever `x` is.
        self.differentiated: list[Op] = []

    def constant(self, value: Op) -> Variable:
        return Variable(value, value.tiled)

    def view(self, base: Variable, shape: Shape, indices: Indices) -> Variable:
        tiled = base.tiled or any(op.tiled for op in lookups(indices))
        value = self.ops.view(base.value, shape, indices)
        return Variable(value, tiled, base.requires_grad, view_of=(base, indices))

    def broadcast(self, base: Variable, shape: Shape) -> Variable:
        """By PyTorch's rule."""
        added = len(shape) - len(base.shape)
        indices = [Index.of(added + a) if n > 1 else Index() for a, n in enumerate(base.shape)]
        return self.view(base, shape, tuple(indices))

    def reshape(self, base: Variable, shape: Shape) -> Variable:
        value = self.ops.reshape(base.value, shape)
        if (indices := split_indices(base.shape, shape)) is not None:
            return self.view(base, shape, indices)
        return self._made(value, [base], lambda grad: [_whole(self.ops.reshape(grad, base.shape))])

    def apply(self, recipe: Recipe, operands: Sequence[Variable], shape: Shape) -> Variable:
        operands = [self.broadcast(operand, shape) for operand in operands]
        values = [operand.value for operand in operands]

        def backward(grad: Op) -> list[Piece | None]:
            shares = recipe.backward(values, grad)
            return [
                None if share is None else _whole(self.ops.broadcast(cast(Op, share), shape))
                for share in shares
            ]

        result = self._made(
            self.ops.broadcast(cast(Op, recipe.forward(values)), shape), operands, backward
        )
        pairs = zip(operands, recipe.grads, strict=True)
        result.requires_grad = any(o.requires_grad and k is not None for o, k in pairs)
        self.differentiated += values if result.requires_grad else []
        return result

    def sum(self, base: Variable, axes: Iterable[int]) -> Variable:
        value = self.ops.reduce("sum", base.value, axes)
        return self._made(
            value, [base], lambda grad: [_whole(self.ops.broadcast(grad, base.shape))]
        )

    def concatenate(self, parts: Sequence[Variable], axis: int) -> Variable:
        sizes = [part.shape[axis] for part in parts]
        shape = (*parts[0].shape[:axis], sum(sizes), *parts[0].shape[axis + 1 :])
        pieces = []
        for part, start in zip(parts, itertools.accumulate(sizes, initial=0), strict=False):
            indices = list(identity(part.shape))
            indices[axis] = indices[axis]._replace(offset=start)
            pieces.append(Piece(part.value, tuple(indices)))

        def backward(grad: Op) -> list[Piece]:
            return [_whole(self.ops.view(grad, p.value.shape, p.indices)) for p in pieces]

        tiled = any(part.tiled for part in parts)
        return self._made(self.ops.assemble(shape, tiled, pieces), parts, backward)

    def _made(
        self,
        value: Op,
        operands: Sequence[Variable],
        shares: Callable[[Op], Sequence[Piece | None]],
    ) -> Variable:
        def backward(grad: Op) -> list[tuple[Variable, Piece]]:
            pairs = zip(operands, shares(grad), strict=True)
            return [(operand, share) for operand, share in pairs if share is not None]

        tiled = any(operand.tiled for operand in operands)
        return Variable(value, tiled, any(o.requires_grad for o in operands), backward)

    def gradients(self, seeds: Iterable[tuple[Variable, Op]]) -> dict[Variable, list[Piece]]:
        """From the gradients of some results, the pieces of each leaf's."""
        pieces: dict[Variable, list[Piece]] = {}

        def add(variable: Variable, piece: Piece) -> None:
            while variable.view_of:
                variable, indices = variable.view_of
                composed = self.ops.composed(indices, piece.value.shape, piece.indices)
                piece = piece._replace(indices=composed)
            if variable.requires_grad and not piece.value.equals(0):
                pieces.setdefault(variable, []).append(piece)

        for variable, grad in seeds:
            add(variable, _whole(grad))
        while waiting := [variable for variable in pieces if variable.backward]:
            variable = max(waiting, key=lambda candidate: candidate.order)
            assert variable.backward
            for operand, piece in variable.backward(self.total(variable, pieces.pop(variable))):
                add(operand, piece)
        return pieces

    def total(self, variable: Variable, pieces: Sequence[Piece]) -> Op:
        """A gradient as one value. Pieces that cover all of it stay free to be fused."""
        ops, shape = self.ops, variable.shape
        whole, partial = [], []
        for piece in pieces:
            if (axes := _selected_axes(piece, shape)) is None:
                partial.append(piece)
                continue
            value = piece.value
            others = [axis for axis in range(len(value.shape)) if axis not in axes]
            value = ops.reduce("sum", value, others, value.tiled and not variable.tiled)
            indices = [
                Index.of(axes.index(a)) if a in axes else Index() for a in range(len(value.shape))
            ]
            whole.append(ops.view(value, shape, tuple(indices)))
        total = cast(Op, sum(whole[1:], whole[0])) if whole else None
        if partial:
            total = ops.assemble(
                shape, variable.tiled, [_whole(total), *partial] if total else partial
            )
        return total or ops.broadcast(cast(Op, ops.lift(0)), shape)


def _whole(value: Op) -> Piece:
    return Piece(value, identity(value.shape))


def _selected_axes(piece: Piece, shape: Shape) -> list[int | None] | None:
    """Which of the piece's axes each of `shape` is, if the piece covers them all and one to one."""
    axes: list[int | None] = []
    for index, size in zip(piece.indices, shape, strict=True):
        axis = index.terms[0][0] if index.terms else None
        if size == 1:
            axes.append(None)
        elif isinstance(axis, int) and index == Index.of(axis) and axis not in axes:
            axes.append(axis)
            if piece.value.shape[axis] != size:
                return None
        else:
            return None
    return axes
