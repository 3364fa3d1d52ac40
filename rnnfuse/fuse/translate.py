"""Turns a loop's body into a step of `scan`.

    for t in range(steps):                 def step(..., cell, _state, _x):
        h = cell(x[:, t], h)                   h, = enter(_state)
        outputs.append(h)                      h = cell(_x[0][:], h)
                                               _ys[0].append(h)
                                               return leave(h), _ys

Branches that this run does not take are left out. Python's own meaning of the step's number is kept
by never giving it to the step: each use is worked out ahead for all steps, or the loop is refused.
"""

import ast
import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from torch import Tensor, nn

from rnnfuse.fuse import names
from rnnfuse.fuse.formulas import Formulas
from rnnfuse.fuse.iterables import Item, Steps
from rnnfuse.fuse.plan import Appended, Formula, Indexed, Plan, Written
from rnnfuse.fuse.scope import Scope
from rnnfuse.fuse.site import Site, appended_to, other_uses
from rnnfuse.fuse.source import expression, function_of, statements

READS_OUTPUT = "the loop reads {}, which it also fills"
KEEP_IT = "Keep what a later step needs in a variable."


def translate(site: Site, scope: Scope, steps: Steps, start: int) -> Plan:
    """The plan for this run, from step `start` on."""
    plan = Plan(steps.item, refusal=site.refusal)
    translator = _Translator(site, plan, Formulas(site, plan, scope, steps, start))
    loop = copy.deepcopy(site.loop)
    body = translator.bind(loop.target, steps.item, count()) + translator.block(loop.body)
    for text in translator.lists:
        for node in other_uses(body, text):
            translator.refuse(node, READS_OUTPUT, KEEP_IT)

    assigned, read = names.assigned(body), set().union(*map(names.reads, body))
    carried = assigned & names.read_before_assigned(body, set(), with_completes=True)
    augmented = [node.target for node in names.walk(body) if isinstance(node, ast.AugAssign)]
    plan.carried = tuple(sorted(carried & site.local_names))
    plan.augmented = frozenset(names.assigned(augmented) & carried)
    plan.invariant = tuple(sorted((read - assigned) & site.local_names))
    plan.temporary = frozenset((assigned | names.assigned([site.loop.target])) - carried)
    plan.global_names = tuple(sorted(read & site.source.globals.keys() - site.local_names))
    members = [
        node for node in names.walk(body) if isinstance(node, (ast.Attribute, ast.Subscript))
    ]
    stores = [node for node in members if isinstance(node.ctx, ast.Store)]
    plan.assigns_members = any(names.reads(node.value) & set(plan.invariant) for node in stores)
    plan.needs_first_step |= plan.assigns_members
    if plan.refusal is None:
        plan.step = site.source.function(_step(site, plan, body))
    return plan


def _step(site: Site, plan: Plan, body: list[ast.stmt]) -> ast.FunctionDef:
    carried = f"({''.join(name + ', ' for name in plan.carried)})"
    before = f"""
_entered = _rnnfuse_traced.enter(_carrier, _state)
{carried} = _entered.variables
_ys = [{"[], " * len(plan.outputs)}]
for _once in (0,): pass  # which gives `continue` its meaning
"""
    after = f"return _rnnfuse_traced.leave(_carrier, _entered, {carried}, _ys)"
    start = statements(_hidden(before), site.loop)
    start[-1].body = body or start[-1].body  # type: ignore[attr-defined]
    # `_is_retry` is not read. It makes `scan` remember the failures of a first try apart.
    arguments = ", ".join(["_is_retry", "_carrier", *plan.invariant, "_state", "_x"])
    end = statements(_hidden(after), site.loop)
    return function_of(_hidden(f"def step({arguments})"), start + end, site.loop)


def _hidden(code: str) -> str:
    """Gives the step's own variables names that the user's do not have."""
    return re.sub(
        r"(?<![\w.])_(entered|carrier|state|ys|x|once|is_retry|other)\b", r"_rnnfuse_\1", code
    )


