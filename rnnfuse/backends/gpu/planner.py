"""The GPU backends as the call path sees them: each call runs the best kernel for its length.

`autotune.py` finds that kernel, and `comparison.py` decides whether a call comes here at all.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rnnfuse.backends.gpu.autotune import (
    Autotuner,
    KernelRejectedWarning,
    autotuner_for,
    by_fixed_rule,
)
from rnnfuse.backends.gpu.plan import Config, as_run, at_length
from rnnfuse.backends.gpu.sequence import KernelBackend, empty_tape
from rnnfuse.cells import Parameters
from rnnfuse.layer import Backend, Batch, Kernels, Layer, LayerSpec
from rnnfuse.torch_private import cudnn_is_deterministic, is_deterministic

__all__ = ["KernelRejectedWarning", "PlannedBackend"]


class PlannedBackend(Backend):
    """Runs a kernel of one of its sources, or raises `BackendUnavailable`."""

    narrow_state = True

    def __init__(self, sources: Sequence[str]) -> None:
        self.sources = tuple(sources)

    def prepare(self, spec: LayerSpec) -> Kernels:
        return _Planned(as_run(spec), self._autotuner(spec, False), self._autotuner(spec, True))

    def empty_tape(self, layer: Layer) -> list[Tensor]:
        return empty_tape(layer)

    def backend_for(self, layer: Layer, training: bool) -> Backend:
        """The `KernelBackend` that runs this call, after tuning if that is due."""
        autotuner, batch = self._autotuner(LayerSpec.of(layer), training), layer.batch
        autotuner.count(batch.size, batch.steps)
        name = autotuner.kernel_for(batch.size, batch.steps)
        return KernelBackend(autotuner.candidates.kernels[name])

    def explain(self, layer: Layer) -> str:
        autotuners = [self._autotuner(LayerSpec.of(layer), training) for training in (False, True)]
        notes = dict.fromkeys(note for autotuner in autotuners for note in autotuner.exclusions())
        inference, training = (_choice(autotuner, layer.batch.steps) for autotuner in autotuners)
        both = f"{inference} in inference and {training} in training"
        return "; ".join([inference if inference == training else both, *notes])

    def _autotuner(self, spec: LayerSpec, training: bool) -> Autotuner:
        return autotuner_for(Config.of(spec, self.sources, training))


class _Planned(dict[str, Kernels]):
    """One layer, prepared for each kernel that has been chosen at some length."""

    def __init__(self, spec: LayerSpec, inference: Autotuner, training: Autotuner) -> None:
        self._spec, self._inference, self._training = spec, inference, training

    def __missing__(self, name: str) -> Kernels:
        kernel = self._inference.candidates.kernels[name]
        return self.setdefault(name, KernelBackend(kernel).prepare(self._spec))

    def forward(self, batch: Batch, *rest: Any) -> Sequence[Tensor]:
        saves = rest[-1]
        autotuner = self._training if saves else self._inference
        if not autotuner.is_settled:
            autotuner.count(batch.size, batch.steps)
        name = autotuner.choices.get(batch.steps)
        if not name or is_deterministic() or cudnn_is_deterministic():
            name = autotuner.kernel_for(batch.size, batch.steps)
        return self[name].forward(batch, *rest)

    def backward(self, batch: Batch, *rest: Any) -> Parameters:
        """All kernels read the same tape. Forward has counted the work."""
        name = self._training.choices.get(batch.steps)
        if not name or is_deterministic() or cudnn_is_deterministic():
            name = self._training.kernel_for(batch.size, batch.steps)
        return self[name].backward(batch, *rest)


def _choice(autotuner: Autotuner, steps: int) -> str:
    if not (eligible := autotuner.eligible()):
        return "no kernel"
    if by_fixed_rule() or not (name := autotuner.fastest(steps)):
        return f"{eligible[0]}, by the fixed rule"
    timings = autotuner.plan.timings
    seconds = at_length(timings[name], steps).seconds
    return f"{name} ({1e6 * seconds:,.0f} us, the fastest of {len(timings)})"
