"""Every use of a private PyTorch API, so that a new release has one file to be tried against.

The import needs only `pytree` and the four names under "Modes" that correct results depend on.
What buys speed has a public substitute (`_find`). What serves one feature is looked up when that
feature is used, or raises then (`_for_feature`).
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial, wraps
from importlib import import_module
from itertools import accumulate
from operator import attrgetter, getitem, mul
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

if TYPE_CHECKING:
    from torch._ops import OpOverload
    from torch._subclasses import FakeTensorMode
    from torch.autograd.graph import Node

__all__ = ["tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

Function = TypeVar("Function", bound=Callable[..., object])
Result = TypeVar("Result")


def _find(path: str, substitute: object) -> Any:
    """The attribute of `torch` at this dotted path, or `substitute` if it has gone."""
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return substitute


def _for_feature(path: str, feature: str) -> Any:
    def missing(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(f"rnnfuse needs torch.{path} for {feature}, and this PyTorch lacks it")

    return _find(path, missing)


# Modes.

is_under_torch_func = torch._C._are_functorch_transforms_active
without_autocast = torch._C._DisableAutocast
_dispatch_modes = torch._C._len_torch_dispatch_stack
is_zero_tensor = Tensor._is_zerotensor

without_torch_func = _for_feature("_C._DisableFuncTorch", "packed input")
saved_tensor_hooks = _for_feature("_C._autograd._top_saved_tensors_default_hooks", "autotuning")

# These two only let a call skip work, so the answer can always be yes.
is_any_autocast_enabled = _find("_C._is_any_autocast_enabled", lambda: True)
is_profiling = _find("_C._autograd._profiler_enabled", lambda: True)
# The public names of these go through Python.
profiler_event = _find("_C._profiler._RecordFunctionFast", torch.profiler.record_function)
_is_tracing = _find("_C._is_tracing", torch.jit.is_tracing)
is_deterministic = _find(
    "_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
cudnn_is_deterministic = _find(
    "_C._get_cudnn_deterministic", lambda: torch.backends.cudnn.deterministic
)
is_cudnn_enabled = _find("_C._get_cudnn_enabled", lambda: torch.backends.cudnn.enabled)


def is_tracing() -> bool:
    return not is_compiling() and _is_tracing()


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_plain_mode() -> bool:
    """Whether no compiler, transform, tracer or dispatch mode is at work."""
    return not (
        is_compiling()
        or is_under_torch_func()
        or forward_ad._current_level >= 0
        or _dispatch_modes()
        or _is_tracing()
    )


def is_watched_by_a_mode() -> bool:
    """Whether a dispatch mode other than a compiler's is at work."""
    return not is_compiling() and _dispatch_modes() > 0


def is_functionalising() -> bool:
    if is_compiling() or not is_under_torch_func():
        return False
    levels = torch._C._functorch.get_interpreter_stack()
    return any(level.key().name == "Functionalize" for level in levels)


def is_counting_flops() -> bool:
    if not is_watched_by_a_mode():
        return False
    modes = map(torch._C._get_dispatch_stack_at, range(_dispatch_modes()))
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def with_autograd() -> AbstractContextManager[object]:
    """For the body of an operator, where PyTorch turns autograd off in the dispatcher too."""
    key = torch._C.DispatchKey.AutogradFunctionality
    return torch._C._SetExcludeDispatchKeyGuard(key, False)


