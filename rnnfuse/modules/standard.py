"""LSTM, GRU and RNN, as subclasses of torch's: models that go by `isinstance` see no change."""

from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.types import Device

from rnnfuse.cells import CELLS, Cell, gru_variant, lstm_variant
from rnnfuse.layer.options import STEP, as_results
from rnnfuse.modules.base import (
    Input,
    LayerOptions,
    Scriptable,
    as_fx_leaf,
    changed,
    check_resettable,
    options_of,
)
from rnnfuse.runtime import dispatch
from rnnfuse.runtime.inputs import Lengths, Sequences
from rnnfuse.torch_private import (
    FlatWeightsWithoutGraph,
    extend_flat_weights,
    read_weights,
)

_NORM_GATES = {"gain_ih": 4, "gain_hh": 4, "gain_c": 1, "bias_c": 1}

Pair = tuple[Tensor, Tensor]


def _add_norms(module: "LSTM | LSTMCell", suffixes: list[str], like: Tensor) -> None:
    for suffix in suffixes:
        for field, gates in _NORM_GATES.items():
            values = like.new_empty(gates * module.hidden_size)
            module.register_parameter(field + suffix, nn.Parameter(values))


def _reset_norms(module: "LSTM | LSTMCell", suffixes: list[str]) -> None:
    for suffix in suffixes if module.layer_norm else ():
        for field in _NORM_GATES:
            nn.init.constant_(getattr(module, field + suffix), field.startswith("gain"))


class _Fused(Scriptable):
    def reset_parameters(self: Any) -> None:
        check_resettable(self)
        super().reset_parameters()  # type: ignore[misc]

    def __repr__(self) -> str:
        return f"rnnfuse.{super().__repr__()}"


