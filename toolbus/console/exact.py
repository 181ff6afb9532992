"""Showing text and JSON that others wrote, so that what a person reads is what the tool gets.

JSON is laid out token by token and never parsed, so no number is rounded.
"""

import re
import unicodedata
from collections.abc import Iterator

from markupsafe import Markup, escape

HIDDEN = "characters that are invisible or change the direction of text, shown here by their code"
LOOKALIKE = "a word that mixes Latin letters with look-alikes from another alphabet, underlined here"

# Unicode calls these printable, yet they draw nothing: fillers, variation selectors and the blank Braille cell.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc\U0001d159\U000e0100-\U000e01ef]"
)
_ALPHABETS_LIKE_LATIN = ("CYRILLIC", "GREEK", "ARMENIAN", "CHEROKEE", "COPTIC", "LISU", "MATHEMATICAL", "FULLWIDTH")
# More marks on one letter can cover the lines around it.
_MAX_MARKS = 3
_MAX_INDENT = 16

_WORD = re.compile(r"[^\W_]+")
_DROPPED_SPACE = re.compile(r"^ |(?<= ) | \Z")
_LATIN = re.compile("[A-Za-z]")
# Over one letter for each character: R is a right-to-left letter, M a mark on one, N a right-to-left digit.
_SPAN = re.compile(r"R[RM]*(?: R[RM]*)*|N+|[HL]|[. M]+")
_TOKEN = re.compile(r'(?P<string>"[^"\\]*(?:\\.[^"\\]*)*")(?P<key>\s*:)?|\{\s*\}|\[\s*\]|[][{},]|[^][{},\s]+')
_LONG_NUMBER = re.compile(r"(-?)([0-9]{5,})(.*)")
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|.)")


def _kinds(text: str) -> str:
    kinds, marks = [], 0
    for char in text:
        marks = marks + 1 if unicodedata.category(char) in ("Mn", "Me") else 0
        if not char.isprintable() or _BLANK.match(char) or marks > _MAX_MARKS:
            kinds.append("H")
        elif marks or char == " ":
            kinds.append("M" if marks else " ")
        else:
            kinds.append({"R": "R", "AL": "R", "AN": "N"}.get(unicodedata.bidirectional(char), "."))
    for word in _WORD.finditer(text):
        if not word[0].isascii() and _LATIN.search(word[0]):
            for at, char in enumerate(word[0], word.start()):
                if unicodedata.name(char, "").startswith(_ALPHABETS_LIKE_LATIN):
                    kinds[at] = "L"
    return "".join(kinds)


def _spans(text: str, warnings: set[str]) -> Iterator[str]:
    """The tags have no attributes, so they can do no harm even inside an attribute."""
    for span in _SPAN.finditer(_kinds(text)):
        part = text[span.start() : span.end()]
        match span[0][0]:
            case "H":
                warnings.add(HIDDEN)
                yield f"<mark>U+{ord(part):04X}</mark>"
            case "L":
                warnings.add(LOOKALIKE)
                yield f"<u>{escape(part)}</u>"
            case "R" | "N":
                # Kept apart, right-to-left words read as they should and cannot reorder the numbers around them.
                yield f"<bdi>{escape(part)}</bdi>"
            case _:
                yield escape(part)


def exact_text(text: str, warnings: set[str] | None = None) -> Markup:
    if text.isascii() and text.isprintable():
        return escape(text)
    return Markup("".join(_spans(text, set() if warnings is None else warnings)))


def exact_name(name: str) -> Markup:
    """Also shows each space that a browser would drop, so that " ada" does not pass for "ada"."""
    return Markup("<mark>U+0020</mark>").join(map(exact_text, _DROPPED_SPACE.split(name)))


def exact_lines(text: str) -> Markup:
    return Markup("\n").join(map(exact_text, text.rstrip("\n").split("\n")))


class ExactJson:
    def __init__(self, data: bytes) -> None:
        self._found: set[str] = set()
        self.html = Markup("".join(self._lay_out(data.decode(errors="replace"))))
        self.warnings = sorted(self._found)

    def _lay_out(self, text: str) -> Iterator[str]:
        depth = 0
        for token in _TOKEN.finditer(text):
            part = token[0]
            if token["key"]:
                yield f'<span class="key">{self._string(token["string"])}</span>: '
            elif token["string"]:
                yield f'<span class="string">{self._string(part)}</span>'
            elif part in ("{", "[", ","):
                depth += part != ","
                yield part + _new_line(depth)
            elif part in ("}", "]"):
                depth -= 1
                yield _new_line(depth) + part
            else:
                yield f'<span class="plain">{_grouped(part)}</span>'

    def _string(self, quoted: str) -> str:
        # Cut at escapes, or the n of a line break would pass for a Latin letter in the next word.
        parts, end = [], 0
        for found in _ESCAPE.finditer(quoted):
            parts += [exact_text(quoted[end : found.start()], self._found), Markup("<b>%s</b>") % found[0]]
            end = found.end()
        return "".join([*parts, exact_text(quoted[end:], self._found)])


def _new_line(depth: int) -> str:
    return "\n" + "  " * min(depth, _MAX_INDENT)


def _grouped(token: str) -> str:
    """Gaps between thousands, which are style and not text."""
    if (number := _LONG_NUMBER.fullmatch(token)) is None:
        return exact_text(token)
    sign, digits, rest = number.groups()
    lead = len(digits) % 3 or 3
    groups = "".join(f"<i>{digits[at : at + 3]}</i>" for at in range(lead, len(digits), 3))
    return f"{sign}{digits[:lead]}{groups}{escape(rest)}"
