"""Steps for `scan`, written from their papers as a user would write them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, sigmoid, tanh
from torch.autograd.function import FunctionCtx
from torch.nn.functional import layer_norm, logsigmoid, relu, softsign

Pair = tuple[Tensor, Tensor]
Nest = Tensor | tuple["Nest", ...]


class Step(nn.Module):
    """`forward` is the step, over an input as wide as the state unless `inputs` says otherwise."""

    parts = 1  # of the state

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    @torch.jit.unused
    def initial(self, batch: int) -> Nest:
        state = tuple(torch.zeros(batch, self.width) for _ in range(self.parts))
        return state if self.parts > 1 else state[0]

    @torch.jit.unused
    def inputs(self, steps: int, batch: int) -> Nest:
        return torch.randn(steps, batch, self.width)


def _uniform(*shape: int) -> nn.Parameter:
    return nn.Parameter((2 * torch.rand(shape) - 1) / shape[-1] ** 0.5)


class Lstm(Step):
    parts = 2

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.from_x, self.from_h = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)

    def forward(self, state: Pair, x: Tensor) -> tuple[Pair, Tensor]:
        h, c = state
        i, f, g, o = (self.from_x(x) + self.from_h(h)).chunk(4, -1)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)
        return (h, c), h


class Gru(Step):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.from_x, self.from_h = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)

    def forward(self, h: Tensor, x: Tensor) -> Pair:
        x_r, x_z, x_n = self.from_x(x).chunk(3, -1)
        h_r, h_z, h_n = self.from_h(h).chunk(3, -1)
        n = tanh(x_n + sigmoid(x_r + h_r) * h_n)
        h = n + sigmoid(x_z + h_z) * (h - n)
        return h, h


Five = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class Lswm(Step):
    parts = 5

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.f, self.i, self.o, self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(6))
        nn.init.constant_(self.f.bias, 3)

    @torch.jit.unused
    def initial(self, batch: int) -> Nest:
        return tuple(torch.full((batch, self.width), value) for value in (0.0, 0.0, 1.0, 1.0, 1.0))

    def forward(self, state: Five, x: Tensor) -> tuple[Five, Tensor]:
        h, c, q, k, v = state
        u = x + h + softsign(c)
        q, k, v = self.q(u * softsign(q)), self.k(u * softsign(k)), self.v(u * softsign(v))
        c = (softsign(self.f(u)) + 1) / 2 * c + (softsign(self.i(u)) + 1) / 2 * k * v
        h = (softsign(self.o(c)) + 1) / 2 * softsign(c * q)
        return (h, c, q, k, v), h


class Peephole(Lstm):
    """Gers and Schmidhuber (2000): the gates also see the cell."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.peep_i, self.peep_f, self.peep_o = (_uniform(width) for _ in range(3))

    def forward(self, state: Pair, x: Tensor) -> tuple[Pair, Tensor]:
        h, c = state
        i, f, g, o = (self.from_x(x) + self.from_h(h)).chunk(4, -1)
        c = sigmoid(f + self.peep_f * c) * c + sigmoid(i + self.peep_i * c) * tanh(g)
        h = sigmoid(o + self.peep_o * c) * tanh(c)
        return (h, c), h


Four = tuple[Tensor, Tensor, Tensor, Tensor]


