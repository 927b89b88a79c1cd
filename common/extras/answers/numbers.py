"""Read a number from text, unless it is only a part of something else, as in `2n`, `x^2` or `(1, 2)`."""

import re
import unicodedata
from fractions import Fraction

MAX_NUMBER_CHARS = 100
_NUMBER = r"""(?x)
    (?P<minus> (?<![A-Za-z0-9)\]}]) -\$? )?  # after a term, it is a subtraction
    (?P<whole> \d{1,3}(?:,\d{3})+(?!\d) | \d+ | (?<![\w.])(?=\.\d) )  (?P<decimals> \.\d+ )?
    (?: [ ](?P<top>\d+)(?=/\d) )?  (?: /(?P<bottom>\d+) | (?P<exponent> [eE][+-]?\d\d?(?!\d) ) )?"""
_UNIT = r"""(?x)
      (?P<in_latex>  (?<=\d) \s{0,3} \\(?:text|mbox|mathrm)\{
                     (?! \s* (?: (?i:hundred|thousand|[mb]illion|trillion|squared|cubed|factorial) | or|and|i|e ) \b )
                     [^{}\d]{0,40} \} (?:\^\{?[23]\}?)? )
    | (?P<area>      (?<=\d) [ ]? (?:[cmk]?m|ft|in|units?) (?:\^\{?[23]\}?|[²³]) )
    | (?P<degrees>   (?:\^\{?\\circ\}?|°) (?:[ ]?[CF]\b|\\text\{[ ]?[CF]\})? )
    | (?P<symbol>    \\?[%€£¥₹] )"""
_FONT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boxed|fbox)\s?\{([^{}]*)\}"
_DETACHED_MINUS = r"""(?x)
    (?: (?: (?<=[=$({]) | (?<=\bis) ) [ ]? (?:-[ ]+|minus[ ])  # elsewhere, `- 5` may be an item of a list
      | -(?:\*\*?|\(|\$[ ]) | \b[Nn]egative[ ] )  (?=\$?\d)"""
_SPELLINGS = {  # replaced in this order
    r"[\u2010-\u2013\u2212\uff0d]": "-",  # dashes
    r"\\\$": "$",
    r"\\(?:left|right|displaystyle)(?![a-z])|\\!": "",
    r"\{,\}|(?<=\d)(?:\\,|[\u2009\u202f])(?=\d{3}(?!\d))": ",",  # between thousands
    r"(?<!\\)\\[,;: ]|~": " ",
    r"\\[dt]frac": r"\\frac",
    r"\\frac ?(?:(\d)|\{ ?([^{}]{1,40}?) ?\}) ?(?:(\d)|\{ ?([^{}]{1,40}?) ?\})": r"\\frac{\1\2}{\3\4}",  # \frac12
    r"(?<=\d)\\frac\{(-?\d+)\}\{(\d+)\}": r" \1/\2",  # after a whole number
    r"\\frac\{(-?\d+)\}\{(\d+)\}": r"\1/\2",
    r"\\sqrt ?(\d)": r"\\sqrt{\1}",
}

# In the patterns below, □ stands for the number. These make it a part of something else.
_PART = r"""(?x)
      (?P<glued>       [A-Za-z/]□ | \d:□ | □[\^²³⁰-₎] | □/[a-z]\b(?<![hsmgl])
                     | □(?! (?:[cmk]m|[mk]?g|m[lL]|L|lbs?|oz|ft|mph|km/h|min|hrs?|[ap]m|st|nd|rd|th)\b ) [A-Za-z] )
    | (?P<argument>    (?: [\^_√±] | \}[ ]?\{ | _\d[ ] | \b[a-z][ ]?[<>≤≥≠]=?
                         | \\(?:sqrt|frac|log|ln|sin|cos|tan|[lgn]eq?|pm|times|cdot|div|overline) ) [\s{(\[-]* □ )
    | (?P<right_term>  (?: \d | \b[A-Za-z] | \) | \\pi | π ) [ ]?[+*×÷/-][ ]? □ | \d[ ]x[ ]□ )
    | (?P<left_term>   □\s?[α-ω√] | □\s?[+*<>≤≥-][ ]? (?!a[ ]\w) [a-z]\b
                     | □\s?(?:[+*<>≤≥-][ ]?)?
                       \\(?:pi|alpha|beta|theta|omega|sqrt|ln|log|sin|cos|tan|times|cdot|[lg]eq?)\b )
    | (?P<scaled>      □\s{1,3} (?i:hundred|thousand|[mb]illion|trillion|squared|cubed|factorial|and[ ]a[ ]half)\b )
    | (?P<factorial>   □! (?: \s?(?:\$|\\[)\]]) | [.,] | [ ][a-z] ) )  # any other ! ends a sentence
    | (?P<in_tuple>    [(\[{][ ]? (?!□[^,]) (?: [-+]?(?:[\d./]+|[a-z∞π]|\\[a-z]+) ,[ ]? )* □
                       (?: ,[ ]? [-+]?(?:[\d./]+|[a-z∞π]|\\[a-z]+) )* [ ]?\\?[)\]}] )
    | (?P<denied>      \bnot[ ][$*]*□ )"""
