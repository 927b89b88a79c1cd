"""Check a completion against the gold answer: extract at most one answer from it, and then compare.

Extraction never sees the gold answer. It knows only whether to read a number, a choice's letter or a text.
So a completion that offers several answers is not rewarded just because one of them is right.

- Several marked or stated answers must be equal. A sentence that starts with "Wait" or "Actually" cancels earlier ones.
- In a truncated completion, a number counts only if it is marked, or stated in a sentence that has ended.
- `71 or 72` is no answer. Nor is a number inside something else, as in `2n`, `x^2` or `(1, 2)`. But `2 m` is 2.
- A gold answer with all the digits of a float is compared to 12 significant digits.
"""

import re
from fractions import Fraction
from typing import Any

from common.chat.reasoning import after_thought
from common.data.columns import gold_answer
from common.errors import brief, require
from common.extras.answers.numbers import (
    MAX_NUMBER_CHARS,
    concluding_number,
    only_number,
    parse_number,
    plain,
    whole_sentences,
)

_OR = " <OR> "  # separates the aliases of a gold answer
_NO_SINGLE_ANSWER = r"""(?x)  # as Python writes such a cell
      (?P<object>   \[* \{' )
    | (?P<letters>  \[ '\(?[A-Za-z]\)?' (?: ,[ ] '\(?[A-Za-z]\)?' )+ \] )"""
_UNREADABLE = r"""(?x)
      (?P<decimal_comma>  -?\d+ (?:[.\s]\d{3})* (?:,\d+)? )  # 1.234,5
    | (?P<accounting>     \( [\d,.]+\d \) (?<!,\d\)) )       # (1,234)
    | (?P<list>           \[+ ['"] .* \] )"""
_FORMULA = r"""(?x)
      (?P<latex>      \\[a-z]{2} | \^ )
    | (?P<operation>  ^ (?!.*[A-Za-z]{3}) .* [\w)][ ]?[=+][ ]?[\w(-] )  # with no word in it
    | (?P<tuple>      ^ [(\[] [-\d./ ]+ , [-\d./, ]+ [)\]] $ )"""

_EMPTY = r"[\s.]*|\\phantom\{[^{}]*\}"
# Markdown headings start with #### too. So skip a heading's number, and accept a text only at the completion's end.
_HASHED_NUMBER = r"####[ \t]*+(?!\**\d+[.)][^\S\n]+\**[A-Za-z])([-\u2212\\$*]*\.?\d[^#\n]*)"
_HASHED_TEXT = r"####[ \t]*+([^#\n]*+)\s*\Z"
_STATEMENT = r"""(?xim)
    (?P<cue>
        \b (?<!wrong[ ]) (?<!incorrect[ ]) (?<!other[ ]) (?<!this[ ]) (?<!that[ ])
        (?: answer | (?:the|my|correct|right|best|final)[ ](?:option|choice) )
        \W{0,3} (?: [ ]is\b | [ ]would[ ]be\b | : )
      | \b(?:option|choice) (?= [ ]\(?[a-z]\)?[ ]is[ ](?:the[ ])?(?:correct|right)\b )
      | 答案 [是为為:：]
    )
    [ :：*]*+ (?! \s*(?:let's|let[ ]us|step[ ]\d) | \s*\n[ *]*\d+[.)][ ] )  # not the start of a solution
    [\s*]*+ (?: (?:option|choice)[ ] (?=\(?\w\b) )?+
    (?P<answer> .+? )
    (?: (?P<line_end>      !?\*{0,3}$ | [。，] )
      | (?: (?P<full_stop> (?-i: (?<!\b[A-Z]) (?<!\b(?:Mr|Ms|Dr|St)) ) \.\**[ ] | (?<=\.\$)[ ] )  # not after an initial
          | (?P<sentence>  \.[ ](?=(?:I|it|the|this)[ ]) | !\**[ ](?=(?-i:[A-Z])) )
          | (?P<reason>    ,?[ ](?:because|since)\b | ,[ ](?:it|as|which|not)\b | (?<=\d),[ ](?=[a-z]{2}) )
          | (?P<remark>    [ ]\((?=[^()\n]{0,40}[a-z]{2}[ ]) | [ ]is[ ](?:the[ ])?(?:correct|right)\b )
        ) (?! \W{0,3} (?:or|maybe|perhaps)\b )  # a second guess stays in the answer, which then matches nothing
    )"""
