"""Find the answer in a reply and compare it with the gold one. In doubt, a reply is wrong."""

import re
from decimal import Decimal
from fractions import Fraction

from common.chat.reasoning import THINK
from common.rewards.numbers import MAX_NUMBER_CHARS, NUMBER, plain, stands_alone, value

MISSING = re.compile(r"nan|null|n/a|#n/a|#div/0!|#(?:value|ref|num|null)!|#name\?", re.I)  # in tables
_LIST_GAP = re.compile(r"[\s,;]*(or)?\s*")
_EMPTY = re.compile(r"[\s.]*|\\phantom\{[^{}]*\}")
# In a marked answer, beside its number, which is written as 0 here.
_FORMULA = re.compile(
    r"\\[a-z]{2}|[<>≤≥≠±∞_×]|0 *(?:!|[+/-] ?(?:\(|\w\b)|\(\w\b\S|[^\W\dmsghLCFK]\b(?! \w))|\b\w ?[+-] ?0|\w\(0"
    r"|\b(?:not|than|least|most)\b"
)
# Left of an equals sign: `x^2`, `x + y`, or the middle of `x = 1 or x = 2`.
_UNSOLVED = re.compile(r"\d[a-z]\b|\b[a-z] ?[\^+*/-]|(?:[\^+*-]|,|\bor|\band) *[a-z]\s*$")
_SECOND_THOUGHT = re.compile(r"\b(?:(?i:wait|actually|or|maybe|yes|no|true|false)|[A-HJ])\b")
_CUE = re.compile(
    r"(?<!wrong )(?<!other )(?<!incorrect )(?<!this )(?<!that )\b(?:answer|option|choice)"
    r"\W{0,3}(?: is\b| would be\b|:)[\s:*]*(?:(?:option|choice) )?",
    re.I,
)


def parse_number(text: str) -> Fraction | None:
    """The value of a text that is a single number, give or take currency, a unit and a full stop."""
    text = plain(text, units=False).replace("$", "").strip().removesuffix(".").strip()
    return value(text) if NUMBER.fullmatch(text) else None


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
    """The final answer in a gold cell, which may be a whole worked solution. Empty if it has none."""
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    text = "" if cell is None or MISSING.fullmatch(str(cell).strip()) else str(cell)
    if re.fullmatch(r"-?\d(\.\d+)?[eE][+-]?\d\d?", text):  # as Python and spreadsheets write small and large numbers
        return format(Decimal(text), "f")
    text = (boxed(text) or tagged(text) or text.split("####"))[-1].strip()
    with_unit = re.fullmatch(r"(\S+) \([^\W\d][^\d()]+\)", text)
    return with_unit[1] if with_unit and parse_number(with_unit[1]) is not None else text


def matches_only_as_text(gold: str) -> bool:
    """Whether hardly any reply could match: a worked solution with no marked result, or a number like 1.234,5."""
    foreign = re.fullmatch(r"-?\d+([.\s]\d{3})*(,\d+)?|\([\d,.]+\d\)(?<!,\d\))", gold) and parse_number(gold) is None
    return len(gold) > MAX_NUMBER_CHARS or bool(foreign)


def is_symbolic(gold: str) -> bool:
    """Whether it is mathematics that a right reply might write in another form."""
    return parse_number(gold) is None and bool(re.search(r"[\d\\^=+]", plain(gold)))


def _marked(reply: str, numeric: bool) -> list[str]:
    """An empty box is an echo of the prompt."""
    lines = re.finditer(r"####[ \t]*([^#\n]*)", reply)
    # Markdown headings start with #### too. So a number counts unless it numbers one, and other text only at the end.
    end, is_number = len(reply.rstrip()), re.compile(r"(?!\**\d+[.)]\s+\**[A-Za-z])[-\u2212\\$*]*\.?\d").match
    hashed = [line[1] for line in lines if (is_number(line[1]) if numeric else line.end() >= end)]
    filled = ([text for text in found if not _EMPTY.fullmatch(text)] for found in (boxed(reply), tagged(reply), hashed))
    return next(filter(None, filled), [])


