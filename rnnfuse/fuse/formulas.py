"""Finds the arithmetic in a loop's body that can be done for all steps ahead of time."""

import ast
import copy
from types import FunctionType

from rnnfuse.fuse import names
from rnnfuse.fuse.iterables import Steps
from rnnfuse.fuse.plan import Formula, LoopPlan, Span
from rnnfuse.fuse.scope import Scope, Unknown, category, getter
from rnnfuse.fuse.site import Site
from rnnfuse.fuse.source import expression, function_of, statements

_PLAIN = (int, float, bool, str, type(None))
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Tuple, ast.Slice)


class Formulas:
    """Looks values up in a real run, and records in the plan what it has relied on."""

    def __init__(self, site: Site, plan: LoopPlan, scope: Scope, steps: Steps, start: int) -> None:
        self._site, self._plan, self._scope = site, plan, scope
        self.values: list[object] = []  # of the plan's getters
        self._span = Span(steps, start, start + 1, self.values)
        self._places: dict[str, int] = {}
        self._changing = site.assigned | names.inner_names(site.loop.body)
        # The variables that now hold a function of the step's number, as that function.
        self.numbers: dict[str, ast.expr] = {}

    def uses_number(self, node: ast.AST) -> bool:
        return not self.numbers.keys().isdisjoint(names.reads(node))

    def look_up(self, node: ast.expr) -> int | None:
        """The place of its value among the lookups, if the loop leaves it alone."""
        if not self._changing.isdisjoint(names.reads(node)):
            return None
        text = ast.unparse(node)
        if text not in self._places:
            source = self._site.source
            if (get := getter(node, self._site.local_names, source.class_name)) is None:
                return None
            self._places[text] = len(self.values)
            self.values.append(self._scope.value(get))
            self._plan.getters.append(get)
            self._plan.categories.append(category(self.values[-1]))
        return self._places[text]

    def category(self, place: int | None) -> object:
        return Unknown if place is None else self._plan.categories[place]

    def expanded(self, node: ast.expr) -> ast.expr | None:
        """The expression in terms of columns and lookups, if it is plain Python arithmetic."""
        if isinstance(node, ast.Constant):
            return node
        if isinstance(node, ast.Name) and node.id in self.numbers:
            return self.numbers[node.id]
        if (place := self.look_up(node)) is not None:
            is_plain = self.category(place) in _PLAIN
            return expression(f"_lookup_{place}", node) if is_plain else None
        node = copy.copy(node)
        if isinstance(node, ast.Call):
            place = self.look_up(node.func)
            if self.category(place) is not FunctionType or node.keywords:
                return None
            node.func = expression(f"_lookup_{place}", node)
            return node if self._expand_fields(node, ["args"]) else None
        if isinstance(node, _OPERATIONS) and self._expand_fields(node, list(node._fields)):
            return node
        return None

    def _expand_fields(self, node: ast.expr, fields: list[str]) -> bool:
        for field in fields:
            value = getattr(node, field)
            parts = value if isinstance(value, list) else [value]
            new = [self.expanded(part) if isinstance(part, ast.expr) else part for part in parts]
            if any(a is None and b is not None for a, b in zip(new, parts, strict=True)):
                return False
            setattr(node, field, new if isinstance(value, list) else new[0])
        return True

    def formula(self, node: ast.expr) -> Formula | None:
        if (expanded := self.expanded(node)) is None:
            return None
        used = sorted(names.reads(expanded))
        lookups = [name for name in used if name.startswith("_lookup_")]
        columns = [name for name in used if name.startswith("_column_")]
        function = None
        if not (isinstance(expanded, ast.Name) and columns):
            body = statements("return VALUE", node, VALUE=expanded)
            definition = function_of(f"def formula({', '.join(lookups + columns)})", body, node)
            function = self._site.source.function(definition)
        return Formula(function, _places(lookups), _places(columns))

    def truth(self, test: ast.expr) -> bool | None:
        """How a test comes out at this step, if that can be told. The plan then depends on it."""
        if (formula := self.formula(test)) is None:
            return None
        outcome = formula.truth(self._span)
        self._plan.tests.append((formula, outcome))
        return outcome if isinstance(outcome, bool) else None


def _places(variables: list[str]) -> tuple[int, ...]:
    return tuple(int(name.rpartition("_")[2]) for name in variables)
