"""How the CPU kernels' time and memory respond to length, batch, values and contention."""

import argparse
import multiprocessing
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from tables import Table, markdown
from torch import nn

import rnnfuse
from rnnfuse import system
from rnnfuse.bench.job import Call, Job
from rnnfuse.bench.memory import peak_bytes
from rnnfuse.bench.timing import interleaved
from rnnfuse.bench.workloads import CELLS, Workload

CPU = torch.device("cpu")
WIDTH = 128


def training(cell: str, steps: int, batch: int, *options: str) -> Job:
    return Job(Workload(cell, steps, batch, WIDTH, WIDTH, "training", options=options), CPU)


def milliseconds(calls: list[Call]) -> list[float]:
    timings = interleaved({str(k): call for k, call in enumerate(calls)}, CPU, 0.5)
    return [timing.median * 1e3 for timing in timings.values()]


def mebibytes(call: Call) -> float:
    return (peak_bytes(call, CPU) or 0) / 2**20


def long_inference() -> Table:
    yield ["Inference, batch 1", "steps", "output MiB", "peak MiB"]
    for steps in (100_000, 1_000_000):
        x, tokens = torch.randn(steps, 1, WIDTH), torch.randint(1000, (1, steps))
        models: dict[str, tuple[nn.Module, torch.Tensor]] = {
            "`LSTM`": (rnnfuse.LSTM(WIDTH, WIDTH), x),
            "`GRU`, 2 layers": (rnnfuse.GRU(WIDTH, WIDTH, 2), x),
            "`LSWM`": (rnnfuse.LSWM(1000, WIDTH), tokens),
        }
        for name, (model, given) in models.items():
            with torch.no_grad():
                peak = mebibytes(partial(model, given))
            output = x.nbytes / 2**20 if given is x else 0
            yield [name, f"{steps:,}", f"{output:.0f}", f"{peak:.0f}"]


def recompute() -> Table:
    yield ["Training, 4,000 x 8", "peak MiB", "with `recompute`", "share", "time"]
    for cell, to_input in product(CELLS, (False, True)):
        jobs = training(cell, 4000, 8), training(cell, 4000, 8, "recompute")
        calls: list[Call] = [partial(backward, job, to_input) for job in jobs]
        plain, slower = milliseconds(calls)
        whole, less = map(mebibytes, calls)
        figures = f"{whole:.0f}", f"{less:.0f}", f"{less / whole:.2f}", f"{slower / plain:.2f}x"
        yield [cell.upper() + ", with the input's gradient" * to_input, *figures]


def backward(job: Job, to_input: bool) -> None:
    job.module(job.input.detach().requires_grad_(to_input))[0].backward(job.grad_output)


def growth() -> Table:
    shapes = {"200 x 32": (200, 32), "2,000 x 32": (2000, 32), "200 x 320": (200, 320)}
    yield ["Training: ms, MiB", *shapes]
    for cell in CELLS:
        jobs = [training(cell, *shape) for shape in shapes.values()]
        calls = [job.call(job.module) for job in jobs]
        pairs = zip(milliseconds(calls), map(mebibytes, calls), strict=True)
        yield [cell.upper(), *(f"{time:.0f}, {memory:.0f}" for time, memory in pairs)]


def values() -> Table:
    scales = {"ordinary": 1.0, "denormal": 1e-39, "saturating": 1e4}
    yield ["Training, 200 x 32: ms", *scales]
    for cell in CELLS:
        jobs = [training(cell, 200, 32) for _ in scales]
        for job, scale in zip(jobs, scales.values(), strict=True):
            job.input.data *= scale
            job.grad_output *= scale
        times = milliseconds([job.call(job.module) for job in jobs])
        yield [cell.upper(), *(f"{time:.1f}" for time in times)]


def crowded_times(threads: int, start: "multiprocessing.synchronize.Barrier") -> list[float]:
    torch.set_num_threads(threads)
    times = []
    for batch in (1, 32):
        job = training("lstm", 200, batch)
        stock = nn.LSTM(WIDTH, WIDTH)
        for call in (job.call(job.module), job.call(stock)):
            start.wait()
            times += milliseconds([call])
    return times


def contention() -> Table:
    cores = system.usable_cores()
    yield ["LSTM training, 200 steps: ms", "batch 1", "`nn.LSTM`", "batch 32", "`nn.LSTM`"]
    context = multiprocessing.get_context("spawn")
    for processes, threads in ((1, cores), (1, 8 * cores), (2, cores), (4, cores)):
        with context.Manager() as manager, context.Pool(processes) as pool:
            tasks = [(threads, manager.Barrier(processes))] * processes
            slowest = map(max, zip(*pool.starmap(crowded_times, tasks, 1), strict=True))
        yield [f"{processes} x {threads} threads", *(f"{time:.1f}" for time in slowest)]


TABLES: dict[str, Callable[[], Table]] = {
    table.__name__: table for table in (long_inference, recompute, growth, values, contention)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    for name in parser.parse_args().only:
        print(markdown(TABLES[name]()), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
