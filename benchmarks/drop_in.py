"""Times the less usual ways of using a layer, beside the stock one, as a Markdown table.

The stock LSWM is its eager loop. Where the stock layer cannot take a path, it takes the usual
way round, which the row names.
"""

import argparse
import copy
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tables import Table, markdown
from torch import Tensor, func, nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import rnnfuse
from rnnfuse.bench.timing import interleaved

STEPS, BATCH, WIDTH = 50, 16, 128
Call = Callable[[], object]


class EagerLSWM(nn.Module):
    def __init__(self, layer: rnnfuse.LSWMLayer) -> None:
        super().__init__()
        self.cells: Any = layer.cells

    def forward(self, x: Tensor) -> tuple[Tensor]:
        initial = [torch.full_like(x[0], value) for value in (0, 0, 1, 1, 1)]
        step, weights = rnnfuse.reference.lswm_step, self.cells[0].weights()
        return (torch.stack([s[0] for s in rnnfuse.reference.scan(step, x, initial, weights)]),)


def is_stock(layer: nn.Module) -> bool:
    return type(layer) in (nn.LSTM, nn.GRU, EagerLSWM)


def loss(result: Any) -> Tensor:
    output = result[0] if isinstance(result[0], Tensor) else result[0].data
    return output.square().mean()


def training(layer: Any, x: Any) -> Call:
    return lambda: loss(layer(x)).backward()


def inference(layer: Any, x: Tensor) -> Call:
    return torch.no_grad()(lambda: layer(x))


def input_gradient(layer: nn.Module, x: Tensor) -> Call:
    layer.train(x.is_cuda and is_stock(layer)).requires_grad_(False)  # cuDNN refuses eval mode
    return training(layer, x.requires_grad_())


def gradient_penalty(layer: nn.Module, x: Tensor) -> Call:
    def run() -> None:
        with torch.backends.cudnn.flags(enabled=not is_stock(layer), allow_tf32=True):
            value = loss(layer(x.requires_grad_()))
            (grad,) = torch.autograd.grad(value, x, create_graph=True)
            (value + grad.square().sum()).backward()

    return run


def long_gradient_penalty(layer: nn.Module, x: Tensor) -> Call:
    return gradient_penalty(layer, x.repeat(4, 1, 1))


def per_sample(layer: nn.Module, x: Tensor) -> Call:
    parameters, rows = dict(layer.named_parameters()), x[:, :, None]
    if isinstance(layer, nn.RNNBase) and is_stock(layer):
        wanted = list(parameters.values())
        return lambda: [torch.autograd.grad(loss(layer(row)), wanted) for row in rows.unbind(1)]
    gradient = func.grad(lambda p, row: loss(func.functional_call(layer, p, (row,))))
    detached = {name: p.detach() for name, p in parameters.items()}
    return lambda: func.vmap(gradient, (None, 1))(detached, rows)


def ensemble(layer: nn.Module, x: Tensor) -> Call:
    members = [copy.deepcopy(layer) for _ in range(4)]
    if isinstance(layer, nn.RNNBase) and is_stock(layer):
        return torch.no_grad()(lambda: [member(x) for member in members])
    stacked, _ = func.stack_module_state(members)
    run = func.vmap(lambda p: func.functional_call(layer, p, (x,))[0])
    return torch.no_grad()(lambda: run(stacked))


def batched_gradients(layer: nn.Module, x: Tensor) -> Call:
    upstream = torch.randn(8, *x.shape, device=x.device)
    x.requires_grad_()
    return lambda: torch.autograd.grad(layer(x)[0], x, upstream, is_grads_batched=True)


def autocast(layer: nn.Module, x: Tensor) -> Call:
    return training(torch.autocast(x.device.type, torch.bfloat16)(layer), x)


def weight_norm(layer: Any, x: Tensor) -> Call:
    lswm = hasattr(layer, "cells")
    parametrizations.weight_norm(
        *(layer.cells[0].W_q, "weight") if lswm else (layer, "weight_hh_l0")
    )
    return training(layer, x)


def checkpointed(layer: nn.Module, x: Tensor) -> Call:
    return training(lambda x: checkpoint(layer, x, use_reentrant=False), x)


