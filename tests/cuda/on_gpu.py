"""For tests that compare a call on the GPU with the same call on the CPU."""

import copy
import os
import subprocess
import sys
from contextlib import nullcontext

import torch
from torch import nn

import rnnfuse
from tests.layers import floats

# A layer of these sizes is one configuration for the whole suite, so it is compiled once.
STEPS, BATCH, WIDTH, HIDDEN = 4, 3, 3, 5


class Scanned(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(HIDDEN, HIDDEN)

    def step(self, h, x):
        h = torch.lerp(h, torch.tanh(self.mix(h) + x), torch.sigmoid(x))
        return h, h

    def forward(self, xs, lengths=None):
        return rnnfuse.scan(self.step, torch.zeros_like(xs[0]), xs, lengths=lengths)


def on(backend):
    """`None` is the default."""
    return rnnfuse.backend(backend) if backend else nullcontext()


def with_twin(module, device="cuda"):
    """The module on the GPU, and a copy on the CPU."""
    return copy.deepcopy(module).to(device), module


def train(module, *args, **kwargs):
    """The results, and the parameters' gradients. It reads nothing from the host."""
    results = floats(module(*args, **kwargs))
    loss = sum(result.sin().sum() for result in results)
    return [*results, *torch.autograd.grad(loss, list(module.parameters()))]


def assert_agree(on_gpu, on_cpu):
    """For float32 without TF32."""
    assert all(tensor.is_cuda for tensor in on_gpu)
    torch.testing.assert_close(on_gpu, on_cpu, rtol=1e-5, atol=1e-5, check_device=False)


def run_program(program, **variables):
    """In a process of its own, for what ends the use of the GPU."""
    command = [sys.executable, "-c", f"import torch, rnnfuse\nif True:\n{program}"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
