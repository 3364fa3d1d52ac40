"""A loop that is not fully understood runs as it was written, and a long one says why."""

import inspect
import random
import traceback
import warnings

import pytest
import torch
from torch import nn

import rnnfuse
from tests.fuse.checking import B, H, T, assert_same, check, sequence

CASES = []


def refused(reason):
    return lambda function: CASES.append(pytest.param(function, reason, id=function.__name__))


@refused("`break`")
def breaks(x, h):
    for t in range(T):
        h = h + x[t]
        if t == 17:
            break
    else:
        h = -h
    return h


@refused("`return`")
def returns(x, h):
    for a in x:
        h = h + a
        if h.sum() > 5:
            return h
    return -h


@refused("`try`")
def tries(x, h):
    for t in range(T):
        try:
            h = h + x[t + 3]
        except IndexError:
            h = -h
    return h


@refused("print")
def prints(x, h):
    for a in x:
        h = h + a
        print(end="")
    return h


@refused("`count`, which holds a Python int")
def counts(x, h):
    count = 0
    for a in x:
        h, count = h + a, count + 1
    return h, count


@refused("outside the step")
def counts_in_a_dict(x, h):
    seen = {"steps": 0}
    for a in x:
        h = h + a
        seen["steps"] += 1
    return h, seen


@refused("reads a tensor's value")
def branches_on_a_value(x, h):
    for a in x:
        h = h + a if h.sum() > 0 else h - a
    return h


@refused("reads `outputs`, which it also fills")
def reads_its_outputs(x, h):
    outputs = [h, h]
    for a in x:
        outputs.append(outputs[-2] * a)
    return outputs


@refused("reads a list, which it also fills")
def reads_its_outputs_through_an_alias(x, h):
    outputs = [h]
    box = {"alias": outputs}
    for a in x:
        h = h + box["alias"][-1] * a
        outputs.append(torch.tanh(h))
    return h


@refused("reads a list, which it also fills")
def indexes_its_outputs(x, h):
    outputs = [h] * (T + 1)
    for t in range(T):
        h = h + outputs[t] * x[t]
        outputs[t + 1] = torch.tanh(h)
    return h


@refused("writes in place to a tensor that it also uses")
def reads_the_tensor_that_it_writes(x, h):
    out = torch.zeros(T + 1, B, H)
    earlier = out[:-1]
    for t in range(T):
        h = h + x[t] + earlier[t]
        out[t + 1] = h * 0.5
    return out


@refused("writes in place to a tensor that it also uses")
def gathers_its_sum(x, h):
    total, outputs = h * 1, []
    for a in x:
        outputs.append(total)
        total += a
    return torch.stack(outputs)


@refused(r"the write to `out\[t\]` is not a plain one")
def adds_to_its_outputs(x, h):
    out = torch.ones(T, B, H)
    for t in range(T):
        h = h + x[t]
        out[t] += h
    return out


@refused("gradient of a single step")
def asks_for_a_steps_gradient(x, h):
    outputs = []
    for a in x:
        h = torch.tanh(h + a)
        outputs.append(h)
    return torch.autograd.grad(h.sum(), outputs[-3], retain_graph=True)


@refused("shares memory with an input")
def gathers_its_input(x, h):
    x, outputs = x * 1, []
    for t in range(T):
        h = h + x[t]
        outputs.append(x[t])
    x.add_(1)
    return h, torch.stack(outputs)


@refused("which another function can see")
def is_seen_by_a_closure(x, h):
    def doubled():
        return h * 2

    for a in x:
        h = torch.tanh(doubled() + a)
    return h


@refused("counts its steps")
def passes_on_its_number(x, h):
    for t in range(T):
        h = h + x[t] * isinstance(t, int)
    return h


@refused("changes its outcome every few steps")
def alternates(x, h):
    for t in range(T):
        h = h + x[t] if t % 2 else h * x[t]
    return h


@refused("random")
def draws_in_python(x, h):
    random.seed(0)
    for a in x:
        h = h + a * random.random()
    return h


@refused("reads `steps`, which it also fills")
def extends_its_own_inputs(x, h):
    steps = list(x)
    for a in steps:
        h = torch.tanh(h + a)
        if len(steps) < T + 3:
            steps.append(h)
    return h


