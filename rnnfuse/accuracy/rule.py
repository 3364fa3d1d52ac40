"""Each result and gradient is compared with the float64 reference, by relative L2 and by largest
error. It may be off by twice what eager PyTorch is at the same precision, plus a little rounding.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from rnnfuse.accuracy.case import Case
from rnnfuse.accuracy.outcomes import (
    Named,
    map_floats,
    moved,
    name_all,
    products_in_tf32,
    run_eager,
)
from rnnfuse.layer import Backend, Layer, Needs, Results

ROUNDING_UNITS = 4
# Eager's error on one input is a single draw, and on few values it can be tiny by luck. A kernel
# that exceeds the first draw is held to the largest of this many, on inputs a few ulps apart.
EAGER_DRAWS = 8
_TF32_EPSILON = 2.0**-10

Device = torch.device | str
Nudge = Callable[[Tensor], Tensor]
Eager = Callable[[torch.dtype, Nudge, bool], Named]


class AccuracyError(AssertionError):
    pass


def check(
    backend: Backend, case: Case, device: Device = "cpu", reference_device: Device = "cpu"
) -> float:
    """Run inference, forward and backward. Returns the largest share of an error bound used."""
    layer, grads = case.build(device)
    results, tape = backend.forward(layer, True)
    actual = name_all(layer, results, backend.backward(layer, tape, grads, Needs()))
    inferred, no_tape = backend.forward(layer, False)
    if no_tape:
        raise AccuracyError(f"{case}: inference saved a tape")
    actual |= {f"sequence {k}, inferred": value for k, value in enumerate(inferred.sequences)}
    actual |= {f"final {k}, inferred": value for k, value in enumerate(inferred.final)}
    try:
        return compare(layer, grads, actual, reference_device)
    except AccuracyError as error:
        raise AccuracyError(f"{case}: {error}") from None


def compare(layer: Layer, grads: Results, actual: Named, reference_device: Device = "cpu") -> float:
    """Hold `actual` to the rule. A name may carry a remark after a comma."""
    layer, grads = moved(layer, grads, reference_device)

    def eager(dtype: torch.dtype, nudge: Nudge, tf32: bool) -> Named:
        nearby, nearby_grads = map_floats(nudge, (layer, grads))
        return run_eager(nearby, nearby_grads, dtype, tf32)

    return hold(actual, eager, layer.x.dtype, layer.tf32)


def check_module(
    module: nn.Module,
    outcomes: Callable[[nn.Module], Named],
    eagerly: Callable[[], AbstractContextManager[object]],
    tf32: bool = False,
) -> float:
    """Hold a module, on the current backend, to the rule.

    `outcomes` calls the module, or a copy of it in another dtype, and names what came of it. Inside
    `eagerly()` the module must run the reference cells.
    """

    def eager(dtype: torch.dtype, nudge: Nudge, tf32: bool) -> Named:
        twin = copy.deepcopy(module)
        for parameter in twin.parameters():
            parameter.data, parameter.grad = nudge(parameter.data), None
        with eagerly(), products_in_tf32(tf32):
            return outcomes(twin.to(dtype))

    return hold(outcomes(module), eager, next(module.parameters()).dtype, tf32)


def hold(actual: Named, eager: Eager, dtype: torch.dtype, tf32: bool, room: float = 0) -> float:
    """`room` is added to every bound. The rule itself has none."""
    exact = eager(torch.float64, unchanged, False)
    keys = {name: name.partition(",")[0] for name in actual}
    if set(keys.values()) != set(exact):
        raise AccuracyError(f"expected {sorted(exact)}, got {sorted(actual)}")
    errors = {name: _errors(value, exact[keys[name]]) for name, value in actual.items()}
    epsilon = _epsilon(dtype, tf32)
    eager_errors = {name: torch.zeros(2, dtype=torch.float64) for name in exact}
    for drawn in _draw_eager_errors(eager, exact, dtype, tf32):
        eager_errors = {name: torch.fmax(eager_errors[name], drawn[name]) for name in exact}
        bounds = {
            name: 2 * eager_errors[keys[name]] + ROUNDING_UNITS * epsilon / 2 + room
            for name in keys
        }
        shares = {name: float((errors[name] / bounds[name]).max()) for name in keys}
        if all(share <= 1 for share in shares.values()):
            return max(shares.values())
    raise AccuracyError(
        "; ".join(
            f"{name}: L2 {errors[name][0]:.2e} (bound {bounds[name][0]:.2e}), "
            f"largest {errors[name][1]:.2e} (bound {bounds[name][1]:.2e})"
            for name, share in shares.items()
            if not share <= 1
        )
    )


def _errors(actual: Tensor, exact: Tensor) -> Tensor:
    """Relative L2 and largest error. NaN, which passes no bound, if the shapes differ."""
    if actual.shape != exact.shape:
        return torch.full((2,), torch.nan)
    exact = exact.detach()
    difference = actual.detach().to(exact) - exact
    absolute = torch.stack([difference.norm(), difference.abs().max()])
    scale = torch.stack([exact.norm(), exact.abs().max()])
    return (absolute / torch.where(scale > 0, scale, 1.0)).cpu()


def _draw_eager_errors(
    eager: Eager, exact: Named, dtype: torch.dtype, tf32: bool
) -> Iterator[Named]:
    scale = 1.0
    if dtype == torch.float64:
        # The reference cannot measure itself: scale float32's error down, and count it twice,
        # because the reference is then as far from the truth as a right kernel is.
        dtype, scale = torch.float32, 2 * 2.0**-29
    for draw in range(EAGER_DRAWS):
        nudge = partial(_nudged, dtype, _epsilon(dtype, tf32), draw) if draw else unchanged
        truth = eager(torch.float64, nudge, False) if draw else exact
        rounded = eager(dtype, nudge, tf32)
        yield {name: scale * _errors(rounded[name], truth[name]) for name in exact}


def _epsilon(dtype: torch.dtype, tf32: bool) -> float:
    return _TF32_EPSILON if tf32 else torch.finfo(dtype).eps


def unchanged(value: Tensor) -> Tensor:
    return value


def _nudged(dtype: torch.dtype, ulp: float, seed: int, value: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(value.shape, generator=generator, dtype=torch.float64, device="cpu")
    return (value * (1 + ulp * noise.to(value.device))).to(dtype)
