"""One statement as operations on a Triton block, in the terms of `triton_kernels/nests.py`.

Padding holds anything. Every load, store and reduction masks it, as it does the members that a
tile has past the end of its axis. Offsets have 64 bits.

A program's threads exchange values through memory that no other program touches. Every store to
such memory stands between two barriers. The first puts it after all earlier loads and stores, on
whichever threads Triton has placed them, and the second puts it before all later ones.

Only extents, primitives and numbers are written, and so nothing of the user's text.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rnnfuse.scan.compiler.expressions import in_triton
from rnnfuse.scan.compiler.nests.blocks import (
    MOST_IN_A_BLOCK,
    block_size,
    colliding_loops,
    extents_of,
    padded,
    whole_loops,
)
from rnnfuse.scan.compiler.nests.ir import MAY_FAIL, Index, Op
from rnnfuse.scan.compiler.nests.passes import Lines
from rnnfuse.scan.compiler.nests.schedule import TILE, Element, Statement, Term
from rnnfuse.scan.unfusable import Unfusable

BARRIER = "tl.debug_barrier()"
_INFIX = {"int_add": "+", "int_sub": "-", "int_mul": "*"}
_INFIX |= {"int_and": "&", "int_or": "|", "int_xor": "^"}


class Registers(NamedTuple):
    """A block with an axis for the tile, and one for each of the value's that is longer than 1."""

    name: str


class Memory(NamedTuple):
    """A tile of an array `[before, members, after]`, where `before * after` is the value's size."""

    pointer: str
    after: int
    is_exchanged: bool  # whether the program both writes and reads it
    condition: str = ""  # without which a load gives zeros, and a store does nothing


Place = Registers | Memory


class Function:
    """What the blocks of one kernel share."""

    def __init__(self, float_type: str, tile_size: int, ordered_sums: set[Op]) -> None:
        self.float_type, self.tile_size, self.ordered_sums = float_type, tile_size, ordered_sums
        self.constants: dict[str, str] = {}  # the name of each expression that is computed once
        self._numbers = itertools.count()

    def type_of(self, value: Op | Term) -> str:
        return "tl.int64" if value.is_integer else self.float_type

    def new_name(self) -> str:
        """Triton would carry a name that is assigned twice around a loop, with one shape."""
        return f"v{next(self._numbers)}"

    def constant(self, expression: str) -> str:
        return self.constants.setdefault(expression, f"c{len(self.constants)}")


def indented(header: str, lines: Iterable[str]) -> Lines:
    return [f"{header}:", *(f"    {line}" for line in lines)]


