"""From columns to *slots*: vectors of one width, on which a kernel's units run side by side.

A slot is any choice of columns from one block, and is computed from the matching choices of that
block's operands. Weights, inputs and the state are gathered to suit, so chunks, heads, interleaved
gates and broadcasts need no movement between units. A narrow value repeats its last column: the
spare units then hold nothing that a real one does not. They are masked where units are summed.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch

from rnnfuse.cells.limits import LIMITS
from rnnfuse.scan.compiler.cells.columns import (
    Applied,
    Block,
    ColumnGraph,
    Given,
    Matmul,
    RowReduction,
    State,
    combining,
)
from rnnfuse.scan.compiler.expressions import Pool, Value
from rnnfuse.scan.compiler.pointwise import Operand, Pointwise, of_operator
from rnnfuse.scan.compiler.recipe import Instruction, Recipe
from rnnfuse.scan.graph import Node, closure
from rnnfuse.scan.unfusable import Unfusable

_WIDTHS_TRIED = 6
_TOO_IRREGULAR = "Compute the units of each part of the state alike, and do not shift them."
# `total + value * 0`, which is NaN once a value has not been finite. It has no gradient.
_ADD_IF_NOT_FINITE = Pointwise(
    Recipe(
        [
            Instruction("number", [], "0.0"),
            Instruction("mul", [2, 3], None),
            Instruction("add", [1, 4], None),
        ],
        result=5,
        grads=[None, None],
    )
)
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class SlotSource(NamedTuple):
    """The columns of a block that the units hold."""

    block: Block
    columns: tuple[int, ...]
    depths: tuple[int, ...] = ()  # of a product: the places in its operand that it sums over

    @property
    def rank(self) -> tuple[int, ...]:
        return self.block.first, *self.depths[:1], self.columns[0], self.columns[-1]


class SlotPlaces(NamedTuple):
    """A tensor's columns, as places in some of the carried slots laid side by side."""

    slots: list[int]
    places: np.ndarray


class Carried(NamedTuple):
    now: Value | None  # None if it only holds an output
    next: Value


