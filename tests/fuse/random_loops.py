"""A seeded writer of functions with loops, each checked against itself unfused.

    python -m tests.fuse.random_loops FIRST_SEED SECONDS

It writes loops that fuse and loops that must not, and code after them that looks at what they left.
"""

import linecache
import random
import sys
import textwrap
import time
import traceback
import warnings
from unittest import mock

import torch
from torch import nn

import rnnfuse
from rnnfuse.scan.runtime import dispatch
from tests.fuse.checking import assert_same, fused_steps, outcome

B, H = 3, 16

# A header, the values that it gives each step, and whether it binds `t`.
HEADERS = [
    ("for t in range(T)", [], True),
    ("for t in range(1, T)", [], True),
    ("for t in range(T - 1, 0, -1)", [], True),
    ("for t in range(0, T, 2)", [], True),
    ("for t in reversed(range(T))", [], True),
    ("for a in x", ["a"], False),
    ("for a in reversed(x)", ["a"], False),
    ("for a in z.unbind(1)", ["a"], False),
    ("for a in reversed(steps)", ["a"], False),
    ("for a in steps", ["a"], False),
    ("for t, a in enumerate(x)", ["a"], True),
    ("for a, b in zip(x, torch.unbind(z, dim=1)[1:])", ["a", "b"], False),
    ("for t, (a, b) in enumerate(zip(x[1:], steps), 1)", ["a", "b"], True),
]
INDEXED = [
    *("x[t]", "z[:, t]", "z[:, t, :]", "z[..., t, :]", "x[t - 1]", "x[T - 1 - t]", "x[-t]"),
    *("x[t // 2]", "z[:, t : t + 1].squeeze(1)", "steps[t]", "x[t, :1]", "x[min(t + 2, T - 1)]"),
    *("(x[t] * (t / T))", "(x[t] * (t < lengths))", "(x[t - 1] if t > 1 else h0)"),
    *("(0.9**t * h0)", "box['x'][t]", "z[None, :, t][0]", "(x[t] if flag else z[:, t])"),
]
# How a state is made, and the place that holds it.
STATES = [
    ("h = h0", "h"),
    ("c = h0 * 2", "c"),
    ("c = torch.zeros(1, H)", "c"),
    ("c = h0.detach().half()", "c"),
    ("m.kept = h0 * 3", "m.kept"),
    ("m.child.buffer = h0 + 1", "m.child.buffer"),
    ("items = alias = [h0, h0 * 4]", "items[1]"),
    ("box['state'] = h0 - 1", "box['state']"),
]
UPDATES = [
    "{s} = torch.tanh({s} + {v})",
    "{s} = torch.tanh(m.linear({s}.float()) + {v})",
    "{s} = {s} * 0.5 + torch.sigmoid({v})",
    "{s} = ({s} * 0.5).detach() + torch.sin({v}) + 0 * {s}",
    "{s} = torch.tanh({s} + {v} * torch.rand(B, H))",
    "gate = torch.sigmoid({v})\n{s} = gate * {s} + 0.1",
    "before = {s}\n{s} = torch.tanh(before - {v})",
    "for _ in range(2):\n    {s} = torch.tanh({s} + {v})",
    "with torch.no_grad():\n    frozen = torch.cos({v})\n{s} = torch.tanh({s} + frozen)",
]
# What comes before the loop, what goes in it, and what is returned.
EXTRAS = [
    ("outs = []", "outs.append({s})", "torch.stack([o.float().expand(B, H) for o in outs])"),
    ("ys = []", "ys.append({v} * {s})", "torch.stack(ys, 1), torch.cat(ys, dim=-1)"),
    ("ys = []", "ys += [{v} * {s}]", "ys"),
    ("us = []", "us.append(({s} + {v}, None))\nus.append(({s} - {v},))", "us"),
    ("views = []", "views.append({s}[None])", "views"),
    ("cut = []", "cut.append({s}.detach())", "cut"),
    ("stopped = h0", "stopped = {s}.detach()", "stopped"),
    ("still = h0 * 1", "{s} = {s} + still\nstill = still.detach()", "still"),
    ("m.log = []", "m.log.append({s} * {v})", "len(m.log)"),
    ("loss = 0", "loss += {s} * {v}", "loss"),
    ("loss = 0.0", "loss = loss + ({s} * {v}).sum()", "loss"),
    ("total = same = torch.zeros(B, H)", "total += {s} * {v}", "total, same"),
    ("m.sum = torch.zeros(B, H)", "m.sum += {s} * {v}", "m.sum"),
    ("pair = None", "pair = ({s} * {v}, h0) if pair is None else (pair[1] + {v}, pair[0])", "pair"),
    ("last = h0", "last = {v}", "last"),
    ("delayed = older = h0", "older, delayed = delayed, {s} + {v} + older * 0.1", "older, delayed"),
    ("d = {{'n': h0}}", "d = {{'n': d['n'] * 0.5 + {v}}}", "d"),
    ("pass", "m.latest = {s} * {v}", "m.latest"),
    ("pass", "temporary = {s} + {v}", "temporary"),
]
EXTRAS_WITH_T = [
    ("out = torch.zeros(B, T, H)", "out[:, t] = {s} + {v}", "out"),
    ("out = torch.zeros(T, 2, B, H)", "out[T - 1 - t, 1] = {s}", "out"),
    ("added = torch.ones(T, B, H)", "added[t] += {s} * {v}", "added"),
    ("wide = torch.zeros(B, T, H)", "wide[:, t : t + 1] = ({s} + {v}).unsqueeze(1)", "wide"),
    ("listed = [None] * T", "listed[t] = {s} * {v}", "listed"),
    ("pass", "if t == 1:\n    continue", "t"),
    ("pass", "if t >= T - 2:\n    {s} = {s} * -1", "None"),
    ("mark = None", "if t == 7:\n    mark = {s} * 2", "mark"),
    ("k = 0", "k = T - 1 - t\n{s} = torch.tanh({s} + x[k])", "k"),
    ("k = 0", "{s} = torch.tanh({s} + x[k])\nk = t", "k"),
    ("ring = torch.zeros(T, B, H)", "ring[t] = torch.tanh(ring[t - 1].clone() + {v})", "ring"),
    ("pass", "if t % 3 == 0:\n    {s} = {s} * 0.5", "None"),
]
NOT_FUSABLE = [
    ("n = 0", "n += 1", "n"),
    ("m.count = 0", "m.count += 1", "m.count"),
    ("history = [h0]", "history.append(torch.tanh(history[-1] + {v}))", "history"),
    ("pass", "if {s}.sum() > 12:\n    break", "None"),
    ("sums = []", "sums.append(round(float({s}.detach().sum() > 1e9)))", "sums"),
    ("acc, accs = h0 * 1, []", "acc += {v}\naccs.append(acc)", "accs"),
    (
        "shared, all_shared = [h0], []",
        "shared[0] = {v} * 2\nall_shared.append(shared)",
        "all_shared",
    ),
]


