"""A call's whole stack of layers, prepared once for its signature. Running it only allocates and
launches.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnfuse.backends import selection, windows
from rnnfuse.cells import Cell
from rnnfuse.layer import Backend, Batch, Kernels, Layer, LayerSpec, Results, state_dtype
from rnnfuse.layer.contract import Optionals
from rnnfuse.layer.options import NORM_EPSILON
from rnnfuse.layer.quantised import Packing, is_quantised
from rnnfuse.layer.tensors import readable
from rnnfuse.runtime import composed
from rnnfuse.runtime.spec import BatchLayout, CheckedCall, converted, draw_dropout_mask
from rnnfuse.torch_private import allocator, without_autocast

_UNLIMITED = 2**63  # steps


class _PreparedLayer(NamedTuple):
    kernels: Kernels
    parameters: slice  # of the call's tensors
    is_last: bool


class _LayerInput(NamedTuple):
    """What backward needs of the way from one layer into the next. The first layer has none."""

    x: Any = None
    dropout_mask: Tensor | None = None
    before_norm: Tensor | None = None
    mean: Tensor | None = None
    inverse_std: Tensor | None = None


_FIRST_INPUT = _LayerInput()


class _Saved(NamedTuple):
    """What forward saves. Autograd holds it as one list: the mask, then each input and tape."""

    recurrent_mask: Tensor | None
    inputs: list[_LayerInput]
    tapes: list[Sequence[Tensor]]

    @classmethod
    def unflatten(cls, flat: Sequence[Any], layers: int) -> "_Saved":
        per_layer = (len(flat) - 1) // layers
        inputs, tapes = [], []
        for start in range(1, len(flat), per_layer):
            tape_start = start + len(_FIRST_INPUT)
            inputs.append(_LayerInput(*flat[start:tape_start]))
            tapes.append(flat[tape_start : start + per_layer])
        return cls(flat[0], inputs, tapes)


class _ForShape(NamedTuple):
    """What follows from the shape of x, and so changes with the length."""

    shape: torch.Size | None
    dense_layout: BatchLayout
    allocators: list[Callable[[], Tensor]]  # one for each result


class PreparedCall:
    """Both passes of a stack of layers on one backend, for any length.

    Its `tensors` are x, the state if one was given, and then the parameters.
    """

    def __init__(self, checked: CheckedCall, backend: str, *, needs_copy: bool = False) -> None:
        """`needs_copy` says that the tensors are not `readable` as they are given."""
        spec, batch, tensors = checked.spec, checked.layout.batch, checked.tensors
        x, options = tensors[0], spec.options
        self.spec, self.backend, self.sequences = spec, backend, spec.sequences
        self.quantised = is_quantised(tensors[spec.first_parameter :])
        if self.quantised and backend != "cpu":
            selection.refuse_forced("a quantised layer runs on the cpu backend alone")
        self.drop_out = _dropout_with_mask(options.dropout)
        self._needs_copy, self._first_parameter = needs_copy, spec.first_parameter
        self._size, self._batch_first = batch.size, batch.batch_first
        self._dtype, self._device = x.dtype, x.device
        self._widths = [options.directions * width for width in spec.widths]

        # The state is converted on its way in and out if its dtype or its order differs.
        self._given_dtypes = [part.dtype for part in tensors[1 : spec.first_parameter]]
        dtypes = {spec.final_dtype, *self._given_dtypes}
        self._state_dtype = state_dtype(x.dtype)
        if dtypes == {x.dtype} and selection.get(backend, options.recompute).narrow_state:
            self._state_dtype = x.dtype  # only as far as the kernels, which widen it
        self._converts = dtypes != {self._state_dtype} or batch.batch_sizes is not None
        self._adapts = (
            self._converts or needs_copy or spec.transposed or options.recurrent_dropout > 0
        )
        self._state_allocators = [
            allocator((*spec.leading, width), self._state_dtype, x.device) for width in spec.widths
        ]

        per_layer = options.directions * len(spec.cell.names)
        starts = range(spec.first_parameter, len(tensors), per_layer)
        self._slices = [slice(start, start + per_layer) for start in starts]
        self.layer_specs = [
            _layer_spec(checked, number, tensors[parameters])
            for number, parameters in enumerate(self._slices)
        ]
        self.window = _inference_window(checked, backend)
        self._layers: list[_PreparedLayer] = []  # filled on first use: cuDNN may take every call
        self._latest = _ForShape(None, BatchLayout(Batch(steps=0, size=0)), [])

    def __str__(self) -> str:
        first, options = self.layer_specs[0], self.spec.options
        return "fused: " + describe_call(
            first.cell,
            input_size=first.input_size,
            hidden=first.hidden,
            layers=self.spec.layers,
            bidirectional=options.bidirectional,
            is_cell=options.is_step,
            dtype=first.dtype,
            device=first.device,
        )

    def dense_layout(self, x: Tensor) -> BatchLayout:
        """That of a call with no packing, lengths or resets."""
        latest = self._latest
        return (latest if x.shape == latest.shape else self._for_shape(x.shape)).dense_layout

    def forward(
        self,
        layout: BatchLayout | None,
        tensors: Sequence[Any],
        saved: list[Tensor | None] | None = None,
    ) -> tuple[Tensor, ...]:
        """The sequences, then the final state. `saved` receives what backward needs.

        A call with no packing, lengths or resets needs no `layout`.
        """
        x, latest = tensors[0], self._latest
        _, dense_layout, allocators = (
            latest if x.shape == latest.shape else self._for_shape(x.shape)
        )
        batch, order, inverse = layout or dense_layout
        results = []
        for allocate in allocators:
            results.append(allocate())
        sequences, final = results[: self.sequences], results[self.sequences :]
        initial, mask = tensors[1 : self._first_parameter], None
        if self._adapts:
            tensors = readable(tensors, 1) if self._needs_copy else tensors
            x = tensors[0].transpose(0, 1) if self.spec.transposed else tensors[0]
            initial = converted(tensors[1 : self._first_parameter], self._state_dtype, order)
            if self.spec.options.recurrent_dropout:
                mask = draw_dropout_mask(self.spec, x, batch.size)

        is_long = batch.steps > self.window
        if saved is not None:
            saved.append(mask)
            layers = self._training_layers
            self._run(layers, batch, x, tensors, mask, initial, final, sequences, saved)
        elif is_long:
            final = self._run_in_windows(batch, x, tensors, mask, initial, final, sequences)
        else:
            layers = self._layers or self._plain_layers()
            self._run(layers, batch, x, tensors, mask, initial, final, sequences, None)

        if not (self._adapts or is_long):
            return tuple(results)
        if self.spec.transposed:
            for sequence in sequences:
                sequence.transpose_(0, 1)  # autograd would forbid writing to a view
        return *sequences, *converted(final, self.spec.final_dtype, inverse)

    def backward(
        self,
        layout: BatchLayout,
        tensors: Sequence[Any],
        saved: Optionals,
        grads: Sequence[Tensor | None],
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        """A gradient for each tensor, from those of the results."""
        batch, order, inverse = layout
        x, upstream, grad_final = tensors[0], grads[: self.sequences], grads[self.sequences :]
        grad_x = grad_rows = x.new_empty(x.shape) if wanted[0] else None
        if self.spec.transposed:
            x, grad_rows = x.transpose(0, 1), _transposed(grad_x)
            upstream = list(map(_transposed, upstream))
        if self._converts:
            grad_final = converted(grad_final, self._state_dtype, order)
        grad_initial = [allocate() for allocate in self._state_allocators]

        mask, inputs, tapes = _Saved.unflatten(saved, self.spec.layers)
        grad_parameters: list[Tensor | None] = []
        for number in reversed(range(self.spec.layers)):
            layer, entering = self._training_layers[number], inputs[number]
            grad_input: Any = torch.empty_like(entering.x) if number else grad_rows
            grad_parameters[:0] = layer.kernels.backward(
                batch,
                entering.x if number else x,
                tensors[layer.parameters],
                mask,
                tapes[number],
                upstream,
                grad_final,
                grad_initial,
                grad_input,
                any(wanted[layer.parameters]),
            )
            if number:
                upstream = [self._between_layers_backward(entering, grad_input)]

        grad_state = grad_initial[: len(self._given_dtypes)]
        if self._converts:
            grad_state = converted(grad_state, self._state_dtype, inverse)
            grad_state = list(map(Tensor.to, grad_state, self._given_dtypes))
        return [grad_x, *grad_state, *grad_parameters]

    def recompute(
        self,
        layout: BatchLayout,
        saved: Optionals,
        run_layer: Callable[[Layer], Results],
        *tensors: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """Forward once more, with the same dropout, in steps that autograd sees."""
        recurrent_mask, inputs, _ = _Saved.unflatten(saved, self.spec.layers)
        masks = [entering.dropout_mask for entering in inputs if entering.dropout_mask is not None]
        checked = CheckedCall(self.spec, layout, list(tensors))
        return composed.run(checked, run_layer, recurrent_mask=recurrent_mask, masks=masks)

    def _run(
        self,
        layers: list[_PreparedLayer],
        batch: Batch,
        x: Tensor,
        tensors: Optionals,
        mask: Tensor | None,
        initial: Sequence[Tensor],
        final: Sequence[Tensor],
        sequences: Sequence[Tensor],
        saved: list[Tensor | None] | None,
    ) -> None:
        """Fills `final` and `sequences`. `mask` is that of recurrent dropout."""
        entering, save = _FIRST_INPUT, saved is not None
        for kernels, parameters, is_last in layers:
            written = sequences if is_last else (x.new_empty(*x.shape[:-1], self._widths[0]),)
            tape = kernels.forward(
                batch, x, tensors[parameters], mask, initial, final, written, save
            )
            if saved is not None:
                saved += *entering, *tape
            if not is_last:
                entering = self._between_layers(written[0])
                x = entering.x

    def _run_in_windows(
        self,
        batch: Batch,
        x: Tensor,
        tensors: Optionals,
        mask: Tensor | None,
        initial: Sequence[Tensor],
        final: list[Tensor],
        sequences: Sequence[Tensor],
    ) -> list[Tensor]:
        """Inference in bounded memory: only the output is ever whole. Returns the final state."""
        wide = state_dtype(self._dtype)
        if self.spec.options.bidirectional:
            initial, final = converted(initial, wide, None), converted(final, wide, None)
            layers = self._windowed_layers
            self._run(layers, batch, x, tensors, mask, initial, final, sequences, None)
            return final
        layers, pieces = self._plain_layers(), windows.split(batch, self.window, [x, *sequences])
        *earlier, last = pieces
        for window, rows, *written in earlier:
            leaving = [torch.empty_like(part, dtype=wide) for part in final]
            self._run(layers, window, rows, tensors, mask, initial, leaving, written, None)
            initial = leaving
        window, rows, *written = last
        self._run(layers, window, rows, tensors, mask, initial, final, written, None)
        return final

    def _between_layers(self, output: Tensor) -> _LayerInput:
        """The norm, and then dropout."""
        x, options = output, self.spec.options
        before_norm = mean = inverse_std = mask = None
        if options.normalise:
            with without_autocast():
                x, mean, inverse_std = torch.native_layer_norm(
                    _for_norm(x), x.shape[-1:], None, None, NORM_EPSILON
                )
            x, before_norm = x.to(self._dtype), output
        if options.dropout:
            x, mask = self.drop_out(x)
        return _LayerInput(x, mask, before_norm, mean, inverse_std)

    def _between_layers_backward(self, entering: _LayerInput, grad: Tensor) -> Tensor:
        if entering.dropout_mask is not None:
            grad.mul_(entering.dropout_mask).div_(1 - self.spec.options.dropout or 1)
        if (before := entering.before_norm) is None:
            return grad
        grad, _, _ = torch.ops.aten.native_layer_norm_backward.default(
            _for_norm(grad),
            _for_norm(before),
            before.shape[-1:],
            entering.mean,
            entering.inverse_std,
            None,
            None,
            (True, False, False),  # the norm has no weight and no bias
        )
        return grad.to(before.dtype)

    def _for_shape(self, shape: torch.Size) -> _ForShape:
        rows = (shape[1], shape[0]) if self.spec.transposed else shape[:-1]
        steps = 1 if self.spec.options.is_step else rows[int(self._batch_first)]
        allocators = [
            allocator((*rows, width), self._dtype, self._device)
            for width in self._widths[: self.sequences]
        ]
        layout = BatchLayout(Batch(steps, self._size, self._batch_first))
        self._latest = latest = _ForShape(shape, layout, allocators + self._state_allocators)
        return latest

    def _prepare(self, backend: Backend) -> list[_PreparedLayer]:
        last = len(self.layer_specs) - 1
        return [
            _PreparedLayer(backend.prepare(spec), self._slices[number], number == last)
            for number, spec in enumerate(self.layer_specs)
        ]

    def _plain_layers(self) -> list[_PreparedLayer]:
        self._layers = self._layers or self._prepare(selection.get(self.backend))
        return self._layers

    @cached_property
    def _training_layers(self) -> list[_PreparedLayer]:
        if self.spec.options.recompute:
            return self._prepare(selection.get(self.backend, True))
        return self._plain_layers()

    @cached_property
    def _windowed_layers(self) -> list[_PreparedLayer]:
        """For two directions, which cannot take the windows through the stack together."""
        backend = selection.get(self.backend)
        if backend.bounded:
            return self._plain_layers()
        return self._prepare(windows.Windowed(backend, self.window))


def describe_call(
    cell: Cell,
    *,
    input_size: int,
    hidden: int,
    layers: int,
    bidirectional: bool,
    is_cell: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> str:
    parts = [f"{cell.name} {input_size} -> {hidden}"]
    parts += [f"{layers} layers"] * (layers > 1) + ["both directions"] * bidirectional
    parts += ["as a cell"] * is_cell + [f"{str(dtype).removeprefix('torch.')} on {device}"]
    return ", ".join(parts)


def _layer_spec(checked: CheckedCall, number: int, parameters: Sequence[Any]) -> LayerSpec:
    spec, batch, x = checked.spec, checked.layout.batch, checked.tensors[0]
    directions = spec.options.directions
    return LayerSpec(
        cell=spec.cell,
        device=x.device,
        dtype=x.dtype,
        parameter_dtype=parameters[1].dtype,  # LSWM may lack the first, its input matrix
        input_size=directions * spec.widths[0] if number else x.shape[-1],
        hidden=spec.widths[-1],
        output_width=spec.widths[0],
        size=batch.size,
        directions=directions,
        first=number * directions,
        present=tuple(parameter is not None for parameter in parameters),
        batch_first=batch.batch_first,
        ragged=batch.ragged,
        resets=batch.restarts is not None,
        dropout=spec.options.recurrent_dropout > 0,
        reverse=False,
        sequences=spec.sequences if number == spec.layers - 1 else 1,
        tf32=spec.tf32,
        packing=Packing.of(parameters),
    )


def _inference_window(checked: CheckedCall, backend: str) -> int:
    """How many steps inference takes through the stack at a time."""
    spec, x = checked.spec, checked.tensors[0]
    # Masks drawn window by window would differ from those that checkpointing draws again.
    if spec.options.dropout or (selection.get(backend).bounded and spec.layers == 1):
        return _UNLIMITED
    widest = max(spec.options.directions * spec.widths[-1], x.shape[-1])
    return windows.inference_steps(checked.layout.batch.size, widest, x.is_cpu)


def _transposed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.transpose(0, 1)


def _for_norm(x: Tensor) -> Tensor:
    """A CPU would keep the moments in 16 bits, where the scale of a quiet row overflows."""
    return x.to(state_dtype(x.dtype)) if x.is_cpu else x


def _dropout_with_mask(p: float) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Gives the result and the mask of `F.dropout`, with its draws: none if `p` is 1."""
    if p == 1:
        return lambda x: (x * 0, torch.zeros_like(x, dtype=torch.bool))
    return partial(torch.native_dropout, p=p, train=True)
