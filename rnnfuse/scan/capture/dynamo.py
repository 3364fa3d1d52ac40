"""Captures a step with Dynamo, and finds the capture again at later calls by Dynamo's guards.

Dynamo compiles `_call_step` on stand-ins for the state and the input. What it "compiles" to runs
nothing: it hands back the `CapturedStep`, and the weights that this call would give its graph.
"""

import linecache
import re
import textwrap
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from itertools import filterfalse
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from rnnfuse import torch_private
from rnnfuse.backends import selection
from rnnfuse.runtime import reporting
from rnnfuse.scan.arguments import Arguments, Pytree
from rnnfuse.scan.capture.inspection import Inspections
from rnnfuse.scan.loop import Step
from rnnfuse.scan.unfusable import Origin, Transient, Unfusable

if TYPE_CHECKING:
    from rnnfuse.scan.capture.step import CapturedStep

_MOST_CAPTURES = 64  # of one step's code. Guards are tried in turn, so they then start afresh.
# How Dynamo fails on some uses of a symbolic float, as when a Function hands one to its backward.
_SYMBOLIC_FLOAT_ERRORS = "lift_tracked_freevar|Argument 'item|Pending unbacked symbols"
_KEEP_IN_STATE = "Carry it in the state as a tensor, or do that outside the step."

# Called once Dynamo has traced a step. It says why what the step does in Python rules out a kernel.
Judge = Callable[[], Unfusable | None]


class Found(NamedTuple):
    captured: "CapturedStep"
    arguments: Sequence[Any]  # of its graph, in this call


class Examples(NamedTuple):
    """Stand-ins for the state and for one step's input. Nothing reads their values."""

    state: Pytree
    x: Pytree
    arguments: tuple[object, object, bool]  # of `_call_step`, after the step


class _ThreadState(threading.local):
    found: Found | None = None
    judge: Judge | None = None  # of the capture that is under way


_thread = _ThreadState()


def _call_step(
    step: Step, state: object, x: object, has_lengths: bool
) -> tuple[object, object, object] | None:
    if not torch.compiler.is_dynamo_compiling():
        return None  # no guard has matched
    # The step gets copies, whose containers it may change.
    result = _copied(step(_copied(state), _copied(x)))
    torch_private.keep_unread_lookups()
    if isinstance(result, (tuple, list)) and len(result) == 2:
        _tie_sizes(_tensors(state), _tensors(result[0]), _tensors(x), has_lengths)
    # Returning the others makes each an argument of the graph, also if the step ignores it.
    return result, _copied(state), _copied(x)


def _tensors(pytree: object) -> list[Tensor]:
    if isinstance(pytree, dict):
        pytree = (
            [pytree[key] for key in sorted(pytree)] if all(type(k) is str for k in pytree) else []
        )
    if isinstance(pytree, (list, tuple)):
        return [tensor for part in pytree for tensor in _tensors(part)]
    return [pytree] if isinstance(pytree, Tensor) else []


def _tie_sizes(
    states: list[Tensor], next_states: list[Tensor], inputs: list[Tensor], has_lengths: bool
) -> None:
    """A comparison that holds makes Dynamo use one symbol for both sizes, and guard on that."""
    for state, following in zip(states, next_states):  # noqa: B905 (the loop reports a mismatch)
        if state.shape == following.shape:
            continue
    # A vector of floats may be a width that equals the batch by chance, unless `lengths` says not.
    batched = [
        tensor
        for tensor in states + inputs
        if tensor.dim() > 1 or (tensor.dim() and (has_lengths or not tensor.is_floating_point()))
    ]
    for tensor in batched[1:]:
        if tensor.shape[0] == batched[0].shape[0]:
            continue


