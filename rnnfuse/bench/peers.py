"""What else a user could run. A peer that cannot take part says why."""

import io
import logging
import tempfile
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnfuse
from rnnfuse.backends.selection import BackendName
from rnnfuse.bench.job import Call, Job, first_tensor
from rnnfuse.torch_private import tree_leaves

# Stock layers can do these, or can skip them and still give the same output.
_STOCK_OPTIONS = {"packed", "lengths", "one_step", "recompute"}


class Absent(Exception):
    """The peer is not installed, or cannot run this workload."""


def on_backend(name: BackendName | None, call: Call) -> Call:
    if name is None:
        return call

    def forced() -> object:
        with rnnfuse.backend(name):
            return call()

    return forced


def _stock(job: Job) -> nn.Module:
    w = job.workload
    missing = ["LSWM"] if w.cell == "lswm" else sorted(set(w.options) - _STOCK_OPTIONS)
    if missing:
        raise Absent(f"has no {missing[0]}")
    module: nn.Module
    if "one_step" in w.options:
        module = getattr(nn, f"{w.cell.upper()}Cell")(w.input_size, w.hidden)
    else:
        layer_type = getattr(nn, w.cell.upper())
        module = layer_type(w.input_size, w.hidden, w.layers, bidirectional=w.bidirectional)
    module.to(job.device, job.input.dtype).load_state_dict(job.unquantised.state_dict())
    return module.train(w.training)


class _Padded(nn.Module):
    """What a user of torch.nn writes for a padded batch."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
        return pad_packed_sequence(self.layer(packed)[0])[0]


def torch_nn(job: Job) -> Call:
    return _calling(job, _stock(job))


def torch_int8(job: Job) -> Call:
    model = nn.Sequential(_stock(job))
    try:
        quantisation = import_module("torch.ao.quantization")
    except ImportError as error:
        raise Absent("is not in this torch") from error
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is deprecated
        return _calling(job, quantisation.quantize_dynamic(model)[0])


def _calling(job: Job, module: nn.Module) -> Call:
    if "lengths" not in job.workload.options:
        return job.call(module)
    padded = _Padded(module)
    return job.call(module, lambda x, lengths: padded(x, job.lengths))


def eager(job: Job) -> Call:
    return on_backend("reference", job.call(job.unquantised))


def eager_graph(job: Job) -> Call:
    if job.device.type != "cuda":
        raise Absent("needs a GPU")
    if "packed" in job.workload.options:
        raise Absent("cannot capture packed input")
    call, side, graph = eager(job), torch.cuda.Stream(job.device), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream(job.device))
    with torch.cuda.stream(side):
        call()  # libraries allocate their workspaces on a stream's first use
    with torch.cuda.graph(graph, stream=side):
        results = call()

    def replay() -> object:
        graph.replay()
        return results

    return replay


def _exported(job: Job, runtime: str) -> tuple[bytes, dict[str, np.ndarray]]:
    """The stock layer as an ONNX model of fixed shapes, one node a layer, and its inputs."""
    w = job.workload
    if w.training or job.device.type != "cpu" or w.activations != torch.float32:
        raise Absent("is a peer for float32 inference on the CPU")
    module, arguments = _stock(job), job.arguments
    for package in (runtime, "onnx"):
        if find_spec(package) is None:
            raise Absent(f"{package} is not installed")
    if "one_step" in w.options:  # the runtimes' own LSTM and GRU nodes, over one step
        layer = getattr(nn, w.cell.upper())(w.input_size, w.hidden)
        layer.load_state_dict({f"{name}_l0": p for name, p in module.state_dict().items()})
        x, *state = (tensor[None] for tensor in tree_leaves(arguments))
        module, arguments = layer, (x, tuple(state) if w.cell == "lstm" else state[0])
    elif {"packed", "lengths"} & set(w.options):
        x = pad_packed_sequence(arguments[0])[0] if "packed" in w.options else arguments[0]
        module, arguments = _Padded(module), (x, job.lengths)
    feeds = {f"input{k}": tensor.numpy() for k, tensor in enumerate(tree_leaves(arguments))}
    model = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, arguments, model, input_names=list(feeds), dynamo=False)  # type: ignore[arg-type]
    return model.getvalue(), feeds


def onnx_runtime(job: Job) -> Call:
    return _session(*_exported(job, "onnxruntime"))


def onnx_runtime_int8(job: Job) -> Call:
    if job.workload.cell == "gru":
        raise Absent("has no int8 GRU")
    model, feeds = _exported(job, "onnxruntime")
    logging.disable(logging.WARNING)  # its advice to pre-process the model
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
            source.write_bytes(model)
            # Without `reduce_range` its sums can saturate on AVX2. It changes no time.
            quantise = import_module("onnxruntime.quantization").quantize_dynamic
            quantise(source, result, per_channel=True, reduce_range=True)
            return _session(result.read_bytes(), feeds)
    finally:
        logging.disable(logging.NOTSET)


def _session(model: bytes, feeds: dict[str, np.ndarray]) -> Call:
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def openvino(job: Job) -> Call:
    model, feeds = _exported(job, "openvino")
    core = import_module("openvino").Core()
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # or it would pin the thread that the others run on
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True)


PEERS: dict[str, Callable[[Job], Call]] = {
    "torch.nn": torch_nn,
    "onnxruntime": onnx_runtime,
    "openvino": openvino,
    "torch-int8": torch_int8,
    "onnxruntime-int8": onnx_runtime_int8,
    "eager": eager,
    "eager-graph": eager_graph,
}
INT8_PEERS = ("torch-int8", "onnxruntime-int8")  # for quantised rows alone


def error_of(job: Job, call: Call, exact: Call) -> float:
    """Of the first result, by its norm."""
    theirs: Any = call()
    if not isinstance(theirs, Tensor | tuple):  # arrays from another runtime
        theirs = torch.as_tensor(theirs[0])
        if "packed" in job.workload.options:
            theirs = pack_padded_sequence(theirs, job.lengths, enforce_sorted=False)
    expected = first_tensor(exact()).flatten().float()
    difference = first_tensor(theirs).flatten().float() - expected
    return float(difference.norm() / expected.norm())


def does_the_same_work(job: Job, peer: Call, ours: Call) -> bool:
    """Loosely: a peer's accuracy is its own affair."""
    if "recurrent_dropout" in job.workload.options and job.workload.training:
        return True  # each call draws its own mask
    return error_of(job, peer, ours) <= 0.1
