"""`quantize`. A layer keeps its `forward`, and each of its matrices becomes a `QuantisedMatrix`."""

import math
import warnings
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rnnfuse import convert
from rnnfuse.convert import Model, NotConvertedWarning
from rnnfuse.layer.quantised import DTYPES, QuantisedMatrix, held_by
from rnnfuse.modules import children
from rnnfuse.modules.lswm import LSWM, LSWMCell
from rnnfuse.quantisation import columns, rounding, state_dict
from rnnfuse.torch_private import flat_weight_names

# A model's input is features of any range, which one scale for a row serves badly. So a layer's
# input matrix is kept in float16 where that costs little: if it is this narrow, or at most this
# share of the layer's weights.
_NARROW_INPUT, _SMALL_SHARE = 16, 1 / 6


class _Place(NamedTuple):
    holder: nn.Module
    name: str
    height: int  # of the matrix's blocks
    reads_input: bool


@torch.no_grad()
def quantize(model: Model, dtype: torch.dtype = torch.int8) -> Model:
    """Convert every LSTM, GRU, RNN and LSWM layer and cell in place, for inference on the CPU.

    Returns `model`, in evaluation mode and with those layers' remaining parameters frozen. Raises
    `ValueError`, and changes nothing, if a layer cannot be converted.

    Args:
        dtype: `torch.int8` multiplies in integers. `torch.float16` halves the weights alone.
    """
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {DTYPES}, got {dtype!r}")
    places: dict[_Place, torch.dtype] = {}
    layers, refusals = [], ""
    for name, module, reason in convert.survey(model):
        if reason := reason or _why_not(module, dtype):
            refusals += f"\n  {name}: {reason}"
        elif found := _places(module):
            layers.append(module)
            places |= _choose_dtypes(found, dtype)
    if refusals:
        raise ValueError(f"rnnfuse.quantize changed nothing, because of:{refusals}")
    if not places:
        message = f"rnnfuse.quantize found no recurrent layer in the {type(model).__name__}"
        warnings.warn(message, NotConvertedWarning, stacklevel=3)
        return model

    # All that can fail comes before the first change. Tied weights stay tied.
    weights = {p: getattr(p.holder, p.name) for p in places if p.name not in held_by(p.holder)}
    input_weights = {weight for place, weight in weights.items() if place.reads_input}
    quantised = cache(_quantised)
    matrices = {
        place: quantised(weight, place.height, places[place], reads_input=weight in input_weights)
        for place, weight in weights.items()
    }
    for holder in {place.holder for place in weights if not held_by(place.holder)}:
        if not isinstance(holder, nn.Linear):
            convert.accelerate(holder)
        state_dict.include_matrices(holder)
    for place, matrix in matrices.items():
        delattr(place.holder, place.name)
        setattr(place.holder, place.name, matrix)
    # A bias that required grad would put every call of a stream into one ever longer graph.
    for layer in layers:
        layer.requires_grad_(False)
    return model.eval()


def _places(module: nn.Module) -> list[_Place]:
    if isinstance(module, LSWM | LSWMCell):
        maps = {n: getattr(module, n) for n in (*children.MAPS, "W_x") if hasattr(module, n)}
        return [
            _Place(linear, "weight", linear.out_features, n == "W_x") for n, linear in maps.items()
        ]
    if isinstance(module, nn.RNNCellBase):
        return [_Place(module, f"weight_{n}", module.hidden_size, n == "ih") for n in ("ih", "hh")]
    if not isinstance(module, nn.RNNBase):
        return []
    return [
        _Place(
            module,
            name,
            module.proj_size if "_hr_" in name else module.hidden_size,
            "_ih_l0" in name,
        )
        for name in flat_weight_names(module)
        if name.startswith("weight_")
    ]


def _choose_dtypes(places: list[_Place], dtype: torch.dtype) -> dict[_Place, torch.dtype]:
    shapes = {place: getattr(place.holder, place.name).shape for place in places}
    inputs = [shape for place, shape in shapes.items() if place.reads_input]
    cheap = all(shape[1] <= _NARROW_INPUT for shape in inputs)
    cheap |= sum(map(math.prod, inputs)) <= _SMALL_SHARE * sum(map(math.prod, shapes.values()))
    return {place: torch.float16 if cheap and place.reads_input else dtype for place in places}


def _why_not(module: nn.Module, dtype: torch.dtype) -> str | None:
    if isinstance(module, LSWM | LSWMCell):
        try:
            children.weights(module, (module,), None, "quantisation")
        except NotImplementedError as error:
            return str(error)
    for (holder, name, *_), stored in _choose_dtypes(_places(module), dtype).items():
        weight = dict(holder.named_parameters(recurse=False, remove_duplicate=False)).get(name)
        if matrix := held_by(holder).get(name):
            if matrix.stored != stored:
                return f"it has been quantised to {matrix.stored} already"
        elif type(weight) is not nn.Parameter:
            return f"its {name} is pruned, parametrised or wrapped; make it a plain parameter first"
        elif not weight.is_cpu or weight.dtype != torch.float32:
            return f"it is {weight.dtype} on {weight.device}, and must be float32 on the CPU"
        elif not weight.isfinite().all():
            return f"its {name} has a value that {stored} cannot hold"
    return None


def _quantised(
    weight: Tensor, height: int, dtype: torch.dtype, reads_input: bool
) -> QuantisedMatrix:
    if dtype == torch.float16:
        column_scales = columns.scales_for_float16(weight)
    else:  # the other matrices read states, whose units are alike in size
        column_scales = columns.scales_for_int8(weight) if reads_input else None
    if column_scales is not None:
        weight = weight / column_scales
    values, scales = (weight.half(), None) if dtype == torch.float16 else rounding.to_int8(weight)
    return QuantisedMatrix(values, scales, height, column_scales)
