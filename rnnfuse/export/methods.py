# mypy: disable-error-code="attr-defined"
"""For each module, under its name, the methods that TorchScript compiles in place of `forward`.

`_script_plain` is a call that `torch.nn` has, in so few operators that the result converts to ONNX.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from rnnfuse import torch_private
from rnnfuse.export import scripts
from rnnfuse.export.stacking import Settings
from rnnfuse.layer.padding import without_padding

Pair = tuple[Tensor, Tensor]
Five = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def _copy(method: Callable[..., Any], name: str) -> Any:
    copy = FunctionType(method.__code__, method.__globals__, name, method.__defaults__)
    copy.__annotations__ = method.__annotations__
    return copy


def _repack(rows: Tensor, like: PackedSequence) -> PackedSequence:
    return PackedSequence(rows, like.batch_sizes, like.sorted_indices, like.unsorted_indices)


def _plain_settings(input_size: int, width: int, initial: list[int]) -> Settings:
    """For one `batch_first` layer with no options."""
    return Settings(
        input_size=input_size,
        widths=[width] * len(initial),
        initial=initial,
        directions=1,
        batch_first=True,
        training=False,
        dropout=0.0,
        recurrent_dropout=0.0,
        return_states=False,
        normalise=False,
        step_weights=scripts.MOST_STEP_WEIGHTS,
    )


class _Stack:
    def _script_settings(self, widths: list[int], initial: list[int], normalise: bool) -> Settings:
        return Settings(
            input_size=self.input_size,
            widths=widths,
            initial=initial,
            directions=2 if self.bidirectional else 1,
            batch_first=self.batch_first,
            training=self.training,
            dropout=self.dropout if self.training else 0.0,
            recurrent_dropout=self.recurrent_dropout if self.training else 0.0,
            return_states=False,
            normalise=normalise,
            step_weights=scripts.MOST_STEP_WEIGHTS,
        )


class _Standard(_Stack, torch_private.ScriptedFlatWeights):
    def _script_batched(self, input: Tensor) -> Tensor:
        return input if input.dim() == 3 else input.unsqueeze(0 if self.batch_first else 1)

    def _script_state(self, x: Tensor, given: Tensor | None, unbatched: bool, width: int) -> Tensor:
        if given is not None:
            return given.unsqueeze(1) if unbatched else given
        count, size = (
            self.num_layers * (2 if self.bidirectional else 1),
            x.size(0 if self.batch_first else 1),
        )
        return torch.zeros(count, size, width, dtype=x.dtype, device=x.device)

    def _script_weights(self) -> list[list[Tensor]]:
        """A list for each layer and direction, with zeros for missing biases."""
        flat = self._script_flat()
        each = len(flat) // (self.num_layers * (2 if self.bidirectional else 1))
        groups = [flat[first : first + each] for first in range(0, len(flat), each)]
        if self.bias:
            return groups
        zeros = flat[0].new_zeros(flat[0].size(0))
        return [group[:2] + [zeros, zeros] + group[2:] for group in groups]  # noqa: RUF005


class LSTM(_Standard):
    @torch.jit.export
    def _script_plain(self, input: Tensor, hx: Pair | None = None) -> tuple[Tensor, Pair]:
        x, unbatched = self._script_batched(input), input.dim() != 3
        width = self.proj_size if self.proj_size > 0 else self.hidden_size
        h = self._script_state(x, None if hx is None else hx[0], unbatched, width)
        c = self._script_state(x, None if hx is None else hx[1], unbatched, self.hidden_size)
        self.check_forward_args(x, (h, c), None)
        settings = (
            self.num_layers,
            self.dropout,
            self.training,
            self.bidirectional,
            self.batch_first,
        )
        output, h, c = torch.lstm(x, (h, c), self._script_flat(), self.bias, *settings)
        if unbatched:
            output, h, c = output.squeeze(0 if self.batch_first else 1), h.squeeze(1), c.squeeze(1)
        return output, (h, c)

    @torch.jit.export
    def _script_dense(
        self,
        input: Tensor,
        hx: Pair | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Pair]:
        return self._script(input, None, hx, lengths, resets)

    @torch.jit.export
    def _script_packed(
        self, input: PackedSequence, hx: Pair | None = None
    ) -> tuple[PackedSequence, Pair]:
        rows, final = self._script(input.data, input, hx, None, None)
        return _repack(rows, input), final

    def _script(
        self,
        x: Tensor,
        packed: PackedSequence | None,
        hx: Pair | None,
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> tuple[Tensor, Pair]:
        state, projected = None if hx is None else list(hx), self.proj_size > 0
        widths = [self.proj_size if projected else self.hidden_size, self.hidden_size]
        settings = self._script_settings(widths, list(scripts.LSTM_INITIAL), False)
        call = x, packed, state, self._script_weights(), settings, lengths, resets
        if self.layer_norm:
            rows, final = scripts.lstm_norm_proj(*call) if projected else scripts.lstm_norm(*call)
        else:
            rows, final = scripts.lstm_proj(*call) if projected else scripts.lstm(*call)
        return rows[0], (final[0], final[1])


class _OneState(_Standard):
    @torch.jit.export
    def _script_plain(self, input: Tensor, hx: Tensor | None = None) -> Pair:
        x, unbatched = self._script_batched(input), input.dim() != 3
        h = self._script_state(x, hx, unbatched, self.hidden_size)
        self.check_forward_args(x, h, None)
        settings = (
            self.num_layers,
            self.dropout,
            self.training,
            self.bidirectional,
            self.batch_first,
        )
        if self.mode == "GRU":
            output, h = torch.gru(x, h, self._script_flat(), self.bias, *settings)
        elif self.mode == "RNN_TANH":
            output, h = torch.rnn_tanh(x, h, self._script_flat(), self.bias, *settings)
        else:
            output, h = torch.rnn_relu(x, h, self._script_flat(), self.bias, *settings)
        if unbatched:
            output, h = output.squeeze(0 if self.batch_first else 1), h.squeeze(1)
        return output, h

    @torch.jit.export
    def _script_dense(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> Pair:
        return self._script(input, None, None if hx is None else [hx], lengths, resets)

    @torch.jit.export
    def _script_packed(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        rows, final = self._script(input.data, input, None if hx is None else [hx], None, None)
        return _repack(rows, input), final


class GRU(_OneState):
    def _script(
        self,
        x: Tensor,
        packed: PackedSequence | None,
        state: list[Tensor] | None,
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> Pair:
        settings = self._script_settings([self.hidden_size], list(scripts.GRU_INITIAL), False)
        call = x, packed, state, self._script_weights(), settings, lengths, resets
        if self.reset_after:
            rows, final = scripts.gru(*call)
        else:
            rows, final = scripts.gru_reset_before(*call)
        return rows[0], final[0]


class RNN(_OneState):
    def _script(
        self,
        x: Tensor,
        packed: PackedSequence | None,
        state: list[Tensor] | None,
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> Pair:
        settings = self._script_settings([self.hidden_size], list(scripts.RNN_INITIAL), False)
        call = x, packed, state, self._script_weights(), settings, lengths, resets
        if self.mode == "RNN_TANH":
            rows, final = scripts.rnn_tanh(*call)
        else:
            rows, final = scripts.rnn_relu(*call)
        return rows[0], final[0]


class RNNCell:
    _script_dense = torch.jit.export(_copy(nn.RNNCell.forward, "_script_dense"))


class _Cell:
    def _script_step(
        self, x: Tensor, state: list[Tensor] | None, initial: list[int], norms: list[Tensor]
    ) -> tuple[Tensor, None, list[Tensor] | None, list[list[Tensor]], Settings, None, None]:
        """The arguments that make a script take one step, for a cell that PyTorch lacks."""
        weights = [self.weight_ih, self.weight_hh]
        for bias in (self.bias_ih, self.bias_hh):
            weights.append(x.new_zeros(self.weight_ih.size(0)) if bias is None else bias)
        settings = _plain_settings(self.input_size, self.hidden_size, initial)
        hx = None if state is None else [part[None] for part in state]
        return x.unsqueeze(-2), None, hx, [weights + norms], settings, None, None


class LSTMCell(_Cell):
    _script_stock = _copy(nn.LSTMCell.forward, "_script_stock")

    @torch.jit.export
    def _script_dense(self, input: Tensor, hx: Pair | None = None) -> Pair:
        if not self.layer_norm:
            return self._script_stock(input, hx)
        else:  # TorchScript drops the branch that is not taken
            norms = [self.gain_ih, self.gain_hh, self.gain_c, self.bias_c]
            state = None if hx is None else list(hx)
            call = self._script_step(input, state, list(scripts.LSTM_INITIAL), norms)
            _, (h, c) = scripts.lstm_norm(*call)
            return h[0], c[0]


class GRUCell(_Cell):
    _script_stock = _copy(nn.GRUCell.forward, "_script_stock")

    @torch.jit.export
    def _script_dense(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if self.reset_after:
            return self._script_stock(input, hx)
        else:
            state = None if hx is None else [hx]
            call = self._script_step(input, state, list(scripts.GRU_INITIAL), [])
            return scripts.gru_reset_before(*call)[1][0][0]


class _SixMaps:
    def _script_weights(self) -> list[Tensor]:
        weights: list[Tensor] = []
        for linear in (self.W_f, self.W_i, self.W_o, self.W_q, self.W_k, self.W_v):
            weights += [linear.weight, linear.bias]
        if hasattr(self, "W_x"):
            weights += [self.W_x.weight, self.W_x.bias]
        return weights

    def _script_run(
        self, x: Tensor, state: list[Tensor] | None, width: int, lengths: Tensor | None
    ) -> list[Tensor]:
        """The final state after `x`, `[batch, time, input]`."""
        weights = self._script_weights()
        settings = _plain_settings(weights[-2].size(1), width, list(scripts.LSWM_INITIAL))
        _, final = scripts.lswm(x, None, state, [weights], settings, lengths, None)
        return [part[0] for part in final]


class LSWM(_SixMaps):
    @torch.jit.export
    def _script_dense(self, tokens: Tensor, lengths: Tensor | None = None) -> Tensor:
        if tokens.dim() != 2 or tokens.is_floating_point():
            raise ValueError("LSWM takes integer token ids, [batch, time]")
        ids = tokens.long()
        if lengths is not None or self.padding_idx is not None:
            rows = without_padding(tokens, lengths, self.padding_idx)
            ids, lengths = rows.ids, rows.lengths
        return self.norm(self._script_run(self.embedding(ids), None, self.d_model, lengths)[0])


class LSWMCell(_SixMaps):
    @torch.jit.export
    def _script_dense(self, input: Tensor, hx: Five | None = None) -> Five:
        state = None if hx is None else [part[None] for part in list(hx)]
        h, c, q, k, v = self._script_run(input.unsqueeze(-2), state, self.hidden_size, None)
        return h, c, q, k, v


class LSWMLayer(_Stack):
    @torch.jit.export
    def _script_dense(
        self,
        input: Tensor,
        hx: Five | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Five]:
        return self._script(input, None, hx, lengths, resets)

    @torch.jit.export
    def _script_packed(
        self, input: PackedSequence, hx: Five | None = None
    ) -> tuple[PackedSequence, Five]:
        rows, final = self._script(input.data, input, hx, None, None)
        return _repack(rows, input), final

    def _script(
        self,
        x: Tensor,
        packed: PackedSequence | None,
        hx: Five | None,
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> tuple[Tensor, Five]:
        state = None if hx is None else list(hx)
        weights = [cell._script_weights() for cell in self.cells]
        initial = list(scripts.LSWM_INITIAL)
        widths = [self.hidden_size] * len(initial)
        settings = self._script_settings(widths, initial, hasattr(self, "normalised"))
        rows, (h, c, q, k, v) = scripts.lswm(x, packed, state, weights, settings, lengths, resets)
        return rows[0], (h, c, q, k, v)