_SECOND_THOUGHT = r"(?im)(?:^|[.!?,] )[(*]{0,3}(?:(?:but|no|oh),? )?(?:wait|actually)\b"
_STATES_A_NUMBER = r"(?!.*\d.*=)\W*+(?:[A-Za-z]++\W++)?\d"  # `12` or `about 12`, but no calculation
_CHOICE = r"""(?x)
    [\s*]* \(? (?P<letter> [A-Z] ) [).:] \** \s++ (?! or\b )
    (?! .* (?P<other_choice> \b(?:or|and|maybe|perhaps)[ ]\(?[A-Z]\b | \b[A-Z][).](?:\s|$) | \([A-Z]\) ) )
    (?P<text> .* )"""


def boxed(text: str) -> list[str]:
    """The contents of the outermost `\\boxed{}`s."""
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


# The gold answer


def _are_names(items: list[Any]) -> bool:
    """Whether the items are aliases of one answer. Several letters, or different numbers, are not."""
    if not all(isinstance(item, str) for item in items) or re.match(_NO_SINGLE_ANSWER, str(items)):
        return False
    values = set(map(parse_number, items))
    return None in values or len(values) <= 1


def gold_within(cell: object) -> str:
    """The answer in a worked solution, or in a list of aliases. Empty unless it has one."""
    if isinstance(cell, list) and (len(cell) == 1 or _are_names(cell)):
        return _OR.join(filter(None, map(gold_answer, cell)))
    text = str(cell)
    marked = boxed(text) or tagged(text) or text.split("####")[-1:]
    if marked[1:] and len(set(map(_kind_and_value, marked))) > 1:  # the answer may be all of them, or the last
        return ""
    text = marked[-1].strip()
    with_unit = re.fullmatch(r"(\S+) \([^\W\d][^\d()]+\)", text)
    return with_unit[1] if with_unit and parse_number(with_unit[1]) is not None else text


def gold_names(gold: str) -> list[str]:
    """The texts that count as this gold answer. Raises for an object or a list of letters."""
    fix = "Use --answer-column to name a column or dotted path that contains one answer, or choose another --reward."
    require(not re.match(_NO_SINGLE_ANSWER, gold), f"The gold answer {brief(gold, 80)} has several parts. {fix}")
    return gold.split(_OR)


def _kind_and_value(name: str) -> tuple[str, object]:
    number, text = parse_number(name), _text(name)
    if number is not None:
        return "number", number
    return ("letter" if len(text) == 1 else "text"), text


def matches_only_as_text(gold: str) -> bool:
    """Whether hardly any completion could match: a full solution with no marked result, or a number like 1.234,5.

    It raises as `gold_names` does, so such data is refused at start-up.
    """
    name = min(gold_names(gold), key=len)
    return len(name) > MAX_NUMBER_CHARS or bool(re.fullmatch(_UNREADABLE, name) and parse_number(name) is None)


def is_symbolic(gold: str) -> bool:
    """Whether the gold answer is a formula, which a correct completion might write in another form."""
    return all(parse_number(name) is None and re.search(_FORMULA, plain(name)) for name in gold.split(_OR))


def is_sentence(gold: str) -> bool:
    """Whether the gold answer is so many words that a correct completion would hardly have the same ones."""
    names = gold.split(_OR) + _stated(gold, numeric=False)[-1:]
    return all(len(re.findall(r"(?<!\S)[^\W\d]{2,}", name)) > 5 for name in names)


# The completion's answer


