"""Find numbers in text, and tell one that stands for itself from one that is part of something else."""

import re
import unicodedata
from fractions import Fraction

MAX_NUMBER_CHARS = 100
# A minus after a term is a subtraction, and a comma counts only between thousands.
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
NUMBER = re.compile(rf"(?:(?<![A-Za-z0-9)\]}}])-\$?)?(?:{_DIGITS})(?: \d+/\d+|/\d+|[eE][+-]?\d\d?(?!\d))?")
_SCALES = r"(?i:hundred|thousand|million|billion|trillion|squared|cubed|factorial|and a half)"
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boxed|fbox)\s?\{([^{}]*)\}"
_UNIT = re.compile(
    rf"(?<=\d)\s{{0,3}}\\(?:text|mbox|mathrm)\{{(?!\s*(?:{_SCALES}|or|and|[ie])\b)[^{{}}\d]{{0,40}}\}}"
    r"(?:\^\{?[23]\}?)?"
    r"|(?<=\d) ?(?:[cmk]m|m|ft|in|units?)(?:\^\{?[23]\}?|[²³])"
    r"|(?:\^\{?\\circ\}?|°)(?: ?[CF]\b|\\text\{ ?[CF]\})?|\\?[%€£¥₹]"
)
_GLUED_UNITS = r"(?:[cmk]m|[mk]?g|m[lL]|L|lbs?|oz|ft|mph|km/h|min|hrs?|[ap]m|st|nd|rd|th)\b"
_FACTORS = r"\\(?:pi|alpha|beta|theta|omega|sqrt|ln|log|sin|cos|tan|times|cdot|[lg]eq?)\b"
# What makes a number only a part, just before it and just after it.
_BEFORE = re.compile(
    r"(?:[A-Za-z/]|[\^_√±]\s*[{(]?|\}\{|\\(?:sqrt|frac|log|ln|sin|cos|tan|[lg]eq?|neq?|pm|times|cdot|div)\s*[{(\[]?"
    r"|\b[a-z] ?[<>≤≥≠]=? ?|(?:\d|\b[b-z]|\)|\\pi|π) ?[+*×÷/-] ?|\d:|\d x |_\d |\\overline\{)$"
)
_AFTER = re.compile(
    rf"(?!{_GLUED_UNITS})[A-Za-z]|[\^²³⁰-₎]|\s?(?:[α-ω√]|{_FACTORS}|[+*<>≤≥-] ?(?:[b-z]\b|{_FACTORS}))"
    rf"|/[a-z]\b(?<!/[hsmgl])|\s{{1,3}}{_SCALES}\b|!(?:\s?(?:\$|\\[)\]])|[.,]| [a-z])"
)
# A point, an interval or a set, with the number written as #.
_TERM = r"[-+]?(?:[\d./]+|[a-z∞π]|\\[a-z]+)"
_TUPLE = re.compile(rf"[(\[{{] ?(?=#,|{_TERM},)(?:{_TERM}, ?)*#(?:, ?{_TERM})* ?\\?[)\]}}]")
# The ways to write a minus that is apart from its number. At the start of a line, `- 5` is an item of a list.
_SIGN = re.compile(r"(?:(?:(?<=[=$({])|(?<=\bis)) ?(?:- +|minus )|-(?:\*\*?|\(|\$ )|\b[Nn]egative )(?=\$?\d)")


def plain(text: str, units: bool = True) -> str:
    """Without what is only typesetting, and with fractions of whole numbers as `2 1/2`."""
    text = re.sub(r"[\u2010-\u2013\u2212\uff0d]", "-", text).replace("{,}", ",").replace("\\$", "$")
    text = re.sub(" ?([¼-¾⅐-⅞])", lambda part: " " + unicodedata.normalize("NFKC", part[1]).replace("⁄", "/"), text)
    text = re.sub(r"\\(?:left|right|displaystyle)(?![a-z])|\\!", "", text)
    text = re.sub(r"(?<=\d)(?:\\,|[\u2009\u202f])(?=\d{3}(?!\d))", ",", text)
    text = re.sub(r"(?<!\\)\\[,;: ]|~", " ", re.sub(r"\\[dt]frac", r"\\frac", text))
    text = re.sub(r"\\frac ?(\d|\{[^{}]{1,40}\}) ?(\d|\{[^{}]{1,40}\})", _fraction, text)
    text = re.sub(r"\\sqrt ?(\d)", r"\\sqrt{\1}", text if units else _UNIT.sub("", text))
    return _SIGN.sub(" -", re.sub(_TEXT, r"\1", re.sub(_TEXT, r"\1", text)))


def _fraction(match: re.Match[str]) -> str:
    top, bottom = (part.strip("{}") for part in match.groups())
    if not re.fullmatch(r"-?\d+/\d+", f"{top}/{bottom}"):
        return f"\\frac{{{top}}}{{{bottom}}}"
    return " " * match.string[match.start() - 1 : match.start()].isdigit() + f"{top}/{bottom}"


def value(number: str) -> Fraction | None:
    """Of a match of NUMBER."""
    if len(number) > MAX_NUMBER_CHARS:
        return None
    number = number.replace(",", "").replace("$", "")
    whole, _, rest = number.removeprefix("-").rpartition(" ")
    top, _, bottom = rest.partition("/")
    if not int(bottom or 1):
        return None
    size = Fraction(whole or 0) + Fraction(top) / int(bottom or 1)
    return -size if number.startswith("-") else size


def stands_alone(number: re.Match[str]) -> bool:
    """Unlike the 2 in `2n`, `x^2`, `x > 2` or `(1, 2)`."""
    text, (start, end) = number.string, number.span()
    if _TUPLE.search(f"{text[max(start - 40, 0) : start]}#{text[end : end + 40]}"):
        return False
    return not (_BEFORE.search(text[max(start - 12, 0) : start]) or _AFTER.match(text, end))
