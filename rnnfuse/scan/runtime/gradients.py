"""Makes a program's gradients those of the loop, where a kernel's own backward pass would differ.

A kernel's backward pass runs as a whole, and takes zeros for a result that no loss uses. The loop
skips what is not used. So two autograd nodes stand around a program:

- a result requires a gradient only if it depends on a tensor that does;
- a tensor that no used result depends on gets `None`, so that an optimiser leaves it alone;
- where a zero meets an infinite slope and gives NaN, the gradients are taken again from the loop;
- and so are higher derivatives and batched gradients, which kernels do not compute.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import accumulate
from operator import or_
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rnnfuse.layer.tensors import describe
from rnnfuse.runtime.autograd import higher
from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.compiler.pointwise import differentiated_operands
from rnnfuse.scan.graph import VIEWS, Graph, Node, ancestry, closure
from rnnfuse.torch_private import bare_apply, is_plain_mode

Sources = tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]  # states, inputs, externals
Run = Callable[..., tuple[list[Tensor], list[Tensor]]]  # from `Sources` to states and outputs


class Dependencies:
    """Which sources each result depends on. Sets of sources and of results are bit masks."""

    def __init__(self, graph: Graph, multiplies_by_zeros: bool) -> None:
        self._graph, self._multiplies_by_zeros = graph, multiplies_by_zeros
        self._results = graph.next_states + graph.outputs
        self._forward = self._in_one_step(lambda node: node.operands)
        self._backward = self._in_one_step(differentiated_operands)
        self.after = lru_cache(maxsize=256)(self._after)
        self.leaves_work_unused = lru_cache(maxsize=16)(self._leaves_work_unused)

    def _in_one_step(self, operands_of: Callable[[Node], list[Node]]) -> list[int]:
        graph = self._graph
        sources = graph.states + graph.inputs + graph.draws + graph.externals
        masks = {node: node.is_differentiable << k for k, node in enumerate(sources)}
        for node in ancestry(self._results, masks):
            operands = (masks[operand] for operand in operands_of(node))
            masks[node] = reduce(or_, operands, 0) if node.is_differentiable else 0
        return [masks[node] for node in self._results]

    def read_settings(self) -> dict[str, object]:
        return {name: get() for name, get in self._graph.backward_settings.items()}

    def require_settings(self, at_forward: dict[str, object]) -> None:
        """The loop would read them in backward, but a kernel has had them since forward."""
        for code, value in self.read_settings().items():
            if repr(value) != repr(at_forward[code]):
                name = re.findall(r"\w+", code)[-1]
                raise RuntimeError(
                    f"`{name}`, which a Function's backward reads within `scan`, has changed since "
                    "the forward pass: change it before forward or after backward"
                )

    def _after(self, steps: int, has_lengths: bool, backward: bool) -> list[int]:
        """For each final state and each output. With `backward`, what its gradient reaches."""
        count = len(self._graph.states)
        states = tuple(node.is_differentiable << k for k, node in enumerate(self._graph.states))
        outputs, seen = [0] * len(self._graph.outputs), {states: 0}
        for done in range(1, steps + 1):
            masks = [
                reduce(
                    or_, (states[k] for k in range(count) if mask >> k & 1), mask >> count << count
                )
                for mask in (self._backward if backward else self._forward)
            ]
            outputs = list(map(or_, outputs, masks[count:]))
            states = tuple(map(or_, masks, states) if has_lengths else masks[:count])
            if (first := seen.setdefault(states, done)) < done:  # from here on they repeat
                states = list(seen)[first + (steps - first) % (done - first)]
                break
        return [*states, *outputs]

    def _leaves_work_unused(self, used: int) -> bool:
        """Whether some step computes something that the `used` results do not need."""

        def computed(roots: list[Node]) -> set[Node]:
            return set(closure(roots, lambda node: node.operands if node.requires_grad else ()))

        # This includes what only a comparison, a `detach` or a check of values reads.
        nodes = ancestry(self._results + self._graph.failures)
        work = {n for n in nodes if n.requires_grad and n.target and n.name not in VIEWS}

        # From the last step back: a state is needed only if the following step needs it.
        count, seen = len(self._graph.states), set()
        while used not in seen:
            seen.add(used)
            places = [k for k in range(len(self._results)) if used >> k & 1]
            if not work <= computed([self._results[k] for k in places]):
                return True
            read = reduce(or_, [self._backward[k] for k in places], 0)
            used = used >> count << count | read % (1 << count)
        return self._multiplies_by_zeros


@dataclass
class _Call:
    """What the two nodes of one call share."""

    dependencies: Dependencies
    reach: list[int]
    stepwise: Run
    ends: list[int]  # of the states and the inputs among the sources
    settings: dict[str, object]
    upstream: Sequence[Tensor | None] = ()
    used: int = 0
    from_loop: bool = False

    def split(self, tensors: Sequence[Tensor]) -> Sources:
        states, inputs = self.ends
        return tensors[:states], tensors[states:inputs], tensors[inputs:]

    def results_of_loop(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        final, outputs = self.stepwise(*self.split(tensors))
        return *final, *outputs


if TYPE_CHECKING:

    class _CallContext(torch.autograd.function.FunctionCtx):
        call: _Call
        needs_input_grad: tuple[bool, ...]
        saved_tensors: tuple[Tensor, ...]


def differentiable(
    dependencies: Dependencies, given: Arguments, sources: Sources, fused: Run, stepwise: Run
) -> tuple[list[Tensor], list[Tensor]]:
    """What `fused` makes of the sources, with the gradients that `stepwise` would have."""
    depends_on = dependencies.after(given.steps, given.lengths is not None, False)
    reach = dependencies.after(given.steps, given.lengths is not None, True)
    ends = list(accumulate(map(len, sources[:2])))
    call = _Call(dependencies, reach, stepwise, ends, dependencies.read_settings())
    tensors = [tensor for part in sources for tensor in part]
    entered = _enter(call, *tensors)
    final, outputs = fused(*call.split(entered))
    learning = sum(tensor.requires_grad << k for k, tensor in enumerate(tensors))
    results = final + outputs
    for k, (y, mask) in enumerate(zip(results, depends_on, strict=True)):
        if not mask & learning:
            results[k] = y.detach()
        elif not y.requires_grad:  # the compiler has dropped a dependence, as on an empty slice
            source = entered[(mask & learning).bit_length() - 1]
            results[k] = y + source[None][:0].sum().to(y)
    results = _leave(call, *results)
    return list(results[: len(final)]), list(results[len(final) :])


def _passed_through(
    ctx: "_CallContext", call: _Call, tensors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    ctx.call = call
    ctx.set_materialize_grads(False)
    aliases = tuple(map(Tensor.detach, tensors))
    pairs = zip(aliases, ctx.needs_input_grad[1:], strict=True)
    ctx.mark_non_differentiable(*[alias for alias, needed in pairs if not needed])
    return aliases


class rnnfuse_scan_results(torch.autograd.Function):
    """Backward meets this first."""

    @staticmethod
    def forward(ctx: "_CallContext", call: _Call, *results: Tensor) -> tuple[Tensor, ...]:
        return _passed_through(ctx, call, results)

    @staticmethod
    def backward(ctx: "_CallContext", *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        if call.settings:
            call.dependencies.require_settings(call.settings)
        call.upstream = grads
        call.used = sum(1 << k for k, grad in enumerate(grads) if grad is not None)
        is_ordinary = is_plain_mode() and not torch.is_grad_enabled() and describe(grads, -1)
        call.from_loop = not is_ordinary or (
            _is_capturing(grads) and call.dependencies.leaves_work_unused(call.used)
        )
        return None, *([None] * len(grads) if call.from_loop else grads)


class rnnfuse_scan_sources(torch.autograd.Function):
    @staticmethod
    def forward(ctx: "_CallContext", call: _Call, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*sources)
        return _passed_through(ctx, call, sources)

    @staticmethod
    def backward(ctx: "_CallContext", *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        upstream, call.upstream = call.upstream, ()
        reached = reduce(or_, [m for k, m in enumerate(call.reach) if call.used >> k & 1], 0)
        wanted = [bool(reached >> k & 1) and w for k, w in enumerate(ctx.needs_input_grad[1:])]
        kept = [grad if reached >> k & 1 else None for k, grad in enumerate(grads)]
        if call.from_loop or (call.dependencies.leaves_work_unused(call.used) and _has_nan(kept)):
            kept = higher.vjp(call.results_of_loop, ctx.saved_tensors, wanted, upstream)
        elif any(w and grad is None for w, grad in zip(wanted, kept, strict=True)):
            # The compiler has found a gradient to be zero, and the loop gives those zeros.
            triples = zip(wanted, kept, ctx.saved_tensors, strict=True)
            kept = [torch.zeros_like(t) if w and grad is None else grad for w, grad, t in triples]
        return None, *kept


def _is_capturing(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a CUDA graph is being captured, so that no value can be read."""
    on_gpu = any(tensor is not None and tensor.is_cuda for tensor in tensors)
    return on_gpu and torch.cuda.is_current_stream_capturing()


def _has_nan(tensors: Sequence[Tensor | None]) -> bool:
    sums = [tensor.sum() for tensor in tensors if tensor is not None]
    return bool(sums) and bool(reduce(torch.add, sums).isnan())


_enter, _leave = bare_apply(rnnfuse_scan_sources), bare_apply(rnnfuse_scan_results)
