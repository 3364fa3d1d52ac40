"""The part of a step that runs as a generated cell, on the time loops of the built-in layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnfuse.backends import selection
from rnnfuse.layer import Batch, Layer, LayerSpec, Results
from rnnfuse.layer.tensors import admitted
from rnnfuse.runtime.autograd import higher, node
from rnnfuse.runtime.precision import allows_tf32
from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.compiler.cells.columns import Columns, Matmul
from rnnfuse.scan.compiler.cells.partition import partition
from rnnfuse.scan.compiler.cost import Cost, Estimator
from rnnfuse.scan.graph import Graph, Node
from rnnfuse.scan.runtime.gather import Gatherer, Known
from rnnfuse.scan.runtime.kernel import Computed, Description, NeedsLoop, Settings
from rnnfuse.torch_private import any_requires_grad

_ZEROS = Node("zeros", None, (), {}, None, None)  # stands for `[batch, width]` zeros
# PyTorch multiplies a wider input, since it need not copy and pack so large a weight.
_DEEPEST_PROJECTION = 16_384


class CellKernel:
    """A generated cell, and how its tensors are gathered from the step's.

    It computes in float32 or float64, also for a 16-bit step. `narrowest` is the size in bytes of
    the call's least precise floating type.
    """

    def __init__(self, graph: Graph, narrowest: int, backend: str) -> None:
        columns, recurrence, numbering, self.cell, returned = partition(graph, narrowest)
        self.dtype, self.width, self.returned = columns.dtype, recurrence.width, list(returned)
        self._device, self._is_16_bit = columns.device, narrowest == 2
        self._recurrence, self._nan_flag = recurrence, recurrence.nan_flag
        self.reads_results = self._nan_flag is not None
        self._gatherer = gather = Gatherer(columns, self.width)

        # Only the CPU's loops take some inputs through a matrix and others as they are.
        projects = bool(numbering.projected) and (backend == "cpu" or not self.cell.unprojected)
        if projects and backend == "cpu":
            projects = len(numbering.projected[0].data.depths) <= _DEEPEST_PROJECTION
        operand, matrix = gather.projection(numbering.projected) if projects else ([], None)
        others = numbering.inputs[len(numbering.projected) if projects else 0 :]
        depth = len(numbering.projected[0].data.depths) if projects else 0
        self._projects = projects
        self._input_size = depth + len(others) * self.width or self.width
        self._input_terms = self.width * sum(len(v.data.depths) for v in numbering.inputs)
        with torch.inference_mode(False):
            numbers = torch.tensor(self.cell.numbers, dtype=self.dtype, device=self._device)
            numbers = numbers.repeat_interleave(self.width)
        self._x = operand + gather.inputs(others) or [_zeros]
        self._weights: list[Callable[[Known], Tensor | None]] = [
            matrix or (lambda _: None),
            *(gather.matrix(run, self.width) for run in numbering.matrices),
            *map(gather.vectors, numbering.vector_tensors),
            lambda _: numbers,
        ]
        self._initial = [
            gather.rows(now.data.block, now.data.columns) if now and k != self._nan_flag else _zeros
            for k, (now, _) in enumerate(recurrence.carried)
        ]
        self._finals = [
            gather.tensor(state.node, Columns(state.next, state.inner), places_in_slots)
            for state, places_in_slots in zip(columns.states, recurrence.finals, strict=True)
        ]
        self._sequences = [
            gather.tensor(value, returned[value], places_in_slots)
            for value, places_in_slots in zip(returned, recurrence.outputs, strict=True)
        ]
        self.operands = gather.nodes
        self.batch_first = {
            value
            for value, (ids, inner) in returned.items()
            if value.shape[:1] == (graph.batch,) and inner == len(ids)
        }

        widths = [x.shape.numel() // graph.batch for x in graph.inputs]
        multiplied = any(isinstance(value.data.block, Matmul) for value in others)
        reads_in_place = widths == [self._input_size] and len(self._x) == 1 and not multiplied
        writes_in_place = all(
            value.dtype == self.dtype and value.shape == (graph.batch, self.width)
            for value in returned
        ) and all(len(places_in_slots.slots) == 1 for places_in_slots in recurrence.outputs)
        same_type = all(x.dtype == self.dtype for x in graph.inputs)
        self.works_in_place = reads_in_place and writes_in_place and same_type
        self.values_per_step = self.width * (self.cell.inputs + self.cell.states)

    def cost(self, estimator: Estimator) -> Cost:
        cell, rates, batch = self.cell, estimator.rates, estimator.batch
        lanes = -(-self.width // 16) * 16
        weights = len(cell.maps) * lanes * self.width
        primitives = sum(
            1 + value.data.recipe.forward_work()
            for value in self._recurrence.values
            if value.op == "apply"
        ) + 4 * (cell.states + cell.inputs + len(cell.maps))
        seconds = (
            (weights * max(batch, rates.fewest_rows) + self._input_terms * batch)
            * rates.multiply_add
            + cell.stages * (rates.stage + batch * rates.row)
            + batch * lanes * primitives * rates.primitive
            + batch * len(self._x) * self._input_size * rates.element * (not self.works_in_place)
        )
        size = self.dtype.itemsize
        saved = cell.tape * lanes + self._input_size + 2 * self._recurrence.returned * self.width
        return Cost(
            seconds=(weights + self._input_terms) * rates.element * estimator.passes,
            seconds_per_step=seconds * estimator.passes,
            bytes=weights * size * estimator.passes,
            bytes_per_step=batch * saved * size if estimator.training else 0,
        )

    def prepare(self, settings: Settings) -> "_Prepared":
        # TF32 keeps as many bits of an operand as either 16-bit type.
        takes_tf32 = self._device.type == "cuda" and self.dtype == torch.float32
        spec = LayerSpec(
            cell=self.cell,
            device=self._device,
            dtype=self.dtype,
            parameter_dtype=self.dtype,
            input_size=self._input_size,
            hidden=self.width,
            output_width=self.width,
            size=settings.batch,
            directions=1,
            first=0,
            present=(self._projects, *[True] * (len(self._weights) - 1)),
            batch_first=False,
            ragged="lengths" if settings.has_lengths else None,
            resets=False,
            dropout=False,
            reverse=settings.reverse,
            sequences=self._recurrence.returned,
            tf32=takes_tf32 and (self._is_16_bit or allows_tf32(False)),
        )
        return _Prepared(self, _Launch(spec, settings.backend, settings.recompute))


def _zeros(known: Known) -> Tensor:
    return known[_ZEROS]


class _Prepared:
    def __init__(self, kernel: CellKernel, launch: "_Launch") -> None:
        self._kernel, self.launch, spec = kernel, launch, launch.spec
        with torch.inference_mode(False):
            zero = torch.zeros((), dtype=spec.dtype, device=spec.device)
        self._zeros = zero.expand(spec.size, spec.hidden)
        self.is_bounded = kernel.works_in_place and selection.get(launch.backend).bounded

    def __call__(self, given: Arguments, known: dict[Node, Tensor], fills: bool) -> Computed:
        kernel, launch = self._kernel, self.launch
        known[_ZEROS], size = self._zeros, launch.spec.size
        x = kernel._gatherer.side_by_side(kernel._x, known, given.steps, size)
        tensors = [x, *[take(known) for take in kernel._initial + kernel._weights]]
        results = launch(Batch(given.steps, size, lengths=given.lengths), tensors)
        sequences, slots = results[: launch.sequences], results[launch.sequences :]
        if kernel._nan_flag is not None and slots[kernel._nan_flag].sum().isnan():
            raise NeedsLoop("a value is not finite, and a kernel would spread it differently")
        if fills:
            sequences = [given.filled(sequence) for sequence in sequences]
        return Computed(
            [take(slots) for take in kernel._finals],
            [take(sequences) for take in kernel._sequences],
        )

    def explain(self, given: Arguments) -> Description:
        cell, spec = self._kernel.cell, self.launch.spec
        blank = torch.empty((), dtype=spec.dtype, device=spec.device)
        layer = Layer(
            cell,
            Batch(given.steps, spec.size, lengths=given.lengths),
            blank.expand(given.steps * spec.size, spec.input_size),
            [blank.expand(1, spec.size, spec.hidden)] * cell.states,
            [[blank if present else None for present in spec.present]],
            reverse=spec.reverse,
            return_states=spec.sequences > 1,
            tf32=spec.tf32,
        )
        precision = "TF32" if spec.tf32 else str(spec.dtype).removeprefix("torch.")
        projected = (cell.inputs - cell.unprojected) * spec.present[0]
        assert cell.generated
        return Description(
            f"{precision} on {spec.device}: {selection.get(self.launch.backend).explain(layer)}",
            f"at width {spec.hidden}: stages {cell.stages}, products of the input {projected}, "
            f"of the state {len(cell.maps)}, row reductions {len(cell.norms)}, "
            f"saved for backward {cell.tape}",
            cell.generated.cpp,
        )


class _Launch:
    """A generated cell on a backend, as the node in `runtime/autograd/node.py` runs it.

    Its tensors are `x`, the state's slots, and the parameters. It returns the first `sequences`
    slots for every step, and then all of them after the last.
    """

    def __init__(self, spec: LayerSpec, backend: str, recompute: bool) -> None:
        self.spec, self.backend, self.sequences = spec, backend, spec.sequences
        self._first = 1 + spec.cell.states
        self._inferring = self._training = selection.get(backend).prepare(spec)
        if recompute:
            self._training = selection.get(backend, True).prepare(spec)

    def __call__(self, batch: Batch, tensors: Sequence[Tensor | None]) -> Sequence[Tensor]:
        tensors = admitted(tensors, 1)
        if torch.is_grad_enabled() and any_requires_grad(*tensors):
            return node.apply(self, batch, *tensors)
        return self.forward(batch, tensors)

    def forward(
        self, batch: Batch, tensors: Sequence[Any], saved: list[Tensor] | None = None
    ) -> tuple[Tensor, ...]:
        x, initial, parameters = tensors[0], tensors[1 : self._first], tensors[self._first :]
        sequences = [x.new_empty(batch.steps, *initial[0].shape) for _ in range(self.sequences)]
        final = [torch.empty_like(part) for part in initial]
        kernels = self._inferring if saved is None else self._training
        saves = saved is not None
        tape = kernels.forward(batch, x, parameters, None, initial, final, sequences, saves)
        if saved is not None:
            saved += tape
        return *sequences, *final

    def backward(
        self,
        batch: Batch,
        tensors: Sequence[Any],
        saved: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        if all(grad is None for grad in grads):
            return [None] * len(tensors)
        x, initial, parameters = tensors[0], tensors[1 : self._first], tensors[self._first :]
        of_x = x.new_empty(x.shape) if wanted[0] else None
        of_initial = [torch.empty_like(part) for part in initial]
        upstream = grads[: self.sequences], grads[self.sequences :]
        of_parameters = self._training.backward(
            batch,
            x,
            parameters,
            None,
            saved,
            *upstream,
            of_initial,
            of_x,
            any(wanted[self._first :]),
        )
        return [of_x, *of_initial, *of_parameters]

    def recompute(
        self,
        batch: Batch,
        saved: Sequence[Tensor],
        run_layer: Callable[[Layer], Results],
        *tensors: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """Always by the reference step: the registered operators know only the built-in cells."""
        sequences, final = higher.reference(self.layer(batch, tensors))
        return *map(batch.by_time, sequences[: self.sequences]), *(part[0] for part in final)

    def layer(self, batch: Batch, tensors: Sequence[Any]) -> Layer:
        rows, parameters = tensors[0].flatten(0, 1), [tensors[self._first :]]
        state = [part[None] for part in tensors[1 : self._first]]
        return Layer(self.spec.cell, batch, rows, state, parameters, None, self.spec.reverse, True)
