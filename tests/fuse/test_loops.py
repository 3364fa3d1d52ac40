"""Each way to write a loop over time: it fuses these steps, and means what it meant."""

import math
from typing import NamedTuple

import pytest
import torch
from torch import nn

from tests.fuse.checking import B, H, T, check, check_module, sequence

CASES = []


def fuses(steps):
    return lambda function: CASES.append(pytest.param(function, steps, id=function.__name__))


class Pair(NamedTuple):
    h: torch.Tensor
    c: torch.Tensor


@fuses(T)
def by_index(x, h):
    outputs = []
    for t in range(len(x)):
        h = torch.tanh(h + x[t])
        outputs.append(h)
    return torch.stack(outputs, dim=1), torch.cat(outputs, -1), outputs, h, outputs[-1] is h


@fuses(T)
def backwards_with_batch_first(x, h):
    x, outputs = x.transpose(0, 1), []
    for t in reversed(range(x.size(1))):
        h = torch.tanh(h + x[:, t, :])
        outputs += [h]
    else:
        h = h + 1
    return outputs, h


@fuses(T)
def zipped(x, h):
    outputs = []
    for t, (a, b) in enumerate(zip(x, x.movedim(0, 2).unbind(2), strict=True), start=1):
        h = torch.tanh(h * b + a / t)
        outputs.append((h, None))
    return outputs


@fuses(T)
def over_a_list(x, h):
    steps = list(x * 2)
    for t, a in enumerate(steps):
        h = torch.tanh(h + a * steps[T - 1 - t])
    return h


@fuses(2 * T)
def backwards_over_a_list_and_a_tensor(x, h):
    for a in reversed(list(x)):
        h = torch.tanh(h + a)
    for a in reversed(x):
        h = torch.tanh(h - a)
    return h


@fuses(T - 1)
def with_a_lazy_module_and_a_local_function(x, h):
    linear = nn.LazyLinear(H)

    def noisy(a):
        return a * torch.rand(B, H)

    for a in x:
        h = torch.tanh(linear(h + noisy(a)))
    return h


@fuses(T)
def arithmetic_on_the_number(x, h):
    lengths, last = torch.tensor([[T], [3], [7]]), x.permute(1, 2, 0)
    for t in range(T):
        rate, before = 1 / (t + 1), t - 1
        new = rate * x[before] + h * math.cos(t) + last[..., t // 2]
        h = torch.where(t < lengths, new, h)
    return h


@fuses(T - 3)
def windows(x, h):
    x = x.transpose(0, 1)
    for t in range(T - 3):
        h = torch.tanh(h + x[:, t : t + 3].sum(1) + x[:, t : t + 1].squeeze(1))
    return h


@fuses(T - 1)
def written_to_a_tensor_and_a_list(x, h):
    out, listed = torch.zeros(B, T, 2, H), [None] * T
    for t in range(T):
        h = torch.tanh(h + x[t])
        out[:, T - 1 - t], listed[t] = h[:, None], h * 2
    return out, listed


@fuses(T - 2)
def a_sum_from_zero(x, h):
    loss = 0
    for a in x:
        h = torch.tanh(h + a)
        loss += h * h
    return loss


@fuses(T - 1)
def a_sum_that_has_an_alias(x, h):
    total = alias = torch.zeros(B, H)
    for a in x:
        h = torch.tanh(h + a)
        total += h
    return alias, total is alias


@fuses(T - 1)
def changed_in_place_and_replaced(x, h):
    first = h = h.clone()
    for a in x:
        h += a
        h = h * 0.5
    return h, first


@fuses(T - 2)
def first_and_last_steps_apart(x, h):
    for t in range(T):
        if t == 0:
            state = x[t] + h
            continue
        state = torch.tanh(state + x[t])
        if t == T - 1 and h is not None:
            state = -state
    return state


@fuses(T)
def two_phases(x, h):
    for t in range(T):
        h = torch.tanh(h + (x[t] if t < 8 else h))
    return h


@fuses(T - 1)
def state_from_none(x, h):
    state = None
    for a in x:
        state = Pair(a + h, h * 2) if state is None else Pair(state.c * a, torch.tanh(state.h + a))
    return state


@fuses(T - 1)
def variables_after_the_loop(x, h):
    for t in range(T):
        gate = torch.sigmoid(x[t])
        h = gate * h
    return h, gate, t


@fuses(T - 1)
def layers_in_a_list_and_a_dict(x, h):
    states, memory = [h, h * 2], {"c": h * 3, "name": "kept"}
    alias = states
    for a in x:
        for layer in range(2):
            a = states[layer] = torch.tanh(states[layer] + a)
        memory["c"] = memory["c"] * 0.5 + a
    return alias, memory


@fuses(6 * T)
def inside_a_loop_over_layers(x, h):
    for _ in range(6):
        outputs, state = [], h
        for a in x:
            state = torch.tanh(state + a)
            outputs.append(state)
        x = torch.stack(outputs)
    return x


@fuses(T)
def with_random_numbers(x, h):
    for a in x:
        h = torch.tanh(nn.functional.dropout(h, 0.3) + a * torch.randn_like(a))
    return h


@fuses(T - 1)
def changed_in_place_after_the_loop(x, h):
    first = h = h * 1
    old, new = [], []
    for a in x:
        old.append(h)
        h = h * 0.5 + a.detach()
        new.append(h * 2)
    first += 2
    new[4] *= 3
    return torch.stack(old), torch.stack(new)


@fuses(T)
def last_output_changed_through_the_state(x, h):
    outputs = []
    for a in x:
        h = h * 0.5 + a
        outputs.append(h)
    h += 1
    return torch.stack(outputs)


@fuses(T - 1)
def detached_beside_the_state(x, h):
    still, outputs = h * 2, []
    for a in x:
        h, still = torch.tanh(h + a + still), still.detach()
        outputs.append(h.detach())
    return h, still, outputs


@pytest.mark.parametrize(("function", "steps"), CASES)
def test_loops(function, steps):
    assert check(function, sequence(), sequence(B, H)) == steps


class Neuron(nn.Module):
    """It keeps its state in a buffer and an attribute, and makes both at its first call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("potential", torch.zeros(0), persistent=False)
        self.trace = self.offset = None

    def forward(self, current):
        if self.trace is None:
            self.potential, self.trace = torch.zeros_like(current), torch.zeros_like(current)
            self.offset = current * 0.1
        self.leak = torch.sigmoid(self.potential)
        self.potential = self.potential * self.leak + current + self.offset
        self.trace = self.trace * 0.5 + self.potential
        return torch.tanh(self.trace)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.neuron, self.record = nn.Linear(H, H), Neuron(), {"out": []}

    def forward(self, x):
        self.total = torch.zeros(B, H)
        for t in range(len(x)):
            y = self.neuron(self.linear(x[t]))
            self.total += y
            self.record["out"].append(y)
        return y


def test_state_on_a_module_and_its_child():
    assert check_module(Network(), sequence()) >= T - 3
