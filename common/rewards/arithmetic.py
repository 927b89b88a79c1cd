"""The value of an expression that a model wrote. It is parsed, never run."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction

MAX_EXPRESSION_CHARS = 200
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_SPELLINGS = {r"×|\\times|\\cdot": "*", r"÷|\\div": "/", r"\\left|\\right|\$": ""}
_FRACTION = r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}"


def _without_latex(expression: str) -> str:
    for pattern, plain in _SPELLINGS.items():
        expression = re.sub(pattern, plain, expression)
    while re.search(_FRACTION, expression):  # the innermost first
        expression = re.sub(_FRACTION, r"((\1)/(\2))", expression)
    return expression


def arithmetic(expression: str) -> tuple[Fraction, list[int]] | None:
    """The exact value of an expression of integers, + - * / and brackets, and its integers. None if invalid."""
    if len(expression) > MAX_EXPRESSION_CHARS:
        return None
    expression = _without_latex(expression)
    if not re.fullmatch(r"[0-9+\-*/()\s]+", expression):
        return None
    used: list[int] = []

    def value(node: ast.expr) -> Fraction:
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            used.append(node.value)
            return Fraction(node.value)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -value(node.operand)
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise SyntaxError

    try:
        return value(ast.parse(" ".join(expression.split()), mode="eval").body), used
    except (SyntaxError, ZeroDivisionError):
        return None
