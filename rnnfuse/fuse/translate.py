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
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from torch import Tensor

from rnnfuse.fuse import names
from rnnfuse.fuse.expressions import Expressions, hidden
from rnnfuse.fuse.formulas import Formulas
from rnnfuse.fuse.iterables import Item, Steps
from rnnfuse.fuse.plan import Appended, LoopPlan
from rnnfuse.fuse.scope import Scope
from rnnfuse.fuse.site import Site, appended_to, other_uses
from rnnfuse.fuse.source import expression, function_of, statements

READS_OUTPUT = "the loop reads {}, which it also fills"
KEEP_IT = "Keep what a later step needs in a variable."


def translate(site: Site, scope: Scope, steps: Steps, start: int) -> LoopPlan:
    """The plan for this run, from step `start` on."""
    plan = LoopPlan(steps.item, refusal=site.refusal)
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
    if site.refusal:  # it may `break` early, so its tests are not worked out for every step
        plan.tests.clear()
    if plan.refusal is None:
        plan.step = site.source.function(_step(site, plan, body))
    return plan


def _step(site: Site, plan: LoopPlan, body: list[ast.stmt]) -> ast.FunctionDef:
    # The user's names go in after `hidden`, which would rename any that is like one of ours.
    carried = f"({''.join(name + ', ' for name in plan.carried)})"
    before = f"""
_entered = _rnnfuse_traced.enter(_carrier, _state)
CARRIED = _entered.variables
_ys = [{"[], " * len(plan.outputs)}]
for _once in (0,): pass  # which gives `continue` its meaning
"""
    after = "return _rnnfuse_traced.leave(_carrier, _entered, CARRIED, _ys)"
    start = statements(hidden(before).replace("CARRIED", carried), site.loop)
    next(names.blocks(start[-1])).extend(body)
    # `_is_retry` is not read. It makes `scan` remember the failures of a first try apart.
    arguments = ", ".join([hidden("_is_retry, _carrier"), *plan.invariant, hidden("_state, _x")])
    end = statements(hidden(after).replace("CARRIED", carried), site.loop)
    return function_of(f"def step({arguments})", start + end, site.loop)


class _Translator(Expressions):
    """Translates the statements of a step."""

    def bind(self, target: ast.expr, item: Item, columns: Iterator[int]) -> list[ast.stmt]:
        """The statements that stand for the assignment to the loop's target."""
        if item is Tensor and not isinstance(target, (ast.Starred, ast.Subscript)):
            self._plan.indexes_tensor = True
            value = self._input(column := next(columns), f"column {column}", target)
            return statements("TARGET = VALUE", target, TARGET=self.visit(target), VALUE=value)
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
            is_list = formulas.category(output.base) is list
            kept = f"_ys[{k}]" if is_list else f"_rnnfuse_traced.copied(_ys[{k}])"
            after += statements(hidden(f"_ys[{k}] = [{kept}]"), node)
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
                # A tuple is always true, so this leaves to Python only a step at which it raises.
                formulas.truth(expression("(VALUE,)", node, VALUE=value))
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
        return statements(hidden(f"_ys[{k}].extend(ITEMS)"), statement, ITEMS=added)
