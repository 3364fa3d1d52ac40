"""Loop nests on a GPU: which plan and tiling a step takes there, and the launch of its passes."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from rnnfuse.layer import BackendUnavailable
from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.compiler.cost import Cost, Estimator
from rnnfuse.scan.compiler.nests import blocks, triton_kernel
from rnnfuse.scan.compiler.nests.choice import plans
from rnnfuse.scan.compiler.nests.ir import MAY_FAIL
from rnnfuse.scan.compiler.nests.passes import Source
from rnnfuse.scan.compiler.nests.plan import Backward, Passes, TensorSlot
from rnnfuse.scan.compiler.nests.schedule import Statement
from rnnfuse.scan.compiler.nests.triton_kernel import BACKWARD, Kernels, lacking_axes
from rnnfuse.scan.graph import Graph
from rnnfuse.scan.runtime.kernel import Description, Settings
from rnnfuse.scan.runtime.nest_kernel import PlannedKernel, PreparedPlan
from rnnfuse.scan.unfusable import Unfusable

# A guess, not a measurement: about one round trip to the second-level cache.
_STATEMENT_SECONDS = 2e-7
_LARGEST_SIZE = 2**31 - 1  # of the batch, the length and the grid. Offsets have 64 bits.


class TritonNestKernel(PlannedKernel):
    def __init__(self, graph: Graph, narrowest: int, has_lengths: bool) -> None:
        """It takes the parallel axes that leave the least work to one member of a tile."""
        plan, dtype = min(
            plans(graph, narrowest, has_lengths),
            key=lambda planned: (blocks.largest_block(planned[0]), len(planned[0].axes)),
        )
        blocks.require_fit(plan)
        super().__init__(graph, plan, dtype)
        terms = [term for statement in plan.passes(None).forward for term in statement.body]
        self.reads_results = any(term.op in MAY_FAIL for term in terms)

    def cost(self, estimator: Estimator) -> Cost:
        plan, tile_size = self.plan, blocks.block_tiling(self.plan, estimator.batch).size
        tasks_along = _tasks_along(plan.axis_sizes(estimator.batch), tile_size)

        def seconds(statement: Statement) -> float:
            elements = blocks.block_size(blocks.extents_of(statement, tile_size).values())
            work = math.prod(tasks_along) * elements * len(statement.body)
            turns = math.prod(blocks.colliding_loops(statement, tile_size).values())
            return turns * (_STATEMENT_SECONDS + work * estimator.rates.primitive)

        forward = sum(map(seconds, plan.passes(None).forward))
        cost = self._cost(estimator, forward)
        if not estimator.training:
            return cost
        backward = plan.passes(tuple(s.variable.requires_grad for s in plan.operands)).backward
        assert backward
        parts = {True: 0, False: 0}  # bytes of gradients, by whether they vary with time
        for slot, _ in backward.operand_grads:
            count = math.prod(tasks_along[axis.number] for axis in lacking_axes(slot, plan))
            parts[slot.varies] += (count - 1) * estimator.bytes([slot.node], with_views=True)
        return cost._replace(
            seconds_per_step=forward + sum(map(seconds, backward.advance + backward.statements))
        ).plus(Cost(bytes=parts[False], bytes_per_step=parts[True]))

    def prepare(self, settings: Settings) -> "PreparedTritonNests":
        return PreparedTritonNests(self, blocks.block_tiling(self.plan, settings.batch), settings)


def _tasks_along(sizes: Sequence[int], tile_size: int) -> list[int]:
    return [*sizes[:-1], -(-sizes[-1] // tile_size)]


class _Compiled(NamedTuple):
    launchers: list[Callable[[int, Sequence[Tensor | None]], None]]  # forward, and any backward
    source: Source
    backward: Backward | None


class PreparedTritonNests(PreparedPlan[_Compiled]):
    backend = "triton"

    def __init__(
        self, kernel: TritonNestKernel, tiling: blocks.BlockTiling, settings: Settings
    ) -> None:
        super().__init__(kernel, tiling.size, settings)
        self._kernel, self._tiling = kernel, tiling
        self._tasks_along = _tasks_along(self._sizes, tiling.size)
        self._compile_once = cache(self._compile)

    def _compiled(self, wanted: tuple[bool, ...] | None) -> _Compiled:
        return self._compile_once(wanted)

    def _kernels(self, passes: Passes) -> Kernels:
        options = triton_kernel.Options(
            self._kernel.dtype, self._tiling.size, self._interval, self._settings.reverse
        )
        return triton_kernel.kernels(self._plan, passes, options)

    def _compile(self, wanted: tuple[bool, ...] | None) -> _Compiled:
        from rnnfuse.backends.triton.generated import TEST_RUN_STEPS, Launch, tried

        _require_size(max(self._settings.batch, self._tasks))
        passes = self._plan.passes(wanted)
        try:
            source, tensors = self._kernels(passes)
        except Unfusable as refusal:  # of these gradients only
            raise BackendUnavailable(refusal.problem) from None
        compiled = _Compiled([], source, passes.backward)
        layouts = {each.slot: each for each in self.operands + self.states + self.outputs}
        # `failed`, `saved` and `scratch`
        dtypes = [torch.int64, torch.uint8, torch.uint8]
        sizes = [1, self.saved_bytes(compiled, TEST_RUN_STEPS), self._tasks * source.scratch_bytes]

        def launch(name: str, slots: list[TensorSlot]) -> Launch:
            counts = [
                math.prod(layouts[s].shape) * (TEST_RUN_STEPS if s.varies else 1) for s in slots
            ]
            if name == BACKWARD and (backward := passes.backward):
                written = len(backward.state_grads + backward.operand_grads)
                for k in range(len(slots) - written, len(slots)):
                    counts[k] *= self._parts(slots[k])
            return Launch(
                source=source.text,
                name=name,
                device=self.device,
                programs=self._tasks,
                warps=self._tiling.warps,
                batch=self._settings.batch,
                dtypes=dtypes + [layouts[slot].dtype for slot in slots],
                test_run_sizes=sizes + counts,
            )

        return compiled._replace(launchers=[*tried([launch(*pair) for pair in tensors.items()])])

    def _parts(self, slot: TensorSlot) -> int:
        """How many tasks add to each element of its gradient."""
        return math.prod(self._tasks_along[axis.number] for axis in lacking_axes(slot, self._plan))

    def _scratch(self, compiled: _Compiled) -> Tensor | None:
        size = self._tasks * compiled.source.scratch_bytes
        return torch.empty(size, dtype=torch.uint8, device=self.device) if size else None

    def _run_forward(
        self, compiled: _Compiled, steps: int, tensors: list[Tensor], saved: Tensor | None
    ) -> bool:
        _require_size(steps)
        failed = None
        if self._kernel.reads_results:
            failed = torch.zeros(1, dtype=torch.int64, device=self.device)
        compiled.launchers[0](steps, [failed, saved, self._scratch(compiled), *tensors])
        return failed is None or not failed.item()

    def _run_backward(
        self,
        compiled: _Compiled,
        steps: int,
        read: Sequence[Tensor | None],
        written: dict[TensorSlot, Tensor],
        saved: Tensor,
    ) -> dict[TensorSlot, Tensor]:
        sums = {s: like.new_zeros(self._parts(s), *like.shape) for s, like in written.items()}
        compiled.launchers[1](steps, [None, saved, self._scratch(compiled), *read, *sums.values()])
        return sums

    def explain(self, given: Arguments) -> Description:
        passes, (size, warps) = self._plan.passes(None), self._tiling
        precision = str(self._kernel.dtype).removeprefix("torch.")
        return Description(
            place=f"{precision} on {self.device}: triton/nests programs={self._tasks} {warps=}",
            contents=f"as {len(passes.forward)} loop nests: parallel axes "
            f"{' x '.join(map(str, self._sizes))}, in tiles of {size}, "
            f"state saved for backward every {self._interval}",
            source=self._kernels(passes).source.text,
        )


def _require_size(size: int) -> None:
    if size > _LARGEST_SIZE:
        raise BackendUnavailable(f"a GPU kernel takes at most {_LARGEST_SIZE} sequences or steps")
