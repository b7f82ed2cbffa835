"""Rewrite Brian2's code as text, where its formulas would divide zero by zero."""

from brainlearn.brian.rewrite.divided_differences import ExpDifference, exp_difference
from brainlearn.brian.rewrite.functions import ExpressionFunction, function
from brainlearn.brian.rewrite.integration import abstract_code, restated, step_functions
from brainlearn.brian.rewrite.quotients import without_poles

__all__ = [
    "ExpDifference",
    "ExpressionFunction",
    "abstract_code",
    "exp_difference",
    "function",
    "restated",
    "step_functions",
    "without_poles",
]