def _copied(pytree: object) -> object:
    if isinstance(pytree, Tensor):
        return pytree[...]
    if isinstance(pytree, dict) and type(pytree) is dict:
        return {key: _copied(value) for key, value in pytree.items()}
    if isinstance(pytree, (list, tuple)):
        parts: list[Any] = [_copied(part) for part in pytree]
        return type(pytree)(*parts) if hasattr(pytree, "_fields") else type(pytree)(parts)
    return pytree


class Frame:
    """The captures of one step's code.

    Dynamo keeps captures on a code object, so each step gets its own copy of `_call_step`. It then
    shares no cache and no recompile limit with other steps, or with the user's `torch.compile`.
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._function = FunctionType(_call_step.__code__.replace(), globals())
        self._look_up = torch_private.run_only(self._function)
        self._captures = 0

    def find(self, step: Step, examples: Examples) -> Found | None:
        """Raises `Unfusable` if the capture whose guards match was refused."""
        if torch_private.has_global_hooks():  # guards miss it, and it would fire on traced graphs
            raise Unfusable("a hook is registered on all modules", "Remove it to fuse the step.")
        found, _ = _call(self._look_up, step, examples)
        if found and not all(method.is_current for method in found.captured.methods):
            self._start()  # a class has been patched, or reloaded in a notebook
            return None
        return found if found and found.captured.is_bound else None

    def capture(self, step: Step, given: Arguments, judge: Judge) -> Found:
        """Raises `Transient` where Dynamo gives up, and so leaves no guards."""
        if self._captures >= _MOST_CAPTURES:
            self._start()
        self._captures += 1
        examples = _new_examples(given)
        inspections = Inspections()
        _thread.judge = lambda: judge() or inspections.refusal
        try:
            with torch_private.watching_dynamo(inspections):
                found, result = self._compile(step, examples)
        except Unfusable:
            raise
        except Exception as error:
            raise _graph_break(error) from None
        finally:
            _thread.judge = None
        if found is None:
            raise Transient("`torch.compile` is turned off", "Turn it on to fuse the step.")
        if not found.captured.is_bound:
            try:
                found.captured.bind(examples.state, examples.x, found.arguments, result[0])
            except Unfusable as refusal:
                found.captured.refusal = refusal.without_frames()
                raise
        return found

    def _compile(
        self, step: Step, examples: Examples, specialize_float: bool = False
    ) -> tuple[Found | None, Any]:
        try:
            with torch_private.dynamo_settings(2 * _MOST_CAPTURES, specialize_float):
                compiled = torch.compile(
                    self._function, backend=_backend, fullgraph=True, dynamic=True
                )
                return _call(compiled, step, examples)
        except Exception as error:
            if specialize_float or not re.search(_SYMBOLIC_FLOAT_ERRORS, str(error)):
                raise
        return self._compile(step, examples, specialize_float=True)


def _call(
    function: Callable[..., object], step: Step, examples: Examples
) -> tuple[Found | None, Any]:
    # rnnfuse's own cells are captured as the PyTorch operators that define them.
    settings = selection.current.forced, reporting.current.dry_run
    selection.current.forced, reporting.current.dry_run = selection.REFERENCE, None
    try:
        result = function(step, *examples.arguments)
        return _thread.found, result
    finally:
        selection.current.forced, reporting.current.dry_run = settings
        _thread.found = None


def _backend(module: fx.GraphModule, _: Sequence[object]) -> Callable[..., Sequence[Tensor]]:
    from rnnfuse.scan.capture.step import CapturedStep  # SymPy is slow to import

    torch_private.mark_python_floats(module)
    torch_private.drop_guards_on_lazy_properties()
    captured = CapturedStep(module)
    captured.backward_settings = torch_private.globals_read_by_backward()
    captured.methods = torch_private.traced_methods()
    assert _thread.judge is not None
    captured.refusal = _thread.judge()
    torch_private.cancel_random_calls()  # such a step is refused, and the loop needs those numbers

    def hand_back(*arguments: object) -> Sequence[Tensor]:
        if refusal := captured.refusal:  # raising also keeps Dynamo from replaying a side effect
            raise refusal.without_frames()
        _thread.found = Found(captured, arguments)
        return captured.tokens

    return hand_back


def is_capturing() -> bool:
    return _thread.judge is not None


def side_effect_refusal(
    is_undone: Callable[[torch_private.SideEffect], bool] = lambda effect: False,
) -> Unfusable | None:
    """A `Judge`. It passes over the changes that the step itself undoes before it returns."""
    for effect in filterfalse(is_undone, torch_private.side_effects()):
        origin = Origin.innermost("", effect.stack)
        return Unfusable(f"{_written(origin)} {effect.action}", _KEEP_IN_STATE, origin)
    return None


def _written(origin: Origin | None) -> str:
    line = linecache.getline(origin.file, origin.line).strip() if origin else ""
    return f"`{textwrap.shorten(line, 70, placeholder=' ...')}`" if line else "the step"


def _graph_break(error: Exception) -> Transient:
    """Dynamo's error, in the user's terms."""
    frames = getattr(error, "real_stack", None) or ()
    origin = Origin.innermost("", [(frame.filename, frame.lineno) for frame in frames])
    written, text = _written(origin), str(error)
    if re.search(r"[Dd]ata[- ]dependent|Tensor\.(item|tolist|numpy)|[Dd]ynamic shape op", text):
        problem = f"{written} reads a tensor's value or a random number in Python"
        remedy = "Keep the value as a tensor, and choose with `torch.where` in place of `if`."
    elif "leaf Variable" in text:
        problem = f"{written} changes a tensor that the step did not make"
        remedy = "Compute a new tensor, and carry it in the state."
    else:
        headline = text.strip().partition("\n")[0][:120]
        problem = f"{written} cannot be captured by `torch.compile` ({headline})"
        remedy = "Move that out of the step, or write it in tensor operations."
    return Transient(problem, remedy, origin)


def examples_for(given: Arguments) -> Examples:
    """For looking a capture up. They hold no memory, so they can be kept."""
    examples = _new_examples(given)
    for tensor in (*examples.state.tensors, *examples.x.tensors):
        tensor.untyped_storage().resize_(0)
    return examples


def _new_examples(given: Arguments) -> Examples:
    def like(tensor: Tensor, requires_grad: bool) -> Tensor:
        # `empty_like` keeps the order of the strides, which decides the order of random numbers.
        differentiable = torch.is_grad_enabled() and tensor.is_floating_point()
        return torch.empty_like(tensor).requires_grad_(differentiable and requires_grad)

    def one_step(x: Tensor) -> Tensor:
        return x.detach()[0] if len(x) else x.new_empty(x.shape[1:])

    # Any state may come to require a gradient after some steps.
    state = given.init.with_tensors([like(part, True) for part in given.init.tensors])
    x = given.xs.with_tensors([like(one_step(x), x.requires_grad) for x in given.inputs])
    has_lengths = given.lengths is not None
    return Examples(state, x, (state.holding(state.tensors), x.holding(x.tensors), has_lengths))


def code_of(step: Any) -> CodeType | type:
    """What steps that are written by the same lines have in common."""
    while type(step) is partial:
        step = step.func
    return step.__code__ if type(step) in (FunctionType, MethodType) else type(step)


@lru_cache(maxsize=256)
def frame_for(code: Hashable) -> Frame:
    return Frame()


def captured(step: Step, given: Arguments) -> Found:
    """For a use that is not repeated often, such as an export."""
    frame = frame_for(code_of(step))
    return frame.find(step, examples_for(given)) or frame.capture(step, given, side_effect_refusal)


def origin_of(step: Step) -> Origin | None:
    """Where the step is defined."""
    code: Any = code_of(step)
    if isinstance(code, type):
        code = getattr(
            code.forward if issubclass(code, nn.Module) else code.__call__, "__code__", 0
        )
    return Origin("", code.co_filename, code.co_firstlineno) if code else None