class Slstm(Step):
    """Beck et al. (2024): exponential gates, a normaliser, and memory mixed within each head."""

    parts = 4

    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__(width)
        self.heads, self.from_x = heads, nn.Linear(width, 4 * width)
        self.recurrent = _uniform(heads, 4 * width // heads, width // heads)

    def forward(self, state: Four, x: Tensor) -> tuple[Four, Tensor]:
        h, c, n, m = state
        mixed = torch.einsum("bhd,hed->bhe", h.unflatten(1, (self.heads, -1)), self.recurrent)
        gates = self.from_x(x).unflatten(1, (self.heads, -1)) + mixed
        i, f, z, o = [gate.flatten(1) for gate in gates.chunk(4, -1)]
        log_f = logsigmoid(f) + m
        m = torch.maximum(log_f, i)
        i, f = torch.exp(i - m), torch.exp(log_f - m)
        c, n = f * c + i * tanh(z), f * n + i
        h = sigmoid(o) * c / n
        return (h, c, n, m), h


class Sligru(Step):
    """Moumen and Parcollet (2023): a light GRU whose recurrent product is normalised.

    Its BatchNorm of the input's product belongs before `scan`, since it spans all of time.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.from_x, self.from_h = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width, False)

    def forward(self, h: Tensor, x: Tensor) -> Pair:
        a, z = (self.from_x(x) + layer_norm(self.from_h(h), [2 * self.width])).chunk(2, -1)
        z = sigmoid(z)
        h = z * h + (1 - z) * relu(a)
        return h, h


class Dreamer(Step):
    """The GRU of DreamerV3 (Hafner et al., 2023)."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.linear = nn.Linear(2 * width, 3 * width, bias=False)
        self.norm = nn.LayerNorm(3 * width, eps=1e-3)

    def forward(self, h: Tensor, x: Tensor) -> Pair:
        r, n, u = self.norm(self.linear(torch.cat([h, x], -1))).chunk(3, -1)
        h = torch.lerp(h, tanh(sigmoid(r) * n), sigmoid(u - 1))
        return h, h


class EaLstm(Step):
    """Kratzert et al. (2019): the input gate comes from what is constant in each sequence."""

    parts = 2

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.gate, self.from_x = nn.Linear(8, width), nn.Linear(width, 3 * width)
        self.from_h = nn.Linear(width, 3 * width, bias=False)
        self.register_buffer("static", torch.empty(0))

    @torch.jit.unused
    def initial(self, batch: int) -> Nest:
        self.static = torch.randn(batch, 8)
        return super().initial(batch)

    def forward(self, state: Pair, x: Tensor) -> tuple[Pair, Tensor]:
        h, c = state
        f, g, o = (self.from_x(x) + self.from_h(h)).chunk(3, -1)
        c = sigmoid(f) * c + sigmoid(self.gate(self.static)) * tanh(g)
        h = sigmoid(o) * tanh(c)
        return (h, c), h


class Cfc(Step):
    """Hasani et al. (2022): a closed-form continuous-time cell, given each step's duration."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.backbone = nn.Linear(2 * width, width)
        self.g, self.h, self.slope, self.shift = (nn.Linear(width, width) for _ in range(4))

    @torch.jit.unused
    def inputs(self, steps: int, batch: int) -> Nest:
        return super().inputs(steps, batch), torch.rand(steps, batch, 1)

    def forward(self, h: Tensor, given: Pair) -> Pair:
        x, elapsed = given
        z = 1.7159 * tanh(0.666 * self.backbone(torch.cat([x, h], 1)))
        gate = sigmoid(self.slope(z) * elapsed + self.shift(z))
        h = tanh(self.g(z)) * (1 - gate) + gate * tanh(self.h(z))
        return h, h


class Brits(Step):
    """One direction of Cao et al. (2018): it fills in what is missing, from its state."""

    parts = 2
    eye: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.features = features = max(width // 3, 2)
        self.decay_h, self.decay_x = nn.Linear(features, width), nn.Linear(features, features)
        self.history, self.others = nn.Linear(width, features), nn.Linear(features, features)
        self.blend, self.cell = nn.Linear(2 * features, features), nn.LSTMCell(2 * features, width)
        self.register_buffer("eye", torch.eye(features))

    @torch.jit.unused
    def inputs(self, steps: int, batch: int) -> Nest:
        shape = steps, batch, self.features
        return torch.randn(shape), (torch.rand(shape) < 0.7).float(), torch.rand(shape)

    def forward(self, state: Pair, given: tuple[Tensor, Tensor, Tensor]) -> tuple[Pair, Tensor]:
        x, seen, gap = given
        h = state[0] * torch.exp(-relu(self.decay_h(gap)))
        decay = torch.exp(-relu(gap @ (self.decay_x.weight * self.eye).t() + self.decay_x.bias))
        from_history = self.history(h)
        filled = seen * x + (1 - seen) * from_history
        from_others = filled @ (self.others.weight * (1 - self.eye)).t() + self.others.bias
        share = sigmoid(self.blend(torch.cat([decay, seen], 1)))
        filled = seen * x + (1 - seen) * (share * from_others + (1 - share) * from_history)
        return self.cell(torch.cat([filled, seen], 1), (h, state[1])), filled


class _Spike(torch.autograd.Function):
    """A step forward, and the slope of a fast sigmoid backward (Zenke and Ganguli, 2018)."""

    @staticmethod
    def forward(ctx: FunctionCtx, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad / (10 * ctx.saved_tensors[0].abs() + 1) ** 2


class Spiking(Step):
    """Recurrent leaky integrate-and-fire units, as in Neftci, Mostafa and Zenke (2019)."""

    parts = 2

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.from_x, self.from_spikes = nn.Linear(width, width), nn.Linear(width, width, False)

    def forward(self, state: Pair, x: Tensor) -> tuple[Pair, Tensor]:
        current, potential = state
        spikes = _Spike.apply(potential - 1)
        potential = (0.9 * potential + current) * (1 - spikes.detach())
        return (0.8 * current + self.from_x(x) + self.from_spikes(spikes), potential), spikes


STEPS: dict[str, Callable[[int], Step]] = {
    "lstm": Lstm,
    "gru": Gru,
    "lswm": Lswm,
    "peephole": Peephole,
    "slstm": Slstm,
    "sligru": Sligru,
    "dreamer": Dreamer,
    "ea_lstm": EaLstm,
    "cfc": Cfc,
    "brits": Brits,
    "spiking": Spiking,
}
