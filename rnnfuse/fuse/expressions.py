"""Translates the expressions of a step: each use of its number becomes an input or a constant."""

import ast
import re

from rnnfuse.fuse import names
from rnnfuse.fuse.formulas import Formulas
from rnnfuse.fuse.indexing import indexed
from rnnfuse.fuse.plan import Formula, Indexed, LoopPlan, Written
from rnnfuse.fuse.site import Site
from rnnfuse.fuse.source import expression

_OWN_NAMES = re.compile(r"(?<![\w.])_(entered|carrier|state|ys|x|once|is_retry|other)\b")


def hidden(code: str) -> str:
    """Gives the step's own variables names that the user's do not have."""
    return _OWN_NAMES.sub(r"_rnnfuse_\1", code)


class Expressions(ast.NodeTransformer):
    def __init__(self, site: Site, plan: LoopPlan, formulas: Formulas) -> None:
        self._site, self._plan, self._formulas = site, plan, formulas
        self.lists: dict[str, int] = {}  # by their text, as places among the outputs
        self._inputs: dict[str, int] = {}  # likewise
        self._is_certain = True  # whether the statement runs exactly once in each step
        self._is_in_with = self._is_in_assignment = False

    def refuse(self, node: ast.AST, problem: str, remedy: str) -> None:
        """The translation goes on, to learn whether this is a loop over time at all."""
        self._plan.refusal = self._plan.refusal or self._site.refusal_at(node, problem, remedy)

    def _test(self, test: ast.expr) -> tuple[ast.expr, bool | None]:
        """The test as the step has it, and its outcome if that is known."""
        formulas = self._formulas
        if (outcome := formulas.truth(test)) is not None:
            return (expression(str(outcome), test) if formulas.uses_number(test) else test), outcome
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test.operand, outcome = self._test(test.operand)
            return test, None if outcome is None else not outcome
        if not isinstance(test, ast.BoolOp):
            return self.visit(test), None
        deciding = isinstance(test.op, ast.Or)
        outcome = not deciding
        for k, part in enumerate(test.values):
            test.values[k], known = self._test(part)
            if known is deciding:
                test.values[k + 1 :] = [expression(str(deciding), test)]
                return test, deciding
            outcome = None if known is None else outcome
        return test, outcome

    def visit_IfExp(self, node: ast.IfExp) -> ast.IfExp:
        node.test, outcome = self._test(node.test)
        other = expression("_rnnfuse_traced.other_branch()", node)
        node.body = other if outcome is False else self.visit(node.body)
        node.orelse = other if outcome is True else self.visit(node.orelse)
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        value = self._formulas.numbers.get(node.id)
        if value is None:
            return node
        if isinstance(node.ctx, ast.Store) and self._is_certain:
            del self._formulas.numbers[node.id]
            return node
        if isinstance(node.ctx, ast.Load) and (constant := self._comparison(node, value)):
            return constant
        self._plan.uses_number = True
        remedy = "Use it only to index a tensor, in a test, or in arithmetic with a tensor."
        self.refuse(node, "the loop needs {}, which counts its steps, as a Python number", remedy)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        code = self._site.source.code
        if ast.unparse(node) == "super()" and "__class__" in code.co_freevars:
            return expression(f"super(__class__, {code.co_varnames[0]})", node)
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr == "requires_grad_":
            remedy = "Do that in a function that is not fused."
            self.refuse(node, "{} asks for the gradient of a single step", remedy)
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        return self._arithmetic(node, node.left, node.right) or self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if self._formulas.uses_number(node) and (constant := self._comparison(node, node)):
            return constant
        if any(isinstance(test, (ast.Is, ast.IsNot)) for test in node.ops):
            # The first step's state may be the very object that it is compared with.
            self._plan.needs_first_step |= not isinstance(node.comparators[0], ast.Constant)
        elif len(node.ops) == 1 and not isinstance(node.ops[0], (ast.In, ast.NotIn)):
            return self._arithmetic(node, node.left, *node.comparators) or self.generic_visit(node)
        return self.generic_visit(node)

    def _comparison(self, node: ast.expr, value: ast.expr) -> ast.expr | None:
        """`True` or `False`, for a value such as `t == 0`."""
        outcome = self._formulas.truth(node) if isinstance(value, ast.Compare) else None
        return None if outcome is None else expression(str(outcome), node)

    def _arithmetic(self, node: ast.expr, left: ast.expr, right: ast.expr) -> ast.expr | None:
        """For a tensor and a function of the step's number, which becomes an input."""
        if self._formulas.uses_number(node) and self._formulas.expanded(node):
            return None
        for operand, other in ((left, right), (right, left)):
            if number := self._number(operand):
                cast = hidden("_rnnfuse_traced.operand(NUMBER, _other)")
                pair = [expression(cast, node, NUMBER=number), expression(hidden("_other"), node)]
                first, second = pair if operand is left else pair[::-1]
                if isinstance(node, ast.BinOp):
                    node.left, node.right = first, second
                elif isinstance(node, ast.Compare):
                    node.left, node.comparators = first, [second]
                template = hidden("(lambda _other: RESULT)(OTHER)")
                return expression(template, node, RESULT=node, OTHER=self.visit(other))
        return None

    def _number(self, node: ast.expr) -> ast.expr | None:
        formulas = self._formulas
        if formulas.uses_number(node) and (formula := formulas.formula(node)):
            return self._input(formula, self._text(node), node)
        return None

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        text = self._text(node.slice)
        if (found := indexed(node, self._formulas, self._plan)) is None:
            return self.generic_visit(node)
        place, rest = found
        index = ast.copy_location(ast.Tuple(rest, ast.Load()), node)
        if isinstance(node.ctx, ast.Load):
            step = self._input(place, f"{place.base} {text}", node)
            if not (rest or self._is_in_with):  # which may turn gradients off for the view
                return step
            return expression("STEP[INDEX]", node, STEP=step, INDEX=self.visit(index))

        self._plan.needs_first_step = True  # which raises if the write is not valid
        within = None if self._formulas.uses_number(index) else self._formulas.formula(index)
        is_plain = self._is_in_assignment and self._is_certain and not self._is_in_with
        if within is None or not is_plain:
            self.refuse(node, "the write to {} is not a plain one", "Append to a list instead.")
            return node
        self._plan.outputs.append(Written(place, within))
        node.value = expression(hidden("_ys"), node)
        node.slice = expression(str(len(self._plan.outputs) - 1), node)
        return node

    def _text(self, node: ast.expr) -> str:
        """Equal for expressions of equal value, though a variable may be assigned between them."""
        numbers = self._formulas.numbers
        meanings = [ast.unparse(numbers[name]) for name in sorted(names.reads(node) & set(numbers))]
        return " ".join([ast.unparse(node), *meanings])

    def _input(self, source: int | Indexed | Formula, text: str, at: ast.AST) -> ast.expr:
        k = self._inputs.setdefault(text, len(self._plan.inputs))
        if k == len(self._plan.inputs):
            self._plan.inputs.append(source)
        return expression(hidden(f"_x[{k}]"), at)
