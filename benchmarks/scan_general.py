"""Times `scan` on the steps of general_steps.py, beside the loop, JAX and compiled `torch` scan.

    pip install jax
    taskset -c 0 python benchmarks/scan_general.py    # on one core

Training takes the gradients of the weights and of the inputs. Each contender's last output is
first compared with the loop's.
"""

import argparse
import os
import statistics
import time
import warnings
from functools import partial
from importlib.util import find_spec

import general_steps
import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

import rnnfuse
from rnnfuse.bench.timing import interleaved
from rnnfuse.torch_private import scan_function


def plain_loop(step, state, xs):
    ys = []
    for x in zip(*map(torch.unbind, xs), strict=True) if isinstance(xs, tuple) else xs:
        state, y = step(state, x)
        ys.append(y)
    return state, torch.stack(ys)


def in_pytorch(scan, problem, seed):
    step = partial(problem.step, general_steps.TORCH, problem.weights)
    wanted = tree_leaves((problem.weights, problem.xs))

    def call():
        ys = scan(step, problem.init, problem.xs)[1]
        return ys if seed is None else (torch.autograd.grad(ys, wanted, seed), ys.detach())[1]

    return call


def compiled_scan(problem, seed):
    def copying(state, x):  # it takes no result that is also another
        return tree_map(torch.clone, problem.step(general_steps.TORCH, problem.weights, state, x))

    torch.compiler.reset()
    scan = scan_function()
    options = {"cpp_wrapper": True}
    compiled = torch.compile(
        lambda init, xs: scan(copying, init, xs), fullgraph=True, dynamic=False, options=options
    )
    return in_pytorch(lambda _, init, xs: compiled(init, xs), problem, seed)


def in_jax(problem, seed):
    import jax

    def outputs(weights, xs, init):
        step = partial(problem.step, general_steps.jax_ops(jax), weights)
        return jax.lax.scan(step, init, xs)[1]

    @jax.jit
    def run(weights, xs, init, seed):
        if seed is None:
            return outputs(weights, xs, init), None
        ys, vjp = jax.vjp(partial(outputs, init=init), weights, xs)
        return ys, vjp(seed)

    tensors = problem.weights, problem.xs, problem.init, seed
    arrays = tree_map(lambda t: t if t is None else jax.numpy.asarray(t.detach().numpy()), tensors)
    return lambda: jax.block_until_ready(run(*arrays))[0]


def agrees(call, expected):
    result = torch.tensor(np.asarray(call())).double()
    return (result - expected).norm() <= 1e-2 * expected.double().norm()


def measure(problem, training, options):
    """Each contender's seconds, and how long rnnfuse's first call took."""
    for tensor in tree_leaves((problem.weights, problem.xs)):
        tensor.requires_grad_(training)
    with torch.no_grad():
        expected = in_pytorch(plain_loop, problem, None)()
    seed = torch.randn_like(expected) if training else None
    calls = {"scan": in_pytorch(rnnfuse.scan, problem, seed)}
    began = time.perf_counter()
    if not agrees(calls["scan"], expected):
        raise AssertionError("scan differs from the loop")
    first_call = time.perf_counter() - began
    calls["loop"] = in_pytorch(plain_loop, problem, seed)
    peers = {"jax": in_jax} if find_spec("jax") else {}
    peers |= {"compiled": compiled_scan} if options.compiled else {}
    for name, make in peers.items():
        try:
            if agrees(call := make(problem, seed), expected):
                calls[name] = call
        except Exception:  # compilers have many kinds of error. The table shows it as failing.
            continue
    timings = interleaved(calls, "cpu", options.seconds)
    return {name: timing.median for name, timing in timings.items()}, first_call


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="the steps whose names start so; by default, all")
    parser.add_argument(
        "--compiled", action="store_true", help="also Inductor, which takes minutes"
    )
    parser.add_argument("--tuned", action="store_true", help="only the six that were tuned on")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each row")
    options = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    warnings.simplefilter("error", rnnfuse.EagerLoopWarning)
    steps = general_steps.TUNED | ({} if options.tuned else general_steps.FRESH)
    peers, speedups = ["loop", "jax", *["compiled"] * options.compiled], []
    print(f"| Step | Mode | scan, ms | {' | '.join(peers)} | Speed-up | First call, s |")
    print("|---|---|" + "--:|" * (len(peers) + 3))
    for name, make in steps.items():
        if options.names and not name.startswith(tuple(options.names)):
            continue
        torch.manual_seed(0)
        problem = make()
        for mode in ("inference", "training")[: 1 + problem.trains]:
            with torch.set_grad_enabled(mode == "training"):
                seconds, first_call = measure(problem, mode == "training", options)
            speedups.append(min(seconds[p] for p in peers if p in seconds) / seconds["scan"])
            times = [
                f"{1e3 * seconds[c]:.3g}" if c in seconds else "fails" for c in ("scan", *peers)
            ]
            cells = name, mode, *times, f"{speedups[-1]:.1f}x", f"{first_call:.1f}"
            print(f"| {' | '.join(cells)} |", flush=True)
    print(
        f"\nGeometric mean {statistics.geometric_mean(speedups):.2f}x, least {min(speedups):.2f}x"
    )


if __name__ == "__main__":
    main()
