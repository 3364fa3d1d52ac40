"""LSWM's maps and cells are child modules, but a fused layer reads their weights and calls none.

That is right while they are plain. One that has been quantised, wrapped (LoRA, FSDP) or hooked
computes something that its weights do not show, so the recurrence then calls it. `scan` fuses
such a step if it can.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.rnn import PackedSequence
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from rnnfuse import reference
from rnnfuse.backends import selection
from rnnfuse.cells import CELLS
from rnnfuse.cells.cell import CalledCell
from rnnfuse.layer import Layer, Results
from rnnfuse.layer.options import CallOptions
from rnnfuse.runtime import composed, dispatch, reporting, routing
from rnnfuse.runtime.dispatch import CallResults
from rnnfuse.runtime.inputs import Lengths, Sequences
from rnnfuse.runtime.spec import Call, check, packed_like
from rnnfuse.scan import layers
from rnnfuse.torch_private import children_of, is_plain_mode, read_linears

MAPS = ("W_f", "W_i", "W_o", "W_q", "W_k", "W_v")
_ALL_MAPS = (*MAPS, "W_x")
_WEIGHT_HOOKS = (BasePruningMethod, WeightNorm, SpectralNorm)  # these only recompute a weight
_LSWM = CELLS["lswm"]
_CALLED = CalledCell(_LSWM)
_warned: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()

Step = Callable[[Tensor, Sequence[Tensor], Tensor | None], Sequence[Tensor]]


def run(
    module: nn.Module,
    cells: Iterable[nn.Module],
    cell_type: type | None,
    sizes: tuple[int, int],
    options: CallOptions,
    input: Sequences,
    state: Sequence[Tensor] | None,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
) -> CallResults:
    """`dispatch.run` for a `module` whose `cells` hold the maps.

    They are children of `cell_type`, or without one the module itself.
    """
    found = read_linears(cells, cell_type, _ALL_MAPS, _WEIGHT_HOOKS)
    if isinstance(found, list):
        return dispatch.run(_LSWM, options, input, state, _LSWM.arrange(found), lengths, resets)
    child, trait = found
    steps: list[Any] = [_step(cell, cell_type) for cell in cells]
    call = Call(_CALLED, options, input, state, steps, lengths, resets)
    may_scan = is_plain_mode() and not options.is_step and "hook" not in trait
    return _run_calling(module, call, sizes, _reason(module, child, trait), may_scan)


def _run_calling(
    module: nn.Module, call: Call, sizes: tuple[int, int], reason: str, may_scan: bool
) -> CallResults:
    """Runs a call whose parameters are step functions, through `scan` or else in a loop."""
    options, modes = call.options, routing.current_modes()
    if modes.writing and not options.is_step:
        selection.refuse_forced(reason)
        raise NotImplementedError(f"an export would be unrolled to this length: {reason}")
    checked = check(call, sizes)
    batch = checked.layout.batch
    run_layer: Callable[[Layer], Results]
    if may_scan and layers.is_worth_scanning(batch):
        run_layer = partial(layers.run, reason=reason, recompute=options.recompute)
    else:
        route = routing.fall_back_to_loop(reason, batch, modes, widened=False)
        warned = set() if modes.compiling else _warned.setdefault(module, set())
        reporting.report(_CALLED.name, route, checked.tensors[0], warned)
        run_layer = dispatch.layer_function(route, options)
    results = composed.run(checked, run_layer)
    if isinstance(call.input, PackedSequence):
        return packed_like(results, call.input, _CALLED.states)
    return results


def weights(
    module: nn.Module, cells: Iterable[nn.Module], cell_type: type | None, purpose: str
) -> list[Any]:
    """Each cell's `LSWMWeights` in turn. Raises, naming the `purpose`, if they do not show all."""
    found = read_linears(cells, cell_type, _ALL_MAPS, _WEIGHT_HOOKS)
    if not isinstance(found, list):
        raise NotImplementedError(f"{purpose} needs plain maps: {_reason(module, *found)}")
    return found


def _reason(module: nn.Module, child: nn.Module, trait: str) -> str:
    name = next(name for name, other in module.named_modules() if other is child)
    return (
        f"{type(module).__name__}'s {name} {trait}, and a child that is quantised, wrapped or "
        "hooked is called at every step"
    )


class _AsWeight:
    """Stands for a weight in the reference step: `linear(x, this)` calls the module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @classmethod
    def __torch_function__(
        cls,
        linear: object,
        types: object,
        args: tuple[Tensor, "_AsWeight", None],
        kwargs: object = None,
    ) -> Tensor:
        return args[1].module(args[0])


def _step(cell: nn.Module, cell_type: type | None) -> Step:
    if not isinstance(read_linears((cell,), cell_type, (), ()), list):
        # `h` enters a step in one place only, so its mask can be applied from outside.
        return lambda x, s, dropout_mask: cell(
            x, s if dropout_mask is None else (s[0] * dropout_mask, *s[1:])
        )
    maps = [children_of(cell)[name] for name in _ALL_MAPS if name in children_of(cell)]
    fields: list[Any] = [field for module in maps for field in (_AsWeight(module), None)]
    called = reference.LSWMWeights(*fields)
    return lambda x, state, dropout_mask: reference.lswm_step(x, state, called, dropout_mask)
