"""Compile the user's functions again, so that a loop may branch for each of its elements.

Following each path would take 2**N calls. This is for a forked process only.
"""

import ast
import linecache
from collections import Counter
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from brainlearn.tracing import guards
from brainlearn.tracing.reach import Reach, is_users

_GUARDS = "_brainlearn_guards"
_IDENTITIES = {ast.Add: 0, ast.Sub: 0, ast.Mult: 1, ast.Div: 1}


def with_guards(reach: Reach) -> None:
    """A function that has no source, such as a lambda, is left as it is."""
    for function in reach.of_type(FunctionType):
        code = function.__code__
        if is_users(function.__globals__.get("__name__")) and _GUARDS not in code.co_names:
            with suppress(SyntaxError, ValueError):
                function.__code__ = _rewritten(code)
                function.__globals__[_GUARDS] = guards


def _rewritten(code: CodeType) -> CodeType:
    (definition,) = (
        node
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name
        if min([node.lineno, *(each.lineno for each in node.decorator_list)]) == code.co_firstlineno
    )
    rewriter = _Rewriter(definition)
    definition.body = rewriter.block(definition.body)
    definition.body[:0] = [ast.Nonlocal([name]) for name in code.co_freevars]  # even if now unused
    # The outer function gives it its closure, and must not bind its name.
    definition.name, definition.decorator_list = f"{code.co_name}_", []
    module: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass")
    module.body[0].body = [definition]
    compiled = compile(ast.fix_missing_locations(module), code.co_filename, "exec")
    for name in "outer", definition.name:
        (compiled,) = (each for each in compiled.co_consts if getattr(each, "co_name", "") == name)
    return compiled


def _only_assigns(statement: ast.stmt) -> bool:
    match statement:
        case ast.If() | ast.For():
            return all(map(_only_assigns, statement.body + statement.orelse))
        case ast.Assign(targets=[ast.Name() | ast.Attribute() | ast.Subscript()]):
            return True
        case ast.AugAssign():
            return type(statement.op) in _IDENTITIES
    return isinstance(statement, ast.Pass) or _only_prints(statement)


def _only_prints(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Name(id="print"), keywords=keywords)):
            return all(each.arg != "file" for each in keywords)
    return False


def _names_in(node: ast.AST) -> Counter[str]:
    return Counter(each.id for each in ast.walk(node) if isinstance(each, ast.Name))


def _parsed(text: str, place: Any) -> Any:
    """Statements that an error reports at the line of ``place``."""
    module = ast.parse(text)
    for node in ast.walk(module):
        ast.copy_location(node, place)
    return module.body


def _call(function: str, place: ast.AST, *args: ast.expr) -> Any:
    call = _parsed(f"{_GUARDS}.{function}()", place)[0].value
    call.args = [*args]
    return call


def _lazy(value: ast.expr) -> Any:
    function = _parsed("lambda: 0", value)[0].value
    function.body = value
    return function


class _Rewriter(ast.NodeTransformer):
    def __init__(self, definition: ast.FunctionDef) -> None:
        self._uses, self._branches = _names_in(definition), 0

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        module = ast.Module(statements, [])
        self.generic_visit(module)
        return module.body

    def _test(self, node: ast.expr) -> Any:
        """Only its truth counts."""
        match node:
            case ast.UnaryOp(op=ast.Not()):
                return _call("negated", node, self._test(node.operand))
            case ast.BoolOp(values=[first, *rest]):
                others = ast.copy_location(ast.BoolOp(node.op, rest), node) if rest[1:] else rest[0]
                is_or = isinstance(node.op, ast.Or)
                sides = self._test(others), ast.copy_location(ast.Constant(is_or), node)
                lazy = map(_lazy, sides[::-1] if is_or else sides)
                return _call("choice", node, self._test(first), *lazy)
            case ast.Compare(ops=[_, _]):
                low, middle, high = map(ast.unparse, (node.left, *node.comparators))
                both = _parsed(f"({low}) < ({middle}) and ({middle}) < ({high})", node)[0].value
                both.values[0].ops, both.values[1].ops = node.ops[:1], node.ops[1:]
                return self._test(both)
        return self.visit(node)

    def visit_If(self, node: ast.If) -> Any:
        if not _only_assigns(node):
            return self.generic_visit(node)
        self._branches += 1
        branch, inside = f"_branch_{self._branches}", _names_in(node)
        targets = (each.targets[0] for each in ast.walk(node) if isinstance(each, ast.Assign))
        assigned = {each.id for each in targets if isinstance(each, ast.Name)}
        # Joining a temporary would chain each pass of a loop to the one before.
        tested = _names_in(node.test)
        names = sorted(x for x in assigned if self._uses[x] > inside[x] - tested[x])
        start, first, between, second, after = _parsed(
            f"{branch} = {_GUARDS}.Branch(0, {', '.join(f'lambda: {x}' for x in names)})\n"
            f"if {branch}.enter(True): pass\n"
            f"[{', '.join(names)}] = {branch}.between()\n"
            f"if {branch}.enter(False): pass\n"
            f"[{', '.join(names)}] = {branch}.after()",
            node.test,
        )
        start.value.args[0] = self._test(node.test)
        first.body, second.body = self.block(node.body), self.block(node.orelse) or second.body
        return [start, first, between, second, after]

    def visit_For(self, node: ast.For) -> Any:
        if not _only_assigns(node):
            return self.generic_visit(node)
        loop = _parsed("for _picked, _ in 0:\n  if _picked: pass", node.iter)[0]
        loop.target.elts[1], loop.body[0].body = node.target, node.body
        loop.iter = _call("flagged", node.iter, self.visit(node.iter))
        loop.body, loop.orelse = self.block(loop.body), self.block(node.orelse)
        return loop

    def visit_Assign(self, node: ast.Assign) -> Any:
        """Outside a branch too, since the function may be called from one."""
        old = _parsed(ast.unparse(node.targets[0]), node)[0].value
        self.generic_visit(node)
        if _only_assigns(node) and not isinstance(old, ast.Name):
            node.value = _call("assigned", node, node.value, _lazy(self.visit(old)))
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if _only_assigns(node):
            node.value = _call("step", node, node.value, ast.Constant(_IDENTITIES[type(node.op)]))
        return node

    def visit_Expr(self, node: ast.Expr) -> Any:
        """A report of progress may read what no trace can, such as a monitor."""
        return _parsed("pass", node) if _only_prints(node) else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        sides = (_lazy(self.visit(each)) for each in (node.body, node.orelse))
        return _call("choice", node, self._test(node.test), *sides)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load) or isinstance(node.slice, ast.Slice | ast.Tuple):
            return node
        return _call("item", node, node.value, node.slice)
