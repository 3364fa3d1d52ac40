"""What a backend does: it prepares a `LayerSpec` once, and runs that for every call."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from rnnfuse.cells import Cell, Parameters
from rnnfuse.layer.batch import Batch
from rnnfuse.layer.quantised import Packing
from rnnfuse.layer.tensors import admitted
from rnnfuse.layer.values import Gradients, Layer, Needs, Results

Optionals = Sequence[Tensor | None]


class BackendUnavailable(RuntimeError):
    """The backend that was asked for cannot run this call."""


class NoKernelYet(BackendUnavailable):
    """A later call may find one."""


class LayerSpec(NamedTuple):
    """All that the preparation of a layer may depend on. Never the length."""

    cell: Cell
    device: torch.device
    dtype: torch.dtype
    parameter_dtype: torch.dtype  # `dtype`, or float32 under autocast; their gradients' too
    input_size: int
    hidden: int
    output_width: int
    size: int  # of the batch
    directions: int
    first: int  # where its first direction is in the stack's state
    present: tuple[bool, ...]  # which parameters are not `None`, for each direction in turn
    batch_first: bool
    ragged: Literal["packed", "lengths"] | None
    resets: bool
    dropout: bool  # whether there is recurrent dropout
    reverse: bool  # whether the first direction runs backwards; the second is its opposite
    sequences: int  # how many states are returned for every step: none, one or all
    tf32: bool
    packing: Packing | None = None  # of quantised matrices, which only inference on a CPU takes
    recomputed: bool = False  # whether a pass that saves nothing is still part of training

    @classmethod
    def of(cls, layer: Layer) -> "LayerSpec":
        x, batch = layer.x, layer.batch
        return cls(
            cell=layer.cell,
            device=x.device,
            dtype=x.dtype,
            parameter_dtype=layer.parameters[0][1].dtype,  # type: ignore[union-attr]
            input_size=x.shape[1],
            hidden=layer.hidden,
            output_width=layer.output_width,
            size=batch.size,
            directions=layer.directions,
            first=0,
            present=tuple(p is not None for given in layer.parameters for p in given),
            batch_first=batch.batch_first,
            ragged=batch.ragged,
            resets=batch.restarts is not None,
            dropout=layer.dropout_mask is not None,
            reverse=layer.reverse,
            sequences=len(layer.sequence_widths),
            tf32=layer.tf32,
            packing=Packing.of(layer.parameters[0]),
        )


class Kernels(Protocol):
    """A prepared layer. Calls may overlap in several threads. Neither pass writes to what it reads.

    Every tensor has passed the checks in `tensors.py`. Those with a row for each step (`x`,
    `sequences` and their gradients) are `[outer, inner, width]` or `[rows, width]`, in the order of
    the batch; a lone row may be `[width]`. Their rows are dense, and their other strides are free.
    All others are contiguous. The mask and the states belong to the whole stack: whatever their
    shape, they hold `[layers * directions, size, width]` values in `state_dtype`.
    """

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
        """Fills `sequences`, with zeros in padding, and its part of `final`. Returns the tape if
        `save`. An empty `initial` is the default state.
        """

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
        """Fills its part of `grad_initial`, and `grad_x` if given. Returns the parameters'
        gradients, all `None` unless `requires_grad`. A given gradient of `None` is zero.
        """


class Backend(ABC):
    """What runs one layer, in all of its directions, on one type of device."""

    bounded = False  # whether inference needs no temporaries that grow with the length
    # Whether its `Kernels` also take states, and their gradients, in the layer's dtype.
    narrow_state = False

    @abstractmethod
    def prepare(self, spec: LayerSpec) -> Kernels:
        """Raises `BackendUnavailable` if it has no kernel for such a layer."""

    @abstractmethod
    def explain(self, layer: Layer) -> str:
        """Which kernel would run, and why. Reads shapes and types only."""

    @abstractmethod
    def empty_tape(self, layer: Layer) -> list[Tensor]:
        """Uninitialised tensors like those that forward saves. Must work on fake tensors."""

    def forward(self, layer: Layer, save: bool) -> tuple[Results, Sequence[Tensor]]:
        """A layer on its own: its results, and if `save` its tape."""
        batch, x, parameters, dropout_mask, initial = _admitted(layer, layer.initial)
        sequences = [x.new_empty(len(x), layer.directions * w) for w in layer.sequence_widths]
        final = [part.new_empty(part.shape) for part in initial]
        kernels = _prepared(self, LayerSpec.of(layer))
        tape = kernels.forward(batch, x, parameters, dropout_mask, initial, final, sequences, save)
        return Results(sequences, final), tape

    def backward(
        self, layer: Layer, tape: Sequence[Tensor], grads: Results, needs: Needs
    ) -> Gradients:
        batch, rows, parameters, dropout_mask, grad_final = _admitted(layer, grads.final)
        inputs = batch, rows, parameters, dropout_mask
        upstream = admitted(grads.sequences, len(grads.sequences))
        initial = [part.new_empty(part.shape) for part in grad_final]
        x = layer.x.new_empty(layer.x.shape) if needs.x else None
        learned = _prepared(self, LayerSpec.of(layer)).backward(
            *inputs, admitted(tape), upstream, grad_final, initial, x, needs.parameters
        )
        return Gradients(x, initial, layer.cell.by_direction(learned))


@lru_cache(maxsize=256)
def _prepared(backend: Backend, spec: LayerSpec) -> Kernels:
    return backend.prepare(spec)


def _admitted(
    layer: Layer, state: Sequence[Tensor]
) -> tuple[Batch, Tensor, Parameters, Tensor | None, Sequence[Tensor]]:
    parameters = [p for given in layer.parameters for p in given]
    x, dropout_mask, *rest = admitted([layer.x, layer.dropout_mask, *parameters, *state], 1)
    batch_sizes, lengths, restarts = admitted(layer.batch.tensors)
    batch = layer.batch._replace(batch_sizes=batch_sizes, lengths=lengths, restarts=restarts)
    return batch, x, rest[: len(parameters)], dropout_mask, rest[len(parameters) :]
