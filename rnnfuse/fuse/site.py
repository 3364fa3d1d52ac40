"""One `for` loop in a function's source, and what its syntax alone says about it."""

import ast
import textwrap
from collections.abc import Iterator, Sequence
from itertools import chain

from rnnfuse.fuse import names
from rnnfuse.fuse.scope import getter
from rnnfuse.fuse.source import Source
from rnnfuse.scan.unfusable import Origin, Unfusable

_STATEMENTS = (
    *(ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.If, ast.For, ast.With),
    *(ast.Pass, ast.Continue, ast.Break, ast.Assert, ast.Raise),
)
_KEYWORDS: dict[type, str] = {
    ast.Yield: "yield",
    ast.YieldFrom: "yield",
    ast.NamedExpr: ":=",
    ast.Delete: "del",
    ast.FunctionDef: "def",
    ast.ClassDef: "class",
    ast.ImportFrom: "import",
}
_SEE_GRADIENTS = (".retain_grad", ".register_hook", "autograd.grad")
_MOVE_IT = "Move that out of the loop."


class Site:
    """`path` is the statements around the loop, from the function's definition inward."""

    def __init__(self, source: Source, loop: ast.For, path: Sequence[ast.stmt]) -> None:
        self.source, self.loop = source, loop
        code = source.code
        self.local_names = frozenset(code.co_varnames + code.co_cellvars + code.co_freevars)
        self.origin = Origin("", code.co_filename, loop.lineno)
        self.header = f"for {ast.unparse(loop.target)} in {ast.unparse(loop.iter)}"
        self.assigned = frozenset(names.assigned([loop.target, *loop.body]) - _only_extended(loop))
        self.read_after = _read_after(loop, path)
        self.read_by_later_steps = names.read_before_assigned(
            loop.body, names.assigned([loop.target]), with_completes=True
        )
        written = _written_after(loop, path, self.assigned)
        getters = (getter(node, self.local_names, source.class_name) for node in written)
        self.written_after = [get for get in getters if get]
        self.private_lists = _private_lists(loop, path)
        self.refusal = next(self._refusals(path), None)

    def refusal_at(self, node: ast.AST, problem: str, remedy: str = _MOVE_IT) -> Unfusable:
        """`{}` in the problem stands for the node's text."""
        text = textwrap.shorten(ast.unparse(node), 60, placeholder=" ...")
        origin = self.origin._replace(line=node.lineno)  # type: ignore[attr-defined]
        return Unfusable(problem.format(f"`{text}`"), remedy, origin)

    def _refusals(self, path: Sequence[ast.stmt]) -> Iterator[Unfusable]:
        for statement in _breaks(self.loop.body):
            remedy = "Run every step, and mask those that come after the end."
            yield self.refusal_at(statement, "the loop has a `break`", remedy)
        for node in names.walk(self.loop.body):
            if type(node) in _KEYWORDS or (
                isinstance(node, ast.stmt) and not isinstance(node, _STATEMENTS)
            ):
                keyword = _KEYWORDS.get(type(node), type(node).__name__.lower())
                yield self.refusal_at(node, f"the loop has a `{keyword}`")
            if isinstance(node, ast.Name) and _is_private(node.id):
                yield self.refusal_at(node, "{} has a private name", "Rename it.")
        for node in ast.walk(path[0]):
            if isinstance(node, ast.Attribute) and ast.unparse(node).endswith(_SEE_GRADIENTS):
                problem = "{} may need the gradient of a single step"
                yield self.refusal_at(node, problem, "Do that in a function that is not fused.")
        own = self.local_names - set(self.source.code.co_freevars)
        shared = (self.assigned - own) | (self.assigned & _captured_by_then(self.loop, path))
        for name in sorted(shared):
            problem = f"the loop assigns `{name}`, which another function can see"
            yield Unfusable(problem, "Give the loop a variable of its own.", self.origin)


def _is_private(name: str) -> bool:
    return name.startswith("__") and not name.endswith("__")


