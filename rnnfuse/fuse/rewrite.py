"""Rewrites a function's `for` loops so that each takes turns with a `Run`. Their bodies stay."""

import ast
import copy
from types import CellType

import torch

from rnnfuse.fuse import gathered, iterables, names, traced
from rnnfuse.fuse.loop import Loop, Run
from rnnfuse.fuse.site import Site, appended_to
from rnnfuse.fuse.source import Source, expression, statements

_UNDERSTOOD_CALLS = ("zip", "enumerate", "reversed", "unbind")
_DECLARATIONS = (ast.Global, ast.Nonlocal)


def rewritten(source: Source) -> ast.FunctionDef:
    """The new definition. What it refers to is added to `source.cells`."""
    definition = source.definition
    loops: dict[tuple[int, int], Loop] = {}
    for loop, path in _loops(definition, []):
        loops[loop.lineno, loop.col_offset] = Loop(Site(source, loop, path))
    helpers = {
        "loops": loops,
        "Run": Run,
        "call": iterables.call,
        "locals": locals,
        "expanded": gathered.expanded,
        "joined": gathered.joined,
        "traced": traced,
        "is_compiling": torch.compiler.is_compiling,
    }
    source.cells.update({f"_rnnfuse_{name}": CellType(value) for name, value in helpers.items()})

    # A compiler gets the function as it was written.
    (branch,) = statements("if _rnnfuse_is_compiling(): pass\nelse: pass", definition.body[0])
    assert isinstance(branch, ast.If)
    branch.body = _ForCompilers().block(copy.deepcopy(definition.body))
    branch.orelse = _Eager(loops).block(copy.deepcopy(definition.body))
    new = copy.copy(definition)
    new.body = [*_declarations(definition), branch]
    return ast.fix_missing_locations(new)


def has_loop(definition: ast.FunctionDef) -> bool:
    return bool(_loops(definition, []))


def _loops(outer: ast.stmt, path: list[ast.stmt]) -> list[tuple[ast.For, list[ast.stmt]]]:
    """Those of the function itself, each with the statements around it."""
    found, path = [], [*path, outer]
    for statement in (statement for block in names.blocks(outer) for statement in block):
        if isinstance(statement, ast.For):
            found.append((statement, path))
        if not isinstance(statement, names.FUNCTIONS):
            found += _loops(statement, path)
    return found


def _declarations(outer: ast.stmt) -> list[ast.stmt]:
    found: list[ast.stmt] = []
    for statement in (statement for block in names.blocks(outer) for statement in block):
        if isinstance(statement, _DECLARATIONS):
            found.append(statement)
        elif not isinstance(statement, names.FUNCTIONS):
            found += _declarations(statement)
    return found


class _Body(ast.NodeTransformer):
    """Copies a function's body, without the declarations, which go before both copies."""

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        module = ast.Module(body, [])
        self.generic_visit(module)
        return module.body

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, _DECLARATIONS):
            return ast.copy_location(ast.Pass(), node)
        return node if isinstance(node, names.FUNCTIONS) else super().visit(node)


class _ForCompilers(_Body):
    def visit_For(self, node: ast.For) -> ast.For:
        self.generic_visit(node)
        node.body[:0] = statements("_rnnfuse_traced.count_inner_step()", node)
        return node


class _Eager(_Body):
    def __init__(self, loops: dict[tuple[int, int], Loop]) -> None:
        self._loops = loops
        self._lists = set().union(*(loop.site.private_lists for loop in loops.values()))

    def visit(self, node: ast.AST) -> ast.AST:
        # Appending needs no look at the list. Any other use of it does.
        receiver, items = appended_to(node) or (None, [])
        if isinstance(receiver, ast.Name) and receiver.id in self._lists:
            new = {id(item): self.visit(item) for item in items}
            for parent in list(ast.walk(node)):
                for field in ("args", "elts"):
                    if isinstance(parts := getattr(parent, field, None), list):
                        parts[:] = [new.pop(id(part), part) for part in parts]
            return node
        return super().visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._lists and isinstance(node.ctx, ast.Load):
            return expression("_rnnfuse_expanded(LIST)", node, LIST=node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        first = node.args[0] if node.args else None
        is_join = getattr(node.func, "attr", None) in ("stack", "cat")
        if not (is_join and isinstance(first, ast.Name) and first.id in self._lists):
            return self.generic_visit(node)
        self.generic_visit(node)
        node.args[:1] = node.func, first
        node.func = expression("_rnnfuse_joined", node)
        return node

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        key = node.lineno, node.col_offset
        site, run = self._loops[key].site, f"_rnnfuse_run_{node.lineno}_{node.col_offset}"
        self.generic_visit(node)
        header = f"with _rnnfuse_Run(_rnnfuse_loops[{key}], ITERABLE) as {run}: pass"
        (whole,) = statements(header, node, ITERABLE=_understood(node.iter))
        assert isinstance(whole, ast.With)
        advance = statements(f"{run}.advance(_rnnfuse_locals())", node)
        node.iter = expression(f"{run}.steps", node)
        if site.refusal:  # it runs in one turn, so `break` and `else` keep their meaning
            whole.body = [*advance, node]
            return [whole]

        for name in sorted(site.assigned & site.read_by_later_steps):
            update = f"if {name!r} in {run}.updates: {name} = {run}.updates.pop({name!r})"
            advance += statements(update, node)
        after, node.orelse = node.orelse, []
        (turns,) = whole.body = statements(f"while not {run}.is_done: pass", node)
        turns.body = [*advance, node]  # type: ignore[attr-defined]
        return [whole, *after]


def _understood(iterable: ast.expr) -> ast.expr:
    """Sends the calls that make up a loop's iterable through `iterables.call`."""
    if isinstance(iterable, ast.Call):
        name = getattr(iterable.func, "id", None) or getattr(iterable.func, "attr", None)
        if name in _UNDERSTOOD_CALLS:
            is_builtin = isinstance(iterable.func, ast.Name) and name in ("zip", "enumerate")
            arguments = map(_understood, iterable.args) if is_builtin else iterable.args
            iterable.args = [iterable.func, *arguments]
            iterable.func = expression("_rnnfuse_call", iterable)
    return iterable