def _marked(reply: str, numeric: bool) -> list[str]:
    """What is in boxes, or else in answer tags, or else after ####. An empty box only repeats the prompt."""
    for found in boxed(reply), tagged(reply), re.findall(_HASHED_NUMBER if numeric else _HASHED_TEXT, reply):
        if filled := [text for text in found if not re.fullmatch(_EMPTY, text)]:
            return filled
    return []


def _stated(reply: str, numeric: bool) -> list[str]:
    """What follows each `Answer:` or `the answer is`. A `Wait` cancels the statements before it."""
    found = [statement["answer"] for statement in re.finditer(_STATEMENT, re.split(_SECOND_THOUGHT, reply)[-1])]
    return [text for text in found if not numeric or re.match(_STATES_A_NUMBER, text[:200])]


def _text(answer: str) -> str:
    """Normalize a text answer: drop letter case, spacing and surrounding punctuation. `(B)` becomes `b`."""
    text = re.sub(r"\\[()]|\s", "", plain(answer)).strip("$.*\"'").casefold()
    return re.sub(r"^\(?([a-z])\)$", r"\1", text) or answer.strip()


def _letter(answer: str) -> str:
    """A choice's letter may be followed by its text, if that names no other choice."""
    choice = re.fullmatch(_CHOICE, plain(answer)[:1000])
    return _text(choice["letter"] if choice else answer)


_READERS = {"number": only_number, "letter": _letter, "text": _text}


def _extract(reply: str, kind: str, strict: bool, question: str, finished: bool) -> object:
    """The completion's one answer, or None: the marked one, or else the stated one, or else its last number or text."""
    numeric = kind == "number"
    found = _marked(reply, numeric)
    if not found and not strict:
        found = _stated(whole_sentences(reply) if numeric and not finished else reply, numeric)
        if not found and numeric:
            return concluding_number(reply, question) if finished else None
        found = found or [reply]
    values = set(map(_READERS[kind], found))
    return values.pop() if len(values) == 1 else None


def _matches(name: str, found: object) -> bool:
    value = _kind_and_value(name)[1]
    # A program wrote 0.30000000000000004 with all of a float's digits, and the last ones are rounding.
    is_float = re.fullmatch(r"-?\d+\.\d{6,}", name) and 15 <= len(name.replace(".", "").lstrip("-0")) <= 17
    if is_float and isinstance(found, Fraction) and isinstance(value, Fraction):
        return abs(found - value) <= abs(value) / 10**12
    return found == value


def is_correct(reply: str, gold: str, strict: bool = False, question: str = "", finished: bool = True) -> bool:
    """Whether the completion's one answer is the gold one. With `strict`, only a marked answer counts."""
    reply, names = after_thought(reply), gold_names(gold)
    if not strict:
        names += _stated(gold, numeric=False)[-1:]  # the gold may be a whole sentence, such as `The answer is no.`
    if (choice := re.fullmatch(_CHOICE, gold[:1000])) and choice["letter"] <= "J":  # as in `B. wren`
        names.append(choice["letter"])
    return any(_matches(name, _extract(reply, _kind_and_value(name)[0], strict, question, finished)) for name in names)


def as_latex(reply: str, question: str = "", finished: bool = True) -> str:
    """The completion's answer for math-verify: the marked answers, its own formulas, or its concluding number."""
    reply = after_thought(reply)
    marked = _marked(reply[-2000:], numeric=False)
    stated = " or ".join(_stated(reply if finished else whole_sentences(reply), numeric=True))
    reply = (stated or (reply if finished else ""))[-2000:]
    # A $ closes a formula only if no space precedes it and no digit follows it. Otherwise it starts a price.
    after_formulas = re.split(r"\$[^$]*[^$\s]\$(?!\d)|\$\$|\\[)\]]", reply)[-1]
    if not marked and (number := concluding_number(after_formulas, question)) is not None:
        marked = [str(number)]
    return f"\\boxed{{{', '.join(dict.fromkeys(answer.strip(' $') for answer in marked))}}}" if marked else reply
