"""A step as loop nests: the tensors that a kernel is given, and the statements of both passes."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from rnnfuse.scan.compiler import pointwise
from rnnfuse.scan.compiler.nests.autodiff import Variable
from rnnfuse.scan.compiler.nests.axes import Axis, Choice, Pattern, axes_in, inner_shape, regrouped
from rnnfuse.scan.compiler.nests.ir import Op, Piece
from rnnfuse.scan.compiler.nests.lower import Lowering
from rnnfuse.scan.compiler.nests.schedule import Schedule, Statement
from rnnfuse.scan.compiler.pointwise import Operand
from rnnfuse.scan.compiler.precision import Precision
from rnnfuse.scan.graph import Graph, Node, Varies, ancestry, closure, mixing_refusal
from rnnfuse.scan.unfusable import Unfusable


@dataclass(eq=False)
class TensorSlot:
    """A tensor that a kernel reads or writes. It is contiguous.

    Its axes are time, its `outer` parallel axes, `before`, the tile's axis, and `after`. It may
    lack any of them.
    """

    node: Node
    pattern: Pattern
    variable: Variable
    tile_axis: Axis | None
    varies: bool

    def __post_init__(self) -> None:
        self.factors = [factor for factors in self.pattern for factor in factors]
        self.outer = sorted(set(axes_in(self.pattern)) - {self.tile_axis})
        self.tiled = self.tile_axis in self.factors
        split = self.factors.index(self.tile_axis) if self.tile_axis and self.tiled else 0
        self.before = math.prod(f for f in self.factors[:split] if isinstance(f, int))
        self.after = math.prod(f for f in self.factors[split:] if isinstance(f, int))
        self.is_integer = self.variable.value.is_integer


class Transfer(NamedTuple):
    """A tile of a slot, or of its gradient, and the operator that holds it within a step."""

    slot: TensorSlot
    op: Op


class Backward(NamedTuple):
    advance: list[Statement]  # from one state to the next, and no more
    statements: list[Statement]  # of one step, with its forward pass
    state_grads: list[Transfer]  # that a step is given
    next_state_grads: list[Op]  # that it passes on, for each of those
    output_grads: list[Transfer]
    operand_grads: list[Transfer]  # that it adds to


class Passes(NamedTuple):
    forward: list[Statement]
    backward: Backward | None


class NestPlan:
    """A step, lowered for one choice of parallel axes. `passes` gives its statements.

    With `lengths`, one of the operands is `active`: whether each sequence takes each step.
    """

    def __init__(
        self,
        graph: Graph,
        choice: Choice,
        returned: Sequence[Node],
        precision: Precision,
        rewritten: Callable[[Node], Any],
        has_lengths: bool,
    ) -> None:
        self.choice, self.axes = choice, choice.axes
        nodes = ancestry([*graph.next_states, *returned])
        batch_is_unambiguous = graph.any_batch or all(graph.batch not in n.shape[1:] for n in nodes)
        self._lowering = lowering = Lowering(choice, precision, rewritten, batch_is_unambiguous)
        self._recorder, self.active = lowering.recorder, _active(graph) if has_lengths else None
        # In order, so that the recursion stays shallow.
        for node in nodes:
            if node.varies == Varies.WITH_STATE and not node.is_tuple and node.shape.numel():
                lowering.lowered(node)

        self.states = [self._slot(node, varies=False) for node in graph.states]
        self._next = [
            self._where_active(lowering.at(node, state.pattern, node), state, state.variable)
            for node, state in zip(graph.next_states, self.states, strict=True)
        ]
        self.outputs = [self._slot(node, varies=True) for node in returned]
        for slot in self.outputs:
            slot.variable = self._where_active(slot.variable, slot, None)
            if sum(map(graph.scales, slot.node.shape)) > sum(
                a.is_batch for a in axes_in(slot.pattern)
            ):
                raise mixing_refusal(slot.node)
        self.next_states = [
            self._own(v.value, s) for v, s in zip(self._next, self.states, strict=True)
        ]
        self.results = [
            Transfer(slot, self._own(slot.variable.value, slot)) for slot in self.outputs
        ]

        roots = [*self.next_states, *(op for _, op in self.results)]
        read = set(closure(roots + self._recorder.differentiated, lambda op: op.inputs))
        tile = self.axes[-1] if self.axes else None
        self.operands = [
            TensorSlot(
                leaf.node, leaf.pattern, variable, tile, leaf.node.varies == Varies.WITH_INPUT
            )
            for leaf, variable in lowering.leaves.items()
            if leaf.node not in graph.states and (variable.value in read or variable.requires_grad)
        ]
        if any(graph.scales(n) for op in read for n in op.shape):
            raise Unfusable("the step mixes the sequences of the batch", "Do that outside `scan`.")
        self.passes = cache(self._passes)
        self.cycles: dict[Hashable, float] = {}  # of a step, as estimated for each tiling

    def axis_sizes(self, batch: int) -> list[int]:
        """A step with no parallel axis has one task."""
        return [batch if axis.is_batch else axis.size for axis in self.axes] or [1]

    def _slot(self, node: Node, varies: bool) -> TensorSlot:
        variable, pattern = self._lowering.lowered(node)
        return TensorSlot(node, pattern, variable, self.axes[-1] if self.axes else None, varies)

    def _where_active(self, new: Variable, slot: TensorSlot, old: Variable | None) -> Variable:
        """A sequence that has ended keeps its state, and gives zeros."""
        if self.active is None or not slot.node.shape:
            return new
        recorder, shape = self._recorder, inner_shape(slot.pattern)
        pattern = regrouped(slot.pattern[:1], self.active.shape)
        if pattern is None or inner_shape(pattern) != (1,):
            raise mixing_refusal(slot.node)
        active = recorder.broadcast(self._lowering.at(self.active, pattern, slot.node), shape)
        if new.value.is_integer:
            condition = recorder.ops.to_int(active.value, is_whole=True)
            values = condition, new.value, old.value if old else recorder.ops.integer(0)
            return recorder.constant(recorder.ops.value("int_where", values))
        operands = [active, new, old] if old else [active, new]
        args = Operand(0), Operand(1), Operand(2) if old else 0
        where = pointwise.of_operator(torch.where, args, (), (True, False, False)[: len(operands)])
        return recorder.apply(where.recipe, operands, shape)

    def _own(self, value: Op, slot: TensorSlot) -> Op:
        """The value as one that is stored, laid out as the slot's tile is."""
        is_computed = value.op not in ("leaf", "view", "reshape", "number", "integer")
        if is_computed and value.tiled == slot.tiled:
            return value
        return self._recorder.ops.stored(value, slot.tiled)

    def _passes(self, wanted: tuple[bool, ...] | None) -> Passes:
        """`wanted` says which operands need a gradient. Without it there is no backward pass."""
        results = [*self.next_states, *(op for _, op in self.results)]
        if wanted is None:
            return Passes(Schedule(results, ()).statements(results), None)

        def grad_of(slot: TensorSlot, name: str) -> Transfer:
            return Transfer(
                slot, self._recorder.ops.leaf(name, inner_shape(slot.pattern), slot.tiled)
            )

        def floating(slots: Sequence[TensorSlot]) -> list[int]:
            return [k for k, slot in enumerate(slots) if slot.node.dtype.is_floating_point]

        states = [grad_of(self.states[k], f"state_grad{k}") for k in floating(self.states)]
        outputs = [grad_of(self.outputs[k], f"output_grad{k}") for k in floating(self.outputs)]
        seeds = [(self._next[self.states.index(slot)], op) for slot, op in states]
        seeds += [(slot.variable, op) for slot, op in outputs]
        pieces = self._recorder.gradients(seeds)
        passed_on = [
            self._own(self._recorder.total(slot.variable, pieces.get(slot.variable, [])), slot)
            for slot, _ in states
        ]
        operands = [
            grad_of(slot, f"operand_grad{k}")
            for k, (slot, is_wanted) in enumerate(zip(self.operands, wanted, strict=True))
            if is_wanted and slot.variable in pieces
        ]
        sums: list[tuple[Op, Piece]] = [
            (op, piece) for slot, op in operands for piece in pieces[slot.variable]
        ]
        schedule = Schedule(results + passed_on, sums)
        backward = Backward(
            advance=schedule.statements(self.next_states),
            statements=schedule.statements(passed_on, sums),
            state_grads=states,
            next_state_grads=passed_on,
            output_grads=outputs,
            operand_grads=operands,
        )
        return Passes(schedule.statements(results), backward)


