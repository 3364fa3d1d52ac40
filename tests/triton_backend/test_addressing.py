"""Rows beyond 2^31 elements. The buffers are reserved, and only two of their rows are touched."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from rnnfuse.accuracy import Case
from rnnfuse.backends import triton as backend
from rnnfuse.backends.gpu import sequence
from rnnfuse.backends.gpu.recurrence import problem_of
from rnnfuse.layer import LayerSpec

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.slow
def test_offsets_are_64_bit(monkeypatch):
    layer, _ = Case("lswm", 2, 1, 16, torch.float16).build(DEVICE)
    dense = sequence.recurrence_of

    def run(kernel, stride):
        monkeypatch.setattr(
            sequence, "recurrence_of", lambda *given: replace(dense(*given), time_stride=stride)
        )
        x, output = (layer.x.new_empty(stride + 1, layer.hidden) for _ in range(2))
        x[::stride] = layer.x
        kernels = sequence.KernelBackend(kernel).prepare(LayerSpec.of(layer))
        kernels.forward(layer.batch, x, layer.parameters[0], None, (), (), [output], False)
        return output[::stride].clone()

    for kernel in backend.candidates(problem_of(layer)):
        near = run(kernel, 1)
        assert near.all()
        assert torch.equal(run(kernel, 2**31 // layer.hidden), near)
