"""Why a step runs as the plain loop, in words that its author can act on."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from rnnfuse.runtime.reporting import LIBRARIES

MOVE_IT_OUT = (
    "Move it before or after `scan` if it does not need the state, or write it another way."
)
REPORT_IT = "This is a fault in rnnfuse: please report it."


class Origin(NamedTuple):
    """An operation as the user wrote it, and where."""

    operation: str
    file: str
    line: int

    @classmethod
    def innermost(cls, operation: str, stack: Iterable[tuple[str, int]]) -> "Origin | None":
        """The last of the user's own frames in a stack of (file, line)."""
        own = [(file, line) for file, line in stack if not file.startswith((*LIBRARIES, "<frozen"))]
        return cls(operation, *own[-1]) if own else None


Refusal = TypeVar("Refusal", bound="Unfusable")


class Unfusable(Exception):
    """`problem` is a clause, and `remedy` a sentence."""

    def __init__(self, problem: str, remedy: str = "", origin: Origin | None = None) -> None:
        super().__init__(problem)
        self.problem, self.remedy, self.origin = problem, remedy, origin

    def without_frames(self: Refusal) -> Refusal:
        """A copy that can be kept, since it holds on to no frame and so to no tensor."""
        return type(self)(self.problem, self.remedy, self.origin)

    def message(self, step_origin: Origin | None, outcome: str) -> str:
        """A problem of the step as a whole is reported where the step is defined."""
        origin = self.origin or step_origin
        place = f"{origin.file}:{origin.line}: " if origin else ""
        return f"{place}{self.problem}, {outcome}. {self.remedy}".rstrip()


class FirstStepDiffers(Unfusable):
    """The steps after the first may still fuse, from the state that the first one leaves."""


class Transient(Unfusable):
    """No guard covers this refusal, and its cause may pass."""


class ValueDependent(Unfusable):
    """The step fuses, but not with this call's values. The loop may raise an error for them."""
