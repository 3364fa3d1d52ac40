"""Plain eager cells: the definition that every kernel is checked against.

A step takes `x`, a state and one direction's weights, and returns the next state, whose first
element is the output. `keep` is the recurrent dropout mask, already scaled by 1 / (1 - p). A bias
of `None` is zero. Each step has two halves, of which the first can take all steps at once.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, sigmoid, tanh
from torch.nn.functional import layer_norm, linear
from torch.nn.functional import softsign as s

State = Sequence[Tensor]
Step = Callable[[Tensor, State, Any, Tensor | None], State]


class LSTMWeights(NamedTuple):
    """`torch.nn.LSTM`'s parameters, then those of `layer_norm=True`. Gates are i, f, g, o."""

    weight_ih: Tensor  # [4 * hidden, input]
    weight_hh: Tensor  # [4 * hidden, proj_size or hidden]
    bias_ih: Tensor | None = None  # [4 * hidden]
    bias_hh: Tensor | None = None  # [4 * hidden]
    weight_hr: Tensor | None = None  # [proj_size, hidden]
    gain_ih: Tensor | None = None  # [4 * hidden]
    gain_hh: Tensor | None = None  # [4 * hidden]
    gain_c: Tensor | None = None  # [hidden]
    bias_c: Tensor | None = None  # [hidden]


class GRUWeights(NamedTuple):
    """`torch.nn.GRU`'s parameters. Gates are r, z, n."""

    weight_ih: Tensor  # [3 * hidden, input]
    weight_hh: Tensor  # [3 * hidden, hidden]
    bias_ih: Tensor | None = None  # [3 * hidden]
    bias_hh: Tensor | None = None  # [3 * hidden]


class RNNWeights(NamedTuple):
    """`torch.nn.RNN`'s parameters."""

    weight_ih: Tensor  # [hidden, input]
    weight_hh: Tensor  # [hidden, hidden]
    bias_ih: Tensor | None = None  # [hidden]
    bias_hh: Tensor | None = None  # [hidden]


class LSWMWeights(NamedTuple):
    """Six affine maps of `[hidden, hidden]` and `[hidden]`, and an optional input projection."""

    weight_f: Tensor
    bias_f: Tensor | None
    weight_i: Tensor
    bias_i: Tensor | None
    weight_o: Tensor
    bias_o: Tensor | None
    weight_q: Tensor
    bias_q: Tensor | None
    weight_k: Tensor
    bias_k: Tensor | None
    weight_v: Tensor
    bias_v: Tensor | None
    weight_x: Tensor | None = None  # [hidden, input]
    bias_x: Tensor | None = None


def lstm_step(x: Tensor, state: State, w: LSTMWeights, keep: Tensor | None = None) -> State:
    return lstm_recurrence(input_gates(x, w), state, w, keep)


def lstm_norm_step(x: Tensor, state: State, w: LSTMWeights, keep: Tensor | None = None) -> State:
    return lstm_norm_recurrence(normed_input_gates(x, w), state, w, keep)


def gru_step(x: Tensor, state: State, w: GRUWeights, keep: Tensor | None = None) -> State:
    return gru_recurrence(input_gates(x, w), state, w, keep)


def gru_reset_before_step(
    x: Tensor, state: State, w: GRUWeights, keep: Tensor | None = None
) -> State:
    return gru_reset_before_recurrence(input_gates(x, w), state, w, keep)


def lswm_step(x: Tensor, state: State, w: LSWMWeights, keep: Tensor | None = None) -> State:
    return lswm_recurrence(lswm_input(x, w), state, w, keep)


def input_gates(x: Tensor, w: LSTMWeights | GRUWeights | RNNWeights) -> Tensor:
    return linear(x, w.weight_ih, w.bias_ih)


def normed_input_gates(x: Tensor, w: LSTMWeights) -> Tensor:
    return _norm(linear(x, w.weight_ih), w.gain_ih, w.bias_ih)


def lswm_input(x: Tensor, w: LSWMWeights) -> Tensor:
    return x if w.weight_x is None else linear(x, w.weight_x, w.bias_x)


def lstm_recurrence(x: Tensor, state: State, w: LSTMWeights, keep: Tensor | None) -> State:
    h, c = state
    i, f, g, o = (x + linear(_drop(h, keep), w.weight_hh, w.bias_hh)).chunk(4, -1)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h = sigmoid(o) * tanh(c)
    return _project(h, w.weight_hr), c