class Block:
    """Collects the `lines` of operations on blocks with these axes, of which the tile is first."""

    def __init__(self, function: Function, extents: dict[str, int]) -> None:
        # Forward was found to fit. A gradient can be larger, if its value was only looked up.
        if block_size(list(extents.values())[1:]) > 4 * MOST_IN_A_BLOCK:
            raise Unfusable("a gradient within the step is too large for a GPU kernel")
        self.lines: Lines = []
        self._function, self._extents = function, extents

    def let(self, expression: str) -> str:
        name = self._function.new_name()
        self.lines.append(f"{name} = {expression}")
        return name

    def full(self, number: float, of_type: str, loops: Iterable[str] = ()) -> str:
        literal = repr(number) if math.isfinite(number) else f'float("{number}")'
        filled = f"tl.full({self._shape(loops)}, {literal}, {of_type})"
        # Triton takes either zero for the positive one.
        return self._function.constant(f"{filled} * -1" if literal == "-0.0" else filled)

    def read(self, place: Place, element: Element, loops: frozenset[str], names: "_Names") -> str:
        """`loops` are those that the element varies with."""
        if isinstance(place, Memory):
            pointers = self._pointers(place, element, names)
            return self._load(pointers, self.mask(loops, place.condition))
        axes = self._axes_of(element)
        value = _permuted(place.name, axes, [loop for loop in self._extents if loop in axes])
        return value + self._spread(axes)

    def write(
        self,
        place: Place,
        element: Element,
        loops: frozenset[str],
        value: str,
        names: "_Names",
        accumulates: bool = False,
        colliding: Sequence[str] = (),
    ) -> None:
        """The `value` has the full extent along each of the `loops`, and 1 along the others."""
        if isinstance(place, Registers):
            axes = self._axes_of(element)
            kept = [loop for loop in self._extents if loop in axes]
            if len(kept) < len(self._extents):
                shape = [size for loop, size in self._sizes(loops).items() if loop in kept]
                value = f"tl.reshape({value}, {shape})"
            value = _permuted(value, kept, axes)
            self.lines.append(f"{place.name} = {f'{place.name} + ' * accumulates}{value}")
            return
        pointers = self._pointers(place, element, names)
        mask, first = self.mask(loops, place.condition), len(self.lines)
        if colliding:
            turn, position = self._function.new_name(), "0"
            for loop in colliding:
                position = f"({position}) * {self._extents[loop]} + {self._index(loop)}"
            mask = self.let(" & ".join(filter(None, (mask, f"({position} == {turn})"))))
        if accumulates:
            value = f"{self._load(pointers, mask)} + {value}"
        store = f"tl.store({pointers}, {value}{f', {mask}' * bool(mask)})"
        self.lines += [BARRIER, store, BARRIER] if place.is_exchanged else [store]
        if colliding:
            turns = math.prod(self._extents[loop] for loop in colliding)
            self.lines[first:] = indented(f"for {turn} in range({turns})", self.lines[first:])

    def reduced(self, value: str, combine: str, loops: Sequence[str], is_ordered: bool) -> str:
        """From a value with every axis. The `loops` keep an extent of 1."""
        value = self.let(f"tl.broadcast_to({value}, {self._shape(self._extents)})")
        if loops and (mask := self.mask(loops)):
            neutral = self.full(0.0 if combine == "sum" else -math.inf, self._function.float_type)
            value = self.let(f"tl.where({mask}, {value}, {neutral})")
        if is_ordered:
            return self._summed_by_halves(value, loops)
        function = "sum_over" if combine == "sum" else "max_or_nan_over"
        for loop in reversed(loops):
            value = self.let(f"{function}({value}, {list(self._extents).index(loop)})")
        return value

    def mask(self, loops: Iterable[str], condition: str = "") -> str:
        """Of what is not padding along the loops. It is empty if nothing is."""
        parts = [
            f"({self._index(loop)} < {'count' if loop == TILE else extent})"
            for loop, extent in self._extents.items()
            if loop in loops and (extent > 1 if loop == TILE else extent < padded(extent))
        ]
        mask = self._function.constant(" & ".join(parts)) if parts else ""
        return " & ".join(filter(None, (mask, condition)))

    def _summed_by_halves(self, value: str, loops: Sequence[str]) -> str:
        """Each sum has two terms, and so gives the same result in any layout."""
        shape = self._shape(self._extents)
        for loop in reversed(loops):
            axis = list(self._extents).index(loop)
            while shape[axis] > 1:
                shape[axis] //= 2
                halves = f"tl.reshape({value}, {[*shape[:axis], 2, *shape[axis:]]})"
                value = self.let(f"tl.reshape(sum_over({halves}, {axis}), {shape})")
        return value

    def _load(self, pointers: str, mask: str) -> str:
        return self.let(f"tl.load({pointers}{f', {mask}, other=0' * bool(mask)})")

    def _pointers(self, memory: Memory, element: Element, names: "_Names") -> str:
        buffer, after = element.buffer, memory.after
        strides = [math.prod(buffer.shape[axis + 1 :]) for axis in range(len(buffer.shape))]
        flat = Index.total(0, zip(element.indices, strides, strict=True))
        parts = [self.full(flat.offset, "tl.int64")] if flat.offset or not flat.terms else []
        for variable, factor in flat.terms:
            name = names[variable] if isinstance(variable, Term) else self._index(str(variable))
            parts.append(name if factor == 1 else f"{name} * {factor}")
        offset = " + ".join(parts)
        if buffer.tiled:
            if after < buffer.size:
                offset = f"({offset}) // {after} * (members * {after}) + ({offset}) % {after}"
            offset = f"{self._index(TILE)} * {after} + {offset}"
        offset = f"({offset})" if element.lookups else self._function.constant(offset)
        return self.let(f"{memory.pointer} + {offset}")

    def _axes_of(self, element: Element) -> list[str]:
        """The loop along each axis of its buffer's `Registers`."""
        loops = whole_loops(element, self._extents)
        assert loops is not None
        return [TILE, *loops]

    def _index(self, loop: str) -> str:
        indices = f"tl.arange(0, {padded(self._extents[loop])}).to(tl.int64)"
        return self._function.constant(indices + self._spread([loop]))

    def _spread(self, loops: Sequence[str]) -> str:
        """The subscript that gives a block along these loops the other axes too."""
        subscripts = [":" if loop in loops else "None" for loop in self._extents]
        return f"[{', '.join(subscripts)}]" if "None" in subscripts else ""

    def _sizes(self, loops: Iterable[str]) -> dict[str, int]:
        return {loop: padded(n) if loop in loops else 1 for loop, n in self._extents.items()}

    def _shape(self, loops: Iterable[str]) -> list[int]:
        return list(self._sizes(loops).values())


