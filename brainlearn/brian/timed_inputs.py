"""Decide where the time of a TimedArray that is an input counts from."""

import ast
from collections.abc import Container

from brainlearn.brian.blocks import Block
from brainlearn.brian.catalogue import Catalogue


def starts_with_the_call(block: Block, name: str, catalogue: Catalogue) -> bool:
    """Whether the block looks the array up only at ``t`` plus a constant.

    At any other time, such as ``t % period`` or ``t - lastspike``, it is a table to read as it is.
    """
    written = {id(catalogue.variables[each]) for each in catalogue.written}
    changing = {each for each, variable in block.variables.items() if id(variable) in written}
    clock, changing = {"t"}, changing | {"t"}
    for statement in (*block.scalar, *block.vector):
        tree = ast.parse(str(statement.expr).strip(), mode="eval").body
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        times = (call.args[0] for call in calls if ast.unparse(call.func) == name)
        if not all(_keeps_pace(time, clock, changing) for time in times):
            return False
        if statement.op == ":=" and _keeps_pace(tree, clock, changing):
            clock.add(statement.var)
        if _changes(tree, changing):
            changing.add(statement.var)
    return True


def _changes(node: ast.AST, changing: Container[str]) -> bool:
    return any(isinstance(part, ast.Name) and part.id in changing for part in ast.walk(node))


def _keeps_pace(node: ast.AST, clock: Container[str], changing: Container[str]) -> bool:
    match node:
        case ast.Name():
            return node.id in clock
        case ast.BinOp(left, ast.Add() | ast.Sub(), right) if not _changes(right, changing):
            return _keeps_pace(left, clock, changing)
        case ast.BinOp(left, ast.Add(), right) if not _changes(left, changing):
            return _keeps_pace(right, clock, changing)
    return False
