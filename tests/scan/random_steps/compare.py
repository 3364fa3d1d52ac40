"""Runs a random step through `scan` and through a loop written here, and compares all they give."""

import linecache
import random
import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rnnfuse
from rnnfuse.scan.runtime import check
from rnnfuse.scan.unfusable import REPORT_IT
from tests.scan.random_steps.calls import calls_of, tensors_of
from tests.scan.random_steps.choices import overruled
from tests.scan.random_steps.rounding import OtherRounding
from tests.scan.random_steps.writer import write
from tests.watching import watching_kernels

_TOLERANCE = 100  # in rounding errors
_ROUNDINGS = 8  # other ways to round, which show how far the loop's own results can move
_SENSITIVITY = 4  # times that distance


@dataclass
class Report:
    counts: Counter = field(default_factory=Counter)
    refusals: Counter = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)


@dataclass
class _Outcome:
    tensors: dict[str, torch.Tensor | None] = field(default_factory=dict)
    exact: dict[str, object] = field(default_factory=dict)
    error: Exception | None = None


def run_step(seed, calls, report):
    """Adds to the report. A step's calls end at the first that differs."""
    step = write(seed)
    scope, seen = _defined(step), set()
    for call in calls_of(step, calls):
        with overruled(seed), _watching() as (passes, refusals):
            actual = _outcome(rnnfuse.scan, step, call, scope)
        faults = [message for message in refusals if REPORT_IT in message or "failed" in message]
        problem = faults[0] if faults else _difference(actual, step, call, scope)
        if not (problem or passes or refusals or actual.error):
            problem = "no kernel ran, and nothing warned of that"
        events = {"run"} | {f"fused {direction}" for _, direction in passes}
        events |= {"raised"} if actual.error else set()
        events |= {"differed"} if problem else set()
        report.counts.update(f"calls {event}" for event in events)
        report.refusals.update({message.partition(": ")[2] for message in refusals} - seen)
        seen |= {message.partition(": ")[2] for message in refusals}
        report.counts.update(f"steps {event}" for event in events - seen)
        seen |= events
        if problem:
            report.failures.append(_described(step, call, problem))
            return


def _defined(step):
    """The variables of a module with the step's source. Dynamo imports that by its name."""
    title = f"random_step_{step.seed}"
    name, scope = f"{title}.py", vars(sys.modules.setdefault(title, ModuleType(title)))
    linecache.cache[name] = len(step.source), None, step.source.splitlines(keepends=True), name
    exec(compile(step.source, name, "exec"), scope)
    return scope


def _described(step, call, problem):
    tensors = tensors_of(step, call).items()
    shapes = "".join(f"# {name}: {list(t.shape)} {t.dtype}\n" for name, t in tensors)
    heading = f"# Seed {step.seed}: {problem}\n# {call}, autocast={step.autocast}\n"
    return heading + shapes + step.source


@contextmanager
def _watching():
    """Yields the passes of kernels, but for a first-use check's, and the warnings of a loop."""
    refusals = []

    def unrecorded(*arguments, check=check.check):
        count = len(passes)
        try:
            check(*arguments)
        finally:
            del passes[count:]

    with (
        watching_kernels() as passes,
        mock.patch.object(check, "check", unrecorded),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", rnnfuse.EagerLoopWarning)
        yield passes, refusals
    refusals += [str(w.message) for w in caught if w.category is rnnfuse.EagerLoopWarning]


def _loop(step, state, xs, *, length, dim, reverse, lengths, recompute, padding=None):
    def kept(new, old, t):
        if lengths is None or not new.dim():
            return new
        return torch.where((t < torch.tensor(lengths)).view(-1, *[1] * (new.dim() - 1)), new, old)

    def padded(parts, t):
        if padding is None:
            return parts
        return tuple(kept(part, part.new_full((), padding), t) for part in parts)

    steps = length or xs[0].shape[_time_axis(xs[0], dim)]
    history = [None] * steps
    for t in reversed(range(steps)) if reverse else range(steps):
        inputs = xs and tuple(x.select(_time_axis(x, dim), t) for x in xs)
        stepped, ys = step(padded(state, t), inputs and padded(inputs, t))
        state = tuple(kept(new, old, t) for new, old in zip(stepped, state, strict=True))
        history[t] = [kept(y, y.new_zeros(()), t) for y in ys]
    stacked = [torch.stack(ys) for ys in zip(*history, strict=True)]
    return state, tuple(y.movedim(0, _time_axis(y, dim)) for y in stacked)


def _time_axis(sequence, dim):
    return dim if sequence.dim() > 1 else 0


def _outcome(scan, step, call, scope, in_float32=False):
    tensors, outcome = tensors_of(step, call), _Outcome()
    autocast = step.autocast and not in_float32
    for name, tensor in tensors.items():
        if in_float32 and tensor.element_size() == 2:
            tensors[name] = tensor.float()
    scope.update({w.name: tensors[w.name] for w in step.weights}, rate=call.rate, batch=call.batch)
    init = tuple(tensors[state.name] for state in step.states)
    xs = [tensors[x.name] for x in step.inputs]
    if call.no_grad:  # or the loop could hand back a view that still requires a gradient
        init, xs = tuple(part.detach() for part in init), [x.detach() for x in xs]
    torch.manual_seed(call.seed)
    try:
        with torch.set_grad_enabled(not call.no_grad), torch.autocast("cpu", enabled=autocast):
            final, ys = scan(
                scope["step"],
                init,
                tuple(x.movedim(0, _time_axis(x, call.dim)) for x in xs) or None,
                length=None if xs else call.steps,
                dim=call.dim,
                reverse=call.reverse,
                lengths=call.lengths and list(call.lengths),
                recompute=call.recompute,
            )
        results = {f"state {k}": part for k, part in enumerate(final)}
        results |= {f"output {k}": y for k, y in enumerate(ys)}
        outcome.tensors = {name: result.detach() for name, result in results.items()}
        outcome.tensors |= _gradients(results, tensors, call)
    except (RuntimeError, IndexError, ValueError) as error:
        return _Outcome(error=error)
    outcome.exact = {f"requires_grad of {name}": y.requires_grad for name, y in results.items()}
    outcome.exact["the next random number"] = torch.rand(()).item()
    for name, tensor in outcome.tensors.items():
        outcome.exact[f"the type of {name}"] = tensor is not None and (tensor.dtype, tensor.shape)
    return outcome


def _gradients(results, tensors, call):
    """Of a random sum of some of the results."""
    generator, draw = torch.Generator().manual_seed(call.seed), random.Random(call.seed)
    used = [y for y in results.values() if draw.random() < 0.75 and y.requires_grad]
    wanted = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    if not used:
        return {}
    upstream = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in used]
    grads = torch.autograd.grad(used, list(wanted.values()), upstream, allow_unused=True)
    return {f"gradient of {name}": grad for name, grad in zip(wanted, grads, strict=True)}


