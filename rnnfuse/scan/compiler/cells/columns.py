"""The part of a step that kernels run, as a graph of *columns*: numbers that each sequence has.

Shapes end here. An operator that only moves data is run on a tensor of codes, one for each element,
which shows where every column goes, and whether one sequence's ever meet another's.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from rnnfuse.scan.compiler.pointwise import (
    Operand,
    Pointwise,
    is_function,
    is_pointwise,
    of_node,
    of_operator,
)
from rnnfuse.scan.compiler.precision import Precision
from rnnfuse.scan.compiler.rewrites import has_own_rewrite, rewritten
from rnnfuse.scan.graph import MOVES, VIEWS, Graph, Node, Varies, closure, mixing_refusal
from rnnfuse.scan.unfusable import Unfusable

_MOST_COLUMNS = 1 << 20
_LARGEST_VALUE = 1 << 17  # in columns
_MOST_UNSHARED_TERMS = 64  # in a product whose weights differ between sequences or steps


@dataclass(eq=False)
class Block:
    """The columns that one operation makes."""

    size: int
    first: int = field(init=False)


@dataclass(eq=False)
class State(Block):
    node: Node
    inner: int  # as in `Columns`
    next: np.ndarray = field(init=False)


@dataclass(eq=False)
class Given(Block):
    """Of a tensor that PyTorch computes."""

    node: Node
    inner: int  # as in `Columns`, or 0 if all sequences share it


@dataclass(eq=False)
class Applied(Block):
    function: Pointwise
    operands: list[np.ndarray]
    nonlinear: Node | None = None  # the `Function`, if its backward is not linear in the gradient


@dataclass(eq=False)
class Matmul(Block):
    """Each row of `operand` times one of the matrices in `weight`."""

    operand: np.ndarray  # [groups, depth]
    weight: Node  # [..., height, depth], or transposed
    transposed: bool
    matrices: np.ndarray  # [groups]
    is_folded: bool  # whether it stands for several products, as `folding.py` makes it

    @property
    def height(self) -> int:
        return self.size // len(self.operand)


@dataclass(eq=False)
class RowReduction(Block):
    reduction: str  # "sum" or "max"
    operand: np.ndarray  # [size, terms]


class Columns(NamedTuple):
    """A tensor whose elements, in order, are `[outer, batch, inner]`."""

    ids: np.ndarray  # [outer * inner]
    inner: int


def combining(reduction: str) -> Pointwise:
    function = torch.add if reduction == "sum" else torch.maximum
    return of_operator(function, (Operand(0), Operand(1)), (), (False, False))


class ColumnGraph:
    """With `greedy`, kernels also take the products of the input that lead to the state.

    An element's code is `column * batch + row`. It is negative for a tensor that PyTorch computes,
    whose rows are known only once it meets the state.
    """

    def __init__(
        self, graph: Graph, narrowest: int, greedy: bool, replacements: dict[Node, Node]
    ) -> None:
        """`narrowest` is the size of the least precise type that the caller has chosen.
        The `replacements` are lowered in place of the nodes that they stand for.
        """
        self.graph, self.batch, self.device = graph, graph.batch, graph.states[0].device
        self._precision = Precision(narrowest, self.device)
        self.blocks: list[Block] = []
        self._greedy = greedy
        self._replacements = replacements
        self._firsts = [0]
        self._lowered: dict[Node, Any] = {}  # `Columns`, codes, or the nodes that stand for it
        self._outside: dict[Node, int] = {}  # where each one's codes start
        self._given: dict[tuple[Node, int], Given] = {}
        self._taken: dict[Node, bool] = {}
        self.states = [self._state(node) for node in graph.states]
        for block in self.states:
            self._check(block.node)
            self._lowered[block.node] = Columns(self.add(block), block.inner)

    def _state(self, node: Node) -> State:
        """Its batch is the first axis of that size."""
        size = node.shape.numel() // self.batch
        if self.batch == 1:
            return State(size, node, size)
        if self.batch not in node.shape:
            problem = f"the state of shape {list(node.shape)} is shared by the batch"
            raise Unfusable(problem, "Give it a batch axis, or compute it before `scan`.")
        return State(size, node, math.prod(node.shape[node.shape.index(self.batch) + 1 :]))

    def add(self, block: Block) -> np.ndarray:
        block.first = self._firsts[-1]
        if not 0 < block.size <= _MOST_COLUMNS - block.first:
            problem = f"the step computes none or over {_MOST_COLUMNS} values for each sequence"
            raise Unfusable(problem, "Move what does not need the state out of the step.")
        self.blocks.append(block)
        self._firsts.append(block.first + block.size)
        return np.arange(block.first, block.first + block.size)

    def block_of(self, column: int) -> Block:
        return self.blocks[bisect_right(self._firsts, column) - 1]

    def columns(self, node: Node, inner: int | None = None) -> Columns:
        self._lower_all([node])
        if not self._is_inside(self._resolved(node)):
            inner = inner or node.shape.numel() // self.batch
        return self._arranged(self._codes(node), node, inner)

    def _lower_all(self, roots: Iterable[Node]) -> None:
        def needed(node: Node) -> list[Node]:
            ends = (
                node in self._lowered or node in self._replacements or self._is_input_product(node)
            )
            # Beside the state in an operand, it would make the recurrent product deeper.
            takes = not (node.name == "cat" and node.varies == Varies.WITH_STATE)
            return [] if ends else [o for o in node.operands if self._is_wanted(o, takes)]

        for node in closure(filter(self._is_wanted, roots), needed):
            if node not in self._lowered:
                self._lowered[node] = self._lower(node)

    def _is_wanted(self, node: Node, takes_input: bool = True) -> bool:
        if node.varies != Varies.WITH_INPUT:
            return node.varies == Varies.WITH_STATE
        if node not in self._taken:
            follows = node.name in VIEWS or (self._greedy and is_pointwise(node))
            own = self._is_input_product(node) or is_function(node)  # few of those take `vmap`
            self._taken[node] = own or (follows and any(map(self._is_wanted, node.operands)))
        return takes_input and self._taken[node]

    def _is_input_product(self, node: Node) -> bool:
        if not (self._greedy and node.varies == Varies.WITH_INPUT and node.name in ("mm", "addmm")):
            return False
        *bias, x, weight = node.args
        return len(x.shape) == 2 and x.shape[0] == self.batch and not _any_vary(weight, *bias)

    def _is_inside(self, node: Node) -> bool:
        return node in self._lowered

    def _resolved(self, node: Node) -> Node:
        while isinstance(self._lowered.get(node), Node):
            node = self._lowered[node]
        return node

    def _lower(self, node: Node) -> Any:
        self._check(node)
        if node in self._replacements:
            return self._standing_in(self._replacements[node])
        if node.name == "getitem":
            part = self._lowered[node.args[0]][node.args[1]]
            if part is None:
                raise node.args[0].refusal("has a result that kernels do not give")
            return self._standing_in(part) if isinstance(part, Node) else self._arranged(part, node)
        if node.name == "_to_copy" and node.dtype.is_floating_point:
            return node.args[0]
        if node.name in MOVES:
            moved = _move(node, self._codes)
            return moved if isinstance(moved, list) else self._arranged(moved, node)
        if is_pointwise(node) and not has_own_rewrite(node):
            return self._apply(node)
        if node.name in ("mm", "bmm") and (product := self._multiply(node)):
            return product
        if node.name == "sum" or (node.name == "amax" and node.args[0].name == "detach"):
            return self._reduce(node)
        replacement = rewritten(node)
        return self._standing_in(replacement) if isinstance(replacement, Node) else replacement

    def _standing_in(self, node: Node) -> Node:
        self._lower_all([node])
        return node

    def _check(self, node: Node) -> None:
        if node.is_tuple:
            return
        if node.shape.numel() > _LARGEST_VALUE * self.batch:
            shape = ["batch" if self.graph.scales(size) else size for size in node.shape]
            raise node.refusal(f"gives a [{', '.join(map(str, shape))}] value, too large to fuse")
        if self.graph.scales(node.shape.numel()) and self.graph.scales(
            node.shape.numel() // self.batch
        ):
            raise mixing_refusal(node)
        if is_pointwise(node) and any(map(self.graph.scales, (*node.args, *node.kwargs.values()))):
            raise node.refusal("computes with the batch size", "Pass it as a float.")
        if not (node.dtype.is_floating_point or node.dtype == torch.bool or _counts(node)):
            problem = f"gives {node.dtype}, and a gated cell computes in floating point"
            raise node.refusal(problem, "Use a floating type on the way to the next state.")
        self._precision.note(node)

    @property
    def dtype(self) -> torch.dtype:
        return self._precision.dtype

    def _apply(self, node: Node) -> Columns:
        codes = [np.broadcast_to(self._codes(o), node.shape) for o in node.operands]
        inner = max(self._inner(part) for part in codes) or node.shape.numel() // self.batch
        operands = [self._arranged(part, node, inner).ids for part in codes]
        block = Applied(len(operands[0]), of_node(node), operands)
        if not block.function.is_linear:
            block.nonlinear = node
        return Columns(self.add(block), inner)

    def _multiply(self, node: Node) -> Columns | None:
        left, right = node.args
        flipped = left.varies == Varies.NEVER
        operand, weight = (right, left) if flipped else (left, right)
        if self._is_input_product(node):
            codes, inner = self._outside_codes(operand), operand.shape[1]
        else:
            codes = self._codes(operand).swapaxes(-1, -2) if flipped else self._codes(operand)
            inner = self._inner(codes)
        depth, height = codes.shape[-1], node.shape[-2 if flipped else -1]
        is_folded = any(weight is product.args[-1] for product in self._replacements.values())
        weight, transposed, matrices = _matrices(weight, not flipped)
        if weight.varies == Varies.NEVER:
            ids, inner = self._arranged(codes, node, inner, depth)
            by_row = self._by_row(np.broadcast_to(matrices, codes.shape[:-1]), inner // depth)
            if (by_row == by_row[0]).all():
                groups = ids.reshape(-1, depth)
                size = len(groups) * height
                block = Matmul(size, groups, weight, transposed, by_row[0], is_folded)
                result = Columns(self.add(block), inner // depth * height)
                spread = self._spread(result, (*codes.shape[:-1], height))
                return self._arranged(spread.swapaxes(-1, -2), node) if flipped else result
        if min(depth, node.shape.numel() // self.batch) > _MOST_UNSHARED_TERMS:
            raise node.refusal(
                "multiplies by a large matrix that differs between sequences or steps"
            )
        return None

    def _reduce(self, node: Node) -> Columns:
        codes, reduction = self._codes(node.args[0]), "sum" if node.name == "sum" else "max"
        dims = (node.args[1] if len(node.args) > 1 else None) or range(codes.ndim)
        terms = math.prod(codes.shape[d] for d in dims)
        codes = np.moveaxis(codes, list(dims), range(-len(dims), 0))
        ids, inner = self._arranged(codes, node, None, terms)
        groups = ids.reshape(-1, terms)
        if len(groups) < terms:
            return Columns(self.add(RowReduction(len(groups), reduction, groups)), inner // terms)
        total, *others = groups.T
        for term in others:
            total = self.add(Applied(len(groups), combining(reduction), [total, term]))
        return Columns(total, inner // terms)

    def _codes(self, node: Node) -> np.ndarray:
        resolved = self._resolved(node)
        if self._is_inside(resolved):
            return self._spread(self._lowered[resolved], node.shape)
        return self._outside_codes(resolved)

    def _outside_codes(self, node: Node) -> Any:
        """A view is seen through, so that the chunks of a bias are known to be one tensor."""
        base = node
        while base.name in VIEWS and (base.name != "getitem" or base.args[0].name in VIEWS):
            base = base.args[0]
        if self._greedy and node is not base and base.shape.numel() <= 16 * _elements(node):
            return _move(node, self._outside_codes)
        if node not in self._outside:
            last = next(reversed(self._outside.items()), None)
            self._outside[node] = last[1] + last[0].shape.numel() if last else 0
        return -1 - self._outside[node] - np.arange(node.shape.numel()).reshape(node.shape)

    def _spread(self, columns: Columns, shape: Sequence[int]) -> np.ndarray:
        ids = columns.ids.reshape(-1, 1, columns.inner)
        return (ids * self.batch + np.arange(self.batch)[:, None]).reshape(shape)

    def _inner(self, codes: np.ndarray) -> int:
        """How far apart two rows of a column are. 0 if none of the elements has a row."""
        flat = codes.ravel()
        first = int(np.argmax(flat >= 0))
        if self.batch == 1 or flat[first] < 0:
            return flat.size if flat[first] >= 0 else 0
        return int(np.argmax(flat[first:] == flat[first] + 1)) or flat.size + 1

    def _by_row(self, codes: np.ndarray, inner: int) -> np.ndarray:
        return codes.reshape(-1, self.batch, inner).swapaxes(0, 1).reshape(self.batch, -1)

    def _arranged(
        self, codes: np.ndarray, node: Node, inner: int | None = None, together: int = 1
    ) -> Columns:
        """Every run of `together` elements must be of one sequence."""
        mixing = mixing_refusal(node)
        if codes.size == 0:
            raise node.refusal("is empty")
        inner = inner or self._inner(codes) or codes.size // self.batch
        if inner == 0 or codes.size % (self.batch * inner) or inner % together:
            raise mixing
        table, rows = self._by_row(codes, inner), np.arange(self.batch)[:, None]
        ids, outside = table[0] // self.batch, table[0] < 0
        if not ((table == ids * self.batch + rows) | (outside & (table < 0))).all():
            raise mixing
        for source, start in self._outside.items() if outside.any() else ():
            count = source.shape.numel()
            ours = (table[0] < -start) & (table[0] >= -start - count)
            if ours.any():
                ids[ours] = self._adopt(source, -1 - start - table[:, ours], mixing)
        return Columns(ids, inner)

    def _adopt(self, node: Node, positions: np.ndarray, mixing: Unfusable) -> np.ndarray:
        """The columns of a tensor from outside, whose elements at `positions` meet each row."""
        first, count = positions[0], node.shape.numel()
        inner = int(positions[1, 0] - first[0]) if self.batch > 1 else 0
        if inner < 0 or (positions != first + inner * np.arange(self.batch)[:, None]).any():
            raise mixing
        if not inner and self.graph.scales(count):  # one sequence's values, given to all
            raise mixing
        if inner:
            if count % (self.batch * inner) or (first // inner % self.batch).any():
                raise mixing
            first, count = (
                first // (self.batch * inner) * inner + first % inner,
                count // self.batch,
            )
        if (node, inner) not in self._given:
            self.add(self._given.setdefault((node, inner), Given(count, node, inner)))
        return self._given[node, inner].first + first


def _counts(node: Node) -> bool:
    """Whether an integer value is made of booleans alone, and so is exact in floating point."""
    if node.name in VIEWS:
        return True
    numbers = [a for a in (*node.args, *node.kwargs.values()) if isinstance(a, (int, float))]
    is_wide = node.dtype.itemsize >= 4 and all(abs(number) < 2**20 for number in numbers)
    return is_wide and {operand.dtype for operand in node.operands} == {torch.bool}


def _any_vary(*nodes: Node) -> bool:
    return any(node.varies != Varies.NEVER for node in nodes)


def _elements(node: Node) -> int:
    """Of a tensor, or of the one that a tuple was split from."""
    return (node.args[0] if node.is_tuple else node).shape.numel()


def _move(node: Node, codes_of: Callable[[Node], np.ndarray | list[np.ndarray]]) -> Any:
    def tensor(operand: Node) -> torch.Tensor | list[np.ndarray]:
        codes = codes_of(operand)
        return codes if isinstance(codes, list) else torch.from_numpy(np.array(codes))

    if node.name == "clone":
        return codes_of(node.args[0])
    moved = node.call(tensor)
    if isinstance(moved, (list, tuple)):
        return [part.numpy() for part in moved]
    return np.asarray(moved)


def _matrices(weight: Node, transposed: bool) -> tuple[Node, bool, np.ndarray]:
    """The tensor behind a product's weights, and which of its matrices each one of those is."""
    while weight.name == "t":
        weight, transposed = weight.args[0], not transposed
    if len(weight.shape) == 2:
        return weight, transposed, np.zeros(1, dtype=int)
    copied = weight  # `matmul` expands a stack of matrices over the batch
    while copied.name in ("reshape", "clone"):
        copied = copied.args[0]
    if (
        copied.name == "expand"
        and copied.args[0].shape[-2:] == weight.shape[-2:] == copied.shape[-2:]
    ):
        stack = copied.args[0].shape[:-2]
        matrices = np.broadcast_to(np.arange(stack.numel()).reshape(stack), copied.shape[:-2])
        return copied.args[0], transposed, matrices.reshape(-1, 1)
    return weight, transposed, np.arange(weight.shape[0])[:, None]