def _breaks(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Those that leave the loop which has this body."""
    for statement in body:
        if isinstance(statement, ast.Break):
            yield statement
        elif isinstance(statement, (ast.For, ast.While)):
            yield from _breaks(statement.orelse)
        else:
            for block in names.blocks(statement):
                yield from _breaks(block)


def _around(loop: ast.For, path: Sequence[ast.stmt]) -> Iterator[tuple[list[ast.stmt], int]]:
    """Each block around the loop, outermost first, with the place in it that holds the loop."""
    for outer, inner in zip(path, [*path[1:], loop], strict=True):
        block = next(block for block in names.blocks(outer) if inner in block)
        yield block, block.index(inner)


def _read_after(loop: ast.For, path: Sequence[ast.stmt]) -> frozenset[str]:
    """The variables whose values at the end of the loop may still be read."""
    found = names.read_before_assigned(loop.orelse, set()) | _captured(_function_body(path))
    is_straight = all(isinstance(outer, ast.If) for outer in path[1:])  # no jump skips what follows
    defined: set[str] = set()
    for block, place in reversed(list(_around(loop, path))):
        found |= names.read_before_assigned(block[place + 1 :], defined if is_straight else set())
    for outer in path[1:]:
        if isinstance(outer, ast.For):
            found |= names.read_before_assigned(outer.body, names.assigned([outer.target]))
            found |= names.read_before_assigned(outer.orelse, set())
        elif not isinstance(outer, (ast.If, ast.With)):
            found |= names.reads(outer)
    return frozenset(found)


def _written_after(
    loop: ast.For, path: Sequence[ast.stmt], assigned: frozenset[str]
) -> Iterator[ast.expr]:
    """What the statements after the loop change in place, of the values that it starts with."""
    rebound = set(assigned)
    later = [block[place + 1 :] for block, place in _around(loop, path)]
    for statement in chain(loop.orelse, *reversed(later)):
        for written in filter(None, map(_written_by, ast.walk(statement))):
            if rebound.isdisjoint(names.reads(written) | names.assigned([written])):
                yield written
        if isinstance(statement, ast.Assign):
            rebound |= names.assigned(statement.targets)


def _written_by(node: ast.AST) -> ast.expr | None:
    """`a`, for `a += b`, `a[k] = b` and `a[k].add_(b)`."""
    match node:
        case ast.AugAssign(written) | ast.Subscript(written, _, ast.Store()):
            pass
        case ast.Call(ast.Attribute(written, method)) if method.endswith("_"):
            pass
        case _:
            return None
    while isinstance(written, ast.Subscript):
        written = written.value
    return written


def _function_body(path: Sequence[ast.stmt]) -> list[ast.stmt]:
    return next(names.blocks(path[0]))


def _captured(statements: list[ast.stmt]) -> set[str]:
    return set().union(*map(names.captured, statements))


def _captured_by_then(loop: ast.For, path: Sequence[ast.stmt]) -> set[str]:
    """The variables of the closures that may exist while the loop runs."""
    (body, place), *_ = _around(loop, path)
    return _captured(body[: place + 1])


def appended_to(statement: ast.AST) -> tuple[ast.expr, list[ast.expr]] | None:
    """The list and the new items, for `a.append(b)`, `a.extend([b])` and `a += [b]`."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(receiver, "append"), [item], [])):
            items = [item]
        case ast.Expr(
            ast.Call(ast.Attribute(receiver, "extend"), [ast.List(items) | ast.Tuple(items)], [])
        ):
            pass
        case ast.AugAssign(receiver, ast.Add(), ast.List(items)):
            pass
        case _:
            return None
    return None if any(isinstance(item, ast.Starred) for item in items) else (receiver, items)


def _only_extended(loop: ast.For) -> set[str]:
    """The variables that it assigns only by `a += [b]`, which leaves them the same list."""
    nodes = list(ast.walk(loop))
    receivers = [found[0] for found in map(appended_to, nodes) if found]
    others = [node for node in nodes if isinstance(node, ast.Name) and node not in receivers]
    return names.assigned(receivers) - names.assigned(others)


def other_uses(nodes: Sequence[ast.AST], text: str) -> list[ast.expr]:
    """Where the expression with this text is used, other than to append to it."""
    everything = list(names.walk(nodes))
    receivers = [found[0] for found in map(appended_to, everything) if found]
    return [
        node
        for node in everything
        if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript))
        and node not in receivers
        and ast.unparse(node) == text
    ]


def _private_lists(loop: ast.For, path: Sequence[ast.stmt]) -> frozenset[str]:
    """The lists that the loop appends to and that, until it ends, only their variable refers to."""
    *_, (block, place) = _around(loop, path)
    function = path[0]
    if any(getattr(node, "attr", None) == "data" for node in ast.walk(function)):
        return frozenset()  # `Rows` cannot see a write through `.data` to its last item
    loops = [node for node in ast.walk(function) if isinstance(node, (ast.For, ast.While))]
    shared = _captured(_function_body(path))
    declared = (ast.Global, ast.Nonlocal)
    shared.update(*(node.names for node in ast.walk(function) if isinstance(node, declared)))
    found = set()
    for start, statement in enumerate(block[:place]):
        for name in set(_new_lists(statement)) - shared:
            others = [node.body for node in loops if node not in path]
            if not any(
                other_uses(nodes, name) for nodes in (block[start + 1 : place + 1], *others)
            ):
                found.add(name)
    return frozenset(found)


def _new_lists(statement: ast.stmt) -> Iterator[str]:
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            pairs = list(zip(targets, values, strict=True))
        case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.List() as value):
            pairs = [(target, value)]
        case _:
            pairs = []
    for target, value in pairs:
        if isinstance(target, ast.Name) and isinstance(value, ast.List):
            yield target.id
