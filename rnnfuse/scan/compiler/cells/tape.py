"""What forward saves for backward: the fewest values from which the rest can be computed again.

Memory, not arithmetic, is what a tape costs. Of the smallest tapes, this is the one that leaves the
least to recompute: the minimum cut that lies nearest to backward.
"""

from collections.abc import Collection, Iterable

from rnnfuse.scan.compiler.expressions import SELECTIONS, Value
from rnnfuse.scan.graph import closure

_VARYING = ("state", "input", "product", "total")


def choose_tape(
    computed: Collection[Value], needed: Iterable[Value], maxima: Iterable[Value]
) -> list[Value]:
    """From the values that forward has `computed`, for those that backward has `needed`."""
    values = closure(needed, lambda value: value.args)
    exact = _compared_with(maxima, values).intersection(computed)
    import networkx  # slow to import, and only needed here

    # A value is an edge from its entry to its exit. An edge with no capacity cannot be cut.
    flow = networkx.DiGraph()
    flow.add_nodes_from(["leaves", "backward"])
    for value in values:
        limit = {"capacity": 1} if value in computed else {}
        flow.add_edge((value, "entry"), (value, "exit"), **limit)
        flow.add_edges_from(((arg, "exit"), (value, "entry")) for arg in value.args)
        if value.op in _VARYING or value in exact:
            flow.add_edge("leaves", (value, "entry"))
    flow.add_edges_from(((value, "exit"), "backward") for value in needed)
    _, (_, recomputed) = networkx.minimum_cut(flow, "leaves", "backward")
    return [v for v in values if (v, "exit") in recomputed and (v, "entry") not in recomputed]


def _compared_with(maxima: Iterable[Value], values: list[Value]) -> set[Value]:
    """These cannot be computed again: with another FMA, none of them need equal the maximum."""
    derived, compared = set(maxima), set()
    for value in values:
        if not derived.isdisjoint(value.args):
            derived.add(value)
        if value.op in SELECTIONS and not derived.isdisjoint(value.args[:2]):
            compared |= {side for side in value.args[:2] if side.args}
    return compared
