"""From ATen operators to those of `ir.py`, without the parallel axes.

What depends on the state finds its parallel axes from its operands. What does not is told them by
its reader. It is then a *leaf*, which PyTorch computes, unless it is a view, is elementwise, or is
larger than what it is made from: an outer product would otherwise exist for all steps at once.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from rnnfuse.scan.compiler import pointwise
from rnnfuse.scan.compiler.nests import integers
from rnnfuse.scan.compiler.nests.autodiff import Recorder, Variable
from rnnfuse.scan.compiler.nests.axes import Choice, Pattern, axes_in, inner_shape, plain, regrouped
from rnnfuse.scan.compiler.nests.ir import Index, Indices, Op, Ops, identity, split_indices
from rnnfuse.scan.compiler.nests.rewrites import is_row_numbers, multiplies_an_embedding
from rnnfuse.scan.compiler.pointwise import Operand
from rnnfuse.scan.compiler.precision import Precision
from rnnfuse.scan.compiler.rewrites import has_own_rewrite
from rnnfuse.scan.graph import VIEWS, Node, Varies, mixing_refusal
from rnnfuse.scan.unfusable import Unfusable
from rnnfuse.torch_private import cast_operator

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

Alignment = Sequence[int | None]  # for each of an operand's dimensions, the result's that it is
Aligned = Sequence[tuple[Node, Alignment]]


class Lowered(NamedTuple):
    variable: Variable
    pattern: Pattern


class Leaf(NamedTuple):
    node: Node
    pattern: Pattern


class Lowering:
    def __init__(
        self,
        choice: Choice,
        precision: Precision,
        rewritten: Callable[[Node], Any],
        batch_is_unambiguous: bool,
    ) -> None:
        """With `batch_is_unambiguous`, any axis of the batch's size is the batch."""
        self._batch = next((a for a in choice.axes if a.is_batch and batch_is_unambiguous), None)
        is_serial = not choice.axes and all(state.shape.numel() == 1 for state in choice.patterns)
        self.recorder, self.leaves = Recorder(Ops(is_serial)), dict[Leaf, Variable]()
        self._ops, self._precision, self._rewritten = self.recorder.ops, precision, rewritten
        self._tile = choice.axes[-1] if choice.axes else None
        self._lowered: dict[tuple[Node, Pattern | None], Lowered] = {}
        self._as_floats = cache(_as_floats)
        self._grows = cache(self._is_larger_than_its_sources)
        for state, pattern in choice.patterns.items():
            precision.note(state)
            self._lowered[state, None] = Lowered(self._leaf(state, pattern), pattern)

    def lowered(self, node: Node, wanted: Pattern | None = None) -> Lowered:
        """`wanted` is the pattern of a node that does not depend on the state."""
        key = node, None if node.varies == Varies.WITH_STATE else wanted or plain(node.shape)
        if key not in self._lowered:
            self._lowered[key] = self._lower(*key)
        return self._lowered[key]

    def at(self, node: Node, pattern: Pattern, reader: Node) -> Variable:
        variable, own = self.lowered(node, pattern)
        if own != pattern:
            raise mixing_refusal(reader)
        return variable

    def _lower(self, node: Node, wanted: Pattern | None) -> Lowered:
        if not node.shape.numel():
            raise node.refusal("is empty")
        if wanted is None:
            return self._compute(node, None)
        # `detach` too, or PyTorch would round its side of `x - x.detach()` in another way.
        is_floating = node.dtype.is_floating_point
        is_elementwise = node.varies and is_floating and pointwise.is_pointwise(node)
        if node.target and (node.name in VIEWS or is_elementwise or self._grows(node)):
            try:
                return Lowered(self.at_result(node, wanted), wanted)
            except Unfusable:
                pass  # PyTorch can compute it
        return Lowered(self._leaf(node, wanted), wanted)

    def at_result(self, node: Node, wanted: Pattern) -> Variable:
        variable, pattern = self._compute(node, wanted)
        if pattern != wanted:
            raise mixing_refusal(node)
        return variable

    def _leaf(self, node: Node, pattern: Pattern) -> Variable:
        if (leaf := Leaf(node, pattern)) not in self.leaves:
            tiled, name = self._tile in axes_in(pattern), f"given{len(self.leaves)}"
            value = self._ops.leaf(name, inner_shape(pattern), tiled, integers.is_integer(node))
            self.leaves[leaf] = Variable(value, tiled, node.requires_grad)
        return self.leaves[leaf]

    def _is_larger_than_its_sources(self, node: Node) -> bool:
        if node.varies != Varies.WITH_INPUT or not node.target or node.is_tuple:
            return False
        if any(map(self._grows, node.operands)) or node.name == "expand":
            return True
        is_outer = pointwise.is_pointwise(node) or node.name == "bmm"
        varying = [_memory(operand) for operand in node.operands if operand.varies]
        return is_outer and bool(varying) and node.shape.numel() > 2 * sum(varying)

    def _compute(self, node: Node, wanted: Pattern | None) -> Lowered:
        self._precision.note(node)
        name = node.name
        if name == "getitem" and node.args[0].name not in VIEWS:
            part = self._rewritten(node.args[0])[node.args[1]]
            if part is None:
                raise node.args[0].refusal("has a result that kernels do not give")
            return self.lowered(part, wanted)
        if name == "reshape":
            return self._reshape(node, wanted)
        if name in VIEWS or name == "flip":
            return self._view(node, wanted)
        if pointwise.is_pointwise(node) and not has_own_rewrite(node):
            return self._elementwise(node, wanted)
        if name == "sum" or (name == "amax" and node.args[0].name == "detach"):
            return self._reduce(node, wanted)
        rule = None if multiplies_an_embedding(node) else _RULES.get(name)
        return (rule and rule(self, node, wanted)) or self.lowered(self._rewritten(node), wanted)

    def _operands(
        self, node: Node, wanted: Pattern | None, aligned: Aligned
    ) -> tuple[Pattern, list[Variable]]:
        """The result's pattern, and the operands. Only aligned dimensions may be parallel."""
        aligned = [
            (
                o,
                [
                    r if r is not None and node.shape[r] == n else None
                    for r, n in zip(dims, o.shape, strict=True)
                ],
            )
            for o, dims in aligned
        ]
        pattern = list(wanted or plain(node.shape))
        for operand, dims in aligned:
            if operand.varies == Varies.WITH_STATE:
                for dim, factors in zip(dims, self.lowered(operand).pattern, strict=True):
                    if dim is not None and axes_in((factors,)):
                        pattern[dim] = factors
        if self._batch and not wanted and self._batch not in axes_in(tuple(pattern)):
            # The batch axis comes from an input or a weight here, since the state has none, as in
            # `x * counter`.
            pattern = [(self._batch,) if f == (self._batch.size,) else f for f in pattern]
        shared = {dim for _, dims in aligned for dim in dims}
        made = [f for dim, f in enumerate(pattern) if dim not in shared and node.name != "expand"]
        axes = axes_in(tuple(pattern))
        if len(set(axes)) < len(axes) or axes_in(tuple(made)):
            raise mixing_refusal(node)

        def pattern_of(operand: Node, dims: Alignment) -> Pattern:
            pairs = zip(dims, plain(operand.shape), strict=True)
            return tuple(own if dim is None else pattern[dim] for dim, own in pairs)

        return tuple(pattern), [self.at(o, pattern_of(o, dims), node) for o, dims in aligned]

    def _view(self, node: Node, wanted: Pattern | None) -> Lowered:
        source, indices = _view_indices(node)
        used = [axis for index in indices for axis, _ in index.terms]
        dims = [
            next((r for r in used if index == Index.of(r) and used.count(r) == 1), None)
            for index in indices
        ]
        pattern, (base,) = self._operands(node, wanted, [(source, dims)])  # type: ignore[list-item]
        shape = inner_shape(pattern)
        return Lowered(self.recorder.view(base, shape, _within(indices, shape)), pattern)

    def _reshape(self, node: Node, wanted: Pattern | None) -> Lowered:
        source = node.args[0]
        before = self.lowered(source).pattern if wanted is None else regrouped(wanted, source.shape)
        pattern = None if before is None else regrouped(before, node.shape)
        if before is None or pattern is None:
            raise mixing_refusal(node)
        shape = inner_shape(pattern)
        if wanted and split_indices(inner_shape(before), shape) is None and not _expands(source):
            raise node.refusal("would copy at every step")
        return Lowered(self.recorder.reshape(self.at(source, before, node), shape), pattern)

    def _elementwise(self, node: Node, wanted: Pattern | None) -> Lowered:
        compares = node.name in _COMPARISONS and integers.computes_in_integers(node)
        sources = [(self._as_floats(o) if compares else None) or o for o in node.operands]
        aligned = [(o, _from_the_right(o, len(node.shape))) for o in sources]
        pattern, operands = self._operands(node, wanted, aligned)
        shape = inner_shape(pattern)
        operands = [self.recorder.broadcast(operand, shape) for operand in operands]
        if integers.computes_in_integers(node) and sources == node.operands:
            value = integers.lower(node, [operand.value for operand in operands], self._ops)
            return Lowered(self.recorder.constant(self._ops.broadcast(value, shape)), pattern)
        function = pointwise.of_node(node)
        if not function.is_linear:
            raise node.refusal("has a nonlinear backward, which only a gated cell can fuse")
        operands = [self._floating(operand) for operand in operands]
        return Lowered(self.recorder.apply(function.recipe, operands, shape), pattern)

    def _floating(self, variable: Variable) -> Variable:
        if not variable.value.is_integer:
            return variable
        return self.recorder.constant(self._ops.to_float(variable.value))

    def _reduce(self, node: Node, wanted: Pattern | None) -> Lowered:
        source, rank = node.args[0], len(node.args[0].shape)
        dims = {d % max(rank, 1) for d in (node.args[1] if node.args[1:] else None) or range(rank)}
        kept = [d for d in range(rank) if d not in dims or len(node.shape) == rank]
        alignment = [None if d in dims else kept.index(d) for d in range(rank)]
        pattern, (base,) = self._operands(node, wanted, [(source, alignment)])
        if base.value.is_integer:
            raise node.refusal("reduces integers")
        axes = [d for d in range(rank) if d in dims]
        if node.name == "sum":
            result = self.recorder.sum(base, axes)
        else:
            result = self.recorder.constant(self._ops.reduce("max", base.value, axes))
        if integers.is_integer(node):  # a count of booleans
            result = self.recorder.constant(self._ops.to_int(result.value, is_whole=True))
        return Lowered(self.recorder.reshape(result, inner_shape(pattern)), pattern)

    def _product(self, node: Node, wanted: Pattern | None) -> Lowered:
        """As a sum over the depth of `[..., rows, depth, columns]`."""
        if integers.is_integer(node):
            raise node.refusal("multiplies integer matrices")
        *stack, rows, columns = range(len(node.shape))
        aligned = zip(node.args, ([*stack, rows, None], [*stack, None, columns]), strict=True)
        pattern, (left, right) = self._operands(node, wanted, list(aligned))
        shape = (*left.shape, right.shape[-1])
        left = self.recorder.reshape(left, (*left.shape, 1))
        right = self.recorder.reshape(right, (*right.shape[:-2], 1, *right.shape[-2:]))
        recipe = pointwise.of_operator(
            torch.mul, (Operand(0), Operand(1)), (), (False, False)
        ).recipe
        total = self.recorder.sum(self.recorder.apply(recipe, [left, right], shape), [columns])
        return Lowered(self.recorder.reshape(total, inner_shape(pattern)), pattern)

    def _concatenate(self, node: Node, wanted: Pattern | None) -> Lowered:
        rank = len(node.shape)
        dim = (node.args[1] if node.args[1:] else 0) % rank
        others = [d for d in range(rank) if d != dim]
        alignment = (
            others if node.name == "stack" else [None if d == dim else d for d in range(rank)]
        )
        sources = [source for source in node.args[0] if source.shape.numel()]
        pattern, parts = self._operands(node, wanted, [(s, alignment) for s in sources])
        if node.name == "stack":
            parts = [self.recorder.reshape(p, (*p.shape[:dim], 1, *p.shape[dim:])) for p in parts]
        if not integers.is_integer(node):
            parts = list(map(self._floating, parts))
        elif not all(part.value.is_integer for part in parts):
            raise node.refusal("joins booleans and integers")
        return Lowered(self.recorder.concatenate(parts, dim), pattern)

    def _gather(self, node: Node, wanted: Pattern | None) -> Lowered:
        source, dim, index = node.args[:3]
        every = list(range(len(node.shape)))
        dim %= max(len(every), 1)
        aligned: Aligned = [(source, [None if d == dim else d for d in every]), (index, every)]
        return self._look_up(node, wanted, aligned, every, dim, wraps=False)

    def _embedding(self, node: Node, wanted: Pattern | None) -> Lowered:
        table, index, *options = node.args
        padding, _, is_sparse = options + [-1, False, False][len(options) :]
        if is_sparse and node.requires_grad:
            raise node.refusal("has a sparse gradient")
        if padding >= 0 and node.requires_grad:
            return self.lowered(self._rewritten(node), wanted)
        return self._select(node, wanted, table, 0, index, wraps=False)

    def _index_select(self, node: Node, wanted: Pattern | None) -> Lowered | None:
        source, dim, index = node.args
        if len(index.shape) != 1 or not source.shape:
            return None
        return self._select(node, wanted, source, dim % len(source.shape), index, wraps=False)

    def _index(self, node: Node, wanted: Pattern | None) -> Lowered | None:
        source, indices = node.args
        dims = [dim for dim, index in enumerate(indices) if index is not None]
        if not all(integers.is_integer(indices[dim]) for dim in dims):
            return None
        if len(dims) == 1:
            return self._select(node, wanted, source, dims[0], indices[dims[0]], wraps=True)
        if dims == [0, 1] and is_row_numbers(indices[0], source) and len(indices[1].shape) == 1:
            rest = list(range(1, len(node.shape)))  # `source[arange(batch), index]`
            aligned: Aligned = [(source, [0, None, *rest]), (indices[1], [0])]
            return self._look_up(node, wanted, aligned, [0, None, *rest], 1, wraps=True)
        return None

    def _select(
        self, node: Node, wanted: Pattern | None, source: Node, dim: int, index: Node, wraps: bool
    ) -> Lowered:
        """The index's dimensions take the place of the source's `dim`."""
        taken = list(range(dim, dim + len(index.shape)))
        dims = [*range(dim), None, *range(dim + len(taken), len(node.shape))]
        return self._look_up(node, wanted, [(source, dims), (index, taken)], dims, dim, wraps)

    def _look_up(
        self,
        node: Node,
        wanted: Pattern | None,
        aligned: Aligned,
        source_dims: Alignment,
        dim: int,
        wraps: bool,
    ) -> Lowered:
        """`aligned` is the source and the index. With `wraps`, -1 is the last place."""
        pattern, (source, index) = self._operands(node, wanted, aligned)
        shape, ops = inner_shape(pattern), self._ops
        position = integers.checked(index.value, source.shape[dim], wraps, ops)
        indices = [Index() if r is None else Index.of(r) for r in (*source_dims, *aligned[1][1])]
        of_source, of_index = indices[: len(source_dims)], indices[len(source_dims) :]
        of_source = list(_within(tuple(of_source), shape))
        of_source[dim] = Index.of(ops.view(position, shape, _broadcasting(of_index, position)))
        return Lowered(self.recorder.view(source, shape, tuple(of_source)), pattern)


