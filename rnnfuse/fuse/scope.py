"""Evaluates, ahead of a loop, expressions that the loop's body would evaluate at every step.

That must change nothing, so only plain lookups are made: no property and no method of the user's.
"""

import ast
import builtins
import math
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from rnnfuse import torch_private

Getter = Callable[["Scope"], Any]

_PURE = {abs, bool, float, int, len, max, min, pow, round}
_PURE |= {value for value in vars(math).values() if type(value) is type(math.sin)}
_TENSOR_ATTRIBUTES = ("shape", "ndim", "T", "mT")
_OWN_CATEGORIES = frozenset((int, float, bool, str, type(None), list, tuple))
_CONTAINERS = (list, tuple, dict, torch.Size)
_SIZED = (*_CONTAINERS, range, Tensor, nn.Parameter, nn.ModuleList, nn.Sequential)


class Unknown:
    """Stands for a variable that is unbound, or a value that cannot be looked up."""


class Scope:
    """The variables of a running function, at the start of a step."""

    def __init__(
        self, variables: Mapping[str, object], source_globals: Mapping[str, object]
    ) -> None:
        self.variables, self.globals = variables, source_globals
        self.looked_into: list[object] = []  # the containers whose length or items were read

    def value(self, getter: Getter) -> object:
        try:
            return getter(self)
        except Exception:  # the loop will raise it, if it gets there
            return Unknown

    def item(self, container: Any, key: object) -> object:
        if type(container) not in (*_CONTAINERS, nn.ParameterList) or type(key) not in (int, str):
            raise LookupError
        self.looked_into.append(container)
        return container[key]

    def length(self, container: Any) -> int:
        if type(container) not in _SIZED:
            raise LookupError
        self.looked_into.append(container)
        return len(container)


def getter(node: ast.expr, local_names: frozenset[str], class_name: str | None) -> Getter | None:
    """For a name, and attributes, items and sizes of it. `None` for any other expression."""

    def of(part: ast.expr) -> Getter:
        match part:
            case ast.Constant(value):
                return lambda scope: value
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return lambda scope: -number
            case ast.Name(name) if name in local_names:
                return lambda scope: scope.variables[name]
            case ast.Name(name):
                return lambda scope: _global(scope, name)
            case ast.Attribute(base, attribute):
                owner, attribute = of(base), _mangled(attribute, class_name)
                return lambda scope: _attribute(owner(scope), attribute)
            case ast.Subscript(base, index):
                container, key = of(base), of(index)
                return lambda scope: scope.item(container(scope), key(scope))
            case ast.Call(ast.Name("len") as function, [argument], []):
                is_len, sized = of(function), of(argument)
                return lambda scope: scope.length(sized(scope)) if is_len(scope) is len else Unknown
            case ast.Call(ast.Attribute(base, "size"), [argument], []):
                tensor, dim = of(base), of(argument)
                return lambda scope: Tensor.size(tensor(scope), dim(scope))
            case ast.Compare(left, [ast.Is() | ast.IsNot() as test], [ast.Constant(None)]):
                tested, expected = of(left), isinstance(test, ast.Is)
                return lambda scope: (_known(tested(scope)) is None) is expected
        raise NotImplementedError

    try:
        return of(node)
    except NotImplementedError:
        return None


def category(value: Any) -> object:
    """All that the translation of a loop may depend on, of a value that it has looked up."""
    value_type = type(value)
    if value_type is Tensor or value_type is nn.Parameter:
        return Tensor if value.layout is torch.strided and not value.is_nested else Unknown
    if value_type in _OWN_CATEGORIES:
        return value_type
    if isinstance(value, (nn.Module, nn.ParameterList)):
        return nn.Module
    is_pure = type(value) in (type, type(abs)) and value in _PURE
    return FunctionType if is_pure and value is not len else Unknown


def _known(value: object) -> object:
    if value is Unknown:
        raise LookupError
    return value


def _global(scope: Scope, name: str) -> object:
    return scope.globals[name] if name in scope.globals else getattr(builtins, name)


def _mangled(name: str, class_name: str | None) -> str:
    is_private = class_name and name.startswith("__") and not name.endswith("__")
    return f"_{class_name.lstrip('_')}{name}" if class_name and is_private else name


def _attribute(owner: object, name: str) -> object:
    owner_type = type(owner)
    if isinstance(owner, Tensor) and name in _TENSOR_ATTRIBUTES:
        return getattr(owner, name)
    if isinstance(owner, tuple) and name in getattr(owner_type, "_fields", ()):
        return getattr(owner, name)
    if owner_type is ModuleType:
        return vars(owner)[name]
    of_class = getattr(owner_type, name, Unknown)
    if hasattr(of_class, "__get__") or owner_type.__getattribute__ is not object.__getattribute__:
        raise LookupError
    if name in vars(owner):
        return vars(owner)[name]
    if of_class is Unknown and isinstance(owner, nn.Module):
        return torch_private.registered(owner, name)
    return _known(of_class)