# An answer that has one of these anywhere is more than a number with its name and unit.
_FORMULA = r"""(?x)
      (?P<symbol>      \\[a-z]{2} | [<>≤≥≠±∞_×] | □[ ]*! )
    | (?P<sum>         □[ ]*[+/-][ ]?(?:\(|\w\b) | \b\w[ ]?[+-][ ]?□ )
    | (?P<brackets>    □[ ]*\(\w\b\S | \w\(□ )
    | (?P<variable>    □[ ]*[^\W\dmsghLCFK]\b(?![ ]\w) )  # one letter that is no unit
    | (?P<bound>       \b(?:not|than|least|most)\b )"""
_UNSOLVED = r"""(?x)  # left of an equals sign
      (?P<term>        \d[a-z]\b | \b[a-z][ ]?[\^+*/-] | [\^+*-][ ]*[a-z]\s*$ )  # 2x, x^2, 1 + y
    | (?P<other_root>  (?:,|\bor|\band)[ ]*[a-z]\s*$ )                           # x = 1 or x = 2"""
# A sentence that has one of these does not assert its number.
_NOT_ASSERTED = r"""(?xi)
      (?P<denial>  (?: \b(?:not|never|cannot|neither|nor) | n['’]t | ≠ ) .* □
                 | □ \W* (?:is[ ]not|isn['’]t|is[ ](?:wrong|incorrect)) \b )
    | (?P<hedge>   \b(?:maybe|perhaps|possibly|might|either|between)\b .* □ | □ .* \b(?:maybe|perhaps)\b
                 | \bor \W* □ | □ (?:[ ]\w+)? \W* \bor\b )
    | (?P<bound>   (?: \b(?:than|at[ ]least|at[ ]most|over|under|above|below|up[ ]to) | [<>≤≥] ) [\s$*]* □
                 | □ (?:[ ]\w+)? \W* at[ ](?:least|most)\b | □\+ )"""
_SENTENCE_END = r"(?<=[.?])\s|(?<=!)\s(?![a-z])|[。\n]"  # `5! ways` is a factorial


def plain(text: str, units: bool = True) -> str:
    """The text without LaTeX and Unicode formatting. Fractions of integers are written as `2 1/2`."""
    text = re.sub(" ?([¼-¾⅐-⅞])", lambda part: " " + unicodedata.normalize("NFKC", part[1]).replace("⁄", "/"), text)
    for pattern, spelling in _SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    if not units:
        text = re.sub(_UNIT, "", text)
    text = re.sub(_FONT, r"\1", re.sub(_FONT, r"\1", text))  # one may be inside another
    return re.sub(_DETACHED_MINUS, " -", text)


def _value(number: re.Match[str]) -> Fraction | None:
    minus, whole, decimals, top, bottom, exponent = number.groups("")
    if len(number[0]) > MAX_NUMBER_CHARS or not int(bottom or 1):
        return None
    size = Fraction(whole.replace(",", "") + decimals + exponent)
    size = size + Fraction(int(top), int(bottom)) if top else size / int(bottom or 1)
    return -size if minus else size


def _stands_alone(number: re.Match[str]) -> bool:
    before, after = number.string[: number.start()], number.string[number.end() :]
    return not re.search(_PART, f"{before[-40:]}□{after[:40]}")


def parse_number(text: str) -> Fraction | None:
    """The value of a text that is a single number, apart from a currency, a unit and a full stop."""
    number = re.fullmatch(_NUMBER, plain(text, units=False).replace("$", "").strip().removesuffix(".").strip())
    return _value(number) if number else None


def only_number(answer: str) -> Fraction | None:
    """The number in `72 clips` or `48 + 24 = 72`. There is none in `71 or 72`, `72!` or `72 x`."""
    if len(answer) > 1000:
        return None
    *sides, result = re.split(r"(?<![<>!])=", plain("=" + answer, units=False))
    numbers = list(re.finditer(_NUMBER, result))
    if len(numbers) != 1 or not _stands_alone(numbers[0]) or re.search(_FORMULA, re.sub(_NUMBER, "□", result)):
        return None
    number = _value(numbers[0])
    if any(re.search(_UNSOLVED, side) or parse_number(side) not in (None, number) for side in sides):
        return None
    return number


def whole_sentences(text: str) -> str:
    """The text without a last sentence that has not ended."""
    return text[: max((end.end() for end in re.finditer(_SENTENCE_END, text)), default=0)]


def concluding_number(text: str, question: str = "") -> Fraction | None:
    """The one number of the last sentence that has any, after its last `=`. Among several, the question's do not count.

    There is none if that sentence denies the number, hedges it, or gives it as a bound.
    """
    text = re.sub(r"<<[^<>]*>>", "", plain(text, units=False))  # GSM8K's calculator notes
    sentence = next((part for part in reversed(re.split(_SENTENCE_END, text)) if re.search(r"\d", part)), "")
    result = re.split(r"(?<![<>!])=", sentence)[-1]
    if len(result) > 1000:
        return None
    numbers = list(re.finditer(_NUMBER, result))
    if len(set(map(_value, numbers))) > 1:
        given = set(map(_value, re.finditer(_NUMBER, plain(question, units=False))))
        numbers = [number for number in numbers if _value(number) not in given]
    if len(set(map(_value, numbers))) != 1 or not _stands_alone(number := numbers[-1]):
        return None
    return None if re.search(_NOT_ASSERTED, f"{result[: number.start()]}□{result[number.end() :]}") else _value(number)
