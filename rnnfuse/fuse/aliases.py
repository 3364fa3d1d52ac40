"""Refuses a loop in which one object or one memory plays two parts.

Fused steps read all their inputs first and write all their outputs last, each in memory of its own.
That is the loop's result only if no step, and no write after the loop, could tell.
"""

from torch import Tensor

from rnnfuse.fuse.plan import LoopPlan, Span
from rnnfuse.fuse.scope import Scope
from rnnfuse.fuse.sharing import Sharing
from rnnfuse.fuse.site import Site
from rnnfuse.fuse.snapshot import tensors_in
from rnnfuse.fuse.state import State, Unsettled, memory
from rnnfuse.fuse.translate import KEEP_IT, READS_OUTPUT
from rnnfuse.layer.tensors import is_plain
from rnnfuse.scan.arguments import Arguments
from rnnfuse.scan.capture.dynamo import Found
from rnnfuse.scan.unfusable import Unfusable


def check_containers(plan: LoopPlan, span: Span, state: State, scope: Scope) -> None:
    """What was looked up ahead of the steps must not be what they change."""
    sources, targets, containers = plan.sources(span), plan.targets(span), state.carrier.containers
    read = sources + [listed for listed, _ in span.steps.lists]
    seen = *read, *scope.looked_into, *map(scope.variables.get, plan.invariant), *containers
    filled, lists = set(map(id, targets)), [id(value) for value in seen if type(value) is list]
    if len(filled) < len(targets) or not filled.isdisjoint(lists):
        raise Unfusable(READS_OUTPUT.format("a list"), KEEP_IT)
    if not state.carrier.slots:
        return
    changing = [*state.in_slots, *tensors_in(state.in_slots), *containers]
    if not set(map(_identity, changing)).isdisjoint(map(_identity, read + targets)):
        raise Unfusable("the loop replaces a sequence that it indexes by the step", KEEP_IT)


def check_outputs(shared: Sharing, watched: int) -> None:
    """`watched` steps have run in Python just before."""
    if shared.gathers_view:
        problem = "the loop gathers a tensor that shares memory with an input or another output"
        raise Unfusable(problem, "Gather a `clone()` of it.")
    if shared.gathers_old_state and watched <= shared.delays:
        raise Unsettled("the loop gathers a state from before its start")


def check_writes(plan: LoopPlan, span: Span, state: State, shared: Sharing, found: Found) -> None:
    """A tensor that the steps change in place must be theirs alone."""
    targets = [target for target in plan.targets(span) if type(target) is not list]
    if not (targets or state.written):
        return
    used: list[object] = [*state.tensors, *targets, *found.captured.externals(found.arguments)]
    for source in (*plan.sources(span), *span.steps.columns):
        used += source if isinstance(source, (list, tuple)) else [source]
    used += state.not_carried
    identities = list(map(_identity, used))
    written = [state.tensors[k] for k in state.written] + list(tensors_in(targets))
    is_shared = not shared.shared.isdisjoint(state.written)
    is_shared |= any(identities.count(_identity(tensor)) > 1 for tensor in written)
    is_shared |= any(map(_overlaps_itself, tensors_in(targets)))
    if is_shared or any(tensor.is_leaf and tensor.requires_grad for tensor in written):
        problem = "the loop writes in place to a tensor that it also uses in another way"
        raise Unfusable(problem, f"Compute a new tensor. {KEEP_IT}")


def check_later_writes(site: Site, scope: Scope, given: Arguments, found: Found) -> None:
    """Backward may read any input or weight again, even one that the loop's own would not."""
    read = [*given.inputs, *found.captured.externals(found.arguments)]
    if not any(tensor.requires_grad for tensor in (*given.init.tensors, *read)):
        return
    written = [value for value in map(scope.value, site.written_after) if isinstance(value, Tensor)]
    if not set(map(_identity, read)).isdisjoint(map(_identity, written)):
        problem = "later code writes in place to a tensor that the loop reads"
        raise Unfusable(problem, "Compute a new tensor there.")


def _overlaps_itself(tensor: Tensor) -> bool:
    """Whether two of its elements may have one address, as after `expand` or `unfold`."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _identity(value: object) -> int:
    """A tensor has that of its views."""
    return memory(value) if isinstance(value, Tensor) and is_plain(value) else id(value)
