"""Fuses operators into statements, each of which is one loop nest.

A reduction, a concatenation and a result are stored. So is an elementwise value that would
otherwise be computed more than once. All else is computed within the statement that reads it.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rnnfuse.scan.compiler.nests.ir import (
    CONSTANTS,
    REDUCTIONS,
    Index,
    Indices,
    Op,
    Piece,
    identity,
    lookups,
)
from rnnfuse.scan.graph import closure

TILE = "tile"  # the loop over the members of a tile
_IN_MEMORY = ("leaf", "reshape")
_ALWAYS_STORED = ("copy", "assemble", "to_float", "in_range", *REDUCTIONS)
_CHEAP = ("add", "sub", "mul")


class Element(NamedTuple):
    """Of an operator that is in memory. Its variables are loops, or integer `Term`s."""

    buffer: Op
    indices: Indices

    @property
    def lookups(self) -> list["Term"]:
        return [v for index in self.indices for v, _ in index.terms if isinstance(v, Term)]


@dataclass(eq=False)
class Term:
    """One scalar of a statement's body: a `load` of an `Element`, a constant, or a primitive."""

    op: str
    args: tuple["Term", ...]
    data: Any
    is_integer: bool
    loops: frozenset[str]  # that it varies with


@dataclass(eq=False)
class Statement:
    """`for each of the loops: target (=, += or max=) body[-1]`

    A loop that the target does not vary with is reduced over.
    """

    loops: dict[str, int]  # without `TILE`, whose extent is not known yet
    tiled: bool
    body: list[Term]  # in order
    result: Term
    target: Element
    target_loops: frozenset[str]
    combine: str  # "sum" or "max"
    accumulates: bool  # whether it adds to what the target held before

    @property
    def reads(self) -> list[Element]:
        return [term.data for term in self.body if term.op == "load"]


class Schedule:
    """Decides once for both passes, so that backward recomputes exactly what forward computed."""

    def __init__(self, results: Sequence[Op], sums: Sequence[tuple[Op, Piece]]) -> None:
        """The `results` are stored. Each of the `sums` is a piece to be added to a leaf."""
        self._stored = set(results)
        # The statements that read each operator, and by which views, with their loops' extents.
        uses: dict[Op, dict[Hashable, tuple[int, bool]]] = defaultdict(dict)
        for number, (_, piece) in enumerate(sums):
            for op in (piece.value, *lookups(piece.indices)):
                uses[op][number] = piece.value.size, piece.value.tiled
        for op in reversed(closure([*results, *uses], lambda op: op.inputs)):
            if op.op in _ALWAYS_STORED or _is_repeated(op, uses[op]):
                self._stored.add(op)
            if op.op == "reshape":
                self._stored.add(op.args[0])
            for place, arg in enumerate(op.inputs):
                if op.op == "view":
                    uses[arg] |= {(use, op): extent for use, extent in uses[op].items()}
                elif op in self._stored:
                    use = (op, place) if op.op == "assemble" else op
                    uses[arg][use] = (
                        max(arg.size, op.size * (op.op != "assemble")),
                        op.tiled or arg.tiled,
                    )
                else:
                    uses[arg] |= uses[op]

    def statements(
        self, results: Iterable[Op], sums: Sequence[tuple[Op, Piece]] = ()
    ) -> list[Statement]:
        """Those that it takes to store these results, and to add these pieces."""
        roots = [*results, *(op for _, p in sums for op in (p.value, *lookups(p.indices)))]
        statements = []
        for op in closure(roots, lambda op: op.inputs):
            if op in self._stored and op.op not in _IN_MEMORY:
                statements += self._storing(op)
        return statements + [self._statement(leaf, piece, accumulates=True) for leaf, piece in sums]

    def _storing(self, op: Op) -> list[Statement]:
        if op.op in REDUCTIONS:
            return [self._statement(op, Piece(op.args[0], identity(op.shape)), combine=op.op)]
        if op.op != "assemble":
            value = op.args[0] if op.op == "copy" else op
            return [self._statement(op, Piece(value, identity(op.shape)), computes=op)]
        pieces = list(map(Piece, op.args, op.data))
        if _tile_exactly(pieces, op):
            return [self._statement(op, piece) for piece in pieces]
        if not _tile_exactly(pieces[:1], op):
            zeros = op.pool.broadcast(op.pool.lift(0), op.shape)  # type: ignore[attr-defined]
            pieces.insert(0, Piece(zeros, identity(op.shape)))
        return [self._statement(op, piece, accumulates=k > 0) for k, piece in enumerate(pieces)]

    def _statement(
        self,
        target: Op,
        piece: Piece,
        combine: str = "sum",
        accumulates: bool = False,
        computes: Op | None = None,
    ) -> Statement:
        shape = piece.value.shape
        loops = {f"i{axis}": size for axis, size in enumerate(shape) if size > 1}
        at = tuple(Index.of(f"i{axis}") if n > 1 else Index() for axis, n in enumerate(shape))
        body = _Body(self._stored - {computes})
        result = body.term(piece.value, at)
        element = Element(target, body.composed(piece.indices, at))
        return Statement(
            loops=loops,
            tiled=piece.value.tiled or TILE in _loops_of(element),
            body=list(body.terms.values()),
            result=result,
            target=element,
            target_loops=_loops_of(element),
            combine=combine,
            accumulates=accumulates,
        )


