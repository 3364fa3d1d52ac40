"""What a call of the CUDA backend costs the host. Needs g++, and no GPU.

Calls go through the modules, the real cuda-bindings and the native loop, to a driver and a cuBLAS
that do nothing (idle_driver.cpp). The tensors are on the CPU, and no result is computed. So a time
leaves out what NVIDIA's libraries take for each launch, which is why launches are counted.

    frames     calls of rnnfuse's Python functions
    launches   kernels, cuBLAS calls, memsets, copies, and ATen operators that compute or copy
    ratio      time over that of a stock `LSTMCell(16, 16)` call on this CPU, in the same mode

Training is forward and backward, with gradients for the input and every parameter.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import rnnfuse
from rnnfuse.bench.timing import interleaved

_BATCH, _STEPS = 4, 8
_PACKAGE = str(Path(rnnfuse.__file__).parent) + os.sep
# ATen operators that only allocate, or describe memory anew.
_NO_LAUNCH = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("as_strided", "as_strided_", "view", "_unsafe_view", "alias", "detach", "expand"),
    *("select", "slice", "squeeze", "unsqueeze", "t", "transpose", "transpose_", "permute"),
}


class Row(NamedTuple):
    name: str
    layers: int
    make: Callable[[], nn.Module]
    is_cell: bool = False


ROWS = [
    Row("LSTMCell", 1, partial(rnnfuse.LSTMCell, 16, 16), is_cell=True),
    Row("LSTMCell, bfloat16", 1, partial(rnnfuse.LSTMCell, 16, 16, dtype=torch.bfloat16), True),
    Row("GRUCell", 1, partial(rnnfuse.GRUCell, 16, 16), is_cell=True),
    Row("LSWMCell", 1, partial(rnnfuse.LSWMCell, 8, 16), is_cell=True),
    Row("LSTM", 1, partial(rnnfuse.LSTM, 16, 16)),
    Row("GRU", 1, partial(rnnfuse.GRU, 16, 16)),
    Row("LSWMLayer", 1, partial(rnnfuse.LSWMLayer, 8, 16)),
    Row("LSTM, layer_norm", 1, partial(rnnfuse.LSTM, 16, 16, layer_norm=True)),
    Row("LSTM, proj_size", 1, partial(rnnfuse.LSTM, 16, 16, proj_size=8)),
    Row("LSTM, grid tier", 1, partial(rnnfuse.LSTM, 16, 768, dtype=torch.bfloat16)),
    Row("LSTM, bidirectional", 1, partial(rnnfuse.LSTM, 16, 16, bidirectional=True)),
    Row("GRU, bidirectional", 1, partial(rnnfuse.GRU, 16, 16, bidirectional=True)),
    Row("LSTM, bidirectional stack", 3, partial(rnnfuse.LSTM, 16, 16, 3, bidirectional=True)),
]


@contextmanager
def idle_gpu() -> Iterator[Callable[[], int]]:
    """Sends the CUDA backend's work on CPU tensors to the idle driver. Gives its count."""
    if torch.cuda.is_available():
        sys.exit("this replaces NVIDIA's driver, so run it where there is none")
    with tempfile.TemporaryDirectory() as folder:
        path, source = Path(folder) / "libcuda.so.1", Path(__file__).with_name("idle_driver.cpp")
        flags = ("-std=c++17", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1")
        subprocess.run(["g++", *flags, source, "-o", path], check=True)
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        library.idle_launches.restype = ctypes.c_longlong

        from rnnfuse.backends.cuda import driver
        from rnnfuse.backends.gpu import cublas

        gpu = driver.Gpu(0)
        getters = ("_cuda_getDevice", "_cuda_getCurrentRawStream", "_cuda_getCurrentBlasHandle")
        with (
            mock.patch.object(driver, "device_for", return_value=gpu),
            mock.patch.object(cublas, "_library", return_value=library),
            mock.patch.object(torch.cuda, "init"),
            mock.patch.multiple(torch._C, create=True, **dict.fromkeys(getters, int)),
            rnnfuse.backend("cuda"),
        ):
            yield library.idle_launches


def call_of(module: nn.Module, is_cell: bool, training: bool) -> Callable[[], object]:
    """A cell is given its state, as in a loop."""
    parameters = list(module.parameters())
    size: Any = module.input_size
    x = torch.randn(*([] if is_cell else [_STEPS]), _BATCH, size, dtype=parameters[0].dtype)
    with torch.no_grad():
        first = module(x)
    given = (x.requires_grad_(training), first) if is_cell else (x.requires_grad_(training),)
    upstream, leaves = torch.ones_like(_output(first)), [x, *parameters]

    def infer() -> object:
        with torch.no_grad():
            return module(*given)

    def train() -> object:
        return torch.autograd.grad(_output(module(*given)), leaves, upstream)

    return train if training else infer


def _output(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def count_frames(call: Callable[[], object]) -> int:
    frames = 0

    def note(frame: Any, event: str, _: object) -> None:
        nonlocal frames
        frames += event == "call" and frame.f_code.co_filename.startswith(_PACKAGE)

    sys.setprofile(note)  # on CPU tensors, backward runs in this thread too
    try:
        call()
    finally:
        sys.setprofile(None)
    return frames


def count_launches(call: Callable[[], object], launched: Callable[[], int]) -> int:
    """By the profiler: a dispatch mode would send the call down another path."""
    before = launched()
    with torch.autograd.profiler.profile() as profile:
        call()

    def launches(event: Any) -> int:
        space, _, name = event.name.partition("::")
        inner = sum(map(launches, event.cpu_children))
        if space != "aten" or name in _NO_LAUNCH:
            return inner
        # These launch only if what they call does.
        return inner if name in ("to", "contiguous", "reshape", "flatten", "unbind") else 1

    outermost = (event for event in profile.function_events if event.cpu_parent is None)
    return launched() - before + sum(map(launches, outermost))


def measure(row: Row, mode: str, launched: Callable[[], int], seconds: float) -> dict[str, Any]:
    training = mode == "training"
    ours = call_of(row.make(), row.is_cell, training)
    stock = call_of(nn.LSTMCell(16, 16), True, training)
    ours()
    found = {"name": row.name, "layers": row.layers, "mode": mode}
    found |= {"frames": count_frames(ours), "launches": count_launches(ours, launched)}
    timings = interleaved({"ours": ours, "stock": stock}, torch.device("cpu"), seconds)
    own, base = timings["ours"].median, timings["stock"].median
    return found | {
        "ratio": own / base,
        "microseconds": 1e6 * own,
        "stock_microseconds": 1e6 * base,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    parser.add_argument("--only", nargs="+", choices=[row.name for row in ROWS], metavar="NAME")
    parser.add_argument("--seconds", type=float, default=0.3, help="to time each row for")
    args = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start
    rows = []
    print(f"{'':26} {'mode':10} layers frames launches      us   stock  ratio")
    with idle_gpu() as launched:
        for row in (row for row in ROWS if not args.only or row.name in args.only):
            for mode in ("inference", "training"):
                rows.append(measure(row, mode, launched, args.seconds))
                print(
                    "{name:26} {mode:10} {layers:6} {frames:6} {launches:8} {microseconds:7.1f} "
                    "{stock_microseconds:7.1f} {ratio:6.2f}".format(**rows[-1])
                )
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
