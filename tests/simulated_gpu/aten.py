"""ATen's CUDA kernels, each replaced by its CPU kernel on the same memory.

What a GPU adds is kept: one device for all arguments, the device's random generator, TF32, a wait
wherever a result's shape depends on values, and no effect during a capture.
"""

import ctypes
import sys
import warnings
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.simulated_gpu import device, fused_cells
from tests.simulated_gpu.bridge import Refusal, native

# These launch no kernel, or reach only calls that the stub library serves.
_LEFT_TO_PYTORCH = (
    *("empty", "resize", "set_", "is_set_to", "record_stream", "is_pinned", "_pin_memory"),
    *("_local_scalar_dense", "_efficientzerotensor", "_cudnn"),
)
_INDEXING = ("index", "_index_put_impl_")  # their indices may be masks, and on the CPU
_MATMULS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}  # their factors
_WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_OFFSET_PER_DRAW = 4  # a Philox generator's offset is a multiple of this


@cache
def install():
    """Returns the library, which must stay alive."""
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, name = qualified.partition("::")
            if namespace != "aten" or name.startswith(_LEFT_TO_PYTORCH):
                continue
            on_cpu = qualified in fused_cells.KERNELS or any(
                has_kernel(qualified, key) for key in ("CPU", "CompositeExplicitAutograd")
            )
            if not (on_cpu and has_kernel(qualified, "CUDA")):
                continue
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not operator.is_view:
                library.impl(operator, Kernel(operator), "CUDA", allow_override=True)
        library.impl("copy_", _copy, "CUDA", allow_override=True)
    return library


