"""Prints the CPU microseconds of one-step calls as JSON, for `call_path.py --baseline`.

It uses only the public API, so that any release can run it.
"""

import json
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial

import torch

import rnnfuse

WIDTH = 128
CALLS_IN_A_SAMPLE = 50


def best_microseconds(call: Callable[[], object], seconds: float) -> float:
    """The best of many short samples of CPU time, which other processes disturb least."""
    timer, samples = timeit.Timer(call, timer=time.process_time), []
    call()
    while sum(samples) < seconds:
        samples.append(timer.timeit(CALLS_IN_A_SAMPLE))
    return 1e6 * min(samples) / CALLS_IN_A_SAMPLE


def main() -> None:
    torch.set_num_threads(1)
    measure = partial(best_microseconds, seconds=float(sys.argv[1]))
    x = torch.randn(1, WIDTH)
    cell, layer = rnnfuse.LSTMCell(WIDTH, WIDTH), rnnfuse.GRU(WIDTH, WIDTH)
    stock = torch.nn.GRUCell(WIDTH, WIDTH)
    with torch.no_grad():
        times = {
            "`LSTMCell`": measure(partial(cell, x, (x, x))),
            "`GRU`": measure(partial(layer, x[None], x[None])),
        }
        with rnnfuse.enable():
            times["`nn.GRUCell` under `enable()`"] = measure(partial(stock, x, x))
    times["`LSTMCell`, training"] = measure(lambda: cell(x, (x, x))[0].backward(x))
    print(json.dumps(times))


if __name__ == "__main__":
    main()
