"""Makes a copy of a function whose loops run fused, and whose helpers' loops do."""

import ast
import dis
import functools
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any
from weakref import WeakSet

from rnnfuse.fuse import names
from rnnfuse.fuse.rewrite import has_loop, rewritten
from rnnfuse.fuse.source import NoSource, Source, closure_of, expression

_DEPTH = 3  # of calls from one function to the next
_SEE_VARIABLES = {"locals", "eval", "exec"}

_fused: WeakSet[CodeType] = WeakSet()  # the code of the functions that were made here


def is_fused(function: FunctionType) -> bool:
    return function.__code__ in _fused


def fused(function: FunctionType, depth: int = _DEPTH) -> FunctionType | None:
    """`None` if it has no loop. Raises `NoSource` if it has one that cannot be rewritten."""
    if is_fused(function):
        return function
    inner = vars(function).get("__wrapped__")
    if isinstance(inner, FunctionType) and inner.__code__ is not function.__code__:
        return _rewrapped(function, inner, depth)
    callees = _callees(function, depth)
    instructions = dis.get_instructions(function)
    if not (callees or any(instruction.opname == "FOR_ITER" for instruction in instructions)):
        return None
    try:
        source = Source(function)
    except NoSource:
        if any(instruction.opname == "FOR_ITER" for instruction in dis.get_instructions(function)):
            raise
        return None
    if not (callees or has_loop(source.definition)):
        return None
    if _sees_variables(source.definition):
        raise NoSource("it looks at its own variables by name")
    _Redirector(source, callees).generic_visit(source.definition)
    definition = rewritten(source)
    try:
        new = source.function(definition)
    except SyntaxError as error:  # Python limits how deep blocks nest, and each loop becomes three
        raise NoSource(f"it cannot be rewritten ({error.msg})") from None
    _fused.add(new.__code__)
    return _like(function, new)


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # it is empty
        return cell.cell_contents


def _like(original: FunctionType, new: FunctionType) -> FunctionType:
    new.__defaults__, new.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    functools.update_wrapper(new, original)
    del new.__wrapped__  # type: ignore[attr-defined]
    return new


def _rewrapped(wrapper: FunctionType, inner: FunctionType, depth: int) -> FunctionType | None:
    """A decorator's wrapper, around the fused function."""
    if (new_inner := fused(inner, depth)) is None:
        return None
    cells = wrapper.__closure__ or ()
    if new_inner is inner:
        return wrapper
    if not any(_contents(cell) is inner for cell in cells):
        raise NoSource("a decorator hides it")
    closure = tuple(CellType(new_inner) if _contents(cell) is inner else cell for cell in cells)
    new = _like(wrapper, FunctionType(wrapper.__code__, wrapper.__globals__, closure=closure))
    new.__wrapped__ = new_inner  # type: ignore[attr-defined]
    return new


def _callees(function: FunctionType, depth: int) -> dict[str, tuple[FunctionType, FunctionType]]:
    """The functions with loops that it names, of its own package, each with its fused copy."""
    code = function.__code__
    named = {name: function.__globals__.get(name) for name in code.co_names}
    named |= {name: _contents(cell) for name, cell in closure_of(function).items()}
    found = {}
    for name, callee in named.items() if depth else ():
        if (
            type(callee) is FunctionType
            and callee is not function
            and _package(callee) == _package(function)
        ):
            with suppress(NoSource):
                if (new := _fused_callee(callee, depth - 1)) not in (None, callee):
                    found[name] = callee, new
    return found


_fused_callee = functools.lru_cache(maxsize=1024)(fused)


def _package(function: FunctionType) -> str:
    return str(function.__module__).partition(".")[0]


def _sees_variables(definition: ast.FunctionDef) -> bool:
    calls = [node for node in ast.walk(definition) if isinstance(node, ast.Call)]
    is_bare = any(ast.unparse(call) in ("vars()", "dir()") for call in calls if not call.args)
    return is_bare or not _SEE_VARIABLES.isdisjoint(names.reads(definition))


class _Redirector(ast.NodeTransformer):
    """Calls the fused copy of a helper, for as long as its name means that helper."""

    def __init__(
        self, source: Source, callees: dict[str, tuple[FunctionType, FunctionType]]
    ) -> None:
        self._callees = callees
        for name, (callee, new) in callees.items():
            source.cells[f"_rnnfuse_plain_{name}"] = CellType(callee)
            source.cells[f"_rnnfuse_fused_{name}"] = CellType(new)

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and (name := node.func.id) in self._callees:
            choice = f"_rnnfuse_fused_{name} if {name} is _rnnfuse_plain_{name} else {name}"
            node.func = expression(choice, node)
        return node
