"""Runs a small case on each CUDA tier, forward and backward: the program for compute-sanitizer."""

from dataclasses import replace

import torch
from rehearsal import IS_REHEARSAL

from rnnfuse.accuracy import Case, check
from rnnfuse.backends.gpu.sequence import KernelBackend
from tests.cuda.tiers import one_of_each_tier

_BASE = Case("lstm", 5, 5, 45, torch.float16, directions=2, ragged="packed")
CASES = (_BASE, replace(_BASE, cell="lswm"), replace(_BASE, cell="lstm_norm", ragged="lengths"))

if __name__ == "__main__":
    for case in CASES[:1] if IS_REHEARSAL else CASES:
        for kernel in one_of_each_tier(case.build("cuda")[0]):
            print(case.cell, kernel.name, end=" ", flush=True)
            share = check(KernelBackend(kernel), case, "cuda")
            print(f"{share:.0%} of the error bound", flush=True)
