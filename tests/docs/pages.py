"""Reading a Markdown page: its code blocks, the commands that it shows, its links and its headings."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

SHELLS = ("sh", "bash", "shell", "console")


@dataclass(frozen=True)
class Block:
    language: str
    title: str | None
    runs: bool
    # Of the opening fence, counted from 0.
    line: int
    text: str


class Page:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = path.read_text("utf-8")
        self._tokens = MarkdownIt().enable("table").parse(self._text)
        self.blocks = [_block(token) for token in self._tokens if token.type == "fence"]

    @property
    def files(self) -> dict[str, str]:
        """Each titled block, as it first appears."""
        return {block.title: block.text for block in reversed(self.blocks) if block.title}

    @property
    def program(self) -> str:
        """The Python blocks, each on its own lines of the page, so that a traceback points into the page."""
        lines = [""] * (self._text.count("\n") + 1)
        files = self.files
        for block in self.blocks:
            if block.title and block.text != files[block.title]:
                files[block.title] = block.text
                lines[block.line] = f"__import__('pathlib').Path({block.title!r}).write_text({block.text!r}, 'utf-8')"
            elif block.language == "python" and block.runs and not block.title:
                code = block.text.splitlines()
                lines[block.line + 1 : block.line + 1 + len(code)] = code
        return "\n".join(lines)

    def commands(self, name: str) -> list[list[str]]:
        """The arguments of each `toolbus NAME` in a shell block."""
        shown = "\n".join(block.text for block in self.blocks if block.language in SHELLS and block.runs)
        found = re.findall(rf"^(?:\$ )?(?:\S*/)?toolbus {name}\b([^&#\\\n]*)", shown, re.MULTILINE)
        return [shlex.split(arguments) for arguments in found]

    @property
    def anchors(self) -> set[str]:
        """As GitHub names its headings."""
        seen: Counter[str] = Counter()
        anchors = set()
        for opening, heading in zip(self._tokens, self._tokens[1:], strict=False):
            if opening.type == "heading_open":
                words = "".join(child.content for child in heading.children)
                slug = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
                anchors.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
                seen[slug] += 1
        return anchors

    def broken_links(self) -> Iterator[str]:
        for child in (child for token in self._tokens for child in token.children or ()):
            link = child.attrs.get("href") or child.attrs.get("src")
            if not link or (parts := urlsplit(link)).scheme:
                continue
            target = self.path.parent / unquote(parts.path) if parts.path else self.path
            checks_anchor = parts.fragment and target.suffix == ".md"
            if not target.exists() or (checks_anchor and unquote(parts.fragment) not in Page(target).anchors):
                yield link


def _block(token) -> Block:
    language, *options = shlex.split(token.info) or [""]
    title = next((option.removeprefix("title=") for option in options if option.startswith("title=")), None)
    language = "python" if language == "py" else language
    return Block(language, title, "no-run" not in options, token.map[0], token.content)
