"""A `Layer` as autograd and the dispatcher need it: a flat list of tensors, and plain values."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnnfuse.backends import cpu
from rnnfuse.cells import CELLS
from rnnfuse.layer import Batch, Layer, Needs, Results
from rnnfuse.torch_private import is_exporting, is_under_torch_func
from rnnfuse.version import VERSION

SCHEMA = (
    "str cell, str backend, SymInt steps, SymInt size, bool[] present, bool batch_first, "
    "bool reverse, bool return_states, bool tf32, bool recompute, bool save, str build, "
    "bool autocast=False"
)
# PyTorch keeps compiled graphs on disk, with the tape's shape in them, and finds them by the
# operators' arguments. That shape depends on the release and on the processor.
BUILD = f"{VERSION}/{cpu.instruction_sets()[0]}"
_CONSTANTS = 4  # the last tensors of a layer, which have no gradient


class Signature(NamedTuple):
    """The tensors are x, the state, the parameters, then `dropout_mask` and those of the batch."""

    cell: str
    backend: str  # whose tape this is; without one, the tensors' device decides
    steps: int
    size: int
    present: Sequence[bool]  # the tensors that are `None` are left out
    batch_first: bool
    reverse: bool
    return_states: bool
    tf32: bool
    recompute: bool
    save: bool
    build: str  # never read: see `BUILD`
    autocast: bool = False  # whether float32 parameters may meet a 16-bit input

    def layer(self, tensors: Sequence[Tensor]) -> Layer:
        cell, given = CELLS[self.cell], iter(tensors[1 + CELLS[self.cell].states :])
        *parameters, dropout_mask, batch_sizes, lengths, restarts = (
            next(given) if present else None for present in self.present[1 + cell.states :]
        )
        return Layer(
            cell=cell,
            batch=Batch(self.steps, self.size, self.batch_first, batch_sizes, lengths, restarts),
            x=tensors[0],
            initial=tensors[1 : 1 + cell.states],
            parameters=cell.by_direction(parameters),
            dropout_mask=dropout_mask,
            reverse=self.reverse,
            return_states=self.return_states,
            tf32=self.tf32,
        )

    @property
    def inputs(self) -> int:
        return sum(self.present)

    @property
    def differentiable(self) -> int:
        """How many of the tensors, from the first, can have a gradient."""
        return sum(self.present[:-_CONSTANTS])

    @property
    def results(self) -> int:
        states = CELLS[self.cell].states
        return (states if self.return_states else 1) + states

    def split_outputs(self, outputs: Sequence[Tensor]) -> tuple[Results, Sequence[Tensor]]:
        """The results and the tape."""
        count = self.results
        sequences = count - CELLS[self.cell].states
        return Results(outputs[:sequences], outputs[sequences:count]), outputs[count:]

    def needs(self, wanted: Sequence[bool]) -> Needs:
        return Needs(wanted[0], any(wanted[1 + CELLS[self.cell].states : self.differentiable]))

    def computed(self, needs: Needs) -> range:
        """The positions of the tensors whose gradients backward returns."""
        last = self.differentiable if needs.parameters else 1 + CELLS[self.cell].states
        return range(0 if needs.x else 1, last)


def flatten(layer: Layer, backend: str, recompute: bool) -> tuple[Signature, list[Tensor]]:
    batch = layer.batch
    optional = [layer.x, *layer.initial, *(p for direction in layer.parameters for p in direction)]
    optional += [layer.dropout_mask, batch.batch_sizes, batch.lengths, batch.restarts]
    tensors = [tensor for tensor in optional if tensor is not None]
    # Inside a transform, a tensor does not show that an outer level wants its gradient.
    save = torch.is_grad_enabled() and (
        is_under_torch_func() or any(t.requires_grad for t in tensors)
    )
    if is_exporting():  # for inference; its backward runs forward again
        save = False
    signature = Signature(
        cell=layer.cell.name,
        backend=backend,
        steps=batch.steps,
        size=batch.size,
        present=[tensor is not None for tensor in optional],
        batch_first=batch.batch_first,
        reverse=layer.reverse,
        return_states=layer.return_states,
        tf32=layer.tf32,
        recompute=recompute,
        save=save,
        build=BUILD,
        autocast=layer.parameters[0][1].dtype != layer.x.dtype,  # type: ignore[union-attr]
    )
    return signature, tensors
