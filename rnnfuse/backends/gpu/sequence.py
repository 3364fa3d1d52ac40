"""A layer around a GPU recurrence: the products over the whole sequence, before and after it.

Each pass is built once, as a command list. A call then only allocates, lists its tensors and runs
those commands. Nothing here waits for the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from rnnfuse.backends.gpu.commands import (
    Address,
    Arena,
    CommandList,
    Gemm,
    Matrix,
    Run,
    Variables,
)
from rnnfuse.backends.gpu.cublas import MAX_SIZE
from rnnfuse.backends.gpu.gradients import GradientLayout
from rnnfuse.backends.gpu.packing import packed_tables
from rnnfuse.backends.gpu.recurrence import EmittedColumns, Kernel
from rnnfuse.backends.gpu.replay import runner
from rnnfuse.backends.gpu.variables import (
    GRADIENTS,
    PER_ROW,
    ROWS,
    SCRATCH,
    X_STRIDE,
    Pass,
    X,
    parameters_of,
    recurrence_of,
)
from rnnfuse.cells import Parameters
from rnnfuse.layer import Backend, Batch, Kernels, Layer, LayerSpec
from rnnfuse.layer.contract import Optionals
from rnnfuse.torch_private import alias, copy_to_each


def empty_tape(layer: Layer) -> list[Tensor]:
    return [layer.x.new_empty(layer.x.shape[0], layer.directions, layer.cell.tape, layer.hidden)]


@dataclass(frozen=True)
class KernelBackend(Backend):
    """A backend that always runs one kernel."""

    kernel: Kernel

    narrow_state = True

    def prepare(self, spec: LayerSpec) -> Kernels:
        return GpuLayer(self.kernel, spec)

    def explain(self, layer: Layer) -> str:
        return self.kernel.name

    def empty_tape(self, layer: Layer) -> list[Tensor]:
        return empty_tape(layer)


class _BuiltPass(NamedTuple):
    run: Callable[[Variables], bool]
    alignments: Sequence[tuple[int, int]]
    scratch: int  # in elements of the input's dtype


class GpuLayer:
    """`Kernels` for one kernel. A pass is compiled and built when it is first needed."""

    def __init__(self, kernel: Kernel, spec: LayerSpec) -> None:
        self.kernel, self._spec, cell = kernel, spec, spec.cell
        columns = EmittedColumns.of(cell, kernel.sums_vectors)
        self._gradients = GradientLayout(spec, columns)
        self._tape_shape = spec.directions, cell.tape, spec.hidden
        self._emitted_shape = spec.directions, columns.width, spec.hidden
        self._projects = spec.present[0]
        self._input_width = spec.directions * cell.inputs * spec.hidden
        self._no_state = (None,) * cell.states
        self._no_gradients = (None,) * len(spec.present)
        self._passes: dict[Pass, _BuiltPass] = {}

    def forward(
        self,
        batch: Batch,
        x: Tensor,
        parameters: Parameters,
        dropout_mask: Tensor | None,
        initial: Sequence[Tensor],
        final: Sequence[Tensor],
        sequences: Sequence[Tensor],
        save: bool,
    ) -> Sequence[Tensor]:
        spec = self._spec
        rows = batch.steps * batch.size if batch.batch_sizes is None else x.shape[0]
        tape = x.new_empty((rows, *self._tape_shape)) if save else None
        if not rows:
            _pass_on(spec, initial or spec.cell.initial, final)
            return () if tape is None else (tape,)
        dense = sequences
        if not all(map(Tensor.is_contiguous, sequences)):  # a window of `batch_first` output
            dense = [part.new_empty(part.shape) for part in sequences]
        allocate = x.new_empty if spec.input_size else x.new_zeros  # a sum of no terms
        leaving = final[0].dtype if final else None
        which = Pass(
            backward=False,
            one_step=batch.steps == 1,
            entering=initial[0].dtype if initial else leaving,
            leaving=leaving,
            trains=save,
            needs_x=False,
        )
        self._run(
            which,
            batch,
            rows,
            x,
            parameters,
            dropout_mask,
            per_row=allocate(rows * self._input_width) if self._projects else None,
            tape=tape,
            entering=initial,
            leaving=final,
            sequences=dense,
        )
        if dense is not sequences:
            copy_to_each([*sequences], [*dense])
        return () if tape is None else (tape,)

    def backward(
        self,
        batch: Batch,
        x: Tensor,
        parameters: Parameters,
        dropout_mask: Tensor | None,
        tape: Sequence[Tensor],
        grad_sequences: Optionals,
        grad_final: Optionals,
        grad_initial: Sequence[Tensor],
        grad_x: Tensor | None,
        requires_grad: bool,
    ) -> Parameters:
        spec, layout = self._spec, self._gradients
        rows = batch.steps * batch.size if batch.batch_sizes is None else x.shape[0]
        flat = x.new_empty(layout.elements, dtype=spec.parameter_dtype) if requires_grad else None
        if not rows:
            _pass_on(spec, [0 if grad is None else grad for grad in grad_final], grad_initial)
            return self._split(None if flat is None else flat.zero_())

        emitted = x.new_empty((rows, *self._emitted_shape))
        dense_x = grad_x if grad_x is None or grad_x.is_contiguous() else x.new_empty(x.shape)
        if requires_grad and self._projects and batch.lengths is not None:
            x = batch.without_padding(x.reshape(rows, -1))
        entering = leaving = grad_initial[0].dtype if grad_initial else None
        for grad in grad_final:
            entering = entering if grad is None else grad.dtype
        which = Pass(
            backward=True,
            one_step=batch.steps == 1,
            entering=entering,
            leaving=leaving,
            trains=requires_grad,
            needs_x=grad_x is not None,
        )
        self._run(
            which,
            batch,
            rows,
            x,
            parameters,
            dropout_mask,
            per_row=emitted,
            tape=tape[0],
            entering=grad_final,
            leaving=grad_initial,
            sequences=[None if grad is None else grad.contiguous() for grad in grad_sequences],
            grad_x=dense_x,
            gradients=flat,
        )
        if flat is not None and not self.kernel.sums_vectors:
            layout.sum_vectors(emitted, flat)
        if dense_x is not None and not self._projects:
            adjoints = emitted[:, :, : spec.cell.inputs]
            torch.sum(adjoints, 1, out=dense_x.view(rows, -1, spec.hidden))
        if grad_x is not None and dense_x is not None and dense_x is not grad_x:
            grad_x.copy_(dense_x)
        return self._split(flat)

    def _split(self, gradients: Tensor | None) -> Parameters:
        """Each parameter's gradient, from the allocation that they share."""
        if gradients is None:
            return self._no_gradients
        return [None if part is None else alias(gradients, *part) for part in self._gradients.parts]

    def _run(
        self,
        which: Pass,
        batch: Batch,
        rows: int,
        x: Tensor,
        parameters: Parameters,
        dropout_mask: Tensor | None,
        *,
        per_row: Tensor | None,
        tape: Tensor | None,
        entering: Optionals,
        leaving: Optionals,
        sequences: Optionals,
        grad_x: Tensor | None = None,
        gradients: Tensor | None = None,
    ) -> None:
        """Lists the variables in the order of `variables.py`, and runs the pass's commands."""
        spec = self._spec
        if rows > MAX_SIZE:
            raise ValueError(f"a GPU takes {MAX_SIZE} rows (time x batch) at most, not {rows}")
        chosen = self._passes.get(which) or self._build(which)
        x_stride = spec.input_size
        if not x.is_contiguous():
            x = x.reshape(rows, -1)
            if self._projects and rows > 1 and x_stride <= x.stride(0) <= MAX_SIZE:
                x_stride = x.stride(0)
            else:
                x = x.contiguous()
        offsets, lengths = None, batch.lengths
        if batch.batch_sizes is not None:
            offsets, lengths = packed_tables(batch.batch_sizes, batch.size, spec.device)
        if spec.parameter_dtype != spec.dtype:
            parameters = _cast(parameters, x)
        scratch = x.new_empty(chosen.scratch) if chosen.scratch else None
        variables: Variables = [
            *(0, batch.steps, rows, x_stride, None, x, per_row, scratch, tape),
            *(offsets, lengths, batch.restarts, dropout_mask, grad_x, gradients),
            *(entering or self._no_state),
            *(leaving or self._no_state),
            *sequences,
            *parameters,
        ]
        if not chosen.run(variables):
            _run_realigned(chosen, variables, spec.device)

    def _build(self, which: Pass) -> _BuiltPass:
        spec, layout, scratch = self._spec, self._gradients, Arena(SCRATCH)
        recurrence = recurrence_of(spec, which)
        before, after = [] if which.backward else _input_products(spec), []
        if which.needs_x:
            after += layout.of_input(recurrence, parameters_of(spec).inputs)
        if which.backward and which.trains:
            after += layout.of_matrices(recurrence)
            has_vectors = any(v.variable == GRADIENTS for v in chain(*layout.blocks.vectors))
            if self.kernel.sums_vectors and has_vectors:
                recurrence = replace(recurrence, vector_gradients=layout.blocks.vectors)
        before, after = ([p for p in some if 0 not in (p.k, p.n)] for some in (before, after))
        command_list = CommandList(
            [*before, *self.kernel.commands(recurrence, scratch), *after], spec.tf32
        )

        launches = command_list.each(Run)
        alignments = {
            argument.variable: recurrence.problem.alignment(argument.dtype)
            for launch in launches
            for argument in launch.arguments
            if isinstance(argument, Address) and argument.dtype.is_floating_point
        }
        command_list = command_list._replace(alignments=sorted(alignments.items()))
        run = runner(command_list, spec.device)
        bound = _BuiltPass(run, command_list.alignments, scratch.bytes // spec.dtype.itemsize)
        return self._passes.setdefault(which, bound)


def _input_products(spec: LayerSpec) -> list[Gemm]:
    size, width = spec.input_size, spec.cell.inputs * spec.hidden
    x, inputs = Matrix(Address(X, spec.dtype), X_STRIDE), Address(PER_ROW, spec.dtype)
    products = []
    for direction, start in enumerate(parameters_of(spec).inputs):
        out = Matrix(inputs + direction * width, spec.directions * width)
        products.append(Gemm(x, Matrix(start, size, transposed=True), out, ROWS, size, width))
    return products


def _cast(parameters: Parameters, like: Tensor) -> Parameters:
    """Autocast's copies, by one launch."""
    copies, destinations, sources = list(parameters), [], []
    for index, parameter in enumerate(parameters):
        if parameter is not None:
            copies[index] = copy = like.new_empty(parameter.shape)
            destinations.append(copy)
            sources.append(parameter)
    copy_to_each(destinations, sources)
    return copies


def _run_realigned(chosen: _BuiltPass, variables: Variables, device: torch.device) -> None:
    """For a GPU that is not the current one, or views that start between two of a kernel's loads.

    What a kernel writes to is never such a view: it is whole rows of a fresh tensor.
    """
    for variable, size in chosen.alignments:
        if variables[variable] is not None and variables[variable].data_ptr() % size:
            variables[variable] = variables[variable].detach().clone()
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        if not chosen.run(variables):
            raise RuntimeError(f"rnnfuse's kernels were not loaded for {device}")


def _pass_on(spec: LayerSpec, entering: Sequence[Tensor | int], leaving: Sequence[Tensor]) -> None:
    """With no steps, the state leaves as it entered."""
    ours = slice(spec.first, spec.first + spec.directions)
    widths = spec.cell.state_widths(spec.hidden, spec.output_width)
    for source, destination, width in zip(entering, leaving, widths, strict=False):
        if size := spec.size * width:
            value = source if isinstance(source, int) else source.view(-1, size)[ours]
            destination.view(-1, size)[ours] = value