def _only_number(answer: str) -> Fraction | None:
    """The number in `72 clips` or `48 + 24 = 72`, but none in `71 or 72`, `72!` or `72 x`."""
    if len(answer) > 1000:
        return None
    *sides, answer = re.split(r"(?<![<>!])=", plain("=" + answer, units=False))
    numbers = list(NUMBER.finditer(answer))
    if len(numbers) != 1 or not stands_alone(numbers[0]) or _FORMULA.search(NUMBER.sub("0", answer)):
        return None
    number = value(numbers[0][0])
    other = any(_UNSOLVED.search(side) or parse_number(side) not in (None, number) for side in sides)
    return None if other else number


def _last_number(reply: str) -> Fraction | None:
    """The last number, unless it is part of a formula or closes a list of guesses such as `71 or 72`."""
    reply = plain(reply, units=False)
    numbers = list(NUMBER.finditer(reply))[-3:]
    if not numbers or not stands_alone(numbers[-1]):
        return None
    gaps = [reply[a.end() : b.start()] for a, b in zip(numbers, numbers[1:], strict=False)]
    listed = [len(gap) < 20 and _LIST_GAP.fullmatch(gap) is not None for gap in gaps]
    hedged = any(listed[-1:]) and ("or" in gaps[-1] or listed == [True, True])
    if hedged and value(numbers[-2][0]) != value(numbers[-1][0]):
        return None
    return value(numbers[-1][0])


def _words(text: str) -> str:
    words = "".join(re.sub(r"\\[()]", "", plain(text)).split()).strip("$.*\"'").casefold()
    return re.sub(r"^\(?([a-z])\)$", r"\1", words)


def _is_text(answer: str, gold: str) -> bool:
    """A choice's letter may be followed by its text, if that names no other choice."""
    if _words(answer) == _words(gold):
        return bool(_words(gold)) or answer.strip() == gold.strip()
    choice = re.fullmatch(r"[\s*]*\(?([A-Z])[).:]\**\s+([^\n]*)", plain(answer)[:1000])
    hedge = r"\b(?:or|and) \(?[A-Z]\b|\b[A-Z][).](?:\s|$)|\([A-Z]\)"
    return bool(choice and choice[1].casefold() == _words(gold) and not re.search(hedge, choice[2]))


def _stated(reply: str) -> str:
    """What follows the last `the answer is` on its line, less a reason that takes nothing back. Or the whole reply."""
    *earlier, last = _CUE.split(reply[-2000:])
    line = last.partition("\n")[0]
    clause, *more = re.split(r",? (?:because|since)\b|, (?:it|as|which)\b|[.!] |!$", line, maxsplit=1)
    return reply if not earlier else line if _SECOND_THOUGHT.search("".join(more)) else clause


def _after_thought(reply: str) -> str:
    return THINK.split(re.sub(r"<(/?)(?:thinking|reasoning)>", r"<\1think>", reply))[1]


def is_correct(reply: str, gold: str, strict: bool = False) -> bool:
    """Whether the reply gives the gold answer, and no other.

    An answer marked by `\\boxed{}`, answer tags or `####` decides. Without one, a lenient check takes the
    last number or, if the gold answer is not a number, what the reply calls its answer.
    """
    target, reply = parse_number(gold), _after_thought(reply)
    marked = _marked(reply, numeric=target is not None)
    if strict and not marked:
        return False
    if target is None and not marked:
        return _is_text(reply, gold) or _is_text(_stated(reply), gold)
    if target is None:
        return all(_is_text(answer, gold) for answer in marked)
    return all(_only_number(answer) == target for answer in marked) if marked else _last_number(reply) == target


def as_latex(reply: str) -> str:
    """The end of a reply with its answer in LaTeX: the marked answers, its own formulas, or its last number."""
    reply = _after_thought(reply)[-2000:]
    marked = _marked(reply, numeric=False)
    # A formula's closing dollar follows no space and precedes no digit, unlike the next price's.
    formulas = list(re.finditer(r"\$[^$]*[^$\s]\$(?!\d)|\$\$|\\[)\]]", reply))
    if not marked and (number := _last_number(reply[formulas[-1].end() :] if formulas else reply)) is not None:
        marked = [str(number)]
    return f"\\boxed{{{', '.join(dict.fromkeys(answer.strip(' $') for answer in marked))}}}" if marked else reply