def _active(graph: Graph) -> Node:
    example = torch.empty(graph.batch, dtype=torch.bool, device="meta")
    node = Node.source("active", example, Varies.WITH_INPUT, False)
    node.device = graph.states[0].device
    return node


def frontier(graph: Graph, takes_readouts: bool) -> list[Node]:
    """The last values of the kernel on the way to the outputs.

    With `takes_readouts`, the kernel also computes each output that is no larger than what it is
    made from. A large state then never exists for all steps at once.
    """

    def with_state(roots: Sequence[Node]) -> set[Node]:
        return {node for node in ancestry(roots) if node.varies == Varies.WITH_STATE}

    def edge(roots: Sequence[Node]) -> list[Node]:
        read = [operand for node in ancestry(roots, fused) for operand in node.operands]
        return [node for node in dict.fromkeys([*read, *roots]) if node in fused]

    fused = {*graph.states, *with_state(graph.next_states)}
    for output in graph.outputs if takes_readouts else ():
        sources = [
            part for node in edge([output]) for part in (node.operands if node.is_tuple else [node])
        ]
        if output.shape.numel() <= sum(node.shape.numel() for node in sources):
            fused |= with_state([output])
    for node in with_state(graph.outputs):
        if node.name == "getitem" and node.args[0] in fused:
            fused.add(node)
    return edge(graph.outputs)
