"""Reads a function's source, and compiles new code as if it stood in that function's place."""

import __future__

import ast
import copy
import dis
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CellType, CodeType, FunctionType

_TEMPORARY_NAME = "_rnnfuse_function"
_FUTURE_FLAGS = __future__.annotations.compiler_flag
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_PADDING = ("EXTENDED_ARG", "NOP", "PUSH_NULL")


class NoSource(Exception):
    """Its message is a clause that says why."""


class Source:
    """A function's definition, proved to be the code that is running."""

    def __init__(self, function: FunctionType) -> None:
        self.code, self.globals = function.__code__, function.__globals__
        # The original's closure, and then also what rewritten code refers to.
        self.cells = closure_of(function)
        linecache.checkcache(self.code.co_filename)
        text = "".join(linecache.getlines(self.code.co_filename, self.globals))
        if not text:
            raise NoSource("its source is not available")
        for definition, self.class_name in _definitions(_parsed(text), None):
            place = definition.name, _first_line(definition)
            if place == (self.code.co_name, self.code.co_firstlineno):
                self.definition = _undecorated(definition)
                compiled = self._compile(self.definition, self.code.co_freevars)
                if _instructions(compiled) == _instructions(self.code):
                    return
        raise NoSource("its source is not the code that is running")

    def function(self, definition: ast.FunctionDef) -> FunctionType:
        """It has the globals, the closure and the file of the original."""
        code = self._compile(definition, tuple(self.cells))
        closure = tuple(self.cells[name] for name in code.co_freevars)
        return FunctionType(code, self.globals, closure=closure)

    def _compile(self, definition: ast.FunctionDef, free: tuple[str, ...]) -> CodeType:
        # An outer function declares the free variables, and a class mangles private names. The
        # class's name has more underscores, which mangle alike, so that it hides no global.
        in_class = f"class ___{self.class_name}: " if self.class_name else ""
        module = ast.parse(f"def outer({', '.join(free)}):\n    {in_class}pass")
        innermost = [node for node in ast.walk(module) if hasattr(node, "body")][-1]
        renamed = copy.copy(definition)
        renamed.name = _TEMPORARY_NAME
        innermost.body = [renamed]  # type: ignore[attr-defined]
        flags = self.code.co_flags & _FUTURE_FLAGS
        code = compile(module, self.code.co_filename, "exec", flags, dont_inherit=True)
        while code.co_name != _TEMPORARY_NAME:
            code = next(value for value in code.co_consts if isinstance(value, CodeType))
        code = code.replace(co_name=self.code.co_name)
        if qualified := getattr(self.code, "co_qualname", None):  # from Python 3.11
            code = code.replace(co_qualname=qualified)  # type: ignore[call-arg, unused-ignore]
        return code


def closure_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def statements(template: str, at: ast.AST, **parts: ast.AST) -> list[ast.stmt]:
    """The template's statements, with nodes in place of its names, reported at the line of `at`."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return parts.get(node.id, node)

    module, point = ast.parse(template), ast.copy_location(ast.Pass(), at)
    point.end_lineno, point.end_col_offset = point.lineno, point.col_offset
    for node in ast.walk(module):
        ast.copy_location(node, point)
    return Filler().visit(module).body


def expression(template: str, at: ast.AST, **parts: ast.AST) -> ast.expr:
    (statement,) = statements(template, at, **parts)
    assert isinstance(statement, ast.Expr)
    return statement.value


def function_of(header: str, body: list[ast.stmt], at: ast.AST) -> ast.FunctionDef:
    (definition,) = statements(f"{header}: pass", at)
    assert isinstance(definition, ast.FunctionDef)
    definition.body = body
    return ast.fix_missing_locations(definition)


@lru_cache(maxsize=8)
def _parsed(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        raise NoSource("its source is not the code that is running") from None


def _definitions(
    node: ast.AST, class_name: str | None
) -> Iterator[tuple[ast.FunctionDef, str | None]]:
    """Each function, with the name of the nearest class around it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield child, class_name
        if not isinstance(child, ast.expr):
            yield from _definitions(
                child, child.name if type(child) is ast.ClassDef else class_name
            )


def _first_line(definition: ast.FunctionDef) -> int:
    return min([definition.lineno, *(node.lineno for node in definition.decorator_list)])


def _undecorated(definition: ast.FunctionDef) -> ast.FunctionDef:
    """A copy without what was evaluated when the function was defined."""
    first_line = _first_line(definition)
    definition = copy.deepcopy(definition)
    definition.lineno, definition.decorator_list, definition.returns = first_line, [], None
    arguments = definition.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return definition


def _instructions(code: CodeType) -> list[object]:
    """What two compilations of one source have in common, whatever else was in their files."""
    found: list[object] = []
    for instruction in dis.get_instructions(code):
        operand = instruction.argval
        if isinstance(operand, CodeType):
            operand = _instructions(operand)
        elif instruction.opcode in _JUMPS:
            operand = None
        elif isinstance(operand, str):  # a qualified name starts with those of the outer scopes
            operand = repr(operand.rpartition("<locals>.")[2])
        elif not isinstance(operand, frozenset):
            operand = repr(operand)
        if instruction.opname not in _PADDING:
            found.append((instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand))
    return found
