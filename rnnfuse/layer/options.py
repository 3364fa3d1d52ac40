"""What a call is asked to do, beside its tensors."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

# "output": the first state at every step. "states": all of them. "final": no sequence.
# "step": a cell's call, which has no time.
Returns = Literal["output", "states", "final", "step"]


# LSWM's `h` starts with a variance near 1e-7, which the usual 1e-5 would drown.
NORM_EPSILON = 1e-12


class CallOptions(NamedTuple):
    returns: Returns = "output"
    bidirectional: bool = False
    batch_first: bool = False
    training: bool = False
    dropout: float = 0.0  # zero outside training, like `recurrent_dropout`
    recurrent_dropout: float = 0.0
    recompute: bool = False
    normalise: bool = False  # between layers
    streamed: bool = False  # one layer, whose state is `[batch, width]`, at full precision

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def is_step(self) -> bool:
        return self.returns == "step"

    @property
    def is_stock(self) -> bool:
        """Whether `torch.nn` has all of these."""
        extra = self.recurrent_dropout or self.recompute or self.normalise
        return self.returns in ("output", "step") and not extra


STEP = CallOptions("step")  # the only options that a cell has, and recognised by identity


def as_results(flat: Sequence[object], states: int, return_states: bool) -> tuple[Any, ...]:
    """The output, the final state and, if asked, the state at every step. A lone state is bare."""
    if states == 1:
        return (flat[0], flat[1], flat[0]) if return_states else tuple(flat)
    return (flat[0], flat[states:], flat[:states]) if return_states else (flat[0], flat[1:])
