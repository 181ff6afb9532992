"""Whether a name or pattern in a policy file looks like a slip for a tool's name."""

import re
from fnmatch import fnmatchcase

_WORD = re.compile(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])")


def differs_by_case(name: str, tool: str) -> bool:
    """Whether it would fit the tool if letter case did not count."""
    return fnmatchcase(tool.lower(), name.lower())


def resembles(name: str, tool: str) -> bool:
    """True for another case, other separators, the same words in another order, or a letter or two that are off."""
    if differs_by_case(name, tool):
        return True
    if "[" in name:
        return False
    letters = len(name) - name.count("*") - name.count("?")
    if letters < len(name):
        # A pattern is often written for tools that may come one day, so it must be closer to count as a slip.
        return _within(name.lower().replace("-", "_"), tool.lower().replace("-", "_"), int(letters >= 6))
    ours, theirs = ([word.lower() for word in _WORD.findall(each)] for each in (name, tool))
    return sorted(ours) == sorted(theirs) or _within("".join(ours), "".join(theirs), (letters >= 4) + (letters >= 8))


def _within(pattern: str, text: str, most: int) -> bool:
    """Whether so many letters added, dropped, changed or swapped make the pattern fit the text."""
    if "*" not in pattern and (abs(len(pattern) - len(text)) > most or len(set(pattern) - {"?", *text}) > most):
        return False
    rows = [list(range(len(text) + 1))]
    for i, wanted in enumerate(pattern):
        above, row = rows[-1], [rows[-1][0] + (wanted != "*")]
        for j, found in enumerate(text):
            if wanted == "*":
                row.append(min(above[j + 1], row[j]))
                continue
            edits = min(above[j] + (wanted not in (found, "?")), above[j + 1] + 1, row[j] + 1)
            swapped = i and j and (pattern[i - 1], wanted) == (found, text[j - 1])
            row.append(min(edits, rows[-2][j - 1] + 1) if swapped else edits)
        if min(row) > most:
            return False
        rows.append(row)
    return rows[-1][-1] <= most
