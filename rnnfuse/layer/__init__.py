"""What a layer is, to everything above the cells: its batch, its tensors, a backend's contract."""

from rnnfuse.layer.batch import Batch
from rnnfuse.layer.contract import Backend, BackendUnavailable, Kernels, LayerSpec, NoKernelYet
from rnnfuse.layer.values import (
    KERNEL_DTYPES,
    Gradients,
    Layer,
    Needs,
    Results,
    default_state,
    state_dtype,
)

__all__ = [
    "KERNEL_DTYPES",
    "Backend",
    "BackendUnavailable",
    "Batch",
    "Gradients",
    "Kernels",
    "Layer",
    "LayerSpec",
    "Needs",
    "NoKernelYet",
    "Results",
    "default_state",
    "state_dtype",
]
