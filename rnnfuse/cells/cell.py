"""What Python knows of a cell.

The slot tables are read from the compiled headers in `csrc/cells/`, where `layout.h` explains
them. This adds the parameters' names, the reference step, and what other libraries call the cell.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rnnfuse import _cpu
from rnnfuse.cells import limits
from rnnfuse.reference import State, Step

# In the order of `Cell.names`: one direction's, or those of each layer and direction in turn.
Parameters = Sequence[torch.Tensor | None]


class Map(NamedTuple):
    matrix: int
    stage: int
    operand: int
    adjoint: int
    narrow_operand: bool
    narrow_result: bool


class Vector(NamedTuple):
    tensor: int
    adjoint: int


class Norm(NamedTuple):
    stage: int
    values: int
    reduction: int  # a place in `NORM_REDUCTIONS`


NORM_REDUCTIONS = ("moments", "sum", "max")


class Generated(NamedTuple):
    """A cell that is not built in."""

    layout: dict[str, Any]
    cpp: str  # defines `rnnfuse::Generated`
    triton: str  # defines `forward` and `backward`
    frozen: frozenset[str]  # the parameters whose gradients mean nothing


class OnnxNode(NamedTuple):
    name: str
    gates: tuple[int, ...]  # where each of ONNX's gates is among PyTorch's
    attributes: dict[str, int | list[str]]  # a list is repeated for each direction


class Cell:
    """`project` and `recur` are the two halves of the reference step.

    Args:
        matrices: the input matrix, then the recurrent ones.
        stock: the name of PyTorch's own operator, if that computes this cell.
        like_torch: whether it is a variant of `torch.nn`'s layers, and has their strides and TF32.
        carries: whether some of its state reaches the next step without passing a product.
        projection: the parameters that an input as wide as the state does without.
    """

    def __init__(
        self,
        name: str,
        project: Callable[[torch.Tensor, Any], torch.Tensor],
        recur: Step,
        weights_type: Any,
        matrices: Sequence[str],
        vector_tensors: Sequence[str],
        *,
        stock: str | None = None,
        onnx: OnnxNode | None = None,
        like_torch: bool = True,
        carries: bool = True,
        projection: tuple[str, ...] = (),
        generated: Generated | None = None,
    ) -> None:
        self.generated, layout = generated, generated.layout if generated else _cpu.layouts[name]
        self.carries = carries
        self.name, self.project, self.recur, self.weights_type = name, project, recur, weights_type
        self.stock, self.onnx = stock, onnx
        self.like_torch, self.projection = like_torch, projection
        self.stages: int = layout["stages"]
        self.inputs: int = layout["inputs"]
        self.unprojected: int = layout["unprojected"]
        self.held: int = layout["held"]
        self.operands: int = layout["operands"]
        self.tape: int = layout["tape"]
        self.adjoints: int = layout["adjoints"]
        self.initial: tuple[int, ...] = tuple(layout["initial"])
        self.taped: tuple[int, ...] = tuple(layout["taped"])  # each operand's slot, or -1
        self.maps = tuple(Map(*entry) for entry in layout["maps"])
        self.vectors = tuple(Vector(*entry) for entry in layout["vectors"])
        self.norms = tuple(Norm(*entry) for entry in layout["norms"])
        self.states = len(self.initial)
        self.projected = any(entry.narrow_result for entry in self.maps)
        self.matrices = len(matrices) - 1
        self.names = (*matrices, *vector_tensors)
        self.fields = tuple(field for field in weights_type._fields if field in self.names)
        self._places = tuple(map(self.fields.index, self.names))
        self._in_order = self.fields == self.names
        limits.check(self)

    def __repr__(self) -> str:
        return f"Cell({self.name})"

    def step(
        self,
        x: torch.Tensor,
        state: State,
        weights: object,
        dropout_mask: torch.Tensor | None = None,
    ) -> State:
        return self.recur(self.project(x, weights), state, weights, dropout_mask)

    def arrange(self, given: Parameters, bias: bool = True) -> Parameters:
        """`Parameters` from `fields` for each layer and direction, as `torch.nn` lists them.

        Without `bias`, the third and fourth of each are left out of `given`.
        """
        if bias and self._in_order:
            return given
        each, arranged = len(self.names) - (0 if bias else 2), []
        for first in range(0, len(given), each):
            fields = given[first : first + each]
            fields = fields if bias else [*fields[:2], None, None, *fields[2:]]
            for place in self._places:
                arranged.append(fields[place])
        return arranged

    def without_gaps(self, parameters: Parameters, hidden: int) -> list[torch.Tensor]:
        """One direction's `fields`, with zeros for a missing bias, less an unused projection."""
        given: dict[str, Any] = dict(zip(self.names, parameters, strict=True))
        shapes = dict(zip(self.names, self.parameter_shapes(hidden, hidden, hidden), strict=True))
        like, left_out = given[self.names[1]], self.projection if parameters[0] is None else ()
        names = [name for name in self.fields if name not in left_out]
        return [like.new_zeros(shapes[n]) if given[n] is None else given[n] for n in names]

    def by_direction(self, parameters: Parameters) -> list[Parameters]:
        each = len(self.names)
        return [parameters[first : first + each] for first in range(0, len(parameters), each)]

    def flatten(self, weights: Sequence[object]) -> Parameters:
        """From a `weights_type` for each layer and direction."""
        return [getattr(given, name) for given in weights for name in self.names]

    def unflatten(self, parameters: Parameters) -> object:
        return self.weights_type(**dict(zip(self.names, parameters, strict=True)))

    def state_widths(self, hidden: int, output: int) -> list[int]:
        return [output] + [hidden] * (self.states - 1)

    def parameter_shapes(self, input_size: int, hidden: int, output: int) -> list[tuple[int, ...]]:
        shapes: list[tuple[int, ...]] = [(self.inputs * hidden, input_size)]
        for matrix in range(self.matrices):
            maps = [entry for entry in self.maps if entry.matrix == matrix]
            rows = output if maps[0].narrow_result else hidden
            shapes.append((len(maps) * rows, output if maps[0].narrow_operand else hidden))
        tensors = [entry.tensor for entry in self.vectors]
        return shapes + [(tensors.count(k) * hidden,) for k in range(tensors[-1] + 1)]


class CalledCell(Cell):
    """A cell for the reference loop alone. Its one parameter is a function that takes a step."""

    def __init__(self, like: Cell) -> None:
        vars(self).update(vars(like), names=("step",), weights_type=lambda step: step)
        self.project = lambda x, _: x
        self.recur = lambda x, state, step, dropout_mask: step(x, state, dropout_mask)
