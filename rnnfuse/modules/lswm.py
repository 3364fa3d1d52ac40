"""LSWM 2.0 (Long-Short Working Memory): the published model, a sequence layer and a cell."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.types import Device

from rnnfuse.backends import windows
from rnnfuse.cells import CELLS
from rnnfuse.layer import default_state, padding
from rnnfuse.layer.options import STEP, CallOptions, Returns, as_results
from rnnfuse.modules import children
from rnnfuse.modules import tokens as token_ids
from rnnfuse.modules.base import (
    Input,
    LayerOptions,
    Scriptable,
    as_fx_leaf,
    changed,
    check_resettable,
    options_of,
)
from rnnfuse.modules.children import MAPS
from rnnfuse.reference import LSWMWeights
from rnnfuse.runtime import checks
from rnnfuse.runtime.inputs import Lengths, read_batch
from rnnfuse.torch_private import BeforeLoading, children_of, is_plain_mode

_LSWM = CELLS["lswm"]
_GATE_BIASES = {"W_f": 3.0, "W_i": 0.0, "W_o": 0.0}
_PUBLISHED_CHILDREN = {"embedding", *MAPS, "norm"}

LSWMState = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]  # h, c, q, k, v


def _initial_state(module: nn.Module, leading: Sequence[int], width: int) -> LSWMState:
    checks.check_size("batch", leading[-1], smallest=0)
    like = next(module.parameters(), torch.empty(0))  # quantised maps have none
    like = torch.empty(0, dtype=like.dtype, device=like.device)  # of no subclass
    h, c, q, k, v = default_state(_LSWM, like, leading, [width] * _LSWM.states)
    return h, c, q, k, v


class _SixMaps(Scriptable, nn.Module):
    """Holds the maps under their published names."""

    def _add_maps(self, width: int, **factory: Any) -> None:
        for name in MAPS:
            self.add_module(name, nn.Linear(width, width, **factory))
        self._set_gate_biases()

    def _set_gate_biases(self) -> None:
        for name, value in _GATE_BIASES.items():
            nn.init.constant_(getattr(self, name).bias, value)

    def reset_parameters(self) -> None:
        check_resettable(self)
        for module in self.modules():
            if module is not self and hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]
        self._set_gate_biases()

    def weights(self) -> LSWMWeights:
        """The current parameters, as `rnnfuse.functional` and `rnnfuse.reference` take them."""
        return LSWMWeights(*children.weights(self, (self,), None, "weights()"))

    def _before_scripting(self) -> None:
        children.weights(self, (self,), None, "TorchScript")


class LSWM(_SixMaps):
    """Tokens `[batch, time]` to `[batch, d_model]`: an embedding, the recurrence, and a LayerNorm
    of the last `h`. Its checkpoints are those of the published model.

    Any module from ids `[batch, time]` to `[batch, time, d_model]` may replace `embedding`.

    Args:
        padding_idx: skip this id wherever it stands, so that a padded row gives what it does alone.
        recompute: keep only a few states for backward, and recompute the steps between them.
    """

    padding_idx: int | None = None  # as a class attribute, also for a pickle that lacks it

    def __init__(
        self,
        vocab_size: int,
        d_model: int,
        *,
        padding_idx: int | None = None,
        recompute: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_size("vocab_size", vocab_size)
        checks.check_size("d_model", d_model)
        if padding_idx is not None and padding_idx not in range(-vocab_size, vocab_size):
            raise ValueError(f"padding_idx must be an id below {vocab_size}, got {padding_idx!r}")
        self.vocab_size, self.d_model, self.recompute = vocab_size, d_model, bool(recompute)
        embedding = nn.Embedding(vocab_size, d_model, padding_idx, device=device, dtype=dtype)
        self.embedding: Any = embedding
        self.padding_idx = embedding.padding_idx
        self._add_maps(d_model, device=device, dtype=dtype)
        self.norm = nn.LayerNorm(d_model, device=device, dtype=dtype)

    @classmethod
    def from_module(cls, module: nn.Module) -> "LSWM":
        """Adopt a model written from the published listing. The two then share their layers, so
        an optimiser made for `module` goes on working. Its `forward` is not looked at.
        """
        found: dict[str, Any] = dict(module.named_children())
        if missing := sorted(_PUBLISHED_CHILDREN - set(found)):
            raise TypeError(f"{type(module).__name__} is not a published LSWM: it lacks {missing}")
        keys = module.state_dict()
        if extra := [key for key in keys if key.partition(".")[0] not in _PUBLISHED_CHILDREN]:
            raise TypeError(f"the published LSWM has no place for {extra}")
        width = getattr(found["embedding"], "embedding_dim", found["W_f"].in_features)
        for name in MAPS:
            shape = found[name].out_features, found[name].in_features
            if shape != (width, width):
                raise ValueError(f"{name} must be {width} x {width}, got {shape[0]} x {shape[1]}")
        sizes = (getattr(part, "num_embeddings", 1) for part in found["embedding"].modules())
        adopted = cls(max(sizes), width, device="meta")
        children_of(adopted).update({name: found[name] for name in _PUBLISHED_CHILDREN})
        adopted.training = module.training
        return adopted

    def initial_state(self, batch: int) -> LSWMState:
        """The state that a sequence starts in, each `[batch, d_model]`. It is not all zeros."""
        return _initial_state(self.norm, (batch,), self.d_model)

    @overload
    def forward(
        self,
        tokens: Tensor,
        lengths: Lengths | None = None,
        *,
        state: Sequence[Tensor] | None = None,
        return_state: Literal[False] = False,
        every_step: bool = False,
    ) -> Tensor: ...

    @overload
    def forward(
        self,
        tokens: Tensor,
        lengths: Lengths | None = None,
        *,
        state: Sequence[Tensor] | None = None,
        return_state: Literal[True],
        every_step: bool = False,
    ) -> tuple[Tensor, LSWMState]: ...

    def forward(
        self,
        tokens: Tensor,
        lengths: Lengths | None = None,
        state: Sequence[Tensor] | None = None,
        return_state: bool = False,
        every_step: bool = False,
    ) -> Tensor | tuple[Tensor, LSWMState]:
        """Returns the normalised last `h`, `[batch, d_model]`.

        Args:
            lengths: each row ends at its own last token, and its padding may hold any id.
            state: go on from here, not from `initial_state`.
            return_state: return a pair, with the state for the stream's next call.
            every_step: return every step's, `[batch, time, d_model]`, with zeros at padding.
        """
        if isinstance(tokens, Proxy):
            keywords = {"state": state, "return_state": return_state, "every_step": every_step}
            return as_fx_leaf(self, tokens, lengths, **keywords)
        token_ids.check(tokens)
        ends = None if lengths is None else token_ids.checked_lengths(tokens, lengths)
        rows, ids = None, tokens.long()
        if ends is not None or self.padding_idx is not None:
            ids, ends, _ = rows = padding.without_padding(tokens, ends, self.padding_idx)
        returns: Returns = "output" if every_step else "final"
        options = CallOptions(returns, batch_first=True, recompute=self.recompute, streamed=True)
        parts = children_of(self)
        embedding, norm, sizes = parts["embedding"], parts["norm"], (self.d_model,) * 2

        pieces = [(ids, ends)]
        # Where a token's vector is its own, inference embeds a window at a time, in bounded memory.
        whole = every_step or torch.is_grad_enabled() or type(embedding) is not nn.Embedding
        if not whole and is_plain_mode():
            window = windows.inference_steps(len(ids), self.d_model, ids.is_cpu)
            if ids.shape[1] > window:
                batch = read_batch(ids[..., None], True, lengths=ends)
                split = windows.split(batch, window, [ids.contiguous()])
                pieces = [(piece[..., 0], part.lengths) for part, piece in split]
        for piece, piece_ends in pieces:
            x = token_ids.embed(embedding, piece, self.d_model)
            results = children.run(self, (self,), None, sizes, options, x, state, piece_ends)
            state = results[-_LSWM.states :]

        output = norm(results[0] if results[0].dtype == x.dtype else results[0].to(x.dtype))
        if every_step and rows is not None:
            output = padding.as_given(output, rows)
        return (output, state) if return_state else output  # type: ignore[return-value]

    def extra_repr(self) -> str:
        options = changed(self, padding_idx=None, recompute=False)
        return ", ".join([f"{self.vocab_size}, {self.d_model}", *options])


class LSWMCell(_SixMaps):
    """One step. An input of another width than the state goes through a projection, `W_x`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_size("input_size", input_size)
        checks.check_size("hidden_size", hidden_size)
        self.input_size, self.hidden_size = input_size, hidden_size
        self._add_maps(hidden_size, device=device, dtype=dtype)
        if input_size != hidden_size:
            self.W_x = nn.Linear(input_size, hidden_size, device=device, dtype=dtype)

    def initial_state(self, batch: int) -> LSWMState:
        """The state that a sequence starts in, each `[batch, hidden_size]`. It is not all zeros."""
        return _initial_state(self, (batch,), self.hidden_size)

    def forward(self, input: Tensor, hx: Sequence[Tensor] | None = None) -> LSWMState:
        """Returns the next `(h, c, q, k, v)`, from `hx` or else from `initial_state`."""
        if isinstance(input, Proxy):
            return as_fx_leaf(self, input, hx)
        sizes = self.input_size, self.hidden_size
        return children.run(self, (self,), None, sizes, STEP, input, hx)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


