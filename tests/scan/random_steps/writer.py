"""Writes a random step as Python source. Each line is run as it is written, to learn its shape."""

import math
import random
import re
from dataclasses import dataclass, field

import torch

from tests.scan.random_steps import templates

BATCH = 23  # in a shape, it stands for a call's batch size. No other size is a multiple of it.
_MOST_FEATURES = 300
_DTYPES = {torch.float64: 50, torch.float32: 42, torch.bfloat16: 6, torch.float16: 2}


@dataclass(frozen=True)
class Declared:
    """A tensor that a call provides. An input's shape is that of one step."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    bound: int = 0  # of an index


@dataclass
class Step:
    seed: int
    is_batched: bool
    autocast: bool
    sizes: list[int]
    states: list[Declared] = field(default_factory=list)
    inputs: list[Declared] = field(default_factory=list)
    weights: list[Declared] = field(default_factory=list)
    takes_lengths: bool = True
    rounding: float = 0  # of its least precise type
    source: str = ""

    @property
    def has_parameters(self):
        """Dynamo fixes the sizes of a parameter, and keeps those of a plain tensor symbolic."""
        return self.seed % 3 != 0


class Unsuitable(Exception):
    """A template does not fit the values that were drawn for it."""


def write(seed):
    """Even seeds keep to what gated cells are made of. Odd ones use every template."""
    with torch.random.fork_rng([]), torch.no_grad():
        return _Writer(seed).finished()


class _Writer:
    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.is_general = seed % 2 == 1
        self.dtype = draw.choices(list(_DTYPES), list(_DTYPES.values()))[0]
        base = draw.choice([2, 3, 4, 4, 6, 17])
        self.step = Step(
            seed=seed,
            is_batched=draw.random() < 0.88,
            autocast=self.dtype == torch.float32 and draw.random() < 0.15,
            sizes=[base, base, base, 2 * base, draw.choice([1, 2, 3, 5])],
        )
        self.lead = (BATCH,) if self.step.is_batched else ()
        self.step.takes_lengths = self.step.is_batched
        self.scope = {"rate": 0.3}
        exec(templates.PRELUDE + "".join(templates.FUNCTIONS.values()), self.scope)
        self.lines, self.values, self.masks, self.indices = [], [], [], {}
        self.names = 0

    def finished(self):
        draw, step = self.draw, self.step
        updates = [self._floating_state() for _ in range(draw.choice([1, 1, 1, 2, 2, 3]))]
        others = {self._counter: 0.12, self._flags: 0.08, self._token: 0.3 * self.is_general}
        updates += [state() for state, chance in others.items() if draw.random() < chance]
        for _ in range(draw.choice([0, 1, 1, 1, 1, 1, 2, 2])):
            self._input(self._features())
        groups = templates.CELLS + templates.GENERAL * self.is_general
        groups += [templates.ACROSS_THE_BATCH] * step.is_batched
        for _ in range(draw.randint(2, 8)):
            self._operation(groups)
        following = [update() for update in updates]
        if draw.random() < 0.3:  # on the way to an output alone
            self._operation(groups)
        named = [*self.values[-3:], *self.values, *self.masks, *self.indices]
        outputs = [draw.choice(named) for _ in range(draw.choice([0, 1, 1, 1, 2, 3]))]

        tensors = [value for value in self.scope.values() if isinstance(value, torch.Tensor)]
        dtypes = {t.dtype for t in tensors if t.is_floating_point()}
        if step.autocast or any("bfloat16" in line for line in self.lines):
            dtypes.add(torch.bfloat16)
        step.rounding = max(torch.finfo(dtype).eps for dtype in dtypes)
        step.source = self._source(following, outputs)
        return step

    def _source(self, following, outputs):
        def listed(names):
            return f"({', '.join(names)}{',' * (len(names) == 1)})"

        body = [f"{listed([state.name for state in self.step.states])} = state"]
        if self.step.inputs:
            body.append(f"{listed([x.name for x in self.step.inputs])} = x")
        body += [*self.lines, f"return {listed(following)}, {listed(outputs)}"]
        text = "\n\ndef step(state, x):\n" + "".join(f"    {line}\n" for line in body)
        functions = [code for name, code in templates.FUNCTIONS.items() if f"{name}." in text]
        return templates.PRELUDE + "".join(functions) + text

    # States. Each method returns a function that writes the state's update.

    def _floating_state(self):
        features = self._features()
        if self.lead and len(features) == 1 and self.draw.random() < 0.12:
            self.step.takes_lengths = False
            state = self._declare(self.step.states, "s", (2, BATCH, *features))
            layers = [self._assign(f"{state}[{k}]") for k in range(2)]
            return lambda: f"torch.stack([{', '.join(map(self._updated, layers))}])"
        dtype = torch.float32 if self.draw.random() < 0.03 else self.dtype
        state = self._declare(self.step.states, "s", self.lead + features, dtype)
        self.values.append(state)
        if features and self.draw.random() < 0.08:  # a delay line
            template = "torch.cat([{a}[..., 1:], {like}[..., :1].tanh()], -1)"
            return lambda: self._assign(template.format_map(_Fields(self, state)))
        return lambda: self._updated(state)

    def _updated(self, state):
        while True:
            if name := self._attempt(self.draw.choice(templates.UPDATES), state):
                return name

    def _counter(self):
        dtype = self.draw.choice([torch.int64, torch.int32, self.dtype])
        shape = self.draw.choice([(), (), self.lead])
        counter, a = self._declare(self.step.states, "s", shape, dtype, 5), self._pick()
        spread = f"{counter}[{', '.join(['...'] + ['None'] * len(self.features(a)))}]"
        use = self.draw.choice(["{} / ({} + 1)", "{} * ({} % 2 == 0)", "{} + 0.5 ** {}"])
        self._assign(use.format(a, spread if shape else counter))
        return lambda: f"{counter} + 1"

    def _flags(self):
        a = self._pick()
        flags = self._declare(self.step.states, "s", self.lead + self.features(a), torch.bool)
        self.masks.append(flags)
        self._assign(f"torch.where({flags}, {a}, -0.5 * {a})")
        joined = self.draw.choice(["", f"{flags} ^ ", f"{flags} | ", f"~{flags} & "])
        return lambda: f"{joined}({self.conformed(self.features(a))} > 0.25)"

    def _token(self):
        bound = self.size()
        token = self._declare(self.step.states, "s", self.lead, torch.int64, bound)
        self.indices[token] = bound
        self._assign(f"F.embedding({token}, {self.weight((bound, self.size()))})")
        return lambda: self.draw.choice(["{1}", "({0} + {1}) % {2}"]).format(
            token, self._choice(bound), bound
        )

    # Lines.

    def _operation(self, groups):
        while True:
            group = self.draw.choices(groups, [group.frequency for group in groups])[0]
            a = self._pick()
            if len(self.features(a)) < group.rank:
                if self.draw.random() < 0.6:
                    continue
                a = self.conformed((self.draw.choice([2, 3]), self.size())[-group.rank :])
            if self._attempt(self.draw.choice(group.templates), a):
                self.step.takes_lengths &= group is not templates.ACROSS_THE_BATCH
                return

    def _attempt(self, template, a):
        """The name of the new value, or `None` with nothing written."""
        lists = self.lines, self.values, self.masks, self.step.inputs, self.step.weights
        counts, indices = list(map(len, lists)), dict(self.indices)
        try:
            fields = _Fields(self, a)
            text = template if "{v}" in template else "{v} = " + template
            self._run(text.format_map(fields))
            return self._keep(fields["v"])
        except Unsuitable:
            for items, count in zip(lists, counts, strict=True):
                del items[count:]
            self.indices = indices
            return None

    def _run(self, text):
        for line in text.split("; "):
            try:
                with torch.autocast("cpu", enabled=self.step.autocast):
                    exec(line, self.scope)
            except (RuntimeError, IndexError, ValueError) as error:
                raise Unsuitable(line) from error
            self.lines.append(line)

    def _keep(self, name):
        value, features = self.scope[name], self.features(name)
        is_batched = value.shape[: len(self.lead)] == self.lead and math.prod(features) % BATCH
        is_small = math.prod(features) <= _MOST_FEATURES and len(features) <= 4
        if not (is_batched and is_small and value.is_floating_point()):
            raise Unsuitable(name)
        self.values.append(name)
        return name

    def _assign(self, expression):
        name = self.name("v")
        self._run(f"{name} = {expression}")
        self.values.append(name)
        return name

    # Operands.

    def name(self, letter):
        self.names += 1
        return f"{letter}{self.names}"

    def size(self):
        return self.draw.choice(self.step.sizes)

    def features(self, name):
        return tuple(self.scope[name].shape[len(self.lead) :])

    def _features(self):
        rank = self.draw.choices(range(4), [2, 6, 5, 1] if self.is_general else [1, 14, 3, 1])[0]
        leading = [self.draw.choice([1, 2, 3, 4][: 6 - 2 * k]) for k in range(1, rank)]
        return (*leading, self.size())[:rank]

    def _pick(self, among=None):
        """The latest values are the likeliest, so that most lines lead to a result."""
        among = among or self.values
        return self.draw.choice(among[-2:] if self.draw.random() < 0.65 else among)

    def _declare(self, declared, letter, shape, dtype=None, bound=0):
        name, dtype = self.name(letter), dtype or self.dtype
        declared.append(Declared(name, shape, dtype, bound))
        self.scope[name] = torch.full(shape, 0.5).to(dtype)
        return name

    def _input(self, features):
        if self.draw.random() < 0.1:
            dtype = self.draw.choice([torch.int64, torch.uint8, torch.bool, torch.float32])
            x = self._declare(self.step.inputs, "x", self.lead + features, dtype, 3)
            return self._assign(f"{x} * {self.weight(features[-1:])}")
        self.values.append(self._declare(self.step.inputs, "x", self.lead + features))
        return self.values[-1]

    def weight(self, shape):
        return self._declare(self.step.weights, "w", shape)

    def conformed(self, features):
        """A value with these features, made from another one if need be."""
        draw, a = self.draw, self._pick()
        alike = [name for name in self.values if self.features(name) == features]
        if alike and draw.random() < 0.6:
            return self._pick(alike)
        if self.features(a) == features:
            return a
        if draw.random() < 0.15:
            return self._input(features)
        have, want = math.prod(self.features(a)), math.prod(features)
        rank = len(self.features(a))
        text = {0: f"{a}[..., None]", 1: a}.get(rank, f"{a}.flatten({-rank})")
        if have != want and self.scope[a].dtype == self.dtype and draw.random() < 0.7:
            text = f"({text} @ {self.weight((have, want))})"
        elif have != want:
            text += f".tile({-(-want // have)})" * (have < want) + f"[..., :{want}]"
        ending = {0: "[..., 0]", 1: ""}.get(len(features), f".unflatten(-1, {features})")
        return self._assign(text + ending)

    def broadcasting(self, features):
        draw, chance = self.draw, self.draw.random()
        narrowed = tuple(1 if draw.random() < 0.5 else size for size in features)
        if chance < 0.55:
            return self.conformed(features)
        if chance < 0.68:
            return self.conformed(narrowed)
        if chance < 0.72:  # one number for each time
            return self._declare(self.step.inputs, "x", ())
        shapes = [features, features[-1:], narrowed, (), self.lead + features, self.lead + narrowed]
        return self.weight(draw.choice(shapes))

    def index(self, bound):
        known = [name for name, size in self.indices.items() if size <= bound]
        if known and self.draw.random() < 0.4:
            return self.draw.choice(known)
        if self.draw.random() < 0.7:
            return self._choice(bound)
        name = self._declare(self.step.inputs, "x", self.lead, torch.int64, bound)
        self.indices[name] = bound
        return name

    def _choice(self, bound):
        a, name = self.conformed((bound,)), self.name("i")
        try:
            self._run(f"{name} = {self.draw.choice(templates.CHOICES).format(a=a)}")
        except Unsuitable:  # the example is no distribution
            self._run(f"{name} = {a}.argmax(-1)")
        self.indices[name] = bound
        return name


class _Fields(dict):
    """Those of one template. Each is drawn when it is first asked for."""

    def __init__(self, writer, a):
        super().__init__(a=a)
        self._writer, self._features = writer, writer.features(a)

    def __missing__(self, key):
        writer, draw, features = self._writer, self._writer.draw, self._features
        makers = {
            "v": lambda: writer.name("v"),
            "u": lambda: writer.name("u"),
            "b": lambda: writer.broadcasting(features),
            "c": lambda: writer.broadcasting(features),
            "like": lambda: writer.conformed(features),
            "mask": lambda: draw.choice(templates.MASKS).format_map(_Fields(writer, self["a"])),
            "f": lambda: draw.choice(["0.5", "0.3", "rate", "rate", "(1 - rate)"]),
            "d": lambda: draw.choice([-1, -draw.randint(1, len(features))]),
            "n": lambda: features[self["d"]],
            "k": lambda: draw.randint(1, max(self["n"] - 1, 1)),
            "last": lambda: features[-1],
            "rows": lambda: features[-2],
            "width": writer.size,
            "few": lambda: draw.randint(1, 4),
            "batch": lambda: draw.choice([f"len({self['a']}), ", "batch, "]) * len(writer.lead),
            "W": lambda: _Sized(self, writer.weight),
            "T": lambda: _Sized(self, writer.conformed),
            "M": lambda: _Sized(self, lambda sizes: writer.weight(writer.lead + sizes)),
            "I": lambda: _Sized(self, lambda sizes: writer.index(*sizes)),
        }
        writer.scope["batch"] = BATCH
        self[key] = makers[key]()
        return self[key]


class _Sized:
    """A field whose format specification is a list of sizes."""

    def __init__(self, fields, make):
        self._fields, self._make = fields, make

    def __format__(self, sizes):
        words = re.findall(r"\w+", sizes)
        return self._make(tuple(int(w) if w.isdigit() else self._fields[w] for w in words))