@pytest.mark.parametrize(("function", "reason"), CASES)
def test_it_runs_as_written_and_warns_at_its_line(function, reason):
    with pytest.warns(rnnfuse.EagerLoopWarning, match=reason) as caught:
        assert check(function, sequence(), sequence(B, H)) == 0
    lines, first = inspect.getsourcelines(function)
    (warning,) = (each for each in caught if each.category is rnnfuse.EagerLoopWarning)
    assert warning.filename == __file__
    assert lines[warning.lineno - first].strip().startswith("for ")


def _stopping(x, h):
    for a in x:
        h = h + a
        if h.sum() > 1e9:
            break
    return h


def test_it_warns_once_and_not_of_a_short_loop():
    fused = rnnfuse.fuse(_stopping)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fused(torch.ones(8, 2), torch.ones(2))
        assert caught == []
        for _ in range(2):
            fused(torch.ones(T, 2), torch.ones(2))
    assert len(caught) == 1


def test_a_forced_backend_runs_or_raises():
    fused = rnnfuse.fuse(_stopping)
    with rnnfuse.backend("cpu"), pytest.raises(rnnfuse.BackendUnavailable, match="`break`"):
        fused(torch.ones(8, 2), torch.ones(2))
    with rnnfuse.backend("reference"):
        assert fused(torch.ones(T, 2), torch.ones(2)).tolist() == [T + 1] * 2


def test_loops_over_layers_are_left_in_silence():
    def deep(layers, x, biases):
        for layer in layers:
            x = layer(x)
        for k in range(len(layers)):
            x = layers[k](x) + biases[k]
        for k in range(len(layers)):
            x = getattr(layers, str(k))(x)
        return x

    layers = nn.ModuleList(nn.Linear(H, H) for _ in range(T))
    assert check(deep, layers, sequence(B, H), sequence()) == 0


def test_a_generator_yields_each_step():
    def states(x, h):
        for a in x:
            h = h + a
            yield h

    x, h = sequence(), sequence(B, H)
    with pytest.warns(rnnfuse.EagerLoopWarning, match="`yield`"):
        assert_same(list(rnnfuse.fuse(states)(x, h)), list(states(x, h)))


@pytest.mark.parametrize(("steps", "width"), [(T + 1, H), (T, H + 1)])
def test_an_error_comes_from_the_users_line(steps, width):
    def filtered(x, h):
        for t in range(steps):
            h = h + x[t]
        return h

    with pytest.raises((IndexError, RuntimeError)) as caught:
        rnnfuse.fuse(filtered)(sequence(), sequence(B, width))
    frames = traceback.extract_tb(caught.tb)
    assert [(frame.name, frame.line) for frame in frames[1:]] == [("filtered", "h = h + x[t]")]


def test_an_error_in_the_data_is_raised_at_its_step():
    def embedded(table, tokens, h):
        try:
            for t in range(T):
                h = torch.tanh(h + table(tokens[t]))
        except IndexError:
            return h, t

    tokens = torch.arange(T)[:, None].expand(T, B)
    assert check(embedded, nn.Embedding(9, H), tokens, sequence(B, H)) == 0


def test_an_invalid_distribution_is_raised_after_the_same_draws():
    def sampled(weights, h):
        try:
            for t in range(T):
                h = h + torch.multinomial(weights[t] + h * 0, 1)
        except RuntimeError:
            return h, t

    weights = torch.rand(T, B, H)
    weights[11] = -1
    assert check(sampled, weights, torch.zeros(B, H)) == 0


def test_without_source_it_says_so_and_changes_nothing():
    namespace = {}
    exec("def total(x):\n    for a in x:\n        pass", namespace)
    with pytest.warns(rnnfuse.NotConvertedWarning, match="total: its source is not available"):
        assert rnnfuse.fuse(namespace["total"]) is namespace["total"]


def test_source_that_has_been_edited_is_not_used(tmp_path):
    path, namespace = tmp_path / "edited.py", {}
    source = "def total(x, h):\n    for a in x:\n        h = h + a\n    return h\n"
    exec(compile(source, str(path), "exec"), namespace)
    path.write_text(source.replace("+", "-"))
    with pytest.warns(rnnfuse.NotConvertedWarning, match="not the code that is running"):
        assert rnnfuse.fuse(namespace["total"]) is namespace["total"]


def test_it_names_what_it_cannot_take():
    with pytest.raises(TypeError, match="got a Tensor"):
        rnnfuse.fuse(torch.ones(1))
    with pytest.warns(rnnfuse.NotConvertedWarning, match="no `for` loop"):
        rnnfuse.fuse(nn.Linear(1, 1))