class LSWMLayer(LayerOptions, BeforeLoading, nn.Module):
    """The recurrence alone, called like `torch.nn.LSTM`, with the options of `rnnfuse.LSTM`.

    `cells` has an `LSWMCell` for each layer and direction, in the order of the state.

    Args:
        normalise: put a LayerNorm without parameters between layers. `h` starts near 0.001, so
            without one a stack barely learns. A state dict records this, and loading follows it.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        normalise: bool = True,
        recurrent_dropout: float = 0.0,
        recompute: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_size("num_layers", num_layers)
        checks.check_probability("dropout", dropout)
        self._set_options(recurrent_dropout, recompute)
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.bidirectional = bool(batch_first), bool(bidirectional)
        self.dropout = float(dropout)
        directions = 2 if bidirectional else 1
        widths = [input_size] + [directions * hidden_size] * (num_layers - 1)
        self.cells = nn.ModuleList(
            LSWMCell(width, hidden_size, device, dtype)
            for width in widths
            for _ in range(directions)
        )
        self._set_normalise(normalise)

    def _set_normalise(self, normalise: bool) -> None:
        """The buffer's presence is the setting, so every way of saving weights keeps it."""
        if hasattr(self, "normalised"):
            del self.normalised
        if normalise and self.num_layers > 1:
            like = next(self.parameters(), torch.empty(0))
            self.register_buffer("normalised", torch.ones(1, dtype=like.dtype, device=like.device))

    def _before_loading(self, given: dict[str, object], prefix: str, from_state_dict: bool) -> None:
        """Weights compute what they did when they were saved, as 0.1's did without a norm."""
        normalise = f"{prefix}normalised" in given
        if self.num_layers == 1 or normalise == hasattr(self, "normalised"):
            return
        # Only a whole set of weights that fits says what input the upper layers expect. Parameters
        # come from `named_parameters()`, which has no buffer in any release.
        own = self.cells.state_dict(prefix=f"{prefix}cells.")
        whole = all(getattr(given.get(key), "shape", None) == own[key].shape for key in own)
        live = not from_state_dict and any(isinstance(given.get(key), nn.Parameter) for key in own)
        if whole and not live:
            self._set_normalise(normalise)
            if not (normalise or from_state_dict):  # it may be the parameters alone
                message = f"no '{prefix}normalised' was loaded, so LSWMLayer has normalise=False"
                warnings.warn(message, stacklevel=2)

    def reset_parameters(self) -> None:
        check_resettable(self)
        for cell in self.cells:
            cell.reset_parameters()  # type: ignore[operator]

    def flatten_parameters(self) -> None:
        """Does nothing. It is here for code written for `torch.nn.LSTM`."""

    def initial_state(self, batch: int) -> LSWMState:
        """The state that a sequence starts in, each `[layers * directions, batch, hidden_size]`.

        It is not all zeros.
        """
        return _initial_state(self, (len(self.cells), batch), self.hidden_size)

    @overload
    def forward(
        self,
        input: Input,
        hx: Sequence[Tensor] | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
        return_states: Literal[False] = False,
    ) -> tuple[Input, LSWMState]: ...

    @overload
    def forward(
        self,
        input: Input,
        hx: Sequence[Tensor] | None = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
        return_states: Literal[True],
    ) -> tuple[Input, LSWMState, tuple[Input, Input, Input, Input, Input]]: ...

    def forward(
        self,
        input: Input,
        hx: Sequence[Tensor] | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
        return_states: bool = False,
    ) -> tuple[Input, LSWMState] | tuple[Input, LSWMState, tuple[Input, ...]]:
        """Returns `(output, (h, c, q, k, v))`. Without `hx` it starts from `initial_state`.

        Args:
            lengths: each row's number of steps. Output past its end is zero.
            resets: booleans shaped like the input without its width. True starts a new sequence.
            return_states: append the last layer's state at every step.
        """
        if isinstance(input, Proxy):
            keywords = {"lengths": lengths, "resets": resets, "return_states": return_states}
            return as_fx_leaf(self, input, hx, **keywords)
        options = options_of(self, return_states, hasattr(self, "normalised"))
        sizes, given = (self.input_size, self.hidden_size), (input, hx, lengths, resets)
        results = children.run(self, self.cells, LSWMCell, sizes, options, *given)
        return as_results(results, _LSWM.states, return_states)

    def _before_scripting(self) -> None:
        children.weights(self, self.cells, LSWMCell, "TorchScript")

    def extra_repr(self) -> str:
        options = changed(self, num_layers=1, batch_first=False, dropout=0.0, bidirectional=False)
        options += ["normalise=False"] * (self.num_layers > 1 and not hasattr(self, "normalised"))
        return ", ".join([f"{self.input_size}, {self.hidden_size}", *options])