class _Body:
    def __init__(self, stored: set[Op]) -> None:
        self.terms: dict[Hashable, Term] = {}
        self._stored = stored

    def term(self, op: Op, at: Indices) -> Term:
        if op.op == "view":
            return self.term(op.args[0], self.composed(op.data, at))
        key = op, at if op.shape else ()
        if key not in self.terms:
            if op in self._stored or op.op in _IN_MEMORY:
                element = Element(op, key[1])
                term = Term("load", (), element, op.is_integer, _loops_of(element))
            else:
                args = tuple(self.term(arg, at) for arg in op.args)
                loops = frozenset().union(*(arg.loops for arg in args))
                term = Term(op.op, args, op.data, op.is_integer, loops)
            self.terms[key] = term
        return self.terms[key]

    def composed(self, indices: Indices, at: Indices) -> Indices:
        def replaced(variable: Any) -> Index:
            return Index.of(self.term(variable, at)) if isinstance(variable, Op) else at[variable]

        return tuple(
            Index.total(index.offset, ((replaced(v), factor) for v, factor in index.terms))
            for index in indices
        )


def _loops_of(element: Element) -> frozenset[str]:
    loops = {TILE} if element.buffer.tiled else set()
    for index in element.indices:
        for variable, _ in index.terms:
            loops |= variable.loops if isinstance(variable, Term) else {str(variable)}
    return frozenset(loops)


def _is_repeated(op: Op, uses: dict[Hashable, tuple[int, bool]]) -> bool:
    """Whether storing an elementwise value would spare computing it again."""
    if op.op in ("view", *_IN_MEMORY, *CONSTANTS):
        return False
    if any(size > op.size or tiled > op.tiled for size, tiled in uses.values()):
        return True
    sources = (arg.args[0] if arg.op == "view" else arg for arg in op.args)
    reads_memory = all(s.op in (*_IN_MEMORY, *_ALWAYS_STORED, *CONSTANTS) for s in sources)
    return len(uses) > 1 and not (op.op in _CHEAP and reads_memory)


def _tile_exactly(pieces: Sequence[Piece], whole: Op) -> bool:
    """Whether the pieces are boxes that fill the whole, and do not overlap."""
    boxes = []
    for value, indices in pieces:
        axes = [axis for index in indices for axis, factor in index.terms if factor == 1]
        is_box = sum(len(index.terms) for index in indices) == len(set(axes)) == len(axes)
        if not is_box or lookups(indices) or any(len(index.terms) > 1 for index in indices):
            return False
        sizes = [value.shape[i.terms[0][0]] if i.terms else 1 for i in indices]  # type: ignore
        boxes.append([range(i.offset, i.offset + n) for i, n in zip(indices, sizes, strict=True)])

    def overlap(a: list[range], b: list[range]) -> bool:
        return all(x.start < y.stop and y.start < x.stop for x, y in zip(a, b, strict=True))

    apart = not any(overlap(a, b) for k, a in enumerate(boxes) for b in boxes[:k])
    return apart and sum(math.prod(map(len, box)) for box in boxes) == whole.size
