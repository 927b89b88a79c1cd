"""Find the answer in a reply and compare it with the gold one. Text is parsed, never evaluated."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

# A minus after a digit or a bracket is a subtraction, and a comma counts only between thousands.
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{_DIGITS})(?:/\d+)?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d{1,40})\}\{(\d{1,40})\}")
_UNIT = re.compile(r"\\text\{[^{}\d]{0,40}\}|\^\{?\\circ\}?|\\?[$%€£°]")
_LIST_GAP = re.compile(r"[\s,;]*(or)?\s*")
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
MAX_NUMBER_CHARS = 100
MAX_EXPRESSION_CHARS = 200


def _plain(text: str) -> str:
    text = text.replace("\u2212", "-").replace("{,}", ",").replace("\\!", "").replace("\\$", "$")
    return _LATEX_FRACTION.sub(r"\1/\2", text)


def _value(number: str) -> Fraction | None:
    if len(number) > MAX_NUMBER_CHARS:
        return None
    top, _, bottom = number.replace(",", "").replace("$", "").partition("/")
    return Fraction(top) / int(bottom or 1) if int(bottom or 1) else None


def parse_number(text: str) -> Fraction | None:
    """The value of a text that is a single number, give or take currency, a unit and a full stop."""
    text = _UNIT.sub("", _plain(text)).strip().removesuffix(".").strip()
    return _value(text) if _NUMBER.fullmatch(text) else None


def boxed(text: str) -> list[str]:
    """The contents of the outermost `\\boxed{}`s, found in one pass."""
    found, depth, start = [], 0, 0
    for token in re.finditer(r"\\boxed\s?\{|[{}]", text):
        if depth == 0:
            depth, start = int(len(token[0]) > 1), token.end()
        else:
            depth += -1 if token[0] == "}" else 1
            if depth == 0:
                found.append(text[start : token.start()])
    return found


def tagged(text: str) -> list[str]:
    return [part.partition("</answer>")[0] for part in text.split("<answer>")[1:] if "</answer>" in part]


def gold_answer(cell: object) -> str:
    """The final answer in a gold cell, which may be a whole worked solution."""
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    text = "" if cell is None or cell != cell else str(cell)
    if re.fullmatch(r"-?\d(\.\d+)?[eE][+-]?\d\d?", text):  # as Python and spreadsheets write small and large numbers
        return format(Decimal(text), "f")
    return (boxed(text) or tagged(text) or text.split("####"))[-1].strip()


def matches_only_as_text(gold: str) -> bool:
    """Whether hardly any reply could match: a worked solution with no marked result, or a number like 1.234,5."""
    foreign = re.fullmatch(r"-?\d+([.\s]\d{3})*(,\d+)?", gold) and parse_number(gold) is None
    return len(gold) > MAX_NUMBER_CHARS or bool(foreign)


def _marked(reply: str, numeric: bool) -> list[str]:
    hashed = re.findall(r"####[ \t]*([^#\n]*)", reply)
    # Markdown headings start with #### too, so only a number counts, or else the last line of the kind.
    hashed = [line for line in hashed if re.match(r"[-\\$*]*\.?\d", line)] if numeric else hashed[-1:]
    return boxed(reply) or tagged(reply) or hashed


def _only_number(answer: str) -> Fraction | None:
    """The number in `72 clips` or `48 + 24 = 72`, but none in `71 or 72` or `72\\pi`."""
    answer = _UNIT.sub("", answer.rpartition("=")[2])
    numbers = _NUMBER.findall(answer)
    return _value(numbers[0]) if len(numbers) == 1 and not re.search(r"\\[a-z]{2}", answer) else None


def _last_number(reply: str) -> Fraction | None:
    """The last number, unless it closes a list of guesses such as `70, 71, 72` or `71 or 72`."""
    numbers = list(_NUMBER.finditer(reply))[-3:]
    if not numbers:
        return None
    gaps = [reply[a.end() : b.start()] for a, b in zip(numbers, numbers[1:], strict=False)]
    listed = [len(gap) < 20 and _LIST_GAP.fullmatch(gap) is not None for gap in gaps]
    hedged = any(listed[-1:]) and ("or" in gaps[-1] or listed == [True, True])
    if hedged and _value(numbers[-2][0]) != _value(numbers[-1][0]):
        return None
    return _value(numbers[-1][0])


def _words(text: str) -> str:
    return "".join(text.split()).strip("$.").casefold()


def is_correct(reply: str, gold: str, strict: bool = False) -> bool:
    """Whether the reply gives the gold answer, and no other.

    An answer marked by `\\boxed{}`, answer tags or `####` decides. Without one, a lenient check takes the
    last number, or the whole reply if the gold answer is not a number.
    """
    target = parse_number(gold)
    reply = _plain(reply.rpartition("</think>")[2])
    marked = _marked(reply, numeric=target is not None)
    if strict and not marked:
        return False
    if target is None:
        return all(_words(answer) == _words(_plain(gold)) for answer in marked or [reply])
    return all(_only_number(answer) == target for answer in marked) if marked else _last_number(reply) == target


def as_latex(reply: str) -> str:
    """The end of a reply with its answer in LaTeX: the marked answers, its own formulas, or its last number."""
    reply = reply.rpartition("</think>")[2][-2000:]
    marked = _marked(reply, numeric=False)
    if not marked and not re.search(r"\$.*\$|\\[(\[]", reply):
        marked = [str(number)] if (number := _last_number(_plain(reply))) is not None else []
    return f"\\boxed{{{', '.join(dict.fromkeys(answer.strip(' $') for answer in marked))}}}" if marked else reply


def arithmetic(expression: str) -> tuple[Fraction, list[int]] | None:
    """The exact value of whole numbers under + - * / and brackets, with the numbers used; else None."""
    expression = expression.replace("×", "*").replace("÷", "/")
    if len(expression) > MAX_EXPRESSION_CHARS or not re.fullmatch(r"[0-9+\-*/()\s]+", expression):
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
