"""The check of a kernel at its first use, on a GPU that has other work and may be nearly full."""

from math import sqrt

import torch

from rnnfuse.accuracy.outcomes import Named, map_floats, moved, name_all, run_eager
from rnnfuse.accuracy.rule import AccuracyError, Device, Nudge, hold, unchanged
from rnnfuse.layer import Backend, Layer, Needs, Results, state_dtype


class FirstUseCheck:
    """The accuracy rule with room for any order of summation, for one mode and many kernels.

    The float64 reference runs once, on the CPU. The device holds no more than one small call.
    """

    def __init__(self, layer: Layer, grads: Results | None, device: Device) -> None:
        """`layer` is on the CPU. Without `grads` for its results, the mode is inference."""
        self._layer, self._grads, self._device = layer, grads, device
        self._known: dict[torch.dtype, Named] = {}
        # Summed one after another, n terms gather about sqrt(n) roundings. Eager sums in blocks.
        terms = len(layer.cell.maps) * layer.hidden
        self._room = sqrt(terms) * torch.finfo(state_dtype(layer.x.dtype)).eps

    def check(self, backend: Backend) -> float:
        """Raises `AccuracyError`, or returns the largest share of an error bound used."""
        return self.compare(self.outcomes(backend))

    def compare(self, actual: Named) -> float:
        """The half of `check` that runs the reference, and no kernel."""
        layer, eager = self._layer, self._eager
        if layer.cell.generated:  # a user's step may be undefined on these numbers
            exact = self._eager(torch.float64, unchanged, False)
            finite = {name: value.isfinite() for name, value in exact.items()}
            for name in finite.keys() & actual.keys():
                # Autograd makes NaN of a zero times an infinite slope, even in padding.
                if not name.startswith("grad") and not torch.equal(
                    actual[name].isfinite(), finite[name]
                ):
                    raise AccuracyError(f"{name} is not finite just where the reference is")
            actual = _where(finite, actual)

            def eager(dtype: torch.dtype, nudge: Nudge, tf32: bool) -> Named:
                return _where(finite, self._eager(dtype, nudge, tf32))

        return hold(actual, eager, layer.x.dtype, layer.tf32, self._room)

    def outcomes(self, backend: Backend) -> Named:
        layer, grads = moved(self._layer, self._grads, self._device)
        results, tape = backend.forward(layer, grads is not None)
        named = name_all(layer, results, grads and backend.backward(layer, tape, grads, Needs()))
        return {name: value.cpu() for name, value in named.items()}

    def _eager(self, dtype: torch.dtype, nudge: Nudge, tf32: bool) -> Named:
        if nudge is unchanged and dtype in self._known:
            return self._known[dtype]
        # Most CPUs take minutes over 16-bit products.
        device = self._device if dtype.itemsize == 2 else "cpu"
        layer, grads = map_floats(nudge, (self._layer, self._grads))
        nearby = moved(layer, grads, device)
        named = {name: value.cpu() for name, value in run_eager(*nearby, dtype, tf32).items()}
        return self._known.setdefault(dtype, named) if nudge is unchanged else named


def _where(masks: Named, named: Named) -> Named:
    return {name: value.where(masks[name], 0) for name, value in named.items()}