_Names = dict[Term, str]


def _permuted(value: str, axes: Sequence[str], wanted: Sequence[str]) -> str:
    order = [axes.index(loop) for loop in wanted]
    return value if order == sorted(order) else f"tl.permute({value}, {order})"


def copy_lines(function: Function, op: Op, to: Place, source: Place | None) -> Lines:
    """All of a value shaped like `op`. Without a `source`, zeros."""
    if isinstance(to, Registers) and isinstance(source, Registers):
        return [f"{to.name} = {source.name}"]
    extents = {TILE: function.tile_size if op.tiled else 1}
    extents |= {f"i{axis}": size for axis, size in enumerate(op.shape) if size > 1}
    indices = [Index.of(f"i{axis}") if size > 1 else Index() for axis, size in enumerate(op.shape)]
    block, element, loops = (
        Block(function, extents),
        Element(op, tuple(indices)),
        frozenset(extents),
    )
    if source:
        value = block.read(source, element, loops, {})
    else:
        value = block.full(0, function.type_of(op), loops)
    block.write(to, element, loops, value, {})
    return block.lines


def statement_lines(
    function: Function, statement: Statement, place_of: Callable[[Op], Place], reports: bool
) -> Lines:
    """With `reports`, what PyTorch would raise for sets the kernel's `failed`."""
    extents = extents_of(statement, function.tile_size)
    block, names = Block(function, extents), _Names()
    for term in statement.body:
        args = [names[arg] for arg in term.args]
        if term.op == "load":
            names[term] = block.read(place_of(term.data.buffer), term.data, term.loops, names)
        elif term.op == "number":
            names[term] = block.full(float(term.data), function.float_type)
        elif term.op == "integer":
            names[term] = block.full((term.data + 2**63) % 2**64 - 2**63, "tl.int64")
        else:
            names[term] = block.let(_expression(term, args, function.float_type))
        if reports and term.op in MAY_FAIL:
            is_bad = f"{names[term]} != {args[0]}" if term.op == "in_range" else f"{args[1]} == 0"
            where = " & ".join(filter(None, (f"({is_bad})", block.mask(term.loops))))
            block.lines.append(f"report(failed, {where})")

    kept, target = statement.target_loops, statement.target
    reduced = [loop for loop, extent in extents.items() if loop not in kept and extent > 1]
    is_ordered = target.buffer in function.ordered_sums
    value = block.reduced(names[statement.result], statement.combine, reduced, is_ordered)
    block.write(
        place_of(target.buffer),
        target,
        kept,
        value,
        names,
        accumulates=statement.accumulates,
        colliding=list(colliding_loops(statement, function.tile_size)),
    )
    return block.lines


def _expression(term: Term, args: list[str], float_type: str) -> str:
    if term.op in _INFIX:
        return f" {_INFIX[term.op]} ".join(args)
    if term.op == "to_float":
        return f"{args[0]}.to({float_type})"
    if term.is_integer or term.op in ("sigmoid", "tanh"):
        return f"{term.op}({', '.join(args)})"
    return in_triton(term.op, args)