def packed(steps: int) -> Callable[[nn.Module, Tensor], Call]:
    def path(layer: nn.Module, x: Tensor) -> Call:
        x = x.new_empty(steps, 4, WIDTH).normal_()
        if isinstance(layer, EagerLSWM):
            return training(layer, x)
        lengths = [steps // 2, steps, steps // 4, steps]
        return training(layer, pack_padded_sequence(x, lengths, enforce_sorted=False))

    return path


def compiled(layer: nn.Module, x: Tensor) -> Call:
    # Compiling the eager loop would unroll it, which takes minutes.
    return training(layer if isinstance(layer, EagerLSWM) else torch.compile(layer), x)


def exported(layer: nn.Module, x: Tensor) -> Call:
    if isinstance(layer, EagerLSWM):
        return inference(layer, x)
    return inference(torch.export.export(layer, (x,)).module(), x)


class Parent(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[0]


def scripted(layer: nn.Module, x: Tensor) -> Call:
    return inference(layer if isinstance(layer, EagerLSWM) else torch.jit.script(Parent(layer)), x)


def onnx_runtime(layer: nn.Module, x: Tensor) -> Call:
    import onnxruntime

    if isinstance(layer, EagerLSWM):
        return inference(layer.cpu(), x.cpu())
    file, options = io.BytesIO(), onnxruntime.SessionOptions()
    torch.onnx.export(Parent(layer), (x,), file, dynamo=False, input_names=["x"])  # type: ignore
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session, feed = onnxruntime.InferenceSession(file.getvalue(), options), {"x": x.cpu().numpy()}
    return lambda: session.run(None, feed)


LONGEST = "Packed training, batch 4, 4,000 steps (stock not run)"  # it takes minutes
PATHS: dict[str, Callable[[nn.Module, Tensor], Call]] = {
    "Inference": inference,
    "Training": training,
    "Input gradient in eval mode": input_gradient,
    "Gradient penalty": gradient_penalty,
    "Gradient penalty, 200 steps": long_gradient_penalty,
    "Per-sample gradients (stock LSTM, GRU: a loop)": per_sample,
    "4 stacked models (stock LSTM, GRU: a loop)": ensemble,
    "8 batched gradients": batched_gradients,
    "Training under bf16 autocast": autocast,
    "Training with `weight_norm`": weight_norm,
    "Training with checkpointing": checkpointed,
    "Packed training, batch 4, 10 steps": packed(10),
    "Packed training, batch 4, 400 steps": packed(400),
    LONGEST: packed(4000),
    "Training under `torch.compile`": compiled,
    "Inference from `torch.export`": exported,
    "Inference from TorchScript": scripted,
    "Inference in ONNX Runtime": onnx_runtime,
}
if not hasattr(torch.jit, "script"):
    del PATHS["Inference from TorchScript"]


def build(layer_type: str) -> dict[str, nn.Module]:
    if layer_type == "LSWM":
        fused = rnnfuse.LSWMLayer(WIDTH, WIDTH)
        return {"stock": EagerLSWM(copy.deepcopy(fused)), "fused": fused}
    stock = getattr(nn, layer_type)(WIDTH, WIDTH)
    return {"stock": stock, "fused": rnnfuse.accelerate(copy.deepcopy(stock))}


def measure(
    path: Callable[[nn.Module, Tensor], Call], layer_type: str, device: str, seconds: float
) -> str:
    torch.manual_seed(0)
    x = torch.randn(STEPS, BATCH, WIDTH, device=device)
    calls = {name: path(layer.to(device), x.clone()) for name, layer in build(layer_type).items()}
    calls["fused"]()
    if path is PATHS[LONGEST]:
        return f"- / {interleaved({'': calls['fused']}, device, seconds)[''].median * 1e3:.1f}"
    try:
        calls["stock"]()
    except RuntimeError:
        del calls["stock"]
    ms = {name: t.median * 1e3 for name, t in interleaved(calls, device, seconds).items()}
    if "stock" not in ms:
        return f"fails / {ms['fused']:.1f}"
    return f"{ms['stock']:.1f} / {ms['fused']:.1f} ({ms['stock'] / ms['fused']:.2f}x)"


def table(device: str, seconds: float, only: Sequence[str] = ("",)) -> Table:
    """The paths with any of `only` in their name."""
    layer_types = ("LSTM", "GRU", "LSWM")
    yield ["Path: stock / rnnfuse, ms", *layer_types]
    chosen = [name for name in PATHS if any(word in name for word in only)]
    for name in tqdm(chosen, leave=False, disable=None):
        yield [name, *(measure(PATHS[name], layer, device, seconds) for layer in layer_types)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each entry")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="rows with any of these in the name"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # PyTorch's notices about TorchScript
    print(markdown(table(arguments.device, arguments.seconds, arguments.only)))


if __name__ == "__main__":
    main()