def _difference(actual, step, call, scope):
    """In words, or nothing."""
    expected = _outcome(_loop, step, call, scope)
    is_invalid = isinstance(expected.error, ValueError) and not actual.error
    if is_invalid and not _outcome(_loop, step, call, scope, in_float32=True).error:
        return ""  # 16-bit probabilities may not sum to 1, where those of a kernel do
    if call.lengths and expected.error and not actual.error:
        loops = (partial(_loop, padding=value) for value in (0, 1))
        if not all(_outcome(loop, step, call, scope).error for loop in loops):
            return ""  # the error came from the padding, which `scan` never reads
    if type(actual.error) is not type(expected.error):
        return f"scan raised {actual.error!r}, and the loop {expected.error!r}"
    for name, want in expected.exact.items():
        if actual.exact.get(name) != want and not _is_zeros_for_none(name, want, actual, step):
            return f"{name} is {actual.exact.get(name)}, and the loop's {want}"

    others = []
    for name, want in expected.tensors.items():
        if want is None:
            continue
        distance = _distance(name, actual.tensors[name], want)
        scale = 1 + want.double().nan_to_num(0, 0, 0).abs().max().item()
        allowed = min(_TOLERANCE * step.rounding, 0.02) * scale * want.is_floating_point()
        if distance > allowed:
            others = others or _rounded_otherwise(step, call, scope)
            moved = max((_distance(name, o.tensors[name], want) for o in others), default=0)
            is_chaotic = moved > scale / 4  # rounding alone then decides the result
            if distance > allowed + _SENSITIVITY * moved and not is_chaotic:
                return f"{name} is off by {distance:.3g}"
    return ""


def _is_zeros_for_none(name, want, actual, step):
    """A first step that changes a state's dtype runs as Python. Autograd then visits a Function in
    it also for a result that no loss uses, and hands it zeros.
    """
    gradient = actual.tensors.get(name.removeprefix("the type of "))
    finals = [actual.tensors.get(f"state {k}") for k in range(len(step.states))]
    if want is not False or gradient is None or ".apply(" not in step.source:
        return False
    changes = any(y.dtype != state.dtype for y, state in zip(finals, step.states, strict=True))
    return changes and not gradient.any()


def _distance(name, have, want):
    if not want.is_floating_point():
        return float(not torch.equal(have, want))
    agrees = (have == want) | (have.isnan() & want.isnan())
    if name.startswith("gradient"):
        agrees |= ~have.isfinite() & ~want.isfinite()
        # The loop multiplies zero gradients by infinite slopes: in padding, and at places in a
        # tensor that nothing reads. A kernel may skip those.
        agrees |= want.isnan()
    gaps = (have.double() - want.double()).abs().nan_to_num(torch.inf, torch.inf)
    return gaps.masked_fill(agrees, 0).max().item()


def _rounded_otherwise(step, call, scope):
    def rounding_loop(*arguments, **options):
        rounding.is_on = True  # the call's own tensors stay as they are
        return _loop(*arguments, **options)

    # Kernels compute a 16-bit step in float32.
    outcomes = [_outcome(_loop, step, call, scope, in_float32=True)]
    with sdpa_kernel(SDPBackend.MATH):  # flash attention can turn NaN into zeros
        outcomes.append(_outcome(_loop, step, call, scope))
    for seed in range(_ROUNDINGS):
        with OtherRounding(seed) as rounding:
            outcomes.append(_outcome(rounding_loop, step, call, scope))
    return [outcome for outcome in outcomes if not outcome.error]
