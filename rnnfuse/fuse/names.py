"""Which variables a piece of code reads and assigns, from its syntax."""

import ast
from collections.abc import Iterable, Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# These use a generator or a lambda at once, and do not keep it.
_CONSUMERS = ("sum", "tuple", "list", "dict", "any", "all", "min", "max", "sorted")


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield from ast.walk(node)


def blocks(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    """The lists of statements that are directly inside it."""
    for field in ("body", "orelse", "finalbody"):
        if isinstance(block := getattr(statement, field, None), list):
            yield block
    for part in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield part.body


def reads(node: ast.AST) -> set[str]:
    """`x += 1` and `del x` count as reads, since both need `x`."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    found = set().union(*map(reads, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        return found | {node.target.id}
    if isinstance(node, COMPREHENSIONS):
        own = assigned(generator.target for generator in node.generators)
        return (found - own) | reads(node.generators[0].iter)
    if isinstance(node, ast.Lambda):
        return (found - inner_names([node.args])) | reads(node.args)
    if isinstance(node, ast.FunctionDef):
        declared = (n.names for n in ast.walk(node) if isinstance(n, (ast.Nonlocal, ast.Global)))
        own = (inner_names([node.args]) | assigned(node.body)).difference(*declared)
        return (found - own).union(*map(reads, [node.args, *node.decorator_list]))
    return found


def assigned(nodes: Iterable[ast.AST]) -> set[str]:
    """In the scope of the nodes themselves."""
    found: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif not isinstance(node, (*FUNCTIONS, ast.comprehension)):
            found |= assigned(ast.iter_child_nodes(node))
    return found


def inner_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables of comprehensions and the arguments of lambdas."""
    found: set[str] = set()
    for node in walk(nodes):
        if isinstance(node, ast.comprehension):
            found |= assigned([node.target])
        elif isinstance(node, ast.arg):
            found.add(node.arg)
    return found


def read_before_assigned(
    statements: Iterable[ast.stmt], defined: set[str], with_completes: bool = False
) -> set[str]:
    """Those that some path may read before it assigns them. Adds what all assign to `defined`.

    Unless `with_completes`, a `with` block may swallow an error and skip its assignments.
    """
    found: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.If):
            found |= reads(statement.test) - defined
            branches = set(defined), set(defined)
            found |= read_before_assigned(statement.body, branches[0], with_completes)
            found |= read_before_assigned(statement.orelse, branches[1], with_completes)
            defined |= branches[0] & branches[1]
        elif isinstance(statement, ast.For):
            found |= (reads(statement.iter) | reads(statement.target)) - defined
            inside = defined | assigned([statement.target])
            found |= read_before_assigned(statement.body, inside, with_completes)
            found |= read_before_assigned(statement.orelse, set(defined), with_completes)
        elif isinstance(statement, ast.With):
            found |= set().union(*map(reads, statement.items)) - defined
            inside = defined if with_completes else set(defined)
            found |= read_before_assigned(statement.body, inside, with_completes)
        else:
            found |= reads(statement) - defined
            if isinstance(statement, ast.Assign):
                defined |= assigned(statement.targets)
            elif isinstance(statement, ast.AnnAssign) and statement.value:
                defined |= assigned([statement.target])
    return found


def captured(node: ast.AST) -> set[str]:
    """The variables that functions and generators made by this code may use at a later time."""
    if isinstance(node, (*FUNCTIONS, ast.GeneratorExp)):
        declared = (n.names for n in ast.walk(node) if isinstance(n, ast.Nonlocal))
        return reads(node).union(*declared)
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) in _CONSUMERS:
        consumed = [child for child in children if isinstance(child, ast.GeneratorExp)]
        children = [child for child in children if child not in consumed]
        children += [part for child in consumed for part in ast.iter_child_nodes(child)]
    return set().union(*map(captured, children))