def lstm_norm_recurrence(x: Tensor, state: State, w: LSTMWeights, keep: Tensor | None) -> State:
    h, c = state
    i, f, g, o = (x + _norm(linear(_drop(h, keep), w.weight_hh), w.gain_hh, w.bias_hh)).chunk(4, -1)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h = sigmoid(o) * tanh(_norm(c, w.gain_c, w.bias_c))
    return _project(h, w.weight_hr), c


def gru_recurrence(x: Tensor, state: State, w: GRUWeights, keep: Tensor | None) -> State:
    (h,) = state
    x_r, x_z, x_n = x.chunk(3, -1)
    h_r, h_z, h_n = linear(_drop(h, keep), w.weight_hh, w.bias_hh).chunk(3, -1)
    r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
    n = tanh(x_n + r * h_n)
    return (n + z * (h - n),)


def gru_reset_before_recurrence(
    x: Tensor, state: State, w: GRUWeights, keep: Tensor | None
) -> State:
    (h,) = state
    fed = _drop(h, keep)
    w_r, w_z, w_n = w.weight_hh.chunk(3)
    b_r, b_z, b_n = (None, None, None) if w.bias_hh is None else w.bias_hh.chunk(3)
    x_r, x_z, x_n = x.chunk(3, -1)
    r, z = sigmoid(x_r + linear(fed, w_r, b_r)), sigmoid(x_z + linear(fed, w_z, b_z))
    n = tanh(x_n + linear(r * fed, w_n, b_n))
    return (n + z * (h - n),)


def rnn_tanh_recurrence(x: Tensor, state: State, w: RNNWeights, keep: Tensor | None) -> State:
    return (tanh(x + linear(_drop(state[0], keep), w.weight_hh, w.bias_hh)),)


def rnn_relu_recurrence(x: Tensor, state: State, w: RNNWeights, keep: Tensor | None) -> State:
    return (torch.relu(x + linear(_drop(state[0], keep), w.weight_hh, w.bias_hh)),)


def lswm_recurrence(x: Tensor, state: State, w: LSWMWeights, keep: Tensor | None) -> State:
    h, c, q, k, v = state
    u = x + _drop(h, keep) + s(c)
    f = _g(linear(u, w.weight_f, w.bias_f))
    i = _g(linear(u, w.weight_i, w.bias_i))
    q = linear(u * s(q), w.weight_q, w.bias_q)
    k = linear(u * s(k), w.weight_k, w.bias_k)
    v = linear(u * s(v), w.weight_v, w.bias_v)
    c = f * c + i * k * v
    o = _g(linear(c, w.weight_o, w.bias_o))
    h = o * s(c * q)
    return h, c, q, k, v


def scan(
    step: Step,
    x: Tensor,
    state: State,
    weights: object,
    *,
    reverse: bool = False,
    keep: Tensor | None = None,
    active: Tensor | None = None,
    restarts: Tensor | None = None,
    default: Sequence[float] = (),
) -> Iterator[State]:
    """Yield the state after each step of `x`, `[time, batch, input]`, in the order they are run.

    `active` and `restarts` are booleans `[time, batch]`. A row that is not active keeps its
    state; one that restarts enters the step with the constants in `default`.
    """
    inputs = x.unbind()
    for t in reversed(range(len(inputs))) if reverse else range(len(inputs)):
        entering = state
        if restarts is not None:
            fresh = restarts[t, :, None]
            entering = [old.masked_fill(fresh, v) for old, v in zip(state, default, strict=True)]
        stepped = step(inputs[t], entering, weights, keep)
        if active is not None:
            live = active[t, :, None]
            stepped = [torch.where(live, *pair) for pair in zip(stepped, state, strict=True)]
        state = stepped
        yield state


def _g(x: Tensor) -> Tensor:
    return (s(x) + 1) / 2


def _drop(h: Tensor, keep: Tensor | None) -> Tensor:
    return h if keep is None else h * keep


def _project(h: Tensor, weight: Tensor | None) -> Tensor:
    return h if weight is None else linear(h, weight)


def _norm(x: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    return layer_norm(x, x.shape[-1:], gain, bias, eps=1e-5)