class Kernel:
    def __init__(self, operator):
        self.operator, self.name = operator, operator.overloadpacket.__name__
        self.function = fused_cells.KERNELS.get(operator.name(), operator)

    def __call__(self, *args, **kwargs):
        names = [argument.name for argument in self.operator._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        with _below_the_dispatcher():
            gpu = self._device_of(given)
            with torch.cuda.device(gpu):
                torch.cuda.check_error(native.simulated_enter_runtime())
                stream = torch.cuda.current_stream()
                if self._waits(given):
                    stream.synchronize()
                work = device.Work(f"aten/{self.name}", gpu.index, stream.cuda_stream)
                if torch.cuda.is_current_stream_capturing():
                    return self._capture(work, gpu, given, len(args))
                device.begin(work)
                views = tree_map(_on_host, given)
                results = self._compute(work, gpu, views, len(args))
                return self._deliver(results, gpu, given, views, _copy_from_host)

    def _device_of(self, given):
        tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]
        gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
        stray = any(tensor.is_cpu and tensor.dim() for tensor in tensors)
        if self.name in _INDEXING:
            stray = given["self"].is_cpu
        if (len(gpus) > 1 or stray) and not self.name.startswith("_foreach"):
            found = sorted({str(tensor.device) for tensor in tensors})
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {found}")
        return gpus.pop() if gpus else torch.empty(0, device=given["device"]).device

    def _waits(self, given):
        if self.name in _INDEXING:
            indices = [index for index in given["indices"] if index is not None]
            return any(index.is_cpu or index.dtype == torch.bool for index in indices)
        return bool(_WAITING_TAGS & set(self.operator.tags)) and given.get("output_size") is None

    def _capture(self, work, gpu, given, positional):
        """A run on zeros gives the results' shapes. Their memory is left holding rubbish."""

        def zeros(value):
            on_gpu = isinstance(value, torch.Tensor) and value.is_cuda
            return torch.zeros_like(value, device="cpu") if on_gpu else _on_host(value)

        def frozen(value):  # a kernel is given a CPU scalar by value
            on_cpu = isinstance(value, torch.Tensor) and value.is_cpu
            return value.clone() if on_cpu else _on_host(value)

        results = None
        if self.name != "_assert_async":
            stand_ins = tree_map(zeros, given)
            with torch.random.fork_rng(devices=[]):
                shaped = self._call(stand_ins, positional)
            results = self._deliver(shaped, gpu, given, stand_ins, _poison)
        views, destinations = tree_map(frozen, given), tree_map(_on_host, results)

        def replay():
            computed = self._compute(work, gpu, views, positional)
            pairs = zip(tree_leaves(destinations), tree_leaves(computed), strict=True)
            for destination, result in pairs:
                if isinstance(result, torch.Tensor) and result.data_ptr() != destination.data_ptr():
                    destination.copy_(result)

        try:
            device.submit(work.name, work.stream, replay)
        except Refusal as refusal:
            torch.cuda.check_error(refusal.status)
        return results

    def _compute(self, work, gpu, views, positional):
        if self.name == "_assert_async":
            if not views["self"].item():
                print(f"Assertion `{views.get('assert_msg', '')}` failed.", file=sys.stderr)
                device.fault(work, device.CUDA_ERROR_ASSERT)
            return None
        is_random = torch.Tag.nondeterministic_seeded in self.operator.tags
        with _seeded_from(views.get("generator"), gpu) if is_random else nullcontext():
            return self._call(views, positional)

    def _call(self, views, positional):
        views = {name: None if name == "generator" else view for name, view in views.items()}
        if not torch._C._should_allow_numbers_as_tensors(self.name):
            for argument in self.operator._schema.arguments:
                value = views.get(argument.name)
                if isinstance(argument.type, torch.TensorType) and isinstance(value, int | float):
                    dtype = torch.float64 if isinstance(value, float) else None
                    views[argument.name] = torch.tensor(value, dtype=dtype, device="cpu")
        args, kwargs = list(views.values())[:positional], dict(list(views.items())[positional:])
        if self.name in _MATMULS and torch.backends.cuda.matmul.fp32_precision == "tf32":
            for index in _MATMULS[self.name]:
                if args[index].dtype == torch.float32:
                    args[index] = device.round_to_tf32(args[index])
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        if "half_to_float" in views and args[2]:  # only the CUDA kernel of softmax does that
            args[0], args[2] = args[0].float(), False
        return self.function(*args, **kwargs)

    def _deliver(self, results, gpu, given, views, fill):
        """The results as CUDA tensors. `fill(tensor, result)` is called for new memory."""
        written = {}
        for argument in self.operator._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write and argument.name in given:
                leaves = tree_leaves(given[argument.name]), tree_leaves(views[argument.name])
                for tensor, view in zip(*leaves, strict=True):
                    written[id(view)] = tensor
                    if tensor is not None and tensor.shape != view.shape:
                        fill(tensor.resize_(view.shape), view)

        def on_gpu(result):
            if id(result) in written:
                return written[id(result)]
            tensor = torch.empty_like(result, device=gpu)
            fill(tensor, result)
            return tensor

        return tree_map_only(torch.Tensor, on_gpu, results)


def _copy(destination, source, non_blocking=False):
    """Between devices PyTorch makes both sides dense, and then calls the runtime's copy."""
    if destination.device == source.device:
        return _COPY_KERNEL(destination, source)
    composite = torch.DispatchKey.CompositeExplicitAutograd
    return torch.ops.aten.copy_.default._op_dk(composite, destination, source, non_blocking)


_COPY_KERNEL = Kernel(torch.ops.aten.copy_.default)


@contextmanager
def _below_the_dispatcher():
    with (
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
    ):
        yield


@contextmanager
def _seeded_from(generator, gpu):
    """The CPU's generator draws for the device's, and is left as it was."""
    generator = generator or torch.cuda.default_generators[gpu.index]
    offset = generator.get_offset()
    generator.set_offset(offset + _OFFSET_PER_DRAW)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        yield


def _on_host(value):
    """A CUDA tensor as a CPU tensor on the same memory. Like a kernel, it does not own that."""
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    storage = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    view = torch.empty(0, dtype=value.dtype, device="cpu")
    view.set_(memory, value.storage_offset(), value.shape, value.stride())
    torch._C._set_neg(view, value.is_neg())
    return view


def _copy_from_host(tensor, result):
    _on_host(tensor).copy_(result)


def _poison(tensor, result):
    """NaN, or an index that is out of range."""
    ctypes.memset(tensor.data_ptr(), 0xFF if tensor.is_floating_point() else 0x7F, tensor.nbytes)
