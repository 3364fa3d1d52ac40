"""A module's quantised matrices in its state dict: plain tensors, in PyTorch's own layout.

For `weight` they are `weight_int8` and `weight_scales`, or `weight_float16`. The name `weight` is
not used, or a float32 model could load the integers. Pickles name the two hooks.

Version 2 adds `weight_column_scales`, which few matrices have. A module with none writes version 1.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rnnfuse.layer.quantised import LARGEST_INT8, QuantisedMatrix, held_by
from rnnfuse.quantisation import columns
from rnnfuse.runtime.checks import describe

_VERSION_KEY = "quantisation_version"
_WITHOUT_COLUMN_SCALES, _WITH_COLUMN_SCALES = _VERSIONS = 1, 2


class _Keys(NamedTuple):
    """The keys of one matrix's `Unpacked` tensors."""

    values: str
    scales: str
    column_scales: str

    @classmethod
    def of(cls, name: str, matrix: QuantisedMatrix) -> "_Keys":
        dtype = str(matrix.stored).removeprefix("torch.")
        return cls(f"{name}_{dtype}", f"{name}_scales", f"{name}_column_scales")


def include_matrices(module: nn.Module) -> None:
    module.register_state_dict_post_hook(_save)
    module.register_load_state_dict_pre_hook(_load)


def _entries(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    matrices = held_by(module)
    scaled = any(matrix.has_column_scales for matrix in matrices.values())
    version = _WITH_COLUMN_SCALES if scaled else _WITHOUT_COLUMN_SCALES
    entries = {prefix + _VERSION_KEY: torch.tensor(version, device="cpu")}
    for name, matrix in matrices.items():
        keys = _Keys.of(prefix + name, matrix)
        parts = zip(keys, matrix.unpack(), strict=True)
        entries |= {key: part for key, part in parts if part is not None}
        if scaled:  # every matrix then has the key, so that a lost one is noticed
            entries.setdefault(keys.column_scales, _ones(matrix))
    return entries


def _ones(matrix: QuantisedMatrix) -> Tensor:
    return torch.ones(matrix.shape[1], dtype=torch.float32, device="cpu")


def _save(module: nn.Module, state_dict: dict[str, object], prefix: str, _: object) -> None:
    state_dict.update(_entries(module, prefix))


def _load(module: nn.Module, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
    *_, missing, _, errors = arguments
    matrices, ours = held_by(module), _entries(module, prefix)
    keys = {name: _Keys.of(prefix + name, matrix) for name, matrix in matrices.items()}
    # Column scales depend on the values, so the file says whether there are any, not the module.
    no_scales = {keys[name].column_scales: _ones(matrix) for name, matrix in matrices.items()}
    ours = no_scales | ours
    given = {key: state_dict.pop(key) for key in ours if key in state_dict}
    if faults := [f for key in given if (f := _fault(key, given[key], ours[key]))]:
        errors += faults
        return
    optional = () if given.get(prefix + _VERSION_KEY) == _WITH_COLUMN_SCALES else no_scales
    missing += [key for key in ours if key not in given and key not in optional]

    # A matrix's old column scales do not apply to its new values.
    stale = [each.column_scales for each in keys.values() if each.values in given]
    loaded = ours | {key: no_scales[key] for key in stale}
    loaded |= {key: value.detach().cpu() for key, value in given.items()}
    for name, matrix in matrices.items():
        values, scales = loaded[keys[name].values], loaded.get(keys[name].scales)
        column_scales = loaded[keys[name].column_scales]
        needed = None if (column_scales == 1).all() else column_scales
        setattr(module, name, QuantisedMatrix(values, scales, matrix.height, needed))


def _fault(key: str, given: object, like: Tensor) -> str | None:
    if not isinstance(given, Tensor) or (given.dtype, given.shape) != (like.dtype, like.shape):
        return f"{key} must be {describe(like)}, got {describe(given)}"
    if key.endswith(_VERSION_KEY) and int(given) not in _VERSIONS:
        return f"{key} is {int(given)}, and this release of rnnfuse reads 1 to {max(_VERSIONS)}"
    if given.dtype == torch.int8 and given.min() < -LARGEST_INT8:
        return f"{key} must lie within [-{LARGEST_INT8}, {LARGEST_INT8}]"
    if not given.isfinite().all():
        return f"{key} must be finite"
    if key.endswith("_column_scales") and given.min() < columns.SMALLEST_SCALE:
        return f"{key} must be positive, and not subnormal"
    return None
