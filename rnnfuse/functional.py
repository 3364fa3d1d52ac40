"""The layers and cells as functions of explicit weights.

A layer takes one set of weights for each layer and direction, in `torch.nn`'s order: layer 0,
layer 0 reversed, layer 1, and so on. Shapes and keywords are those of the modules.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from torch import Tensor

from rnnfuse.cells import CELLS, Cell, gru_variant, lstm_variant
from rnnfuse.layer.options import STEP, CallOptions, as_results
from rnnfuse.reference import GRUWeights, LSTMWeights, LSWMWeights
from rnnfuse.runtime import checks, dispatch
from rnnfuse.runtime.inputs import Lengths, Sequences

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = [
    "GRUWeights",
    "LSTMWeights",
    "LSWMWeights",
    "gru",
    "gru_cell",
    "lstm",
    "lstm_cell",
    "lswm",
    "lswm_cell",
]


class _Options(TypedDict, total=False):
    bidirectional: bool
    batch_first: bool
    training: bool
    dropout: float
    recurrent_dropout: float
    lengths: Lengths | None
    resets: Tensor | None
    return_states: bool
    recompute: bool


def lstm(
    input: Sequences,
    hx: Sequence[Tensor] | None,
    weights: Sequence[LSTMWeights],
    **options: "Unpack[_Options]",
) -> tuple[Any, ...]:
    """Returns `(output, (h, c))`. `weight_hr` turns on the projection, the gains LayerNorm.

    Options: `bidirectional`, `batch_first`, `training`, `dropout`, `recurrent_dropout`, `lengths`,
    `resets`, `recompute`, and `return_states`, which appends the last layer's state at every step.
    """
    weights = _named(LSTMWeights, weights)
    return _layers(_lstm_cell_for(weights), input, hx, weights, **options)


def gru(
    input: Sequences,
    hx: Tensor | None,
    weights: Sequence[GRUWeights],
    *,
    reset_after: bool = True,
    **options: "Unpack[_Options]",
) -> tuple[Any, ...]:
    """Returns `(output, h)`. Options are those of `lstm`."""
    cell = gru_variant(reset_after)
    state = None if hx is None else (hx,)
    return _layers(cell, input, state, _named(GRUWeights, weights), **options)


def lswm(
    input: Sequences,
    hx: Sequence[Tensor] | None,
    weights: Sequence[LSWMWeights],
    *,
    normalise: bool = False,
    **options: "Unpack[_Options]",
) -> tuple[Any, ...]:
    """Returns `(output, (h, c, q, k, v))`. Options are those of `lstm`, and `normalise=True`, which
    a new `LSWMLayer` has between its layers.
    """
    return _layers(
        CELLS["lswm"], input, hx, _named(LSWMWeights, weights), bool(normalise), **options
    )


def lstm_cell(
    input: Tensor, hx: Sequence[Tensor] | None, weights: LSTMWeights
) -> tuple[Tensor, ...]:
    """One step. Returns `(h, c)`."""
    named = _named(LSTMWeights, [weights])
    cell = _lstm_cell_for(named)
    return dispatch.run(cell, STEP, input, hx, cell.flatten(named))


def gru_cell(
    input: Tensor, hx: Tensor | None, weights: GRUWeights, *, reset_after: bool = True
) -> Tensor:
    """One step. Returns `h`."""
    cell = gru_variant(reset_after)
    parameters = cell.flatten(_named(GRUWeights, [weights]))
    return dispatch.run(cell, STEP, input, None if hx is None else (hx,), parameters)[0]


def lswm_cell(
    input: Tensor, hx: Sequence[Tensor] | None, weights: LSWMWeights
) -> tuple[Tensor, ...]:
    """One step. Returns `(h, c, q, k, v)`."""
    cell = CELLS["lswm"]
    return dispatch.run(cell, STEP, input, hx, cell.flatten(_named(LSWMWeights, [weights])))


def _named(weights_type: Any, weights: Sequence[Any]) -> list[Any]:
    if isinstance(weights, weights_type) or not weights or isinstance(weights[0], Tensor):
        raise TypeError(
            f"weights must be a list with one {weights_type.__name__} a layer and direction"
        )
    named = [
        given if isinstance(given, weights_type) else weights_type(*given) for given in weights
    ]
    if weights_type is LSWMWeights and any(
        w.weight_x is None and w.bias_x is not None for w in named
    ):
        raise ValueError("bias_x was given without weight_x")
    return named


def _lstm_cell_for(weights: Sequence[LSTMWeights]) -> Cell:
    """Any optional tensor in any layer selects its cell, which then demands it of all."""
    normed = projected = False
    for _, _, _, _, weight_hr, gain_ih, gain_hh, gain_c, bias_c in weights:
        projected |= weight_hr is not None
        normed |= not (gain_ih is None and gain_hh is None and gain_c is None and bias_c is None)
    return lstm_variant(normed, projected)


def _layers(
    cell: Cell,
    input: Sequences,
    state: Sequence[Tensor] | None,
    weights: Sequence[LSTMWeights | GRUWeights | LSWMWeights],
    normalise: bool = False,
    /,
    *,
    bidirectional: bool = False,
    batch_first: bool = False,
    training: bool = True,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
    return_states: bool = False,
    recompute: bool = False,
) -> tuple[Any, ...]:
    if dropout or recurrent_dropout:
        checks.check_probability("dropout", dropout)
        checks.check_probability("recurrent_dropout", recurrent_dropout)
    options = CallOptions(
        returns="states" if return_states else "output",
        bidirectional=bool(bidirectional),
        batch_first=bool(batch_first),
        training=bool(training),
        dropout=dropout if training else 0.0,
        recurrent_dropout=recurrent_dropout if training else 0.0,
        recompute=bool(recompute),
        normalise=normalise,
    )
    results = dispatch.run(cell, options, input, state, cell.flatten(weights), lengths, resets)
    return as_results(results, cell.states, return_states)
