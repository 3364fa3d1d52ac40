"""Which of a step's operators run in kernels.

Those that lead from one state to the next do. PyTorch runs the rest: once if it is constant, and
otherwise over the whole sequence, before the kernels or after them.
"""

from typing import NamedTuple

import torch

from rnnfuse.scan.compiler.cells.cell import GeneratedCell
from rnnfuse.scan.compiler.cells.columns import ColumnGraph, Columns
from rnnfuse.scan.compiler.cells.folding import folded
from rnnfuse.scan.compiler.cells.numbering import Numbering
from rnnfuse.scan.compiler.cells.slots import Recurrence, candidates
from rnnfuse.scan.compiler.pointwise import is_pointwise
from rnnfuse.scan.graph import VIEWS, Graph, Node, Varies, ancestry
from rnnfuse.scan.unfusable import Unfusable


class Partition(NamedTuple):
    columns: ColumnGraph
    recurrence: Recurrence
    numbering: Numbering
    cell: GeneratedCell
    returned: dict[Node, Columns]  # what the kernels give for every step


def partition(graph: Graph, narrowest: int) -> Partition:
    """Compiles a step to a cell. If that is refused, it tries again with more left to PyTorch."""
    try:
        try:
            return _partition(graph, narrowest, True)
        except Unfusable:  # perhaps over something that PyTorch could have done
            return _partition(graph, narrowest, False)
    except RecursionError:
        raise Unfusable(
            "the step is too long a chain of operations",
            "Split it into several scans, such as one for each layer.",
        ) from None


def _partition(graph: Graph, narrowest: int, greedy: bool) -> Partition:
    replacements = folded(graph.next_states, graph.outputs) if greedy else {}
    columns = ColumnGraph(graph, narrowest, greedy, replacements)
    for state, node in zip(columns.states, graph.next_states, strict=True):
        state.next = columns.columns(node, state.inner).ids
    returned = {node: columns.columns(node) for node in _frontier(graph, greedy)}
    refusal = None
    for recurrence in candidates(columns, [ids for ids, _ in returned.values()]):
        try:
            numbering = Numbering(recurrence)
            cell = GeneratedCell(recurrence, numbering)
            return Partition(columns, recurrence, numbering, cell, returned)
        except Unfusable as error:
            refusal = refusal or error
    raise refusal  # type: ignore[misc]


def _frontier(graph: Graph, greedy: bool) -> list[Node]:
    """The last values of the kernels on the way to the outputs."""
    fused = {*graph.states, *filter(_has_state, ancestry(graph.next_states))}
    for node in filter(_has_state, ancestry(graph.outputs)):
        operands = list(filter(_has_state, node.operands))
        cheap = greedy and (is_pointwise(node) or node.name in VIEWS)
        cheap = cheap and (node.dtype.is_floating_point or node.dtype == torch.bool)
        cheap = cheap and all(node.shape.numel() <= _size(operand) for operand in operands)
        if fused.issuperset(operands) and (cheap or node.name == "getitem"):
            fused.add(node)
    read = [o for node in ancestry(graph.outputs, fused) for o in node.operands] + graph.outputs
    return [node for node in dict.fromkeys(read) if node in fused]


def _has_state(node: Node) -> bool:
    return node.varies == Varies.WITH_STATE


def _size(node: Node) -> int:
    return node.shape.numel()
