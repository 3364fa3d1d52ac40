"""What a step costs as the plain loop and as a program, estimated before anything is compiled.

The estimate only has to tell a clear loss from a gain. `benchmarks/scan_costs.py` times steps
on both sides of the line.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from rnnfuse.scan.graph import VIEWS, Graph, Node, ancestry

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv")
_REPACKING = 1.3  # what a matmul at every step loses by packing its weights again
_SPILLED = 2  # what an operator loses on whole sequences, which do not fit in the cache
_TRAINING = 3  # forward and backward together, over forward alone


class Rates(NamedTuple):
    """In seconds."""

    operator: float  # for PyTorch to start one
    element: float  # for an operator to read and write one
    multiply_add: float
    fewest_rows: int  # a product of fewer is bound by reading its weights
    stage: float  # for a kernel to start a stage of one step
    row: float  # and to start it for one sequence
    primitive: float  # for one element in a kernel
    call: float  # of a program


# The CPU's are measured, on one core. The GPU's are rough figures from data sheets.
RATES = {
    "cpu": Rates(2e-6, 2.5e-10, 8.5e-12, 5, 5e-8, 4e-9, 1e-11, 8e-5),
    "cuda": Rates(6e-6, 4e-12, 5e-14, 16, 2e-6, 0, 2e-13, 1.5e-4),
}


class Cost(NamedTuple):
    """Time and peak memory, each as a fixed part and a part for every step."""

    seconds: float = 0
    seconds_per_step: float = 0
    bytes: float = 0
    bytes_per_step: float = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))

    def time(self, steps: int) -> float:
        return self.seconds + steps * self.seconds_per_step

    def memory(self, steps: int) -> float:
        return self.bytes + steps * self.bytes_per_step


def of_gathering(inputs: Iterable[Tensor]) -> float:
    """The seconds to copy those `[time, batch, ...]` inputs whose rows are scattered in memory.

    A kernel needs dense rows, where the loop reads its inputs as they are.
    """
    seconds = 0.0
    for x in inputs:
        if not x.is_contiguous() and x.dim() > 2 and x.stride(2) > x.shape[3:].numel():
            seconds += x.numel() * RATES.get(x.device.type, RATES["cpu"]).element * _SPILLED
    return seconds


class Estimator:
    def __init__(self, graph: Graph, batch: int, training: bool) -> None:
        self.graph, self.batch, self.training = graph, batch, training
        self.rates = RATES.get(graph.states[0].device.type, RATES["cpu"])
        self.passes = _TRAINING if training else 1

    def loop(self) -> Cost:
        graph = self.graph
        nodes = [
            n for n in ancestry(graph.next_states + graph.outputs + graph.failures) if n.target
        ]
        # Autograd keeps about half of a step's values. The outputs are copied as they are stacked.
        kept = self.bytes(nodes) / 2 if self.training else 0
        seconds = self._starting(nodes) + self._computing(nodes)
        moved = self.bytes(graph.inputs, True) + 2 * self.bytes(graph.outputs, True)
        return Cost(0, seconds, self.bytes(graph.externals, True), kept + moved)

    def in_pytorch(self, once: list[Node], each_step: list[Node], batched: list[Node]) -> Cost:
        """A program's share: nodes that run `once`, at `each_step`, and `batched` over time."""
        fixed = self.rates.call + self._starting(once + batched) + self._computing(once)
        per_step = self._starting(each_step) + self._computing(each_step)
        per_step += self._computing(batched, spilled=_SPILLED)
        return Cost(fixed, per_step, 0, self.bytes(batched) / 2 if self.training else 0)

    def elements(self, node: Node) -> int:
        count = node.shape.numel()
        while self.graph.scales(count) and self.batch % self.graph.batch:
            count = count // self.graph.batch * self.batch
        return count

    def bytes(self, nodes: Iterable[Node], with_views: bool = False) -> int:
        nodes = [node for node in nodes if with_views or node.name not in VIEWS]
        return sum(self.elements(node) * node.dtype.itemsize for node in nodes)

    def _starting(self, nodes: list[Node]) -> float:
        started = sum(0.25 if node.name in VIEWS else 1 for node in nodes)
        return started * self.rates.operator * self.passes

    def _computing(self, nodes: list[Node], spilled: int = 1) -> float:
        rates, seconds = self.rates, 0.0
        for node in nodes:
            if node.name in _PRODUCTS:
                left, right = node.args[-2:]
                terms = self.elements(node) * left.shape[-1]
                weights = 0 if spilled > 1 else self.elements(right) * rates.fewest_rows
                packing = 1 if spilled > 1 else _REPACKING
                seconds += max(terms, weights) * rates.multiply_add * packing
                seconds += self.elements(node) * rates.element * spilled
            elif node.name not in VIEWS:
                largest = max(map(self.elements, (node, *node.operands[:1])))
                seconds += largest * rates.element * spilled
        return seconds * self.passes