class _Translator(ast.NodeTransformer):
    def __init__(self, site: Site, plan: Plan, formulas: Formulas) -> None:
        self._site, self._plan, self._formulas = site, plan, formulas
        self.lists: dict[str, int] = {}  # by their text, as places among the outputs
        self._inputs: dict[str, int] = {}  # likewise
        self._is_certain = True  # whether the statement runs exactly once in each step
        self._is_in_with = self._is_in_assignment = False

    def refuse(self, node: ast.AST, problem: str, remedy: str) -> None:
        """The translation goes on, to learn whether this is a loop over time at all."""
        self._plan.refusal = self._plan.refusal or self._site.refusal_at(node, problem, remedy)

    def bind(self, target: ast.expr, item: Item, columns: Iterator[int]) -> list[ast.stmt]:
        """The statements that stand for the assignment to the loop's target."""
        if item is Tensor and not isinstance(target, (ast.Starred, ast.Subscript)):
            self._plan.indexes_tensor = True
            value = self._input(column := next(columns), f"column {column}", target)
            return statements("TARGET = VALUE", target, TARGET=target, VALUE=value)
        if item is int and isinstance(target, ast.Name):
            self._set_number(target, expression(f"_column_{next(columns)}", target))
        elif isinstance(item, tuple) and len(parts := getattr(target, "elts", ())) == len(item):
            pairs = zip(parts, item, strict=True)
            return [line for part, inner in pairs for line in self.bind(part, inner, columns)]
        else:
            self.refuse(target, "{} does not name each value of a step", "Unpack it fully.")
        return []

    def _set_number(self, target: ast.Name, value: ast.expr) -> None:
        if target.id in names.inner_names(self._site.loop.body):
            self.refuse(target, "{} also names a variable of a comprehension", "Rename one.")
        self._formulas.numbers[target.id] = value

    # Statements.

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        translated: list[ast.stmt] = []
        for statement in body:
            new = self._append(statement) or self.visit(statement)
            translated += new if isinstance(new, list) else [new]
            if translated and isinstance(translated[-1], ast.Continue):
                break
        return translated

    def _uncertain_block(self, body: list[ast.stmt], at: ast.AST) -> list[ast.stmt]:
        with self._uncertain():
            return self.block(body) or statements("pass", at)

    @contextmanager
    def _uncertain(self) -> Iterator[None]:
        was_certain, self._is_certain = self._is_certain, False
        yield
        self._is_certain = was_certain

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        node.test, outcome = self._test(node.test)
        if outcome is None:
            node.body = self._uncertain_block(node.body, node)
            node.orelse = self._uncertain_block(node.orelse, node)
            return [node]
        # The test stays, in case the step itself changes what it reads.
        check = f"if {'not ' * outcome}TEST: _rnnfuse_traced.other_branch()"
        taken = self.block(node.body if outcome else node.orelse)
        return statements(check, node, TEST=node.test) + taken

    def visit_For(self, node: ast.For) -> ast.For:
        self._plan.needs_first_step = True  # which shows whether this is a loop over time
        node.iter = self.visit(node.iter)
        with self._uncertain():
            node.target = self.visit(node.target)
        counting = statements("_rnnfuse_traced.count_inner_step()", node)
        node.body = counting + self._uncertain_block(node.body, node)
        node.orelse = self._uncertain_block(node.orelse, node)
        return node

    def visit_With(self, node: ast.With) -> ast.With:
        node.items = [self.visit(item) for item in node.items]
        was_in_with, self._is_in_with = self._is_in_with, True
        node.body = self.block(node.body) or statements("pass", node)
        self._is_in_with = was_in_with
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        if node.value is None:
            return []
        return self.visit_Assign(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        formulas, numbers = self._formulas, self._take_numbers(node)
        node.value = self.visit(node.value)
        first = len(self._plan.outputs)
        self._is_in_assignment = True
        node.targets = [self.visit(target) for target in node.targets]
        self._is_in_assignment = False
        for target, value in numbers:
            self._set_number(target, value)
        after: list[ast.stmt] = []
        for k, output in enumerate(self._plan.outputs[first:], first):
            # A tensor takes a copy of the value, which the step may go on to change.
            is_list = formulas.category(output.place.base) is list  # type: ignore[union-attr]
            kept = f"_ys[{k}]" if is_list else f"_rnnfuse_traced.copied(_ys[{k}])"
            after += statements(_hidden(f"_ys[{k}] = [{kept}]"), node)
        return [node, *after]

    def _take_numbers(self, node: ast.Assign) -> list[tuple[ast.Name, ast.expr]]:
        """Takes each function of the step's number out of an assignment, with its variable."""
        match node:
            case ast.Assign([ast.Name() as target], value):
                targets, values = [target], [value]
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                pass
            case _:
                return []
        formulas, numbers = self._formulas, []
        for k, (part, value) in enumerate(zip(targets, values, strict=True)):
            is_plain = self._is_certain and isinstance(part, ast.Name)
            if is_plain and formulas.uses_number(value) and (number := formulas.expanded(value)):
                numbers.append((part, number))
                values[k] = expression("_rnnfuse_traced.Number", node)
        if isinstance(node.targets[0], ast.Name):
            node.value = values[0]
        return numbers

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AugAssign:
        target = node.target
        if not isinstance(target, ast.Name):
            node.target = self.visit(target)
        elif self._formulas.uses_number(target):
            self.refuse(node, "{} changes a value that depends on the step's number", "Use `=`.")
        elif target.id not in self._site.assigned:
            self.refuse(node, "{} does not add to a list", "Gather outputs in a list.")
        elif number := self._number(node.value):
            template = f"_rnnfuse_traced.operand(NUMBER, {target.id})"
            node.value = expression(template, node, NUMBER=number)
            return node
        node.value = self.visit(node.value)
        return node

    def _append(self, statement: ast.stmt) -> list[ast.stmt] | None:
        receiver, items = appended_to(statement) or (None, [])
        if receiver is None or (base := self._formulas.look_up(receiver)) is None:
            return None
        if self._formulas.category(base) is not list:
            return None
        k = self.lists.setdefault(ast.unparse(receiver), len(self._plan.outputs))
        if k == len(self._plan.outputs):
            self._plan.outputs.append(Appended(base, getattr(receiver, "id", None)))
        added = ast.List([self.visit(item) for item in items], ast.Load())
        return statements(_hidden(f"_ys[{k}].extend(ITEMS)"), statement, ITEMS=added)

    # Expressions.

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
                cast = _hidden("_rnnfuse_traced.operand(NUMBER, _other)")
                pair = [expression(cast, node, NUMBER=number), expression(_hidden("_other"), node)]
                first, second = pair if operand is left else pair[::-1]
                if isinstance(node, ast.BinOp):
                    node.left, node.right = first, second
                elif isinstance(node, ast.Compare):
                    node.left, node.comparators = first, [second]
                template = _hidden("(lambda _other: RESULT)(OTHER)")
                return expression(template, node, RESULT=node, OTHER=self.visit(other))
        return None

    def _number(self, node: ast.expr) -> ast.expr | None:
        formulas = self._formulas
        if formulas.uses_number(node) and (formula := formulas.formula(node)):
            return self._input(formula, self._text(node), node)
        return None

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        text = self._text(node.slice)
        if (found := self._indexed(node)) is None:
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
        target = expression(_hidden(f"_ys[{len(self._plan.outputs) - 1}]"), node)
        target.ctx = ast.Store()  # type: ignore[attr-defined]
        return target

    def _indexed(self, node: ast.Subscript) -> tuple[Indexed, list[ast.expr]] | None:
        """For a sequence at the step's number: that place, and the index into what is there."""
        formulas = self._formulas
        parts = list(node.slice.elts) if isinstance(node.slice, ast.Tuple) else [node.slice]
        numbered = [
            part for part in parts if formulas.uses_number(part) and formulas.expanded(part)
        ]
        if not numbered or (base := formulas.look_up(node.value)) is None:
            return None
        kind, part, k = formulas.category(base), numbered[0], parts.index(numbered[0])
        self._plan.indexes_layers |= kind is nn.Module
        if kind in (list, tuple) and part is node.slice and not isinstance(part, ast.Slice):
            items = formulas.values[base]
            self._plan.indexes_tensor |= any(type(item) is Tensor for item in items[:1])  # type: ignore[index]
            self._plan.indexes_layers |= any(isinstance(item, nn.Module) for item in items[:1])  # type: ignore[index]
        elif kind is Tensor:
            self._plan.indexes_tensor = True
        else:
            return None
        if (axis := self._axis(parts[:k], parts[k + 1 :])) is None:
            return None
        if not isinstance(part, ast.Slice):
            position = formulas.formula(part)
            return position and (Indexed(base, axis, position, None), parts[:k] + parts[k + 1 :])
        if part.step or not all(
            end and formulas.uses_number(end) for end in (part.lower, part.upper)
        ):
            return None
        start, stop = formulas.formula(part.lower), formulas.formula(part.upper)  # type: ignore[arg-type]
        parts[k] = ast.copy_location(ast.Slice(), part)
        return start and (Indexed(base, axis, start, stop), parts)

    def _axis(self, before: list[ast.expr], after: list[ast.expr]) -> int | None:
        """The axis that an index acts on, between these others."""
        from_end = any(getattr(part, "value", None) is Ellipsis for part in before)
        axes = 0
        for part in after if from_end else before:
            is_slice = isinstance(part, ast.Slice)
            kind = slice if is_slice else self._formulas.category(self._formulas.look_up(part))
            if kind not in (slice, int, type(None)):
                return None
            axes += kind is not type(None)
        return -1 - axes if from_end else axes

    def _text(self, node: ast.expr) -> str:
        """Equal for expressions of equal value, though a variable may be assigned between them."""
        numbers = self._formulas.numbers
        meanings = [ast.unparse(numbers[name]) for name in sorted(names.reads(node) & set(numbers))]
        return " ".join([ast.unparse(node), *meanings])

    def _input(self, source: int | Indexed | Formula, text: str, at: ast.AST) -> ast.expr:
        k = self._inputs.setdefault(text, len(self._plan.inputs))
        if k == len(self._plan.inputs):
            self._plan.inputs.append(source)
        return expression(_hidden(f"_x[{k}]"), at)
