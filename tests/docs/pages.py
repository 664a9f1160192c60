"""Reads the manual's pages, their fenced blocks and their commands."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """Gives each block behind empty lines, so that a traceback has the page's line numbers."""
    text = PAGES[page].read_text()
    return [
        "\n" * text.count("\n", 0, found.start(3)) + re.sub(f"(?m)^{found[1]}", "", found[3])
        for found in _FENCE.finditer(text)
        if found[2] == language
    ]


def commands(page):
    """Gives the arguments of each `jaxtrust` line in a shell block."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    split = (shlex.split(line, comments=True) for line in lines)
    return [words[1:] for words in split if words[:1] == ["jaxtrust"]]


def spans(page):
    """Gives the code in the running text and the tables."""
    return re.findall(r"`([^`]+)`", _FENCE.sub("", PAGES[page].read_text()))