def source(seed):
    rng = random.Random(seed)
    header, values, has_t = rng.choice(HEADERS)
    values = values + (rng.sample(INDEXED, 3) if has_t else [])
    states = {place: made for made, place in rng.sample(STATES, rng.randint(1, 2))}
    extras = rng.sample(EXTRAS + EXTRAS_WITH_T * has_t, rng.randint(0, 3))
    extras += rng.sample(NOT_FUSABLE, rng.random() < 0.15)
    extras = list(
        {
            before.split()[0] + result: (before, line, result) for before, line, result in extras
        }.values()
    )

    def filled(line, state):
        value = rng.choice(values)
        return line.format(
            s=state,
            v=f"({value} + {rng.choice(list(states))} * 0.1)" if rng.random() < 0.5 else value,
        )

    body = [filled(rng.choice(UPDATES), state) for state in states]
    body += [filled(line, rng.choice(list(states))) for _, line, _ in extras]
    rng.shuffle(body)
    before = ["T, steps, box = len(x), list(x * 0.5), {'x': x * 2}", *states.values()]
    before += [line.format() for line, _, _ in extras]
    # A write in place shows whether the loop has kept which values share memory.
    after = [f"with torch.no_grad():\n    {state} += 1" for state in states if rng.random() < 0.3]
    results = [*states, *(result for _, _, result in extras)]
    lines = [*before, header + ":", textwrap.indent("\n".join(body), "    ")]
    lines += ["if not torch.is_grad_enabled():\n" + textwrap.indent(line, "    ") for line in after]
    lines.append(f"return {', '.join(results)}")
    text = textwrap.indent("\n".join(lines), "    ")
    return f"def loop(m, x, z, h0, lengths, flag):\n{text}\n"


def check(seed):
    """Returns how many steps were fused."""
    text, rng, path = source(seed), random.Random(-seed), f"<random loop {seed}>"
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    namespace = {"torch": torch, "B": B, "H": H}
    exec(compile(text, path, "exec"), namespace)
    function = namespace["loop"]
    fused = rnnfuse.fuse(function)
    torch.manual_seed(seed)
    module = nn.ModuleDict({"linear": nn.Linear(H, H), "child": nn.Module()})
    module.child.register_buffer("buffer", torch.zeros(0))
    mode = rng.choice([torch.enable_grad, torch.enable_grad, torch.no_grad, torch.inference_mode])
    count = 0
    for steps in (rng.randint(12, 24), rng.randint(2, 24)):  # the second finds the first's plan
        shapes = (steps, B, H), (B, steps, H), (B, H)
        tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
        arguments = module, *tensors, torch.randint(steps, (B, 1)), rng.random() < 0.5
        with mode(), fused_steps() as lengths, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected, actual = _tried(function, arguments), _tried(fused, arguments)
        assert_same(actual, expected, tolerance=2e-3 if "half" in text else 1e-4)
        count += sum(lengths)
    return count


def _tried(function, arguments):
    try:
        return outcome(function, arguments)
    except (RuntimeError, IndexError, NameError, AttributeError) as error:
        return f"{type(error).__name__}: {error}"


def main(seed, seconds):
    deadline, counts, failures = time.monotonic() + seconds, [], 0
    with mock.patch.object(dispatch, "_gains", return_value=True):
        while time.monotonic() < deadline:
            try:
                counts.append(check(seed))
            except Exception:
                failures += 1
                print(f"seed {seed}\n{source(seed)}{traceback.format_exc()[-1200:]}", flush=True)
            seed += 1
    print(f"{len(counts)} passed, of which {sum(map(bool, counts))} fused. {failures} failed.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
