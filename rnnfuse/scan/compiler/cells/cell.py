"""A recurrence as a `Cell`, which backends run as they do the built-in ones."""

from collections import namedtuple
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from rnnfuse import disk_cache
from rnnfuse.cells.cell import NORM_REDUCTIONS, Cell, Generated
from rnnfuse.cells.limits import TooLarge
from rnnfuse.reference import State
from rnnfuse.scan.compiler.cells import emit
from rnnfuse.scan.compiler.cells.differentiate import requiring_grad
from rnnfuse.scan.compiler.cells.numbering import Numbering
from rnnfuse.scan.compiler.cells.slots import Recurrence
from rnnfuse.scan.compiler.cells.stages import Schedule
from rnnfuse.scan.compiler.expressions import Value
from rnnfuse.scan.unfusable import Unfusable


class _Operation(NamedTuple):
    """One value of a `Recurrence`. Its `args` are the places of earlier ones."""

    op: str
    args: list[int]
    data: Any  # the `Recipe` that is applied, or the number of a state, input or weight
    requires_grad: bool


class _Definition(NamedTuple):
    """All of a generated cell as plain data, so that it can be sent to another process."""

    generated: Generated
    matrices: list[str]
    vectors: list[str]
    numbers: list[float]
    operations: list[_Operation]
    next_state: list[int]


class GeneratedCell(Cell):
    """Its parameters are the input matrix, the `Numbering`'s tensors, and last the `numbers`."""

    def __init__(self, recurrence: Recurrence, numbering: Numbering) -> None:
        try:
            self.__setstate__(_define(recurrence, numbering))
        except TooLarge:
            raise Unfusable(
                "the step has more products, reductions or weights than one kernel takes",
                "Split it into several scans, or give its parts similar widths.",
            ) from None

    def __getstate__(self) -> _Definition:
        return self._definition

    def __setstate__(self, definition: _Definition) -> None:
        self._definition, self.numbers = definition, definition.numbers
        matrices, vectors = definition.matrices, definition.vectors
        super().__init__(
            # Plans go by name, and an edited step must not inherit another's.
            f"step_{disk_cache.digest(definition.generated.cpp)[:16]}",
            self._project,
            self._recur,
            namedtuple("weights", matrices + vectors),  # type: ignore[misc]
            matrices,
            vectors,
            like_torch=False,
            generated=definition.generated,
        )

    def _project(self, x: Tensor, parameters: Sequence[Tensor | None]) -> Tensor:
        if (matrix := parameters[0]) is None:
            return x
        depth = matrix.shape[1]
        return torch.cat([linear(x[..., :depth], matrix), x[..., depth:]], -1)

    def _recur(
        self, x: Tensor, state: State, parameters: Sequence[Any], keep: Tensor | None
    ) -> State:
        """The reference step, which a GPU's kernels are checked against."""
        operations, width = self._definition.operations, state[0].shape[-1]
        weights = [block for tensor in parameters[1:] for block in tensor.split(width)]
        leaves = {"state": state, "input": x.split(width, -1), "vector": weights}
        values: list[Tensor] = []
        for op, places, data, requires_grad in operations:
            args = [values[k] for k in places]
            if op in leaves:
                value = leaves[op][data]
            elif op == "apply":
                value = data(*args)
            elif op == "product":
                value = linear(args[0], weights[data])
            else:
                value = (torch.sum if op == "sum" else torch.amax)(args[0], -1, keepdim=True)
            values.append((value if requires_grad else value.detach()).expand_as(state[0]))
        return [values[k] for k in self._definition.next_state]


def _define(recurrence: Recurrence, numbering: Numbering) -> _Definition:
    schedule, learning = Schedule(recurrence, numbering), requiring_grad(recurrence.values)
    numbers = [float(value.data) for value in schedule.numbers] or [0.0]
    layout = _layout(numbering, schedule, len(numbers))
    matrices = [f"matrix{k}" for k in range(1 + len(numbering.matrices))]
    vectors = [f"vectors{k}" for k in range(1 + len(numbering.vector_tensors))]
    pairs = zip(vectors, [*numbering.vector_tensors, []], strict=True)
    generated = Generated(
        layout=layout,
        cpp=emit.cpp(layout, schedule.forward, schedule.backward),
        triton=emit.triton(layout, schedule.forward, schedule.backward),
        frozen=frozenset(name for name, run in pairs if learning.isdisjoint(run)),
    )

    places = {value: k for k, value in enumerate(recurrence.values)}
    states = [now for now, _ in recurrence.carried]
    numbered: dict[Value | None, int] = {
        value: k
        for values in (states, numbering.inputs, numbering.maps + numbering.vectors)
        for k, value in enumerate(values)
    }
    operations = [
        _Operation(
            op=value.op,
            args=[places[arg] for arg in value.args],
            data=value.data.recipe if value.op == "apply" else numbered.get(value),
            requires_grad=value in learning,
        )
        for value in recurrence.values
    ]
    next_state = [places[value] for _, value in recurrence.carried]
    return _Definition(generated, matrices, vectors, numbers, operations, next_state)


def _layout(numbering: Numbering, schedule: Schedule, numbers: int) -> dict[str, Any]:
    stage = numbering.stage
    inputs, tensors = max(len(numbering.inputs), 1), numbering.vector_tensors
    return {
        "stages": numbering.stages,
        "inputs": inputs,
        "unprojected": inputs - len(numbering.projected),
        "initial": [0] * schedule.states,
        "held": schedule.held,
        "operands": len(numbering.operands),
        "tape": max(len(schedule.tape), 1),
        "taped": schedule.taped,
        "adjoints": len(schedule.adjoints),
        "maps": [
            (
                k,
                stage[v],
                numbering.operands.index(v.args[0]),
                schedule.adjoint(v),
                False,
                False,
            )
            for k, run in enumerate(numbering.matrices)
            for v in run
        ],
        "vectors": [(k, schedule.adjoint(v)) for k, run in enumerate(tensors) for v in run]
        + [(len(tensors), 0)] * numbers,
        "norms": [(stage[value], 1, NORM_REDUCTIONS.index(value.op)) for value in numbering.totals],
    }
