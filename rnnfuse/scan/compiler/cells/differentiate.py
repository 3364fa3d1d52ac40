"""Both passes of a step, in primitives.

Their leaves are numbers and what a cell reads from its `unit`, with the slot's number for data.
"""

from collections.abc import Sequence

from rnnfuse.scan.compiler.cells.columns import Matmul
from rnnfuse.scan.compiler.cells.numbering import TOTALS, Numbering
from rnnfuse.scan.compiler.cells.slots import Recurrence
from rnnfuse.scan.compiler.expressions import Pool, Value


class Passes:
    def __init__(self, recurrence: Recurrence, numbering: Numbering) -> None:
        self.pool = pool = Pool()
        nows = [now for now, _ in recurrence.carried]
        leaves: dict[str, Sequence[Value | None]] = {
            "state": nows,
            "input": numbering.inputs,
            "vector": numbering.vectors,
        }
        leaves |= {"product": numbering.maps, "total": numbering.totals}
        self.forward: dict[Value | None, Value] = {
            value: pool.value(op, (), k) for op in leaves for k, value in enumerate(leaves[op])
        }
        for value in recurrence.values:
            if value.op == "apply":
                self.forward[value] = value.data.recipe.forward(
                    [self.forward[a] for a in value.args]
                )

        self._grads: dict[Value | None, Value] = {}
        for k, (_, value) in enumerate(recurrence.carried):
            self._add(value, pool.value("grad", (), k))
        learning = requiring_grad(recurrence.values)
        for k, operand in enumerate(numbering.operands):
            if operand in learning:
                self._add(operand, pool.value("operand_grad", (), k))
        for value in reversed(recurrence.values):
            if value not in self._grads or value not in learning:
                continue
            if value.op == "apply":
                operands = [self.forward[arg] for arg in value.args]
                shares = value.data.recipe.backward(operands, self._grads[value])
                for arg, share in zip(value.args, shares, strict=True):
                    if share is not None and arg in learning:
                        self._add(arg, share)
            elif value.op == TOTALS[0]:
                self._add(value.args[0], pool.value("pooled", (), numbering.totals.index(value)))

    def gradient(self, value: Value | None) -> Value:
        return self._grads.get(value) or self.pool.lift(0)

    def _add(self, value: Value, share: Value) -> None:
        self._grads[value] = self._grads[value] + share if value in self._grads else share


def requiring_grad(values: list[Value]) -> set[Value]:
    """Masks and frozen parameters need no gradient, nor does what is made of them alone."""
    found: set[Value] = set()
    for value in values:
        if value.args:
            learns = value.op == "product" or (value.op != "max" and found & set(value.args))
        else:
            learns = isinstance(value.data.block, Matmul) or value.data.block.node.requires_grad
        if learns:
            found.add(value)
    return found