class _Layer(_Fused, LayerOptions, FlatWeightsWithoutGraph):
    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each parameter where it is."""

    def _run_cell(
        self: Any,
        cell: Cell,
        input: Sequences,
        hx: Any,
        lengths: Lengths | None,
        resets: Tensor | None,
        return_states: bool,
    ) -> Any:
        if isinstance(input, Proxy):
            keywords = {"lengths": lengths, "resets": resets, "return_states": return_states}
            return as_fx_leaf(self, input, hx, **keywords)
        state = hx if hx is None or cell.states > 1 else (hx,)
        weights, options = (
            cell.arrange(read_weights(self), self.bias),
            options_of(self, return_states),
        )
        results = dispatch.run(cell, options, input, state, weights, lengths, resets)
        return as_results(results, cell.states, return_states)


class LSTM(_Layer, nn.LSTM):
    """`torch.nn.LSTM` on fused kernels, with the options that cuDNN lacks.

    Args:
        layer_norm: normalise both products and the cell state (Ba, Kiros and Hinton, 2016).
        recurrent_dropout: in training, drop the same units of `h` at every step of a sequence.
        recompute: keep only a few states for backward, and recompute the steps between them.
    """

    __constants__ = [*nn.LSTM.__constants__, "layer_norm", "recurrent_dropout"]  # noqa: RUF012
    layer_norm: bool = False

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        recompute: bool = False,
    ) -> None:
        shared = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(*shared, proj_size, device, dtype)
        self._set_options(recurrent_dropout, recompute)
        self.layer_norm = bool(layer_norm)
        if layer_norm:
            _add_norms(self, self._suffixes(), self.get_parameter("weight_hh_l0"))
            extend_flat_weights(self, ([f + end for f in _NORM_GATES] for end in self._suffixes()))
            _reset_norms(self, self._suffixes())

    def _suffixes(self) -> list[str]:
        directions = ("", "_reverse") if self.bidirectional else ("",)
        return [f"_l{number}{way}" for number in range(self.num_layers) for way in directions]

    def reset_parameters(self) -> None:
        super().reset_parameters()
        _reset_norms(self, self._suffixes())

    @overload  # type: ignore[override]
    def forward(
        self,
        input: Input,
        hx: Pair | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
        return_states: Literal[False] = False,
    ) -> tuple[Input, Pair]: ...

    @overload
    def forward(
        self,
        input: Input,
        hx: Pair | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
        return_states: Literal[True],
    ) -> tuple[Input, Pair, tuple[Input, Input]]: ...

    def forward(
        self,
        input: Input,
        hx: Pair | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
        return_states: bool = False,
    ) -> tuple[Input, Pair] | tuple[Input, Pair, tuple[Input, Input]]:
        """Returns `(output, (h, c))`.

        Args:
            lengths: each row's number of steps. Output past its end is zero.
            resets: booleans shaped like the input without its width. True starts a new sequence.
            return_states: append the last layer's `(h, c)` at every step.
        """
        cell = lstm_variant(self.layer_norm, self.proj_size > 0)
        return self._run_cell(cell, input, hx, lengths, resets, return_states)

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *changed(self, layer_norm=False)])


class _OneState(_Layer):
    def _fused_cell(self) -> Cell:
        raise NotImplementedError

    @overload
    def forward(
        self,
        input: Input,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
        return_states: Literal[False] = False,
    ) -> tuple[Input, Tensor]: ...

    @overload
    def forward(
        self,
        input: Input,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
        return_states: Literal[True],
    ) -> tuple[Input, Tensor, Input]: ...

    def forward(
        self,
        input: Input,
        hx: Tensor | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
        return_states: bool = False,
    ) -> tuple[Input, Tensor] | tuple[Input, Tensor, Input]:
        """Returns `(output, h)`.

        Args:
            lengths: each row's number of steps. Output past its end is zero.
            resets: booleans shaped like the input without its width. True starts a new sequence.
            return_states: append the last layer's `h` at every step.
        """
        return self._run_cell(self._fused_cell(), input, hx, lengths, resets, return_states)


class GRU(_OneState, nn.GRU):  # type: ignore[misc]
    """`torch.nn.GRU` on fused kernels.

    Args:
        reset_after: `False` gives the original GRU, which resets `h` before the product.
        recurrent_dropout, recompute: as for `LSTM`.
    """

    __constants__ = [*nn.GRU.__constants__, "reset_after", "recurrent_dropout"]  # noqa: RUF012
    reset_after: bool = True

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        reset_after: bool = True,
        recurrent_dropout: float = 0.0,
        recompute: bool = False,
        **refused: object,  # such as `proj_size`, which gets PyTorch's own error
    ) -> None:
        shared = input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(*shared, device=device, dtype=dtype, **refused)
        self._set_options(recurrent_dropout, recompute)
        self.reset_after = bool(reset_after)

    def _fused_cell(self) -> Cell:
        return gru_variant(self.reset_after)

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *changed(self, reset_after=True)])


class RNN(_OneState, nn.RNN):  # type: ignore[misc]
    """`torch.nn.RNN` on fused kernels.

    Args:
        recurrent_dropout, recompute: as for `LSTM`.
    """

    __constants__ = [*nn.RNN.__constants__, "recurrent_dropout"]  # noqa: RUF012

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        recurrent_dropout: float = 0.0,
        recompute: bool = False,
    ) -> None:
        shared = num_layers, nonlinearity, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *shared, device=device, dtype=dtype)
        self._set_options(recurrent_dropout, recompute)

    def _fused_cell(self) -> Cell:
        return CELLS[self.mode.lower()]


class LSTMCell(_Fused, nn.LSTMCell):
    """`torch.nn.LSTMCell` on fused kernels.

    Args:
        layer_norm: as for `LSTM`, whose parameters it has without their `_l0`.
    """

    __constants__ = [*nn.LSTMCell.__constants__, "layer_norm"]  # noqa: RUF012
    layer_norm: bool = False

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.layer_norm = bool(layer_norm)
        if layer_norm:
            _add_norms(self, [""], self.weight_hh)
            _reset_norms(self, [""])

    def reset_parameters(self) -> None:
        super().reset_parameters()
        _reset_norms(self, [""])

    def forward(self, input: Tensor, hx: Pair | None = None) -> Pair:
        """Returns the next `(h, c)`."""
        if isinstance(input, Proxy):
            return as_fx_leaf(self, input, hx)
        cell = lstm_variant(self.layer_norm, False)
        return dispatch.run(cell, STEP, input, hx, read_weights(self, cell.names))

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *changed(self, layer_norm=False)])


class _OneStateCell(_Fused):
    def _fused_cell(self) -> Cell:
        raise NotImplementedError

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Returns the next `h`."""
        if isinstance(input, Proxy):
            return as_fx_leaf(self, input, hx)
        cell, state = self._fused_cell(), None if hx is None else (hx,)
        return dispatch.run(cell, STEP, input, state, read_weights(self, cell.names))[0]


class GRUCell(_OneStateCell, nn.GRUCell):
    """`torch.nn.GRUCell` on fused kernels.

    Args:
        reset_after: as for `GRU`.
    """

    __constants__ = [*nn.GRUCell.__constants__, "reset_after"]  # noqa: RUF012
    reset_after: bool = True

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        reset_after: bool = True,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.reset_after = bool(reset_after)

    def _fused_cell(self) -> Cell:
        return gru_variant(self.reset_after)

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *changed(self, reset_after=True)])


class RNNCell(_OneStateCell, nn.RNNCell):
    """`torch.nn.RNNCell` on fused kernels."""

    def _fused_cell(self) -> Cell:
        if self.nonlinearity not in ("tanh", "relu"):
            raise RuntimeError(f"Unknown nonlinearity: {self.nonlinearity}")
        return CELLS[f"rnn_{self.nonlinearity}"]
