"""What a loop carries from step to step, as the flat tuple of tensors that `scan` takes."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from rnnfuse import torch_private
from rnnfuse.fuse import traced
from rnnfuse.fuse.plan import LoopPlan
from rnnfuse.fuse.scope import Scope, Unknown
from rnnfuse.fuse.snapshot import Snapshot, tensors_in
from rnnfuse.fuse.traced import (
    Accumulated,
    AssignedSlot,
    Carrier,
    Layout,
    Nested,
    Overwritten,
    Rebound,
    Same,
    TensorLayout,
)
from rnnfuse.layer.tensors import is_plain
from rnnfuse.scan.unfusable import Unfusable
from rnnfuse.torch_private import SideEffect

_USE_TENSORS = "Carry only tensors from step to step, or tuples, lists and dicts of them."


class Unsettled(Unfusable):
    """Another step in Python may remove the cause."""


class State:
    """`before` is a snapshot from one step earlier, if that step has run in Python."""

    def __init__(
        self, plan: LoopPlan, scope: Scope, before: Snapshot | None, left_out: Collection[int] = ()
    ) -> None:
        """`left_out` are the numbers of the slots whose values no step needs from the last."""
        self._plan, self._before = plan, before
        self.tensors: list[Tensor] = []
        self.tensor_layouts: list[TensorLayout] = []
        self.owners: list[str | int] = []  # of each tensor: a variable's name, or a slot's number
        self.has_lists = False  # or dictionaries, which each step makes anew
        variables = []
        for name in plan.carried:
            old = before.variables[name] if before else Unknown
            variables.append(self._layout(name, scope.variables.get(name, Unknown), old))
        slots = []
        self.in_slots: list[object] = []
        self.not_carried: list[Tensor] = []  # the tensors of the slots that are left out
        for number, change in enumerate(before.changes() if before else ()):
            if number in left_out:
                self.not_carried += tensors_in([change.new])
            layout = None if number in left_out else self._layout(number, change.new, change.old)
            slots.append(AssignedSlot(change.holder, change.key, layout))
            self.in_slots.append(change.new)
        containers = {
            id(slot.holder): slot.holder for slot in slots if traced.is_container(slot.holder)
        }
        # The places of the tensors that steps change in place.
        self.written = [k for k, layout in enumerate(self.tensor_layouts) if layout is not Rebound]
        self.carrier = Carrier(
            tuple(variables), tuple(slots), (*containers.values(),), (*self.tensor_layouts,)
        )

    def _layout(self, owner: str | int, value: Any, old: Any) -> Layout:
        if isinstance(value, Tensor):
            if not is_plain(value):
                problem = "the loop's state is sparse, or of a tensor subclass"
                raise Unsettled(problem, "Carry plain tensors.")
            self.tensor_layouts.append(self._tensor_layout(owner, value, old))
            self.tensors.append(value)
            self.owners.append(owner)
            return self.tensor_layouts[-1]
        is_equal = type(value) in (int, float, str) and type(old) is type(value) and old == value
        if self._before and (value is old or is_equal):
            return Same(value)
        container = type(value)
        is_tuple = container is tuple or (
            tuple in container.__bases__ and hasattr(value, "_fields")
        )
        if not (is_tuple or (self._before and container in (list, dict))):
            what = f"`{owner}`" if isinstance(owner, str) else "an attribute or an item"
            problem = f"the loop changes {what}, which holds a Python {container.__name__}"
            raise Unsettled(problem, _USE_TENSORS)
        self.has_lists |= not is_tuple
        keys = tuple(value) if container is dict else range(len(value))
        is_alike = type(old) is container and len(old) == len(value)
        is_alike = is_alike and (container is not dict or tuple(old) == keys)
        parts = [self._layout(owner, value[key], old[key] if is_alike else Unknown) for key in keys]
        return Nested(container, tuple(keys) if container is dict else (), tuple(parts))

    def _tensor_layout(self, owner: str | int, tensor: Tensor, old: object) -> TensorLayout:
        is_augmented = owner in self._plan.augmented
        if self._before is None or not (isinstance(old, Tensor) and is_plain(old)):
            if is_augmented:
                raise Unsettled(f"the loop may change `{owner}` in place")
            return Rebound
        if not (self._before.was_written(old) or (is_augmented and old.is_inference())):
            return Rebound
        if tensor is old:
            return Accumulated
        # A view of the old tensor would go on changing it. `scan` refuses that write.
        return Rebound if memory(tensor) == memory(old) else Overwritten

    @property
    def signature(self) -> object:
        """Unless this has changed, a step that was refused would be refused again."""
        tensors = [(t.shape, t.stride(), t.dtype, t.device) for t in self.tensors]
        return tensors, self.tensor_layouts, self.owners, [slot.key for slot in self.carrier.slots]

    def is_undone(self, effect: SideEffect) -> bool:
        """Whether `traced.leave` puts back, or checks, all that this has changed."""
        slots = [slot for slot in self.carrier.slots if id(slot.holder) == effect.target]
        if slots:
            is_container = traced.is_container(slots[0].holder)
            return is_container or effect.attributes <= {slot.key for slot in slots}
        containers = set(map(id, self.carrier.containers))
        return any(
            id(torch_private.buffer_bookkeeping(module)) == effect.target
            and id(torch_private.buffers_of(module)) in containers
            for module in (self._before.modules if self._before else ())
        )

    def store(self, final: Sequence[Tensor]) -> dict[str, object]:
        """Puts the last state into the slots, and returns the values of the variables."""
        tensors = list(final)
        for k in self.written:
            if self.tensor_layouts[k] is Accumulated:
                tensors[k] = self.tensors[k].copy_(final[k])
        remaining = iter(tensors)
        layouts = zip(self._plan.carried, self.carrier.variables, strict=True)
        variables = {
            name: traced.filled(layout, remaining)
            for name, layout in layouts
            if not isinstance(layout, Same)
        }
        for slot in self.carrier.slots:
            if slot.layout is not None:
                slot.set(traced.filled(slot.layout, remaining))
        return variables


def memory(tensor: Tensor) -> int:
    """Equal for tensors that may overlap."""
    return tensor.untyped_storage().data_ptr()
