"""Show the hardware, the versions, and which backends can run here."""

import argparse

import torch

from rnnfuse import disk_cache
from rnnfuse.backends import selection
from rnnfuse.bench import machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    details = machine.describe() | {"kernel cache": str(disk_cache.folder())}
    accelerator = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for name in selection.KERNEL_BACKENDS:
        reason = selection.unavailable(name, torch.device("cpu") if name == "cpu" else accelerator)
        details[f"backend {name}"] = f"unavailable: {reason}" if reason else "available"
    for name, value in details.items():
        print(f"{name:<18}{value}")
    return 0
