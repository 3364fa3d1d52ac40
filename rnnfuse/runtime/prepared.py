"""A kind of call, prepared once for its whole stack. Running it allocates and launches."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from rnnfuse.backends import selection, windows
from rnnfuse.cells import Cell
from rnnfuse.layer import Backend, Batch, Kernels, Layer, LayerSpec, Results, state_dtype
from rnnfuse.layer.options import NORM_EPSILON
from rnnfuse.layer.quantised import Packing, is_quantised
from rnnfuse.layer.tensors import readable
from rnnfuse.runtime import composed
from rnnfuse.runtime.spec import BatchLayout, CallSpec, converted, draw_dropout_mask
from rnnfuse.torch_private import allocator, without_autocast

# What backward needs of the way into a layer: its input, the dropout mask, and the norm's input,
# mean and scale.
_FIRST_LAYER: tuple[Any, ...] = (None,) * 5


_Layers = list[tuple[Kernels, slice, bool]]  # with its tensors of the call, and whether it is last


def _for_norm(x: Tensor) -> Tensor:
    """A CPU would keep the moments in 16 bits, where the scale of a quiet row overflows."""
    return x.to(state_dtype(x.dtype)) if x.is_cpu else x


def _dropout_with_mask(p: float) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Gives the result and the mask of `F.dropout`, with its draws: none if `p` is 1."""
    if p == 1:
        return lambda x: (x * 0, torch.zeros_like(x, dtype=torch.bool))
    return partial(torch.native_dropout, p=p, train=True)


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


