"""The order of a task's work in both passes of a `NestPlan`, whatever the language.

Forward saves the state every `interval` steps. Backward takes those segments from the last to the
first: it recomputes a segment's states, and then runs each of its steps again with its gradient.

Forward is given the operands, the first states, the final states and the outputs. Backward is given
the operands, and the gradients of the final states, the outputs, the first states and the operands.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rnnfuse.scan.compiler.nests.ir import Op
from rnnfuse.scan.compiler.nests.plan import NestPlan, Passes, TensorSlot, Transfer
from rnnfuse.scan.compiler.nests.schedule import Statement

ALIGNMENT = 64  # bytes

Lines = list[str]


class Source(NamedTuple):
    text: str
    scratch_bytes: int  # for each thread on a CPU, and for each task on a GPU
    state_bytes: int  # of one tile, as forward saves it


class PassPrinter(ABC):
    """Prints one pass. A `tensor` is the number of one that the pass is given.

    `ahead` is 1 or -1 where the same load follows at the next or the previous step, and else 0.
    """

    def __init__(self, plan: NestPlan, passes: Passes, interval: int) -> None:
        self.plan, self.passes, self.interval, self.scratch_bytes = plan, passes, interval, 0
        self.states = [Transfer(slot, slot.variable.value) for slot in plan.states]
        self.operands = [Transfer(slot, slot.variable.value) for slot in plan.operands]
        self.tensors: list[TensorSlot] = []

    def forward_task(self) -> Lines:
        plan = self.plan
        operands, firsts, finals, outputs = map(
            self._numbered, (self.operands, self.states, self.states, plan.results)
        )
        self._begin_step(self.passes.forward, self.states, plan.next_states)
        step = [
            *(self._save_segment() if self.passes.backward else ()),
            *self._load_operands(operands, varying=True, ahead=1),
            *self._statements(self.passes.forward),
            *(line for pair in outputs for line in self._store_result(*pair)),
            *self._copies(self.states, plan.next_states),
        ]
        return [
            *self._load_operands(operands, varying=False),
            *(line for pair in firsts for line in self._load_state(*pair)),
            *self._each_step(step),
            *(line for pair in finals for line in self._store_result(*pair)),
        ]

    def backward_task(self) -> Lines:
        plan, backward = self.plan, self.passes.backward
        assert backward
        operands = self._numbered(self.operands)
        of_finals, of_outputs = map(self._numbered, (backward.state_grads, backward.output_grads))
        of_firsts, of_operands = map(self._numbered, (backward.state_grads, backward.operand_grads))
        varying = [pair for pair in of_operands if pair[0].slot.varies]
        constant = [pair for pair in of_operands if not pair[0].slot.varies]

        recomputing, restoring = [], []
        if self.interval > 1:
            history = self._reserve(self.state_bytes * self.interval)
            self._begin_step(backward.advance, self.states, plan.next_states)
            advance = [
                *self._load_operands(operands, varying=True, ahead=1),
                *self._statements(backward.advance),
                *self._copies(self.states, plan.next_states),
            ]
            recomputing = self._recompute_segment(advance, history)
            restoring = self._restore_step(history)

        self._begin_step(backward.statements, backward.state_grads, backward.next_state_grads)
        step = [
            *restoring,
            *self._load_operands(operands, varying=True, ahead=0 if recomputing else -1),
            *(line for pair in of_outputs for line in self._load_grad(*pair, ahead=-1)),
            *(line for pair in varying for line in self._start_sum(*pair)),
            *self._statements(backward.statements),
            *(line for pair in varying for line in self._finish_sum(*pair)),
            *self._copies(backward.state_grads, backward.next_state_grads),
        ]
        segment = [*self._restore_segment(), *recomputing, *self._each_step_back(step)]
        return [
            *self._load_operands(operands, varying=False),
            *(line for pair in constant for line in self._start_sum(*pair)),
            *(line for pair in of_finals for line in self._load_grad(*pair)),
            *self._each_segment_back(segment),
            *(line for pair in constant for line in self._finish_sum(*pair)),
            *(line for pair in of_firsts for line in self._store_grad(*pair)),
        ]

    @property
    def state_bytes(self) -> int:
        return sum(self._bytes(op) for _, op in self.states)

    def _numbered(self, transfers: Sequence[Transfer]) -> list[tuple[Transfer, int]]:
        first = len(self.tensors)
        self.tensors += [slot for slot, _ in transfers]
        return [(transfer, first + k) for k, transfer in enumerate(transfers)]

    def _reserve(self, size: int) -> str:
        """The start of so many bytes of scratch memory."""
        start = self.scratch_bytes
        self.scratch_bytes += -(-size // ALIGNMENT) * ALIGNMENT
        return f"scratch + {start}"

    def _load_operands(
        self, operands: Iterable[tuple[Transfer, int]], varying: bool, ahead: int = 0
    ) -> Lines:
        chosen = [pair for pair in operands if pair[0].slot.varies == varying]
        return [line for pair in chosen for line in self._load_operand(*pair, ahead)]

    def _begin_step(  # noqa: B027
        self, statements: Sequence[Statement], olds: Sequence[Transfer], news: Sequence[Op]
    ) -> None:
        """Hears of the statements that are printed next, after which `news` replace `olds`."""

    @abstractmethod
    def _bytes(self, op: Op) -> int:
        """Of one tile."""

    @abstractmethod
    def _statements(self, statements: Iterable[Statement]) -> Lines: ...

    @abstractmethod
    def _copies(self, olds: Sequence[Transfer], news: Sequence[Op]) -> Lines: ...

    # The loops. Within one over steps, `t` is the step's place in time.

    @abstractmethod
    def _each_step(self, body: Lines) -> Lines: ...

    @abstractmethod
    def _each_segment_back(self, body: Lines) -> Lines: ...

    @abstractmethod
    def _each_step_back(self, body: Lines) -> Lines:
        """Of one segment."""

    @abstractmethod
    def _recompute_segment(self, advance: Lines, history: str) -> Lines:
        """Keeps the state before each of the segment's steps in `history`."""

    # Saved states.

    @abstractmethod
    def _save_segment(self) -> Lines:
        """If this step starts one, and the call has memory for it."""

    @abstractmethod
    def _restore_segment(self) -> Lines: ...

    @abstractmethod
    def _restore_step(self, history: str) -> Lines: ...

    # Moving tiles between the call's tensors and a task's own values.

    @abstractmethod
    def _load_operand(self, transfer: Transfer, tensor: int, ahead: int) -> Lines: ...

    @abstractmethod
    def _load_state(self, transfer: Transfer, tensor: int) -> Lines: ...

    @abstractmethod
    def _store_result(self, transfer: Transfer, tensor: int) -> Lines: ...

    @abstractmethod
    def _load_grad(self, transfer: Transfer, tensor: int, ahead: int = 0) -> Lines:
        """Several tasks compute a result that lacks an axis. The first gets its gradient."""

    @abstractmethod
    def _store_grad(self, transfer: Transfer, tensor: int) -> Lines: ...

    @abstractmethod
    def _start_sum(self, transfer: Transfer, tensor: int) -> Lines:
        """Of an operand's gradient, which statements then add to."""

    @abstractmethod
    def _finish_sum(self, transfer: Transfer, tensor: int) -> Lines: ...