_RULES: dict[str, Callable[[Lowering, Node, Pattern | None], Lowered | None]] = {
    "mm": Lowering._product,
    "bmm": Lowering._product,
    "cat": Lowering._concatenate,
    "stack": Lowering._concatenate,
    "gather": Lowering._gather,
    "embedding": Lowering._embedding,
    "index_select": Lowering._index_select,
    "index": Lowering._index,
}


def _as_floats(node: Node) -> Node | None:
    """A small `arange`, or a view of one, in floating point: lanes can then compare with it."""
    source = node
    while source.name in VIEWS and source.name != "getitem":
        source = source.args[0]
    if source.name != "arange" or not all(0 <= bound < 2**24 for bound in source.args):
        return None
    example = torch.empty(node.shape, device="meta")
    kwargs = {"dtype": torch.float32}
    cast = Node("_to_copy", cast_operator(), (node,), kwargs, example, node.origin)
    cast.device = node.device
    return cast


def _from_the_right(operand: Node, rank: int) -> Alignment:
    return range(rank - len(operand.shape), rank)


def _within(indices: Indices, shape: Sequence[int]) -> Indices:
    """Without the axes that have a size of 1 here."""
    return tuple(
        index._replace(terms=tuple(t for t in index.terms if shape[t[0]] > 1))  # type: ignore
        for index in indices
    )


