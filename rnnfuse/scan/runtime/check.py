"""Checks a new program once against the graph that Dynamo captured, in values and gradients.

It runs a few steps on copies of the call's tensors. They are disturbed at random, since real ones
are often zeros, but keep their signs and scales, since a step may be defined only for those.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from rnnfuse import torch_private
from rnnfuse.scan import loop
from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.capture.dynamo import Found
from rnnfuse.scan.graph import ancestry
from rnnfuse.scan.runtime.kernel import NeedsLoop, Settings
from rnnfuse.scan.runtime.program import Program
from rnnfuse.scan.unfusable import REPORT_IT, Unfusable, ValueDependent

_STEPS = 3
# A value within rounding of a threshold can tip either way, and so fail a correct program once.
# A step may also be defined only for the call's own values, such as probabilities that sum to 1.
_DISTURBANCES = 0.1, 0.1, 0.1, 0.0
_TOLERANCE = 200  # in rounding errors of the least precise type
_SENSITIVITY = 8  # times what one rounding error in every tensor does to the captured graph

Outcome = dict[str, Tensor]


def check(program: Program, found: Found, given: Arguments, settings: Settings) -> None:
    """Raises `Unfusable` if they differ."""
    problem, compared = "", 0
    for seed, disturbance in enumerate(_DISTURBANCES):
        sample = _Sample(program, found, given, settings, seed, disturbance)
        try:
            actual = sample.outcome(sample.run_program)
            expected = sample.outcome(sample.run_captured)
        except (NeedsLoop, IndexError) as error:
            if error.__cause__ and sample.is_defined():
                raise error.__cause__ from None  # PyTorch takes these values, so the fault is ours
            continue  # the step is not defined for these values
        problem, compared = sample.difference(actual, expected), compared + 1
        if not problem:
            return
    if not compared:
        raise ValueDependent("the step is not defined for this call's values, or for any near them")
    if sample.is_16_bit:  # as where tanh rounds to 1, and then meets `floor`
        raise Unfusable(
            f"a kernel computes in float32, and does not round as the step does ({problem})",
            "A comparison or `floor` may depend on that rounding. Run the step in float32.",
        )
    raise Unfusable(f"the fused step failed its check against PyTorch: {problem}", REPORT_IT)


class _Sample:
    def __init__(
        self,
        program: Program,
        found: Found,
        given: Arguments,
        settings: Settings,
        seed: int,
        disturbance: float,
    ) -> None:
        self._program, self._found, self._settings, self._seed = program, found, settings, seed
        self._disturbance = disturbance
        self._generator = torch.Generator().manual_seed(seed)
        self._weights = found.captured.tensor_arguments()
        self._given = first = given.window(given.init, slice(0, min(given.steps, _STEPS)))
        weights = [found.arguments[place] for place in self._weights]
        self._tensors = [
            *(self._disturbed(part, True) for part in given.init.tensors),
            # Padding may hold anything, so it is first filled from a real step.
            *(self._disturbed(first.filled(x), x.requires_grad, x) for x in first.inputs),
            *(self._disturbed(weight, weight.requires_grad) for weight in weights),
        ]
        if first.lengths is not None:  # so that the sequences differ in length
            shorter = torch.arange(len(first.lengths), device=first.lengths.device) % 2
            self._given = first.window(first.init, slice(0, first.steps))
            self._given.lengths = (first.lengths - shorter).clamp(min=0)
        graph = program.graph
        nodes = ancestry(graph.states + graph.next_states + graph.outputs)
        # A weight's gradient is rounded to its own type, even if all that varies is more precise.
        rounded = [n for n in nodes if n.varies or (n.requires_grad and torch.is_grad_enabled())]
        floating = [n.dtype for n in rounded if n.dtype.is_floating_point]
        self._rounding = max(torch.finfo(dtype).eps for dtype in floating or [torch.float64])
        self.is_16_bit = self._rounding >= torch.finfo(torch.float16).eps
        if settings.allows_tf32:
            self._rounding = max(self._rounding, torch.finfo(torch.float16).eps)

    def _disturbed(self, tensor: Tensor, requires_grad: bool, like: Tensor | None = None) -> Tensor:
        tensor = tensor.detach()
        if not tensor.is_floating_point():
            return tensor
        noise = self._noise(tensor)
        is_blank = (tensor == 0) | tensor.isnan() | (tensor == torch.inf)
        values = tensor * (1 + self._disturbance * noise)
        values = torch.where(is_blank, noise.abs(), values) if self._disturbance else values
        # The order of the strides decides the order of random numbers.
        values = torch.empty_like(tensor if like is None else like).copy_(values)
        return values.requires_grad_(requires_grad and torch.is_grad_enabled())

    def _noise(self, like: Tensor) -> Tensor:
        return (torch.rand(like.shape, generator=self._generator, device="cpu") * 2 - 1).to(like)

    def _call(self, tensors: Sequence[Tensor]) -> tuple[Arguments, list[Tensor | int]]:
        given, arguments = self._given, list(self._found.arguments)
        states, inputs = len(given.init.tensors), len(given.inputs)
        for place, weight in zip(self._weights, tensors[states + inputs :], strict=True):
            arguments[place] = weight
        return given.flattened(tensors[:states], tensors[states : states + inputs]), arguments

    def run_program(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        given, arguments = self._call(tensors)
        externals = self._found.captured.externals(arguments)
        final, outputs = self._program.run(given, externals, self._settings)
        return final + outputs

    def run_captured(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        given, arguments = self._call(tensors)

        def step(state: tuple[Tensor, ...], x: tuple[Tensor, ...]) -> tuple[object, object]:
            next_states, outputs = self._found.captured.run(arguments, state, x)
            return tuple(next_states), tuple(outputs)

        scanned = loop.run(step, given)
        return scanned.final + scanned.outputs

    def is_defined(self) -> bool:
        """Whether the captured graph takes these values."""
        try:
            self.outcome(self.run_captured)
        except (RuntimeError, IndexError):
            return False
        return True

    def outcome(
        self, run: Callable[[Sequence[Tensor]], list[Tensor]], tensors: Sequence[Tensor] = ()
    ) -> Outcome:
        tensors = tensors or self._tensors
        with self._isolated():
            results = run(tensors)
            outcome = {f"result {k}": result.detach() for k, result in enumerate(results)}
            if self._program.graph.draws:
                outcome["the next random number"] = torch.rand(4, device=self._given.device)
            self._generator.manual_seed(self._seed)
            grads = [self._noise(result) for result in results]
            used = [(y, grad) for y, grad in zip(results, grads, strict=True) if y.requires_grad]
            if used:
                wanted = [tensor for tensor in tensors if tensor.requires_grad]
                ys, grads = map(list, zip(*used, strict=True))
                with torch_private.without_autocast():
                    pulled = torch.autograd.grad(ys, wanted, grads, materialize_grads=True)
                outcome |= {f"gradient {k}": grad for k, grad in enumerate(pulled)}
        return outcome

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Each run draws the same random numbers, and the user's generator is left as it was."""
        device = self._given.device
        with (
            torch.random.fork_rng(
                [device] if device.type == "cuda" else [], bool(self._program.graph.draws)
            ),
            torch.autograd.set_detect_anomaly(False),
            torch_private.without_saved_tensor_hooks(),
            torch_private.restoring_autocast(),
        ):
            yield

    def difference(self, actual: Outcome, expected: Outcome) -> str:
        """In words, or nothing."""
        if actual.keys() != expected.keys():
            return "it has other gradients"
        nudged: Outcome = {}
        for name, want in expected.items():
            have = actual[name]
            if (have.shape, have.dtype) != (want.shape, want.dtype):
                return f"{name} has another shape or dtype"
            if name.startswith("gradient"):  # the loop also multiplies zeros by infinite slopes
                have = torch.where(want.isnan(), want, have)
                others = [t for k, t in expected.items() if k.startswith("gradient")]
                others.append(torch.ones_like(want))  # the upstream gradients are near 1
            else:
                others = self._tensors[: len(self._given.init.tensors)]
            # A value that cancels to zero is all rounding error of the larger ones that it is from.
            larger = [_norm(t.detach()) for t in others if t.is_floating_point()]
            scale = _norm(want) + 1e-2 * max(larger, default=0)
            allowed = min(_TOLERANCE * self._rounding, 0.05) * scale
            if _distance(have, want) > allowed:
                nudged = nudged or self.outcome(
                    self.run_captured, list(map(self._nudged, self._tensors))
                )
                moved = _norm(nudged[name].double() - want.double())
                if _distance(have, want) > allowed + _SENSITIVITY * moved:
                    return f"{name} differs"
        return ""

    def _nudged(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        factor = 1 + 2 * self._rounding * self._noise(tensor)
        return (tensor.detach() * factor).requires_grad_(tensor.requires_grad)


def _norm(tensor: Tensor) -> float:
    """Of its finite values."""
    return float(tensor.double().nan_to_num(0, 0, 0).norm())


def _distance(a: Tensor, b: Tensor) -> float:
    return _norm(a.double() - b.double()) if torch.equal(a.isfinite(), b.isfinite()) else torch.inf
