"""The part of a step that runs as loop nests: which plan and tiling it takes, and its launch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from rnnfuse import _cpu
from rnnfuse.backends import cpu_compiler, selection
from rnnfuse.backends.windows import prefer_huge_pages
from rnnfuse.layer.tensors import admitted
from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.compiler.cost import Cost, Estimator
from rnnfuse.scan.compiler.nests import cpp_kernel
from rnnfuse.scan.compiler.nests.axes import Axis
from rnnfuse.scan.compiler.nests.choice import Sizes, best_plan, best_tiling, estimate, interval
from rnnfuse.scan.compiler.nests.layout import NestTiling
from rnnfuse.scan.compiler.nests.passes import Source
from rnnfuse.scan.compiler.nests.plan import Backward, NestPlan, TensorSlot
from rnnfuse.scan.graph import Graph, Node
from rnnfuse.scan.runtime.kernel import Computed, Description, NeedsLoop, Settings
from rnnfuse.torch_private import any_requires_grad, bare_apply

_WORTH_COMPILING = 1.5  # how much faster another tiling must be than one that is compiled
_WORTH_A_THREAD = 2e-5  # seconds of work
_HUGE_PAGE = 2 << 20  # bytes


class PlannedKernel:
    """What loop nests are to a `Program`, on any device."""

    reads_results = False
    works_in_place = False

    def __init__(self, graph: Graph, plan: NestPlan, dtype: torch.dtype) -> None:
        self.graph, self.plan, self.dtype, self.device = graph, plan, dtype, graph.states[0].device
        self.operands = [slot.node for slot in plan.operands if slot.node is not plan.active]
        self.returned = [slot.node for slot in plan.outputs]
        self.batch_first = set(self.returned)
        moved = [slot.node for slot in plan.operands + plan.outputs if slot.varies]
        self.values_per_step = sum(node.shape.numel() for node in moved) // graph.batch + 1

    def _cost(self, estimator: Estimator, seconds: float) -> Cost:
        """From the `seconds` of one step of inference."""
        if not estimator.training:
            return Cost(seconds_per_step=seconds)
        # Backward computes each step again, and once more if not every state is saved.
        every = interval(self.plan, recompute=False, batch=estimator.batch)
        moved = estimator.bytes(self.operands_that_vary() + self.returned, with_views=True)
        saved = estimator.bytes(self.graph.states) / every
        return Cost(0, seconds * (4 + (every > 1)), 0, saved + 2 * moved)

    def operands_that_vary(self) -> list[Node]:
        return [node for node in self.operands if node.varies]


class NestKernel(PlannedKernel):
    """Loop nests in C++, on a CPU."""

    def __init__(self, graph: Graph, narrowest: int, batch: int, has_lengths: bool) -> None:
        self.isa = selection.get("cpu").isa  # type: ignore[attr-defined]
        super().__init__(graph, *best_plan(graph, narrowest, has_lengths, self._sizes(batch)))
        moved = self.operands_that_vary() + self.returned
        same_type = all(node.dtype in (self.dtype, torch.int64) for node in moved)
        self.works_in_place = same_type and not has_lengths
        self._tilings: list[NestTiling] = []
        self.compiled = cache(self._compile)

    def _sizes(self, batch: int) -> Sizes:
        threads, vector_bytes = torch.get_num_threads(), _cpu.vector_bytes[self.isa]
        return Sizes(batch, threads, vector_bytes, training=torch.is_grad_enabled())

    def cost(self, estimator: Estimator) -> Cost:
        sizes = self._sizes(estimator.batch)._replace(threads=1, training=estimator.training)
        tiling = best_tiling(self.plan, self.dtype, sizes)
        seconds = estimate(self.plan, tiling, sizes)  # it has counted backward's statements
        return self._cost(estimator, 0)._replace(seconds_per_step=seconds)

    def prepare(self, settings: Settings) -> "PreparedNests":
        """A new batch size keeps a tiling that is compiled, unless another is far better."""
        sizes = self._sizes(settings.batch)

        def seconds(tiling: NestTiling) -> float:
            return estimate(self.plan, tiling, sizes)

        best = best_tiling(self.plan, self.dtype, sizes)
        if min(map(seconds, self._tilings), default=math.inf) > _WORTH_COMPILING * seconds(best):
            self._tilings.append(best)
        tiling = min(self._tilings, key=seconds)
        return PreparedNests(
            self, tiling, settings, estimate(self.plan, tiling, sizes._replace(threads=1))
        )

    def _compile(
        self, tiling: NestTiling, wanted: tuple[bool, ...] | None, every: int
    ) -> "_Compiled":
        passes = self.plan.passes(wanted)
        source = cpp_kernel.source(self.plan, passes, tiling, self.dtype, every)
        return _Compiled(cpu_compiler.load_unit(source.text, self.isa), source, passes.backward)


class _Compiled(NamedTuple):
    address: int  # of its passes
    source: Source
    backward: Backward | None


class _CompiledPasses(Protocol):
    @property
    def source(self) -> Source: ...

    @property
    def backward(self) -> Backward | None: ...


Compiled = TypeVar("Compiled", bound=_CompiledPasses)


def _empty(shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Faulting in small pages would take longer than a narrow step's kernel."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.nbytes > _HUGE_PAGE:
        prefer_huge_pages([tensor])
    return tensor


def _admitted_operands(tensors: list[Tensor]) -> Sequence[Tensor]:
    """`admitted`, for what `_Layout.given` returns. It would copy a batch-first tensor."""
    flipped = [k for k, tensor in enumerate(tensors) if not tensor.is_contiguous()]
    for k in flipped:
        tensors[k] = tensors[k].transpose(0, 1)
    tensors = list(admitted(tensors))
    for k in flipped:
        tensors[k] = tensors[k].transpose(0, 1)
    return tensors


# An `Argument` of csrc/cpu/nest_call.h: the address, `thread_bytes` and `is_batch_first`.
_Argument = tuple[int, int, bool]


def _shared(tensor: Tensor | None) -> _Argument:
    """The one copy of a tensor that all threads use."""
    return (0, 0, False) if tensor is None else (tensor.data_ptr(), 0, not tensor.is_contiguous())


class _Layout:
    """Between a tensor of the step and its `TensorSlot`. Usually that takes no copy."""

    def __init__(
        self, slot: TensorSlot, batch: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        def size(factor: Axis | int) -> int:
            return factor if isinstance(factor, int) else batch if factor.is_batch else factor.size

        time, places = [-1] * slot.varies, range(len(slot.factors))
        order = sorted(places, key=lambda k: [*slot.outer, slot.factors[k]].index(slot.factors[k]))
        self.slot, self.dtype = slot, torch.int64 if slot.is_integer else dtype
        self._device = device
        self.takes_batch_first = False  # set for a kernel that does
        self.shape = [math.prod(map(size, factors)) for factors in slot.pattern]
        self.is_in_order = order == list(places)
        self._factored = time + [size(factor) for factor in slot.factors]
        self._order = [0] * slot.varies + [k + slot.varies for k in order]

    def given(self, tensor: Tensor) -> Tensor:
        if not self.is_in_order:
            tensor = tensor.reshape(self._factored).permute(self._order)
        if tensor.dtype != self.dtype or tensor.device != self._device:  # a scalar may be a CPU's
            tensor = tensor.to(self._device, self.dtype)
        if self.takes_batch_first and tensor.transpose(0, 1).is_contiguous():
            return tensor
        return tensor.contiguous()

    def empty(self, steps: int) -> Tensor:
        shape = self.shape
        if not self.is_in_order:
            shape = [self._factored[k] for k in self._order[self.slot.varies :]]
        return _empty([steps] * self.slot.varies + shape, self.dtype, self._device)

    def result(self, tensor: Tensor) -> Tensor:
        if not self.is_in_order:
            back = sorted(range(len(self._order)), key=self._order.__getitem__)
            tensor = tensor.permute(back).reshape([-1] * self.slot.varies + self.shape)
        return tensor if tensor.dtype == self.slot.node.dtype else tensor.to(self.slot.node.dtype)


class PreparedPlan(ABC, Generic[Compiled]):
    """The tensors of both passes, for one batch size. A subclass compiles and launches them."""

    is_bounded = False
    backend: str

    def __init__(self, kernel: PlannedKernel, tile_size: int, settings: Settings) -> None:
        plan, batch = kernel.plan, settings.batch
        self._plan, self._settings, self.device = plan, settings, kernel.device
        self._interval = interval(plan, settings.recompute, batch)
        self.operands, self.states, self.outputs = (
            [_Layout(slot, batch, kernel.dtype, kernel.device) for slot in slots]
            for slots in (plan.operands, plan.states, plan.outputs)
        )
        self._sizes = plan.axis_sizes(batch)
        self._tiles = -(-self._sizes[-1] // tile_size)
        self._tasks = math.prod(self._sizes[:-1]) * self._tiles

    def __call__(self, given: Arguments, known: dict[Node, Tensor], fills: bool) -> Computed:
        if self._plan.active:
            known[self._plan.active] = given.active
        layouts = self.operands + self.states
        tensors = _admitted_operands([each.given(known[each.slot.node]) for each in layouts])
        wanted = None
        if torch.is_grad_enabled():
            wanted = tuple(tensor.requires_grad for tensor in tensors[: len(self.operands)])
        compiled = self._compiled(wanted)
        if wanted is not None and any_requires_grad(*tensors):
            results = _apply(self, compiled, given.steps, *tensors)
        else:
            results = self.forward(compiled, given.steps, tensors, None)
        results = [
            each.result(y) for each, y in zip(self.states + self.outputs, results, strict=True)
        ]
        final, sequences = results[: len(self.states)], results[len(self.states) :]
        return Computed(final, list(map(given.filled, sequences)) if fills else sequences)

    def saved_bytes(self, compiled: Compiled, steps: int) -> int:
        return self._tasks * -(-steps // self._interval) * compiled.source.state_bytes

    def forward(
        self, compiled: Compiled, steps: int, tensors: Sequence[Tensor], saved: Tensor | None
    ) -> tuple[Tensor, ...]:
        results = [each.empty(steps) for each in self.states + self.outputs]
        if not self._run_forward(compiled, steps, [*tensors, *results], saved):
            raise NeedsLoop("an index is out of range, or an integer is divided by zero")
        return tuple(results)

    def backward(
        self,
        compiled: Compiled,
        steps: int,
        tensors: Sequence[Tensor],
        saved: Tensor,
        grads: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        """Of the operands and the first states, from those of the final states and the outputs."""
        backward, plan = compiled.backward, self._plan
        assert backward
        upstream = dict(zip(plan.states + plan.outputs, admitted(grads), strict=True))
        given = dict(zip(plan.operands + plan.states, tensors, strict=True))
        read: list[Tensor | None] = [given[slot] for slot in plan.operands]
        read += [upstream[slot] for slot, _ in backward.state_grads + backward.output_grads]
        written = {slot: given[slot] for slot, _ in backward.state_grads + backward.operand_grads}
        sums = self._run_backward(compiled, steps, read, written, saved)
        totals = {slot: p.sum(0) if p.shape[0] > 1 else p[0] for slot, p in sums.items()}
        return [totals.get(slot) for slot in given]

    @abstractmethod
    def _compiled(self, wanted: tuple[bool, ...] | None) -> Compiled:
        """`wanted` is as in `NestPlan.passes`."""

    @abstractmethod
    def _run_forward(
        self, compiled: Compiled, steps: int, tensors: list[Tensor], saved: Tensor | None
    ) -> bool:
        """False if an index was out of range, or an integer was divided by zero."""

    @abstractmethod
    def _run_backward(
        self,
        compiled: Compiled,
        steps: int,
        read: Sequence[Tensor | None],
        written: dict[TensorSlot, Tensor],
        saved: Tensor,
    ) -> dict[TensorSlot, Tensor]:
        """The gradient of each `written` tensor, as a stack of parts that sum to it."""


class PreparedNests(PreparedPlan[_Compiled]):
    backend = "cpu"

    def __init__(
        self, kernel: NestKernel, tiling: NestTiling, settings: Settings, seconds: float
    ) -> None:
        super().__init__(kernel, tiling.size, settings)
        self._kernel, self._tiling, self._seconds_per_step = kernel, tiling, seconds
        for each in self.operands:
            each.takes_batch_first = each.is_in_order and cpp_kernel.takes_batch_first(each.slot)
        self.is_bounded = all(each.is_in_order for each in self.operands + self.outputs)

    def _compiled(self, wanted: tuple[bool, ...] | None) -> _Compiled:
        return self._kernel.compiled(self._tiling, wanted, self._interval)

    def _run_forward(
        self, compiled: _Compiled, steps: int, tensors: list[Tensor], saved: Tensor | None
    ) -> bool:
        places = list(map(_shared, tensors))
        return self._run(compiled, 0, steps, self._division(steps), places, saved)

    def _run_backward(
        self,
        compiled: _Compiled,
        steps: int,
        read: Sequence[Tensor | None],
        written: dict[TensorSlot, Tensor],
        saved: Tensor,
    ) -> dict[TensorSlot, Tensor]:
        places = list(map(_shared, read))
        plan, (threads, group) = self._plan, self._division(steps)
        sums = {}
        for slot, like in written.items():
            if cpp_kernel.has_one_writer(slot, plan):
                sums[slot] = _empty([1, *like.shape], like.dtype, like.device)
            else:  # threads that may add to the same place each get a copy
                is_apart = len(slot.outer) == len(plan.axes) - 1 and group == self._tiles
                sums[slot] = like.new_zeros(1 if is_apart else threads, *like.shape)
            thread_bytes = like.nbytes if sums[slot].shape[0] > 1 else 0
            places.append((sums[slot].data_ptr(), thread_bytes, False))
        self._run(compiled, 1, steps, (threads, group), places, saved)
        return sums

    def _division(self, steps: int) -> tuple[int, int]:
        """How many threads run, and how many tasks in a row go to one."""
        useful = int(steps * self._seconds_per_step / _WORTH_A_THREAD)
        threads = max(min(torch.get_num_threads(), self._tasks, useful), 1)
        outer = self._tasks // self._tiles
        return threads, self._tiles if outer % threads == 0 or outer >= 8 * threads else 1

    def _run(
        self,
        compiled: _Compiled,
        number: int,
        steps: int,
        division: tuple[int, int],
        places: list[_Argument],
        saved: Tensor | None,
    ) -> bool:
        threads, group = division
        return _cpu.run_nests(
            compiled.address,
            number,
            steps,
            -(-steps // self._interval),
            self._settings.reverse,
            self._tasks,
            group,
            threads,
            torch.get_num_threads(),
            self._sizes,
            places,
            0 if saved is None else saved.data_ptr(),
            compiled.source.scratch_bytes,
        )

    def explain(self, given: Arguments) -> Description:
        kernel, tiling, threads = self._kernel, self._tiling, self._division(given.steps)[0]
        passes = self._plan.passes(None)
        axes = " x ".join(map(str, self._sizes))
        lanes = "across the tile" if tiling.across_tile else "within each sequence"
        return Description(
            place=f"{str(kernel.dtype).removeprefix('torch.')} on cpu: cpu/{kernel.isa}, "
            + (f"{threads} threads" if threads > 1 else "one thread"),
            contents=f"as {len(passes.forward)} loop nests: parallel axes {axes}, in tiles of "
            f"{tiling.size}, lanes {lanes}, state saved for backward every {self._interval}",
            source=cpp_kernel.source(self._plan, passes, tiling, kernel.dtype, self._interval).text,
        )


if TYPE_CHECKING:

    class _NestsContext(torch.autograd.function.FunctionCtx, Generic[Compiled]):
        call: tuple[PreparedPlan[Compiled], Compiled, int]
        shapes: list[torch.Size]
        dtypes: list[torch.dtype]
        needs_input_grad: tuple[bool, ...]
        saved_tensors: tuple[Tensor, ...]


class rnnfuse_scan_nests(torch.autograd.Function):
    """The autograd node of loop nests. A profile shows it under this class's name.

    `gradients.py` keeps higher derivatives and batched gradients away from it.
    """

    @staticmethod
    def forward(
        ctx: "_NestsContext[Compiled]",
        prepared: PreparedPlan[Compiled],
        compiled: Compiled,
        steps: int,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        size = prepared.saved_bytes(compiled, steps)
        saved = _empty([size], torch.uint8, prepared.device)
        results = prepared.forward(compiled, steps, tensors, saved)
        ctx.call, ctx.shapes = (prepared, compiled, steps), [t.shape for t in (*tensors, saved)]
        ctx.dtypes = [t.dtype for t in (*tensors, saved)]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, saved)
        return results

    @staticmethod
    def backward(
        ctx: "_NestsContext[Compiled]", *grads: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        (prepared, compiled, steps), everything = ctx.call, admitted(ctx.saved_tensors)
        expected = list(zip(ctx.shapes, ctx.dtypes, strict=True))
        has_moved = any(t.device != prepared.device for t in everything)
        if [(t.shape, t.dtype) for t in everything] != expected or has_moved:
            raise RuntimeError("a tensor that `scan` used has been resized or converted since")
        return (
            None,
            None,
            None,
            *prepared.backward(compiled, steps, everything[:-1], everything[-1], grads),
        )


_apply = bare_apply(rnnfuse_scan_nests)