class Recurrence:
    """Its values are `apply`, of a `Pointwise`; `sum` and `max`, over a slot's units; and with a
    `SlotSource` for data, `product`, `state`, `input` and `vector`.
    """

    def __init__(
        self, graph: ColumnGraph, colours: np.ndarray, outputs: Sequence[np.ndarray], width: int
    ) -> None:
        self.width, self.pool = width, Pool()
        self._graph, self._colours = graph, colours
        self._slots: dict[bytes, Value] = {}
        self._totals: dict[int, Value] = {}
        self._masks: dict[int, Value] = {}
        self._states: list[Value] = []
        self._must_be_finite: dict[Value, None] = {}  # see `_carry_nan_flag`
        self._held: dict[Block, list[int]] = {}
        kept = [self._tiles(np.arange(s.first, s.first + s.size)) for s in graph.states]
        written = [self._tiles(ids) for ids in outputs]
        following: dict[Value, Value] = {}
        while len(following) < len(self._states):  # one's next value may read further ones
            state = self._states[len(following)]
            block, columns, _ = state.data
            constant = isinstance(block, Given)
            following[state] = state if constant else self._slot(block.next[list(columns)])

        # The slots that are returned for every step come first.
        holders = {value: state for state, value in following.items()}
        returned = list(dict.fromkeys(value for tiles in written for value, _ in tiles))
        self.returned = len(returned)
        self.carried = [Carried(holders.get(value), value) for value in returned]
        others = [state for state in following if state not in dict(self.carried)]
        self.carried += [Carried(state, following[state]) for state in others]
        self.nan_flag = self._carry_nan_flag() if self._must_be_finite else None
        self.outputs = [_places_in_slots(tiles, returned, width) for tiles in written]
        self.finals = [
            _places_in_slots(tiles, [now for now, _ in self.carried], width) for tiles in kept
        ]
        self.values = closure([value for _, value in self.carried], lambda value: value.args)

    def cost(self) -> int:
        """In multiplications, roughly, for one step of one sequence."""
        maps = sum(value.op == "product" for value in self.values)
        padded = -(-self.width // 16) * 16
        return maps * padded * (self.width + 32) + 8 * len(self.values) * padded

    def _carry_nan_flag(self) -> int:
        """Heads and `cumsum` become dense products, whose zeros would spread an infinity or NaN
        further than the loop does. A folded product gives an infinity where the loop gives NaN.
        The slot at the returned place turns NaN if either may have happened.
        """
        block = self._constant(torch.zeros(self.width, device=self._graph.device))
        flag = now = self.pool.value("state", (), SlotSource(block, tuple(range(self.width))))
        for operand in self._must_be_finite:
            flag = self.pool.value("apply", (flag, operand), _ADD_IF_NOT_FINITE)
        self.carried.append(Carried(now, flag))
        return len(self.carried) - 1

    def _pieces(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        """Places in `ids`, no more than a slot's worth, whose columns are all computed alike."""
        for alike in _classes(self._colours[ids]):
            for start in range(0, len(alike), self.width):
                yield alike[start : start + self.width]

    def _tiles(self, ids: np.ndarray) -> list[tuple[Value, np.ndarray]]:
        return [(self._slot(ids[places]), places) for places in self._pieces(ids)]

    def _slot(self, ids: np.ndarray) -> Value:
        ids = np.pad(ids, (0, self.width - len(ids)), "edge") if len(ids) < self.width else ids
        if (key := ids.tobytes()) not in self._slots:
            block = self._graph.block_of(ids[0])
            columns = ids - block.first
            assert 0 <= columns.min() <= columns.max() < block.size, "their colours are alike"
            self._slots[key] = self._compute(block, columns)
        return self._slots[key]

    def _compute(self, block: Block, columns: np.ndarray) -> Value:
        if isinstance(block, Applied):
            if block.nonlinear:  # a column in two units would get its gradient in shares
                held = self._held.setdefault(block, [])
                held += columns.tolist()
                if len(set(held)) < len(held):
                    raise block.nonlinear.refusal(
                        "has a nonlinear backward, and its result is broadcast or narrow",
                        "Apply it to a value as wide as the state.",
                    )
            operands = [self._slot(operand[columns]) for operand in block.operands]
            return self.pool.value("apply", tuple(operands), block.function)
        if isinstance(block, Matmul):
            return self._combined("sum", list(self._terms(block, columns)))
        if isinstance(block, RowReduction):
            return self._total(block, int(columns[0]))
        piece = SlotSource(block, tuple(columns.tolist()))
        if isinstance(block, Given) and (block.node.varies or not block.inner):
            return self.pool.value("input" if block.node.varies else "vector", (), piece)
        # A constant of each sequence is a state that never changes.
        self._states.append(self.pool.value("state", (), piece))
        if len(self._states) > LIMITS["states"]:
            raise Unfusable(
                "the state has too many parts, or the step moves values between its units",
                _TOO_IRREGULAR,
            )
        return self._states[-1]

    def _terms(self, block: Matmul, columns: np.ndarray) -> Iterator[Value]:
        groups, depth = block.operand.shape
        operand, wanted = block.operand.ravel(), np.unique(columns // block.height)
        piece, known = partial(SlotSource, block, tuple(columns.tolist())), []
        for places in self._pieces(operand):
            is_plain = groups == 1 and block.weight.name != "triu"
            if is_plain and isinstance(self._graph.block_of(operand[places[0]]), Given):
                known += places.tolist()
            elif np.isin(places // depth, wanted).any():
                fed = self._masked(self._slot(operand[places]), len(places))
                has_zeros = len({*wanted, *(places // depth)}) > 1 or block.weight.name == "triu"
                if has_zeros or block.is_folded:
                    self._must_be_finite[fed] = None
                yield self.pool.value("product", (fed,), piece(tuple(places.tolist())))
        if known:  # this part of the product need not wait for the state
            projected = self.pool.value("input", (), piece(tuple(sorted(known))))
            if block.is_folded:
                self._must_be_finite[projected] = None
            yield projected

    def _total(self, block: RowReduction, row: int) -> Value:
        if block.first + row not in self._totals:
            terms = []
            for value, places in self._tiles(block.operand[row]):
                terms.append(
                    self._masked(value, len(places)) if block.reduction == "sum" else value
                )
            total = self.pool.value(block.reduction, (self._combined(block.reduction, terms),))
            self._totals[block.first + row] = total
        return self._totals[block.first + row]

    def _masked(self, value: Value, count: int) -> Value:
        """With zeros in the units after the first `count`."""
        if count == self.width:
            return value
        if count not in self._masks:
            block = self._constant(torch.arange(self.width, device=self._graph.device) < count)
            self._masks[count] = self._compute(block, np.arange(self.width))
        return self.pool.value("apply", (self._masks[count], value), _masking())

    def _constant(self, values: torch.Tensor) -> Given:
        def constant() -> torch.Tensor:
            return values

        block = Given(self.width, Node("tensor", constant, (), {}, values, None), 0)
        block.first = -1 - len(self._masks)
        return block

    def _combined(self, reduction: str, terms: list[Value]) -> Value:
        return reduce(lambda a, b: self.pool.value("apply", (a, b), combining(reduction)), terms)


def candidates(graph: ColumnGraph, outputs: Sequence[np.ndarray]) -> list[Recurrence]:
    """The step at each plausible width, cheapest first."""
    colours = _colours(graph)
    roots = [np.arange(s.first, s.first + s.size) for s in graph.states]
    roots += [row for b in graph.blocks if isinstance(b, Matmul) for row in b.operand[:1]]
    parts = [ids[alike] for ids in roots for alike in _classes(colours[ids])]
    # An input's part of a product is taken beforehand, at its own width.
    widths = [len(ids) for ids in parts if not isinstance(graph.block_of(ids[0]), Given)]
    if 1 < min(widths) < max(widths) >= 64:  # narrow parts then waste less
        widths.append(-(-max(widths) // 2))
    widths += [b.size for b in graph.blocks if isinstance(b, Applied)]
    fed = [b.operand.shape[1] for b in graph.blocks if isinstance(b, RowReduction)]
    widest = max(widths + fed)
    plausible = [w for w in dict.fromkeys(widths + fed) if w * LIMITS["maps"] >= widest]
    found, refusal = [], None
    for width in plausible[:_WIDTHS_TRIED]:
        try:
            found.append(Recurrence(graph, colours, outputs, width))
        except Unfusable as error:
            refusal = refusal or error
    if not found:
        raise refusal  # type: ignore[misc]
    return sorted(found, key=Recurrence.cost)


def _colours(graph: ColumnGraph) -> np.ndarray:
    """Columns are of one colour if they are computed alike, at this step and at all later ones."""
    colours = np.zeros(sum(block.size for block in graph.blocks), np.uint64)
    distinct = 0
    for _ in range(LIMITS["states"] + 2):
        following = {state: colours[state.next] for state in graph.states}
        for number, block in enumerate(graph.blocks):
            own = np.full(block.size, number + 1, np.uint64) * _MIXER
            if isinstance(block, Applied):
                own = reduce(_mixed, (colours[operand] for operand in block.operands), own)
            elif isinstance(block, State):
                own = _mixed(own, following[block])
            elif isinstance(block, RowReduction):
                own = _mixed(own, np.arange(block.size, dtype=np.uint64))
            colours[block.first : block.first + block.size] = own
        before, distinct = distinct, sum(len(np.unique(colours[s.next])) for s in graph.states)
        if distinct == before:
            return colours
    raise Unfusable("the step moves values between its units", _TOO_IRREGULAR)


def _mixed(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    mixed = (a * _MIXER + b) * _MIXER
    return mixed ^ (mixed >> np.uint64(29))


def _classes(colours: np.ndarray) -> list[np.ndarray]:
    """The places of each colour, in the order of their first."""
    _, firsts = np.unique(colours, return_index=True)
    if len(firsts) > LIMITS["maps"]:
        raise Unfusable("a value is put together from too many parts", _TOO_IRREGULAR)
    return [np.flatnonzero(colours == colours[first]) for first in sorted(firsts)]


def _places_in_slots(
    tiles: list[tuple[Value, np.ndarray]], carried: Sequence[Value | None], width: int
) -> SlotPlaces:
    slots = list(dict.fromkeys(carried.index(value) for value, _ in tiles))
    found = np.empty(sum(len(places) for _, places in tiles), dtype=int)
    for value, places in tiles:
        found[places] = slots.index(carried.index(value)) * width + np.arange(len(places))
    return SlotPlaces(slots, found)


def _masking() -> Pointwise:
    return of_operator(torch.where, (Operand(0), Operand(1), 0), (), (True, False))