def constant_result(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the two seconds of importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_result
def is_exporting() -> bool:
    """Called for real: traced, torch 2.11's own function is true under `torch.compile` too."""
    return torch.compiler.is_exporting()


def is_compiling_in_process() -> bool:
    """Whether `torch.compile` is tracing, and so may leave a call out of its graph."""
    return torch.compiler.is_dynamo_compiling() and not is_exporting()


def _disabled_when_called(function: Callable[..., Result]) -> Callable[..., Result]:
    """`torch.compiler.disable` would import Dynamo at once, which takes seconds."""

    @wraps(function)
    def disabled(*args: object, **kwargs: object) -> Result:
        return torch.compiler.disable(function)(*args, **kwargs)

    return disabled


outside_graph = _find("_disable_dynamo", _disabled_when_called)


def will_be_used(ctx: Any, tensors: Sequence[Tensor | None]) -> list[bool]:
    """Of a Function's tensor arguments, those whose gradients this backward pass is after.

    `needs_input_grad` also names the parameters when only the input's gradient was asked for.
    """

    def runs(node: "Node | None") -> bool:
        try:
            return node is not None and torch._C._will_engine_execute_node(node)
        except RuntimeError:  # for a leaf that `autograd.grad` was asked about
            return True

    if is_compiling():  # compiled autograd has no nodes to ask
        return list(ctx.needs_input_grad[-len(tensors) :])
    nodes = (node for node, _ in ctx.next_functions)
    return [tensor is not None and runs(next(nodes)) for tensor in tensors]


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for plain mode, without the Python that serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


# Operators.

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


def own_implementation(operator: "OpOverload") -> Callable[..., Any]:
    """PyTorch's, in C++. `decompose` would prefer a slower one in Python, once that is imported."""
    return partial(operator._op_dk, _COMPOSITE)


def is_dispatching_in_python() -> bool:
    """As compilers do. They then use the implementations that PyTorch has in Python."""
    return torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PythonDispatcher)


def forget_dispatch(operator: "OpOverload") -> None:
    """The dispatcher in Python remembers which keys have kernels."""
    operator._dispatch_cache.clear()