class PreparedCall:
    def __init__(
        self, form: CallSpec, batch: Batch, tensors: Sequence[Any], backend: str, needs_copy: bool
    ) -> None:
        """`needs_copy` says that the tensors are not `readable` as they are given."""
        x, options, directions = tensors[0], form.options, form.options.directions
        self.form, self.backend, self.sequences = form, backend, form.sequences
        self.quantised = is_quantised(tensors[form.first_parameter :])
        if self.quantised and backend != "cpu":
            selection.refuse_forced("a quantised layer runs on the cpu backend alone")
        self._needs_copy, self._first, self._batch = needs_copy, form.first_parameter, batch[:3]
        self._dtype, self._carried, self._device = x.dtype, state_dtype(x.dtype), x.device
        self._given_dtypes = [part.dtype for part in tensors[1 : self._first]]
        dtypes = {form.final_dtype, *self._given_dtypes}
        if dtypes == {x.dtype} and selection.get(backend, options.recompute).narrow_state:
            self._carried = x.dtype  # only as far as the kernels, which widen it
        self._converts = dtypes != {self._carried}
        self._converts |= batch.batch_sizes is not None  # the state is sorted on the way
        self._adapts = (
            self._converts or needs_copy or form.transposed or options.recurrent_dropout > 0
        )
        self._new_states = [
            allocator((*form.leading, width), self._carried, x.device) for width in form.widths
        ]
        self._widths = [directions * width for width in form.widths]
        self._latest: tuple[Any, BatchLayout, list[Callable[[], Tensor]]] = (
            None,
            BatchLayout(Batch(0, 0)),
            [],
        )
        self._layers: _Layers = []
        self.drop_out = _dropout_with_mask(options.dropout)
        self._count = form.layers * directions

        each, self.specs = directions * len(form.cell.names), {}
        for number in range(form.layers):
            start = self._first + number * each
            self.specs[start, start + each] = LayerSpec(
                form.cell,
                x.device,
                x.dtype,
                tensors[start + 1].dtype,
                self._widths[0] if number else x.shape[-1],
                form.widths[-1],
                form.widths[0],
                batch.size,
                directions,
                number * directions,
                tuple(tensor is not None for tensor in tensors[start : start + each]),
                batch.batch_first,
                batch.ragged,
                batch.restarts is not None,
                options.recurrent_dropout > 0,
                False,
                self.sequences if number == form.layers - 1 else 1,
                form.tf32,
                Packing.of(tensors[start:]),
            )
        # Masks drawn window by window would differ from those that checkpointing draws again.
        whole = options.dropout or (selection.get(backend).bounded and form.layers == 1)
        widest = max(directions * form.widths[-1], x.shape[-1])
        self.window = 2**63 if whole else windows.inference_steps(batch.size, widest, x.is_cpu)

    def __str__(self) -> str:
        spec, options = next(iter(self.specs.values())), self.form.options
        return "fused: " + describe_call(
            spec.cell,
            input_size=spec.input_size,
            hidden=spec.hidden,
            layers=self.form.layers,
            bidirectional=options.bidirectional,
            is_cell=options.returns == "step",
            dtype=spec.dtype,
            device=spec.device,
        )

    def _prepare(self, backend: Backend) -> _Layers:
        return [
            (backend.prepare(spec), slice(*ours), spec.first + spec.directions == self._count)
            for ours, spec in self.specs.items()
        ]

    def _plain_layers(self) -> _Layers:
        self._layers = self._layers or self._prepare(selection.get(self.backend))
        return self._layers

    @cached_property
    def _training_layers(self) -> _Layers:
        recomputes = self.form.options.recompute
        return (
            self._prepare(selection.get(self.backend, True)) if recomputes else self._plain_layers()
        )

    @cached_property
    def _long_layers(self) -> _Layers:
        """For two directions, which cannot take the windows through the stack together."""
        backend = selection.get(self.backend)
        windowed = windows.Windowed(backend, self.window)
        return self._plain_layers() if backend.bounded else self._prepare(windowed)

    def _at_length(self, shape: torch.Size) -> tuple[Any, BatchLayout, list[Callable[[], Tensor]]]:
        """What follows from x's shape: a dense batch, and how to make each result."""
        form, (_, size, batch_first) = self.form, self._batch
        rows = (shape[1], shape[0]) if form.transposed else shape[:-1]
        steps = rows[int(batch_first)] if form.options.returns != "step" else 1
        makers = []
        for width in self._widths[: self.sequences]:
            makers.append(allocator((*rows, width), self._dtype, self._device))
        self._latest = latest = (
            shape,
            BatchLayout(Batch(steps, size, batch_first)),
            makers + self._new_states,
        )
        return latest

    def forward(
        self, layout: BatchLayout | None, tensors: Sequence[Any], saved: list[Any] | None = None
    ) -> tuple[Tensor, ...]:
        """The sequences, then the final state. `saved` receives what backward needs.

        A call with no packing, lengths or resets need not say `layout`.
        """
        x, latest, dropout_mask = tensors[0], self._latest, None
        _, dense, makers = latest if x.shape == latest[0] else self._at_length(x.shape)
        batch, order, inverse = layout or dense
        results = []
        for make in makers:
            results.append(make())
        sequences, final = results[: self.sequences], results[self.sequences :]
        initial = tensors[1 : self._first]
        if self._adapts:
            tensors = readable(tensors, 1) if self._needs_copy else tensors
            x = tensors[0].transpose(0, 1) if self.form.transposed else tensors[0]
            initial = converted(tensors[1 : self._first], self._carried, order)
            dropout_mask = (
                draw_dropout_mask(self.form, x, batch.size)
                if self.form.options.recurrent_dropout
                else None
            )

        if saved is not None:
            saved.append(dropout_mask)
            layers = self._training_layers
        elif batch[0] <= self.window:
            layers = self._layers or self._plain_layers()
        elif self.form.options.bidirectional:
            layers, wide = self._long_layers, state_dtype(self._dtype)
            initial, final = converted(initial, wide, None), converted(final, wide, None)
        else:  # only the output is ever whole
            layers = self._plain_layers()
            *earlier, (batch, x, *sequences) = windows.split(batch, self.window, [x, *sequences])
            for window, rows, *written in earlier:
                entering, wide = initial, state_dtype(self._dtype)
                initial = [torch.empty_like(part, dtype=wide) for part in final]
                self._run(
                    layers, window, rows, tensors, dropout_mask, entering, initial, written, None
                )
        self._run(layers, batch, x, tensors, dropout_mask, initial, final, sequences, saved)

        if self._adapts or batch[0] > self.window:
            results[self.sequences :] = converted(final, self.form.final_dtype, inverse)
            for sequence in results[: self.sequences] if self.form.transposed else ():
                sequence.transpose_(0, 1)  # autograd would forbid writing to a view
        return tuple(results)

    def locate(self, x: Tensor) -> BatchLayout:
        """For a call with no packing, lengths or resets."""
        latest = self._latest
        return (latest if x.shape == latest[0] else self._at_length(x.shape))[1]

    def _run(
        self,
        layers: _Layers,
        batch: Batch,
        x: Tensor,
        tensors: Sequence[Any],
        dropout_mask: Tensor | None,
        initial: Sequence[Tensor],
        final: Sequence[Tensor],
        sequences: Sequence[Tensor],
        saved: list[Any] | None,
    ) -> None:
        way_in, save = _FIRST_LAYER, saved is not None
        for kernels, ours, last in layers:
            written = sequences if last else (x.new_empty(*x.shape[:-1], self._widths[0]),)
            tape = kernels.forward(
                batch, x, tensors[ours], dropout_mask, initial, final, written, save
            )
            if saved is not None:
                saved += *way_in, *tape
            if last:
                return
            x, options, mask, norm = written[0], self.form.options, None, _FIRST_LAYER[:3]
            if options.normalise:
                with without_autocast():
                    x, *moments = torch.native_layer_norm(
                        _for_norm(x), x.shape[-1:], None, None, NORM_EPSILON
                    )
                x, norm = x.to(self._dtype), (written[0], *moments)
            if options.dropout:
                x, mask = self.drop_out(x)
            way_in = x, mask, *norm

    def backward(
        self,
        layout: BatchLayout,
        tensors: Sequence[Any],
        saved: Any,
        grads: Any,
        wanted: Sequence[bool],
    ) -> list[Any]:
        """A gradient for each tensor, from those of the results."""
        form, (batch, order, inverse) = self.form, layout
        x, upstream, grad_final = tensors[0], grads[: self.sequences], grads[self.sequences :]
        grad_x = x.new_empty(x.shape) if wanted[0] else None
        per_step: list[Any] = [x, grad_x, *upstream]
        for k, tensor in enumerate(per_step if form.transposed else ()):
            per_step[k] = None if tensor is None else tensor.transpose(0, 1)
        x, of_input, *upstream = per_step
        if self._converts:
            grad_final = converted(grad_final, self._carried, order)
        grad_initial = [new() for new in self._new_states]

        each, learned = (len(saved) - 1) // form.layers, []  # type: ignore[var-annotated]
        for number in reversed(range(form.layers)):
            kernels, ours, _ = self._training_layers[number]
            rows, mask, raw, mean, scale, *tape = saved[1 + number * each :][:each]
            passed = torch.empty_like(rows) if number else of_input
            read = batch, rows if number else x, tensors[ours], saved[0], tape, upstream, grad_final
            learned[:0] = kernels.backward(*read, grad_initial, passed, any(wanted[ours]))
            if mask is not None:
                passed.mul_(mask).div_(1 - form.options.dropout or 1)
            if raw is not None:
                norm = _for_norm(raw), raw.shape[-1:], mean, scale, None, None, (True, False, False)
                of_norm = torch.ops.aten.native_layer_norm_backward.default
                passed = of_norm(_for_norm(passed), *norm)[0].to(raw.dtype)
            upstream = [passed]

        of_state = grad_initial[: self._first - 1]
        if self._converts:
            of_state = converted(of_state, self._carried, inverse)
            of_state = list(map(Tensor.to, of_state, self._given_dtypes))
        return [grad_x, *of_state, *learned]

    def recompute(
        self, layout: BatchLayout, saved: Any, run_layer: Callable[[Layer], Results], *tensors: Any
    ) -> tuple[Tensor, ...]:
        each = (len(saved) - 1) // self.form.layers
        return composed.run(
            self.form, layout, tensors, run_layer, saved[0], saved[2 + each :: each]
        )
