"""The tensors and options of the calls that a random step gets."""

import random
from dataclasses import dataclass, replace

import torch

from tests.scan.random_steps.writer import BATCH

_VALUES = {"normal": 5, "ties": 3, "not finite": 1.5, "bad index": 0.5}


@dataclass(frozen=True)
class Call:
    seed: int
    batch: int
    steps: int
    values: str
    rate: float  # the step's Python float
    frozen: frozenset[str]  # the tensors that need no gradient
    strided: frozenset[str]  # those that are not contiguous
    no_grad: bool
    dim: int
    reverse: bool
    recompute: bool
    lengths: tuple[int, ...] | None


def calls_of(step, count):
    """Most calls differ only in ways that need no new capture, which takes far longer."""
    draw = random.Random(step.seed)
    names = [tensor.name for tensor in step.states + step.inputs + step.weights]

    def some(chance):
        return frozenset(name for name in names if draw.random() < chance)

    def captured_anew():
        return {
            "frozen": some(draw.choice([0, 0.2, 0.6])),
            "strided": some(draw.choice([0, 0, 0.4])),
            "no_grad": draw.random() < 0.12,
            "dim": draw.choice([0, 0, 0, 1, -1]),
        }

    settings, is_ragged = captured_anew(), step.takes_lengths and draw.random() < 0.3
    batches = [size for size in (*step.sizes, 2, 3, 4, 7, 19) if size > 1]
    for number in range(count):
        if number == count - 1 and draw.random() < 0.15:
            settings, batches = captured_anew(), [1, *batches[:2]]
        if number % 4 == 0:
            batch = 1 if draw.random() < 0.05 else draw.choice(batches)
        call = Call(
            seed=step.seed * 1000 + number,
            batch=batch,
            steps=70 if draw.random() < 0.02 else draw.choice([6, 6, 7, 9, max(batch, 6)]),
            values=draw.choices(list(_VALUES), list(_VALUES.values()))[0],
            rate=0.25 if number < count // 2 else 0.6,
            reverse=draw.random() < 0.3,
            recompute=draw.random() < 0.25,
            lengths=None,
            **settings,
        )
        if is_ragged:
            lengths = [draw.randint(0, call.steps) for _ in range(batch - 1)]
            lengths.insert(draw.randrange(batch), call.steps - draw.randint(0, 1))
            call = replace(call, lengths=tuple(lengths))
        yield call


def tensors_of(step, call):
    """By name. The inputs have time first."""
    generator, draw = torch.Generator().manual_seed(call.seed), random.Random(call.seed)
    tensors = {}
    for declared in step.states + step.inputs + step.weights:
        shape = [call.batch if size == BATCH else size for size in declared.shape]
        shape = [call.steps] * (declared in step.inputs) + shape
        if declared.bound or declared.dtype == torch.bool:
            values = torch.randint(declared.bound or 2, shape, generator=generator)
        elif call.values == "ties":
            values = torch.randint(-2, 3, shape, generator=generator) / 2
        else:
            values = torch.randn(shape, generator=generator, dtype=torch.float64)
        if declared in step.weights and len(shape) > 1 and BATCH not in declared.shape:
            values = values / 2 ** (max(declared.shape).bit_length() // 2)
        tensors[declared.name] = values.to(declared.dtype)

    indices = [x for x in step.states + step.inputs if x.bound and x.dtype == torch.int64]
    if call.values == "bad index" and indices:
        declared = draw.choice(indices)
        bad = draw.choice([declared.bound, -1, -declared.bound - 1, 2**40 + 1])
        _plant(bad, tensors[declared.name], declared in step.inputs, call, draw)
    if call.values == "not finite":
        declared = draw.choice([x for x in step.states + step.inputs if x.dtype.is_floating_point])
        bad = draw.choice([torch.nan, torch.inf, -torch.inf])
        _plant(bad, tensors[declared.name], declared in step.inputs, call, draw)

    for name, tensor in tensors.items():
        if call.dim == 1 and name.startswith("x") and tensor.dim() > 1:  # batch-first in memory
            tensors[name] = tensor = tensor.transpose(0, 1).contiguous().transpose(0, 1)
        if name in call.strided:
            tensors[name] = tensor = _strided(tensor, random.Random(name))
        tensor.requires_grad_(tensor.is_floating_point() and name not in call.frozen)
    if step.has_parameters:
        for name in (weight.name for weight in step.weights if BATCH not in weight.shape):
            tensors[name] = torch.nn.Parameter(tensors[name], tensors[name].requires_grad)
    return tensors


def _plant(value, tensor, has_time, call, draw):
    """Not in the padding, which `scan` never reads and the loop does."""
    place = [draw.randrange(size) for size in tensor.shape]
    if call.lengths and tensor.dim() > has_time:
        place[has_time] = call.lengths.index(max(call.lengths))
    if call.lengths and has_time:
        place[0] = draw.randrange(max(call.lengths))
    tensor[tuple(place)] = value


def _strided(tensor, draw):
    if tensor.dim() > 1 and draw.random() < 0.6:
        return tensor.mT.contiguous().mT
    return torch.stack([tensor, tensor], -1)[..., 1]
