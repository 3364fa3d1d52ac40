"""The long run. It prints each step that differs from the loop, and exits with 1 if any does."""

import argparse
import gc
import sys

from tests.scan.random_steps.compare import Report, run_step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="the number of steps")
    parser.add_argument("--calls", type=int, default=8, help="the number of calls of each step")
    options = parser.parse_args()

    gc.set_threshold(100_000)  # tracing makes many objects, and PyTorch keeps millions
    report = Report()
    for seed in range(options.first, options.first + options.count):
        printed = len(report.failures)
        run_step(seed, options.calls, report)
        for failure in report.failures[printed:]:
            print(failure, flush=True)
    for refusal, count in report.refusals.most_common():
        print(f"{count:6} steps: {refusal}")
    for unit in ("steps", "calls"):
        events = "run", "fused forward", "fused backward", "raised", "differed"
        print(f"{unit}:", ", ".join(f"{report.counts[f'{unit} {e}']} {e}" for e in events))
    return bool(report.failures)


if __name__ == "__main__":
    sys.exit(main())
