"""A recurrence in the terms of `csrc/cells/layout.h`: its stages, and each slot's number."""

from itertools import groupby

from rnnfuse.scan.compiler.cells.columns import Matmul
from rnnfuse.scan.compiler.cells.slots import Recurrence
from rnnfuse.scan.compiler.expressions import Value

TOTALS = ("sum", "max")


class Numbering:
    """Neighbours in a list are neighbours in the user's tensor, which can then be read in place."""

    def __init__(self, recurrence: Recurrence) -> None:
        values = recurrence.values
        self.stage = _stages(values)  # that feeds each product and total
        self.stages = max(self.stage.values(), default=-1) + 2
        products = [value for value in values if value.op == "product"]
        products.sort(key=lambda v: (self.stage[v], v.args[0].order, v.data.rank))
        self.maps = products
        self.operands = list(dict.fromkeys(value.args[0] for value in products))
        self.matrices = runs(products)
        self.totals = sorted((v for v in values if v.op in TOTALS), key=self.stage.__getitem__)
        self.vectors = _ranked(values, "vector")
        self.vector_tensors = runs(self.vectors)

        # A kernel may do the products of one input: those that would cost PyTorch the most.
        inputs = _ranked(values, "input")
        by_operand: dict[bytes, list[Value]] = {}
        for value in inputs:
            block, _, depths = value.data
            if isinstance(block, Matmul):
                by_operand.setdefault(block.operand[0, list(depths)].tobytes(), []).append(value)
        heaviest = max(by_operand.items(), key=lambda i: len(i[0]) * len(i[1]), default=(b"", []))
        self.projected: list[Value] = heaviest[1]
        self.inputs = self.projected + [value for value in inputs if value not in self.projected]


def _ranked(values: list[Value], op: str) -> list[Value]:
    return sorted((value for value in values if value.op == op), key=lambda v: v.data.rank)


def runs(values: list[Value]) -> list[list[Value]]:
    return [list(run) for _, run in groupby(values, lambda v: (v.data.block, v.data.depths))]


def _stages(values: list[Value]) -> dict[Value, int]:
    """Each as early as can be. A stage feeds totals or products, never both: a GPU's step tier
    takes totals within a launch and products between two.
    """
    awaits: dict[Value, set[Value]] = {}
    for value in values:
        awaits[value] = set().union(*({a} if _is_exchange(a) else awaits[a] for a in value.args))
    waiting = list(filter(_is_exchange, values))
    stages: dict[Value, int] = {}
    for stage in range(len(waiting)):
        ready = [v for v in waiting if v not in stages and awaits[v] <= stages.keys()]
        stages |= dict.fromkeys([value for value in ready if value.op in TOTALS] or ready, stage)
    return stages


def _is_exchange(value: Value) -> bool:
    return value.op == "product" or value.op in TOTALS