def past_backend_select(operator: "OpOverload", keys: torch.DispatchKeySet, *args: object) -> Any:
    return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable` for this function and all that it calls, at no cost to a call."""
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return outside_graph(function)
    return function


def decompose_for_export(operator: "OpOverload", decomposition: Callable[..., object]) -> None:
    """Has `run_decompositions` replace the operator, unless this gives `NotImplemented`."""

    def composite(tensors: Sequence[Tensor], *args: object, **kwargs: object) -> object:
        # The first export runs on fake tensors, and only this later pass on functional ones.
        if is_exporting() and type(tensors[0]).__name__ == "FunctionalTensor":
            return decomposition(tensors, *args, **kwargs)
        # Inductor copies export's table as it is imported, and refuses to call what is in it.
        if inductor := sys.modules.get("torch._inductor.decomposition"):
            for table in (inductor.decompositions, inductor.select_decomp_table()):
                table.pop(operator, None)
        return NotImplemented

    if hasattr(operator, "py_impl"):  # or else an exported program keeps the operator
        operator.py_impl(_COMPOSITE)(composite)


@constant_result
def may_break_graph() -> bool:
    """Under `torch.compile`: whether part of the function may be left to run eagerly."""
    translator = getattr(import_module("torch._dynamo.symbolic_convert").tls, "current_tx", None)
    return translator is not None and not (translator.one_graph or translator.export)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def without_saved_tensor_hooks() -> AbstractContextManager[object]:
    """A checkpoint must not count what is saved at a first call only."""
    if not has_saved_tensor_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


# Capturing a step.


def run_only(function: Callable[..., Result]) -> Callable[..., Result]:
    """Runs what Dynamo has compiled for this function if its guards match, and compiles nothing.

    `torch._dynamo.run` does the same, with 10 µs of bookkeeping that only a real graph needs.
    """
    hooks = import_module("torch._dynamo.eval_frame")
    set_callback, skip_guards = hooks.set_eval_frame, hooks.set_skip_guard_eval_unsafe

    def run(*arguments: object) -> Result:
        skipped, callback = skip_guards(False), set_callback(False)
        try:
            return function(*arguments)
        finally:
            set_callback(callback)
            skip_guards(skipped)

    return run


@contextmanager
def dynamo_settings(recompile_limit: int, specialize_float: bool) -> Iterator[None]:
    """Those that a step is captured with, whatever the user's are."""
    dynamo, shapes = map(import_module, ("torch._dynamo", "torch.fx.experimental._config"))
    settings = {
        "recompile_limit": recompile_limit,
        "allow_rnn": True,
        "capture_scalar_outputs": True,
        "force_nn_module_property_static_shapes": False,  # a buffer may have the batch's size
        # By default, Dynamo's guards miss a new hook, a new default argument, and a weight that has
        # been frozen or converted in place.
        "skip_nnmodule_hook_guards": False,
        "skip_guards_on_constant_func_defaults": False,
        "assume_dunder_attributes_remain_unchanged": False,
        "skip_tensor_guards_with_matching_dict_tags": False,
        "use_recursive_dict_tags_for_guards": False,
        "specialize_float": specialize_float,
        "trace_numpy": True,  # or a write to an array would happen during the capture
        "use_numpy_random_stream": True,  # or NumPy's random numbers would become PyTorch's
        "suppress_errors": False,
        "reorderable_logging_functions": set(),
        # Both lengthen a capture. Operators on symbolic sizes rarely hit that cache.
        "fake_tensor_cache_enabled": False,
        "run_gc_after_compile": False,
        "record_runtime_overhead": False,  # a profiler's range, which costs every call 3 µs
    }
    _let_gru_cells_be_traced()
    # A process's first `torch.compile` turns this off for good. Here it is put back, and the
    # user's own first `torch.compile` is left to turn it off.
    distribution, patch = torch.distributions.Distribution, dynamo.eval_frame.TorchPatcher.patch
    if not patch.cache_info().currsize:
        validates = distribution._validate_args
        patch()
        distribution.set_default_validate_args(validates)
        is_first = True
    else:
        is_first = False
    try:
        with (
            dynamo.config.patch(settings),
            shapes.patch(use_duck_shape=False),
            _validation_passing(),
        ):
            yield
    finally:
        if is_first:
            patch.cache_clear()


@contextmanager
def _validation_passing() -> Iterator[None]:
    """Distributions branch on `_is_all_true`. Dynamo then takes it as true, and keeps the call."""
    variables = import_module("torch._dynamo.variables")

    def is_all_true(self: object, translator: Any, condition: Any) -> object:
        call: Any = "call_function", torch._is_all_true, (condition.as_proxy(),), {}
        translator.output.create_proxy(*call)
        return variables.ConstantVariable.create(True)

    handlers = variables.TorchInGraphFunctionVariable._get_handlers()
    handlers[torch._is_all_true] = is_all_true
    # Dynamo also skips this function, which the validation calls.
    rules = import_module("torch._dynamo.trace_rules").get_torch_obj_rule_map()
    is_dependent = torch.distributions.constraints.is_dependent
    rule, rules[is_dependent] = rules[is_dependent], variables.UserFunctionVariable
    try:
        yield
    finally:
        del handlers[torch._is_all_true]
        rules[is_dependent] = rule


@cache
def _let_gru_cells_be_traced() -> torch.library.Library:
    """On a GPU, `nn.GRUCell` comes to an operator that has no kernel for fake tensors."""

    def results(
        from_x: Tensor, from_h: Tensor, h: Tensor, *biases: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return h.new_empty(h.shape), h.new_empty(h.shape[0], 5 * h.shape[1])

    library = torch.library.Library("aten", "IMPL", "Meta")
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_thnn_fused_gru_cell", "Meta"):
        library.impl("_thnn_fused_gru_cell", results)
    return library


class SideEffect(NamedTuple):
    action: str
    stack: list[tuple[str, int]]  # of files and lines, where Dynamo has kept it
    target: int | None = None  # the `id` of the object that is changed
    attributes: frozenset[str] = frozenset()  # those of it that are assigned


def side_effects() -> Iterator[SideEffect]:
    """In a Dynamo backend: what the function does besides running its graph."""
    output = import_module("torch._dynamo.symbolic_convert").tls.current_tx.output
    effects = output.side_effects
    ids = {id(variable): target for target, variable in effects.id_to_variable.items()}
    for variable in effects._get_modified_vars():
        is_in_graph = variable.is_tensor() and not effects.store_attr_mutations.get(variable)
        if "Existing" in type(variable.mutation_type).__name__ and not is_in_graph:
            frames = (effects.mutation_user_stacks.get(variable) or [[]])[0]
            stack = [(frame.filename, frame.lineno) for frame in frames]
            action = "changes a variable or an object outside the step"
            names = frozenset(effects.store_attr_mutations.get(variable, ()))
            yield SideEffect(action, stack, ids.get(id(variable)), names)
    if output.random_calls:
        yield SideEffect("draws a random number in Python", [])
    if effects.tensor_hooks or output.backward_state:
        yield SideEffect("registers a hook, or calls a module that has one", [])


class Instruction(NamedTuple):
    """One that Dynamo is about to trace."""

    code: CodeType
    line: int
    opname: str
    argument: Any
    stack: list[Any]  # of Dynamo's variables
    is_in_subgraph: bool  # as the passes of an `autograd.Function` are


class _Watching(threading.local):
    watcher: Callable[[Instruction], None] | None = None


_watching = _Watching()


@contextmanager
def watching_dynamo(watcher: Callable[[Instruction], None]) -> Iterator[None]:
    """Shows `watcher` each instruction that Dynamo traces in this thread."""
    _report_instructions()
    outer, _watching.watcher = _watching.watcher, watcher
    try:
        yield
    finally:
        _watching.watcher = outer


@cache
def _report_instructions() -> None:
    translator = import_module("torch._dynamo.symbolic_convert").InstructionTranslatorBase
    step = translator.step

    @wraps(step)
    def reporting_step(tx: Any) -> bool:
        if _watching.watcher and tx.instruction_pointer is not None:
            following = tx.instructions[tx.instruction_pointer]
            _watching.watcher(
                Instruction(
                    code=tx.f_code,
                    line=following.starts_line or tx.lineno,
                    opname=following.opname,
                    argument=following.argval,
                    stack=tx.stack,
                    is_in_subgraph=tx.output.current_tracer.parent is not None,
                )
            )
        return step(tx)

    translator.step = reporting_step


@constant_result
def keep_unread_lookups() -> None:
    """While Dynamo traces: it would drop an unread `table[index]`, though that can raise."""
    graph = import_module("torch._dynamo.symbolic_convert").tls.current_tx.output.graph
    for node in graph.find_nodes(op="call_function", target=getitem):
        examples = [operand.meta.get("example_value") for operand in node.all_input_nodes]
        if sum(isinstance(example, Tensor) for example in examples) > 1:
            with graph.inserting_after(node):
                graph.call_method("view_as", (node, node)).meta.update(node.meta)


def cancel_random_calls() -> None:
    """In a Dynamo backend: or Python's random numbers would be drawn before the graph is run."""
    calls = import_module("torch._dynamo.symbolic_convert").tls.current_tx.output.random_calls
    calls[:] = [(float, (), {})] * len(calls)


def was_traced(container: object) -> bool:
    """In a Dynamo backend: whether the function has looked at this list or dictionary."""
    output = import_module("torch._dynamo.symbolic_convert").tls.current_tx.output
    return id(container) in output.side_effects.id_to_variable


def sets_tensor_attribute() -> bool:
    """While Dynamo traces: whether the function has set one, even on a tensor of its own."""
    output = import_module("torch._dynamo.symbolic_convert").tls.current_tx.output
    assigned = output.side_effects.store_attr_mutations
    return any(variable.is_tensor() and names for variable, names in assigned.items())


def globals_read_by_backward() -> dict[str, Callable[[], object]]:
    """In a Dynamo backend: a getter for each global number that a Function's backward has read."""
    output = import_module("torch._dynamo.symbolic_convert").tls.current_tx.output
    getters = {}
    for guard in output.guards:
        in_backward = any(frame.name == "backward" for frame in guard.user_stack or ())
        if in_backward and guard.name.startswith("G["):
            code = compile(guard.name, "<guard>", "eval")
            getters[guard.name] = partial(eval, code, {"G": output.global_scope})
    return {name: get for name, get in getters.items() if type(get()) in (bool, int, float, str)}


def drop_guards_on_lazy_properties() -> None:
    """In a Dynamo backend. `Categorical.probs` is a new object each time, so no guard can hold."""
    output = import_module("torch._dynamo.symbolic_convert").tls.current_tx.output
    scope = {"G": output.global_scope, "L": output.local_scope}

    def is_lazy(source: Any) -> bool:
        if not hasattr(source, "base"):
            return False
        if getattr(source, "member", None) in _lazy_property_names():
            with suppress(NameError):  # the source calls one of Dynamo's helpers
                owner = eval(source.base.name, scope)
                if isinstance(owner, type) and issubclass(owner, torch.distributions.Distribution):
                    return True
        return is_lazy(source.base)

    for guard in list(output.guards):
        others = getattr(guard.create_fn, "keywords", {}).values()
        if any(map(is_lazy, (guard.originating_source, *others))):
            output.guards.inner.discard(guard)


@cache
def _lazy_property_names() -> set[str]:
    classes = [each for each in vars(torch.distributions).values() if isinstance(each, type)]
    members = [member for each in classes for member in vars(each).items()]
    lazy_property = torch.distributions.utils.lazy_property
    return {name for name, value in members if isinstance(value, lazy_property)}


def has_global_hooks() -> bool:
    """Whether a hook is registered on all modules."""
    return bool(nn.modules.module._has_any_global_hook())


class Method(NamedTuple):
    owner: type
    name: str
    code: object

    @property
    def is_current(self) -> bool:
        return getattr(getattr(self.owner, self.name, None), "__code__", None) is self.code


def traced_methods() -> list[Method]:
    """In a Dynamo backend: the methods that it has traced through, of the objects that it met."""
    output = import_module("torch._dynamo.symbolic_convert").tls.current_tx.output
    traced = set(output.tracing_context.traced_code)
    methods = {
        Method(owner, name, function.__code__)
        for owner in set(map(type, output.side_effects.keepalive))
        for base in owner.__mro__
        for name, value in vars(base).items()
        for function in [value.__func__ if type(value) in (staticmethod, classmethod) else value]
        if type(function) is FunctionType and function.__code__ in traced
    }
    return [method for method in methods if method.is_current]


def mark_python_floats(module: fx.GraphModule) -> None:
    """In a Dynamo backend: notes which placeholders are Python floats, passed as tensors."""
    for node in module.graph.find_nodes(op="placeholder"):
        argument = node.meta["grapharg"]  # a NumPy array is also passed as a tensor
        node.meta["is_python_float"] = argument.pass_arg_as_tensor and not argument.is_tensor


@cache
def fake_tensors() -> "FakeTensorMode":
    """The mode in which tensors have shapes and no values."""
    return import_module("torch._subclasses").FakeTensorMode(allow_non_fake_inputs=True)


def value_read_error() -> type[Exception]:
    """What a fake tensor raises when it is asked for its value."""
    return import_module("torch._subclasses.fake_tensor").DataDependentOutputException


def real_tensors() -> AbstractContextManager[object]:
    """Steps out of a trace."""
    return import_module("torch.utils._python_dispatch")._disable_current_modes()


def watching_operators(
    watcher: Callable[[Any, Sequence[object], object], None],
) -> AbstractContextManager[object]:
    """Shows `watcher` each ATen operator that runs, with its arguments and its result."""

    class Mode(import_module("torch.utils._python_dispatch").TorchDispatchMode):  # type: ignore
        def __torch_dispatch__(
            self, operator: Any, types: object, args: Sequence[object] = (), kwargs: Any = None
        ) -> object:
            result = operator(*args, **kwargs or {})
            watcher(operator, args, result)
            return result

    return Mode()


def functional_graph(function: Callable[..., object], examples: Sequence[Tensor]) -> fx.GraphModule:
    """AOTAutograd's graph of ATen operators for a function of fake tensors."""
    aot = import_module("torch._functorch.aot_autograd")
    modules = []

    def keep(module: fx.GraphModule, _: object) -> NoReturn:
        modules.append(module)
        raise _Traced

    with suppress(_Traced):
        aot.aot_function(function, keep, keep_inference_input_mutations=True)(*examples)
    return modules[0]


class _Traced(Exception):
    """Stops AOTAutograd once it has a graph."""


@contextmanager
def restoring_autocast() -> Iterator[None]:
    """A graph that enters autocast and then raises would leave it on."""
    with torch._C._PreserveDispatchKeyGuard():
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # or a weight's cast would be traced only once
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(cached)


def operator_name(operator: Callable[..., object]) -> str:
    return getattr(operator, "overloadpacket", operator).__name__


def writes_to_arguments(operator: Any) -> bool:
    return operator._schema.is_mutable


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def cast_operator() -> "OpOverload":
    return torch.ops.aten._to_copy.default


def decomposition(operator: Callable[..., object] | None) -> Callable[..., Any] | None:
    return import_module("torch._decomp").decomposition_table.get(operator)


# Tensors.


def _any_requires_grad(*values: object) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _each(
    method: Callable[[Tensor, Tensor], Tensor], targets: Iterable[Tensor], sources: Iterable[Tensor]
) -> None:
    for target, source in zip(targets, sources, strict=True):
        method(target, source)


def _alias(flat: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return flat.as_strided(shape, strides, flat.storage_offset() + offset).data


any_requires_grad = _find("_C._any_requires_grad", _any_requires_grad)
add_to_each = _find("_foreach_add_", partial(_each, Tensor.add_))
copy_to_each = _find("_foreach_copy_", partial(_each, Tensor.copy_))
# `as_strided`, in a third of the time, and to autograd not a view.
alias = _find("_C._dynamo.guards._reinterpret_tensor", _alias)
_empty_on_cpu = _find("_C._dynamo.guards._empty_strided_cpu", None)
assert_on_device = _for_feature("_assert_async", "lengths or token ids on a GPU")
assume = _for_feature("_check", "compiling a layer with packed input")


def can_read_values(tensor: Tensor) -> bool:
    """Whether Python can look at the values here, without waiting for a device."""
    plain = not is_compiling() and not _is_tracing() and type(tensor) is Tensor and tensor.is_cpu
    return plain and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Makes contiguous tensors. On the CPU it is Inductor's, a third of `torch.empty`'s time."""
    if device.type != "cpu" or _empty_on_cpu is None:
        return partial(torch.empty(0, dtype=dtype, device=device).new_empty, *shape)
    strides = tuple(accumulate(reversed(shape[1:]), mul, initial=1))[::-1]
    return partial(_empty_on_cpu, tuple(shape), strides, dtype)


def intercepts(tensor: Tensor, functions_too: bool) -> bool:
    """Whether its class redefines operators. A compiler's own stand-ins do not count."""
    cls: Any = type(tensor)
    if cls in (Tensor, nn.Parameter) or cls.__module__.startswith("torch._subclasses"):
        return False
    own = {name for base in cls.__mro__[: -len(Tensor.__mro__)] for name in vars(base)}
    plain_function = cls.__torch_function__ is nn.Parameter.__torch_function__
    redefines = functions_too and "__torch_function__" in own and not plain_function
    return redefines or "__torch_dispatch__" in own


def cuda_getters() -> tuple[Callable[[], int], Callable[[int], int], Callable[[], int]]:
    """Of the current GPU, a GPU's current stream, and the cuBLAS handle that goes with those.

    The public `torch.cuda.current_stream` takes longer than a launch.
    """
    native = torch._C
    return (
        native._cuda_getDevice,
        native._cuda_getCurrentRawStream,
        native._cuda_getCurrentBlasHandle,
    )


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


# What `torch.lstm` and its kin call. Unlike them, it takes the flat buffer apart from the weights.
cudnn_rnn = _for_feature("_cudnn_rnn", "its own modules on cuDNN")
cudnn_flatten = _for_feature("_cudnn_rnn_flatten_weight", "its own modules on cuDNN")
write_count = attrgetter("_version")


def is_flattened_by_fsdp(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def old_vmap_level(tensors: Iterable[Tensor]) -> tuple[int, int] | None:
    """A level at which `is_grads_batched` has batched one of these, and its size."""
    for tensor in filter(torch._C._functorch.is_legacy_batchedtensor, tensors):
        for level in range(64):
            # At a level that it is not batched at, a tensor is expanded to the size asked for.
            if size := len(torch._remove_batch_dim(tensor, level, 0, 0)):
                return level, size
    return None


def leave_old_vmap(tensor: Tensor, level: int, size: int) -> Tensor:
    return torch._remove_batch_dim(tensor, level, size, 0)


def enter_old_vmap(tensor: Tensor, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, 0, level)


# Modules. Their dictionaries are ten times quicker than `Module.__getattr__`.


def read_weights(module: Any, names: Sequence[str] | None = None) -> list[Any]:
    """By default those of an `nn.RNNBase`, in its order.

    Read afresh on every call: pruning, weight drop and `functional_call` all swap weights.
    """
    own, found = module._parameters, []
    for name in names or module._flat_weights_names:
        found.append(own[name] if name in own else getattr(module, name))
    return found


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


class BeforeLoading:
    """Calls a module's `_before_loading` with what `load_state_dict` was given, its prefix, and
    whether that came from `state_dict()`.
    """

    def _load_from_state_dict(
        self: Any,
        given: dict[str, Tensor],
        prefix: str,
        metadata: Mapping[str, object],
        *rest: object,
    ) -> None:
        self._before_loading(given, prefix, "version" in metadata)
        super()._load_from_state_dict(given, prefix, metadata, *rest)  # type: ignore[misc]


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def buffer_bookkeeping(module: nn.Module) -> set[str]:
    """What assigning to a buffer also writes to, though it leaves it as it was."""
    return module._non_persistent_buffers_set


def registered(module: nn.Module, name: str) -> Tensor | nn.Module | None:
    """A parameter, buffer or child. Raises `KeyError` if there is none."""
    for members in (module._parameters, module._buffers):
        if name in members:
            return members[name]
    return module._modules[name]


def read_linears(
    owners: Iterable[Any], owner_type: Any, names: Sequence[str], weight_hooks: tuple[type, ...]
) -> list[Any] | tuple[nn.Module, str]:
    """The weight and bias of each owner's named `nn.Linear`s, or `None`s for one that it lacks.

    If calling one, or an owner that should be of `owner_type`, would do more than these show,
    returns that module and what sets it apart. Pre-hooks of the given types are run.
    """
    found: list[Any] = []
    linear, parameter = nn.Linear, nn.Parameter
    for owner in owners:
        for name in names if owner_type is None else ("", *names):
            module, expected = (owner._modules.get(name), linear) if name else (owner, owner_type)
            if module is None:
                found += None, None
                continue
            if type(module).forward is not expected.forward or "forward" in module.__dict__:
                return module, f"is a {type(module).__name__} with a forward of its own"
            if module._forward_hooks or module._backward_hooks or module._backward_pre_hooks:
                return module, "has a hook"
            for hook in module._forward_pre_hooks.values():
                if not (name and isinstance(hook, weight_hooks)):
                    return module, "has a hook"
                hook(module, ())  # type: ignore[operator]
            own = module._parameters
            if "weight" in own and "bias" in own:
                weight, bias = own["weight"], own["bias"]
            elif name:
                weight, bias = module.weight, module.bias
            else:
                continue
            if (
                type(weight) is not parameter
                and isinstance(weight, Tensor)
                and intercepts(weight, True)
            ):
                return module, f"has a weight of class {type(weight).__name__}"
            found += weight, bias
    return found


# What `torch.nn`'s `forward` calls, beside its public methods.
RNN_INTERNALS = (
    "_init_flat_weights",
    "_update_flat_weights",
    "_weights_have_changed",
    "_flat_weights",
)


class FlatWeightsWithoutGraph:
    """For a subclass of `nn.RNNBase`: a parametrised weight with a graph could not be copied."""

    def _init_flat_weights(self) -> None:
        with torch.no_grad():
            super()._init_flat_weights()  # type: ignore[misc]

    def _update_flat_weights(self: Any) -> None:
        """For PyTorch's own `forward`, which needs the graph."""
        if not torch.jit.is_scripting() and self._weights_have_changed():
            nn.RNNBase._init_flat_weights(self)


def flat_weight_names(layer: nn.RNNBase) -> list[str]:
    return layer._flat_weights_names


def renew_flat_weights(layer: nn.RNNBase) -> None:
    with torch.no_grad():  # a call renews them again, with a graph
        layer._init_flat_weights()


def extend_flat_weights(layer: nn.RNNBase, added: Iterable[list[str]]) -> None:
    """Make these names, a list for each layer and direction, part of `all_weights`."""
    for names, more in zip(layer._all_weights, added, strict=True):
        names += more
    layer._flat_weights_names = [name for names in layer._all_weights for name in names]
    layer._init_flat_weights()


class ScriptedFlatWeights:
    def _script_flat(self) -> list[Tensor]:
        return self._flat_weights  # type: ignore[attr-defined]


# Exporters.


@contextmanager
def untraced() -> Iterator[None]:
    if not is_tracing():
        yield
        return
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def script(function: Callable[..., object]) -> Any:
    """Torch 2.16 has dropped this from `torch.jit`, but its older ONNX exporter needs a loop."""
    return import_module("torch.jit._script").script(function)


def is_being_scripted(module: object) -> bool:
    """Whether TorchScript, which is looking at this module, may compile a call of it.

    PyTorch has no flag for this, so the callers are searched. A trace compiles only a parent's
    exported methods, which among `torch.nn`'s recurrent modules can call only the cells.
    """
    frame = sys._getframe().f_back
    while frame is not None:
        function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if function == ("torch.jit._recursive", "create_script_module"):
            return not frame.f_locals["is_tracing"] or isinstance(module, nn.RNNCellBase)
        frame = frame.f_back
    return False


def trace(function: Callable[..., object], example: tuple[object, ...]) -> Any:
    return import_module("torch.jit._trace").trace(function, example, check_trace=False)


def allowing_stock_layers() -> AbstractContextManager[object]:
    """Lets Dynamo capture `nn.LSTM` and its kin."""
    return import_module("torch._dynamo").config.patch(allow_rnn=True)


def scan_function() -> Callable[..., Any]:
    from torch._higher_order_ops.scan import scan  # Dynamo can trace an import statement

    return scan


def scan_operator() -> Callable[..., Any]:
    return import_module("torch._higher_order_ops.scan").scan_op


def pad_rows(rows: Tensor, batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
    return torch._pad_packed_sequence(rows, batch_sizes, False, 0.0, batch_sizes.size(0))


def pack_rows(padded: Tensor, lengths: Tensor) -> Tensor:
    return torch._pack_padded_sequence(padded, lengths, False)[0]


def optional_tensor_type() -> "torch._C.OptionalType":
    return torch._C.OptionalType.ofTensor()


def reshaped(tensor: Tensor, shape: list[int]) -> Tensor:
    """A view that autograd takes for a new tensor. Nothing else may use `tensor` afterwards."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)
