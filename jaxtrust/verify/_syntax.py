"""The brackets and words of a VNN-LIB file, with the place of each for messages."""

import itertools
import re
from typing import NamedTuple

from jaxtrust.core import InputError

MOST_DEPTH = 100

_TOKEN = re.compile(r';[^\n\r]*|[()]|"[^"\n]*"|(?:[^\s();\["]+[ \t]*)?\[[^\]()\n]*\]|[^\s();]+')


class Group(list["Group | Word"]):
    """What stands between two brackets. `place` counts the tokens before the first."""

    __slots__ = ("place",)
    place: int


class Word(NamedTuple):
    """A keyword, a number, or a name with any index in square brackets."""

    text: str
    place: int


class Document:
    """A parsed file.

    Attributes:
        commands: Its top-level groups.
    """

    def __init__(self, text: str, name: str) -> None:
        self._text, self._name = text, name
        self.commands = Group()
        open_groups = [self.commands]
        for place, token in enumerate(_TOKEN.findall(text)):
            if token == "(":
                group = Group()
                group.place = place
                open_groups[-1].append(group)
                open_groups.append(group)
                if len(open_groups) > MOST_DEPTH + 1:
                    raise self.error(group, f"brackets are nested over {MOST_DEPTH} deep")
            elif token == ")":
                if open_groups.pop() is self.commands:
                    raise self.error(Word(token, place), "this `)` closes nothing; remove it")
            elif token[0] != ";":
                open_groups[-1].append(Word(token, place))
        if len(open_groups) > 1:
            raise self.error(open_groups[1], "this `(` is never closed; is the file cut short?")

    def error(self, where: "Group | Word", problem: str) -> InputError:
        """Gives an error that names the line and column."""
        start = next(itertools.islice(_TOKEN.finditer(self._text), where.place, None)).start()
        *earlier, line = re.split(r"\r\n|\r|\n", self._text[:start])
        end = "" if problem.endswith(("?", ".")) else "."
        return InputError(
            f"{self._name}, line {len(earlier) + 1}, column {len(line) + 1}: {problem}{end}"
        )


def quoted(item: "Group | Word") -> str:
    """Words an item for a message."""
    return "a bracket" if isinstance(item, Group) else ascii(item.text[:40]).replace("'", "`")