def _broadcasting(indices: Sequence[Index], base: Op) -> Indices:
    return tuple(i if size > 1 else Index() for i, size in zip(indices, base.shape, strict=True))


def _view_indices(node: Node) -> tuple[Node, Indices]:
    """The tensor that a view is of, and where each of its elements is there.

    PyTorch shows that itself, when the view is taken of a tensor with one stride of 1 among zeros.
    """
    whole = node.args[0] if node.name == "getitem" else node
    source = whole.args[0]
    if whole.name in ("clone", "flip"):
        flipped = (
            [d % max(len(node.shape), 1) for d in whole.args[1]] if whole.name == "flip" else []
        )
        return source, tuple(
            Index.of(d, -1, size - 1) if d in flipped and size > 1 else index
            for d, (index, size) in enumerate(
                zip(identity(source.shape), source.shape, strict=True)
            )
        )
    indices = []
    for dim, size in enumerate(source.shape):
        strides = [int(d == dim and size > 1) for d in range(len(source.shape))]
        probe = torch.empty_strided(source.shape, strides, dtype=torch.bool, device="cpu")
        view = whole.call(lambda _, probe=probe: probe)  # type: ignore[misc]
        view = view[node.args[1]] if node.name == "getitem" else view
        terms = [(r, step) for r, step in enumerate(view.stride()) if step and view.shape[r] > 1]
        indices.append(Index(view.storage_offset(), tuple(terms)))
    return source, tuple(indices)


def _expands(node: Node) -> bool:
    """Whether PyTorch would have to copy it out of something smaller."""
    is_view = node.name in VIEWS and node.name != "getitem"
    return node.name == "expand" or (is_view and _expands(node.args[0]))


def _memory(node: Node) -> int:
    return math.prod(size for size, stride in zip(node.shape, node.strides, strict=True) if stride)
